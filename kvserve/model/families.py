"""One row for each model family: its names, its cache, its sliding layers and its quirks.

A family is sized only when a row gives its cache. Any other is "not understood", since a key that
looks ordinary (head_dim, sliding_window) means something else in each new architecture.
"""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from kvserve.model.quirks import Quirk as Q


class Cache(Enum):
    ATTENTION = auto()
    LATENT = auto()
    SPARSE_LATENT = auto()
    COMPRESSED = auto()  # a window, and pooled entries for what came before it
    GATED_DELTA = auto()  # between layers of attention
    LIGHTNING = auto()
    SHORT_CONV = auto()
    CONV_AND_ATTENTION = auto()  # both in every layer
    RWKV = auto()
    KIMI_DELTA = auto()
    MAMBA = auto()  # in the layers without K/V heads
    MAMBA_ALONE = auto()
    MAMBA_AND_ATTENTION = auto()  # both in every layer
    MAMBA_ATTENTION_OR_FFN = auto()  # one of the three in each layer


class Windows(NamedTuple):
    """Where a model's sliding layers are, unless its file lists them. It lives in the engines' code."""

    period: int | None = None
    """One in so many layers is full."""
    full_first: bool = False
    chunked: bool = False
    # The rest is how llama.cpp reads a GGUF (src/models/ in 1.0).
    size: int | None = None
    """Where the file leaves it out."""
    overrides_file: bool = False
    only_if_named: bool = False
    """A file that names no window has none."""
    only_with_layers: int | None = None
    must_be_listed: bool = False
    everywhere: bool = False

    def local_layers(self, count: int, period: int) -> list[bool]:
        return [(index + (not self.full_first)) % period > 0 for index in range(count)]


class Family(NamedTuple):
    config: str = ""
    """Each `model_type` of config.json, without `_text`, or its class. Spaces separate names."""
    gguf: str = ""
    """Each GGUF architecture. One that several families convert to stands in only one of their rows."""
    cache: Cache | None = Cache.ATTENTION
    """None where only its quirks are known."""
    windows: Windows | None = None
    """Without it, llama.cpp keeps every layer at full length, even where the file names a window."""
    quirks: Collection[Q] = ()
    defaults: Mapping[str, int] = {}
    """For the keys that config.json may leave out."""
    gguf_cached_layers: int | None = None
    """The later layers read the cache of these, whatever the file says."""
    gguf_index_keys: int = 0
    """How many keys of the indexer's size llama.cpp keeps for a token."""
    unsized_on: str = ""
    """An engine that has pools of its own for it, or whose figure for it was not checked."""
    converts_to: str = ""
    """Its GGUF architecture, where that stands in another family's row."""


_LISTED = Windows(must_be_listed=True)

# fmt: off
FAMILIES = (
    Family("afmoe", "afmoe", windows=Windows(4), quirks={Q.GATED_ATTENTION}),
    Family("AliceAIForCausalLM", cache=Cache.KIMI_DELTA, unsized_on="sglang",
           quirks={Q.WEIGHTS_ROUGHLY_ESTIMATED}),
    Family("apertus", "apertus", quirks={Q.UNGATED_FFN, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("arcee", "arcee", quirks={Q.UNGATED_FFN}),
    Family("axk1", cache=Cache.LATENT),
    Family("bailing_hybrid", cache=Cache.LIGHTNING),
    Family("bailing_moe", "bailingmoe"),
    Family("BailingMoeV3ForCausalLM", "bailingmoe3", Cache.KIMI_DELTA,
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family("beam", "beam", windows=_LISTED, unsized_on="sglang"),
    Family("bloom", "bloom", quirks={Q.UNGATED_FFN}),
    Family("chatglm", converts_to="chatglm"),
    Family("cohere", "command-r"),
    Family("cohere2", "cohere2", windows=Windows(4)),
    Family("cohere2_moe", "cohere2moe", windows=Windows(4, full_first=True), quirks={Q.LLAMACPP_MTP}),
    Family("cosmos3_edge", quirks={Q.UNGATED_FFN}),
    Family("cwm", windows=Windows(4, full_first=True)),
    Family("deepseek", "deepseek"),
    Family("deepseek_v2", "deepseek2", Cache.LATENT,
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("deepseek_v3 kimi_k2", cache=Cache.LATENT, converts_to="deepseek2",
           quirks={Q.SGLANG_PREFERS_TRTLLM_MLA}),
    Family("deepseek_v32", "deepseek32", Cache.SPARSE_LATENT, gguf_index_keys=1,
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("deepseek_v4", "deepseek4", Cache.COMPRESSED, windows=Windows(everywhere=True),
           quirks={Q.LLAMACPP_MTP, Q.SGLANG_DROPS_TOWER, Q.SGLANG_FEWER_RUNNING_REQUESTS}),
    Family("DomynEdgeForCausalLM", "domynedge", windows=_LISTED, unsized_on="sglang"),
    Family("dory", unsized_on="sglang", quirks={Q.WEIGHTS_NOT_ESTIMATED}),
    Family("dots1", "dots1"),
    Family("ernie4_5", "ernie4_5"),
    Family("ernie4_5_moe", "ernie4_5-moe"),
    Family("exaone", "exaone"),
    Family("exaone4", "exaone4", windows=Windows(4, size=4096, only_with_layers=64)),
    Family("exaone_moe", "exaone-moe", windows=Windows(4)),
    Family("falcon", "falcon", quirks={Q.UNGATED_FFN}),
    Family("falcon_h1", "falcon-h1", Cache.MAMBA_AND_ATTENTION, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("flex_olmo"),
    Family("gemma", "gemma"),
    Family("gemma2", "gemma2", windows=Windows(2, size=4096), quirks={Q.VLLM_REFUSES_FLOAT16}),
    Family("gemma3", "gemma3", windows=Windows(6),
           quirks={Q.IMAGES_ATTEND_BOTH_WAYS, Q.LIMIT_INCLUDES_ROPE_SCALING, Q.SGLANG_ENCODER_IS_OPT_IN,
                   Q.SGLANG_NO_WINDOW_POOL_ON_FA3, Q.VLLM_REFUSES_FLOAT16},
           defaults={"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                     "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window": 4096}),
    Family("gemma3n", "gemma3n", windows=Windows(5), gguf_cached_layers=20,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.SGLANG_NO_WINDOW_POOL}),
    Family("gemma4", "gemma4", windows=Windows(6, must_be_listed=True),
           quirks={Q.TWO_HEAD_SIZES, Q.DENSE_BESIDE_EXPERTS, Q.SGLANG_ALWAYS_WINDOW_POOL,
                   Q.SGLANG_DROPS_TOWER}),
    Family("gemma4_unified", converts_to="gemma4", windows=Windows(6, must_be_listed=True),
           quirks={Q.TWO_HEAD_SIZES, Q.DENSE_BESIDE_EXPERTS, Q.SGLANG_ALWAYS_WINDOW_POOL}),
    Family("glm", "chatglm"),
    Family("glm4", "glm4", quirks={Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_REFUSES_FLOAT16}),
    Family("glm4_moe", "glm4moe", quirks={Q.LLAMACPP_MTP}),
    Family("glm4_moe_lite", cache=Cache.LATENT, converts_to="deepseek2"),
    Family("glm4v glm_ocr"),
    Family("glm4v_moe"),
    Family("glm_moe_dsa", "glm-dsa", Cache.SPARSE_LATENT, gguf_index_keys=1,
           quirks={Q.LLAMACPP_ASSUMES_SHARED_INDEXERS, Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT,
                   Q.SGLANG_PACKS_FP8_ON_SM120, Q.VLLM_FP8_CACHE_ON_BLACKWELL}),
    Family("gpt2", "gpt2", quirks={Q.UNGATED_FFN, Q.LEARNED_POSITIONS}),
    Family("gpt_bigcode", "starcoder",
           quirks={Q.UNGATED_FFN, Q.LEARNED_POSITIONS, Q.VLLM_COPIES_FEED_FORWARD}),
    Family("gpt_neox", "gptneox", quirks={Q.UNGATED_FFN}),
    Family("gpt_oss", "gpt-oss", windows=Windows(2), quirks={Q.SINKS}),
    Family("gptj", quirks={Q.UNGATED_FFN}),
    Family("granite", "granite"),
    Family("granite_swa granitemoe_swa", "granite_swa", windows=_LISTED, quirks={Q.SINKS}),
    Family("granitemoe", "granitemoe", quirks={Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("granitemoehybrid", "granitehybrid", Cache.MAMBA, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("granitemoeshared", converts_to="granitemoe"),
    Family("grok-1 grok1", cache=None, quirks={Q.LLAMACPP_NO_FLASH_ATTENTION}),
    Family("hunyuan_v1_dense", "hunyuan-dense"),
    Family("hunyuan_v1_moe", "hunyuan-moe", quirks={Q.ONE_SHARED_EXPERT}),
    Family("hy_v3", "hy_v3", quirks={Q.LLAMACPP_MTP}),
    Family("hy_v4 hy_v4_vl", "hy_v4", Cache.SPARSE_LATENT, gguf_index_keys=1,
           quirks={Q.WEIGHTS_ROUGHLY_ESTIMATED, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.VLLM_PREFERS_SPARSE_FLASHMLA}),
    Family("hyperclovax"),
    Family("internlm2", "internlm2"),
    Family("internlm3", converts_to="llama", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("iquestcoder"),
    Family("jais2", "jais2", quirks={Q.UNGATED_FFN}),
    Family("jamba", "jamba", Cache.MAMBA, unsized_on="sglang",
           defaults={"mamba_n_groups": 0, "chunk_size": 2048},
           quirks={Q.WEIGHTS_ROUGHLY_ESTIMATED, Q.NO_POSITIONS, Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("K2HorizonForCausalLM", "k2-horizon"),
    Family("kimi_linear", "kimi-linear", Cache.KIMI_DELTA, unsized_on="sglang",
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("kolibri1", "kolibri1", windows=_LISTED),
    Family("laguna", "laguna", windows=Windows(4, full_first=True),
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.SGLANG_ALWAYS_WINDOW_POOL,
                   Q.SGLANG_IGNORES_CHECKPOINT_CACHE}),
    Family("lfm2", "lfm2", Cache.SHORT_CONV, windows=Windows(only_if_named=True, everywhere=True),
           quirks={Q.LLAMACPP_ROLLS_BACK}),
    Family("lfm2_moe", "lfm2moe", Cache.SHORT_CONV, quirks={Q.LLAMACPP_ROLLS_BACK}),
    Family("lfm3", "lfm3", Cache.SHORT_CONV, windows=_LISTED, unsized_on="sglang",
           quirks={Q.LLAMACPP_ROLLS_BACK}),
    Family("llama", "llama",
           quirks={Q.SGLANG_DRAFTS_A_TREE, Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_SECOND_WAVE}),
    Family("llama4", "llama4", windows=Windows(4, chunked=True, size=8192, overrides_file=True),
           quirks={Q.ONE_SHARED_EXPERT, Q.SGLANG_ALWAYS_WINDOW_POOL, Q.SGLANG_ENCODER_IS_OPT_IN,
                   Q.SGLANG_LOADS_SCALE_FILE, Q.SGLANG_NEEDS_CHUNK_KERNEL}),
    Family("longcat_flash LongcatFlashForCausalLM LongcatFlashNgramForCausalLM", cache=Cache.LATENT,
           quirks={Q.WEIGHTS_NOT_ESTIMATED, Q.TWO_ATTENTIONS_IN_A_LAYER}, unsized_on="sglang"),
    Family("mamba2", "mamba2", Cache.MAMBA_ALONE, unsized_on="sglang", quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("mellum", "mellum", windows=Windows(4),
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.SGLANG_ALWAYS_WINDOW_POOL}),
    Family("mimo", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("mimo_v2 mimo_v2_flash", "mimo2", windows=_LISTED,
           quirks={Q.NARROW_VALUES, Q.LLAMACPP_MTP, Q.SGLANG_ALWAYS_WINDOW_POOL}),
    Family("minicpm", "minicpm"),
    Family("minicpm3", "minicpm3", Cache.LATENT, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.VLLM_EXPANDS_LATENTS}),
    Family("minicpm5_moe", quirks={Q.GATED_ATTENTION}),
    Family("minimax_m2", "minimax-m2", quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("minimax_m3 minimax_m3_vl MiniMaxM3SparseForCausalLM", "minimax-m3", gguf_index_keys=1,
           quirks={Q.INDEXED_BLOCKS, Q.LLAMACPP_NO_TENSOR_SPLIT}, unsized_on="sglang"),
    Family("ministral", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("ministral3", "mistral3", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("mistral", converts_to="llama",
           quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_SECOND_WAVE}),
    Family("mistral4", "mistral4", Cache.LATENT, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("mixtral", converts_to="llama", quirks={Q.LLAMACPP_IGNORES_WINDOW}),
    Family("modernbert-decoder"),
    Family("muse_glimmer", "muse-glimmer", windows=Windows(4),
           quirks={Q.SGLANG_ALWAYS_WINDOW_POOL, Q.GATED_ATTENTION, Q.SGLANG_DROPS_TOWER}),
    Family("muse_spark", "muse-spark", windows=_LISTED, quirks={Q.WEIGHTS_NOT_ESTIMATED},
           unsized_on="sglang"),
    Family("nemotron", "nemotron", quirks={Q.UNGATED_FFN}),
    Family("nemotron-nas", "deci", unsized_on="sglang", quirks={Q.WEIGHTS_NOT_ESTIMATED}),
    Family("nemotron_h nemotron_h_puzzle", "nemotron_h", Cache.MAMBA_ATTENTION_OR_FFN,
           quirks={Q.UNGATED_FFN, Q.NO_POSITIONS, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK,
                   Q.SGLANG_TRITON_CAME_LATE, Q.VLLM_FLOAT32_STATE}),
    Family("nemotron_labs_diffusion"),
    Family("NemotronLabsDiffusionModel", quirks={Q.VLLM_DIFFUSES}),
    Family("olmo", "olmo"),
    Family("olmo2", quirks={Q.SGLANG_NO_FLASHINFER}),
    Family("olmo3", "olmo2", windows=Windows(4), quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.SGLANG_NO_FLASHINFER}),
    Family("olmo_hybrid", cache=Cache.GATED_DELTA, unsized_on="sglang"),
    Family("olmoe", "olmoe", quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family("opt", quirks={Q.UNGATED_FFN, Q.LEARNED_POSITIONS, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("orion", "orion"),
    Family("pangu_ultra_moe", cache=Cache.LATENT),
    Family("paddleocr_vl", "paddleocr"),
    Family("PanguEmbeddedForCausalLM", "pangu-embedded"),
    Family("param2moe"),
    Family("phi", "phi2", quirks={Q.UNGATED_FFN}),
    Family("phi3", "phi3", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("phimoe", "phimoe", quirks={Q.LLAMACPP_IGNORES_WINDOW}),
    Family("plamo3", "plamo3", windows=Windows(8)),
    Family("qwen2", "qwen2", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("qwen2_5_omni"),
    Family("qwen2_moe", "qwen2moe", quirks={Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("qwen2_vl qwen2_5_vl", "qwen2vl"),
    Family("qwen3", "qwen3",
           quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_FIRST_WAVE}),
    Family("qwen3_5", "qwen35", Cache.GATED_DELTA,
           quirks={Q.GATED_ATTENTION, Q.LLAMACPP_MTP_FIRST, Q.LLAMACPP_ROLLS_BACK}),
    Family("qwen3_5_moe", "qwen35moe", Cache.GATED_DELTA,
           quirks={Q.GATED_ATTENTION, Q.LLAMACPP_MTP_FIRST, Q.LLAMACPP_ROLLS_BACK}),
    Family("qwen3_moe qwen3_omni_moe", "qwen3moe"),
    Family("qwen3_next", "qwen3next", Cache.GATED_DELTA, quirks={Q.GATED_ATTENTION, Q.LLAMACPP_MTP}),
    Family("qwen3_vl", "qwen3vl"),
    Family("qwen3_vl_moe", "qwen3vlmoe"),
    Family("ricursive", "ricursive", windows=Windows(5), quirks={Q.GATED_ATTENTION}),
    Family("sarvam_mla", cache=Cache.LATENT),
    Family("sarvam_moe"),
    Family("seed_oss", "seed_oss"),
    Family("smollm3", "smollm3"),
    Family("solar solar_open"),
    Family("stablelm", "stablelm"),
    Family("starcoder2", "starcoder2", quirks={Q.UNGATED_FFN, Q.LLAMACPP_IGNORES_WINDOW}),
    Family("step3", quirks={Q.WEIGHTS_NOT_ESTIMATED}),
    Family("step3p5 step3p7", "step35", windows=_LISTED,
           quirks={Q.LLAMACPP_MTP, Q.SGLANG_ALWAYS_WINDOW_POOL}),
    Family("vaultgemma", windows=Windows(2)),
    Family("youtu", cache=Cache.LATENT),
    Family("zamba2", cache=Cache.MAMBA, unsized_on="sglang", quirks={Q.WEIGHTS_NOT_ESTIMATED}),

    # Known only from a GGUF.
    Family(gguf="arctic"),
    Family(gguf="baichuan"),
    Family(gguf="bailingmoe2"),
    Family(gguf="bitnet", quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="chameleon"),
    Family(gguf="clover_moe", cache=Cache.GATED_DELTA,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="codeshell"),
    Family(gguf="cogvlm"),
    Family(gguf="dbrx"),
    Family(gguf="deepseek2-ocr"),
    Family(gguf="dots3note qwen3tts t5", cache=None, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="flint", windows=_LISTED, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="glm5-next", cache=Cache.KIMI_DELTA, gguf_index_keys=3,
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="grok", quirks={Q.LLAMACPP_NO_FLASH_ATTENTION, Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="grovemoe"),
    Family(gguf="hrm_text"),
    Family(gguf="hunyuan_vl"),
    Family(gguf="inkling2 inkling2_loop", cache=None,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="jais"),
    Family(gguf="kimi-k3", cache=Cache.KIMI_DELTA,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="kimi-k31", cache=Cache.KIMI_DELTA, gguf_index_keys=1,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="limite", windows=Windows(4), quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="maincoder"),
    Family(gguf="maion-coder", windows=_LISTED),
    Family(gguf="mamba", cache=Cache.MAMBA_ALONE, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="maple", windows=_LISTED),
    Family(gguf="metis16", cache=Cache.MAMBA),
    Family(gguf="minimax-01", cache=Cache.LIGHTNING, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="mistral-large4", cache=Cache.SPARSE_LATENT, gguf_index_keys=1,
           quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="mpt", quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="nanbeige"),
    Family(gguf="nemotron_h_moe", cache=Cache.MAMBA_ATTENTION_OR_FFN,
           quirks={Q.UNGATED_FFN, Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="openelm"),
    Family(gguf="plamo"),
    Family(gguf="plamo2", cache=Cache.MAMBA, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="plm"),
    Family(gguf="qwen"),
    Family(gguf="qwen4exp", cache=Cache.GATED_DELTA, gguf_index_keys=2,
           quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_ROLLS_BACK}),
    Family(gguf="refact"),
    Family(gguf="rwkv6 rwkv6qwen2 rwkv7 arwkv7", cache=Cache.RWKV),
    Family(gguf="sensenova_u1"),
    Family(gguf="smallthinker",
           windows=Windows(4, full_first=True, size=4096, overrides_file=True, only_if_named=True)),
    Family(gguf="spark2_5", windows=_LISTED),
    Family(gguf="talkie"),
    Family(gguf="xing4_0", cache=Cache.LATENT, quirks={Q.LLAMACPP_MTP, Q.LLAMACPP_NO_TENSOR_SPLIT}),
    Family(gguf="xverse"),
    Family(gguf="zaya1", cache=Cache.CONV_AND_ATTENTION, quirks={Q.LLAMACPP_NO_TENSOR_SPLIT}),
)
# fmt: on

# These hold for every name that begins so, whether it has a row or not.
_PREFIXES = {
    Q.TIED_EMBEDDINGS: ("bloom", "cohere", "gemma", "gpt2", "gpt_bigcode", "lfm2", "opt", "starcoder2"),
    Q.NEEDS_FP8_SCALES: ("qwen2",),
    Q.SGLANG_NARROWS_TO_BF16: ("gemma",),
    Q.VLLM_EMBEDS_ON_EVERY_STAGE: (
        *("gemma", "gpt_oss", "granitemoehybrid", "mixtral", "nemotron_h"),
        *("qwen2_moe", "qwen3_5", "qwen3_moe", "qwen3_next"),
    ),
    Q.LLAMACPP_CANNOT_SHIFT: (
        *("deepseek4", "paddleocr", "qwen2vl", "qwen25vl", "qwen3vl", "qwen35", "qwen4exp"),
        *("hunyuanvl", "sensenova", "step35"),
    ),
}

UNKNOWN = Family(cache=None)
BY_CONFIG = {name: family for family in FAMILIES for name in family.config.split()}
BY_GGUF = {name: family for family in FAMILIES for name in family.gguf.split()}


def gguf_architecture(name: str) -> str:
    """The name is config.json's or a GGUF's. Without a row, llama.cpp's habit is qwen3vl for qwen3_vl."""
    family = BY_CONFIG.get(name.removesuffix("_text"), UNKNOWN)
    named = name if name in BY_GGUF else family.converts_to or family.gguf.partition(" ")[0]
    return named or name.replace("_", "")


def has_quirk(name: str, quirk: Q) -> bool:
    """The name is config.json's or a GGUF's. vLLM and SGLang know a model only by the former."""
    if quirk in BY_CONFIG.get(name, UNKNOWN).quirks:
        return True
    if not quirk.name.startswith(("VLLM", "SGLANG")) and quirk in BY_GGUF.get(name, UNKNOWN).quirks:
        return True
    # llama.cpp writes qwen3vl where config.json has qwen3_vl.
    spelled = name.replace("_", "") if quirk.name.startswith("LLAMACPP") else name
    return spelled.startswith(_PREFIXES.get(quirk, ()))
