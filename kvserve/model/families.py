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
    """Each `model_type` of config.json, without `_text`. Spaces separate names."""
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
    converts_to: str = ""
    """Its GGUF architecture, where that stands in another family's row."""


_LISTED = Windows(must_be_listed=True)

# fmt: off
FAMILIES = (
    Family("apertus", "apertus", quirks={Q.UNGATED_FFN, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("cohere", "command-r"),
    Family("cohere2", "cohere2", windows=Windows(4)),
    Family("deepseek_v2", "deepseek2", Cache.LATENT, quirks={Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("deepseek_v3 kimi_k2", cache=Cache.LATENT, converts_to="deepseek2",
           quirks={Q.SGLANG_PREFERS_TRTLLM_MLA}),
    Family("deepseek_v32", "deepseek32", Cache.SPARSE_LATENT, gguf_index_keys=1),
    Family("deepseek_v4", cache=None, quirks={Q.SGLANG_FEWER_RUNNING_REQUESTS}),
    Family("gemma", "gemma"),
    Family("gemma2", "gemma2", windows=Windows(2, size=4096), quirks={Q.VLLM_REFUSES_FLOAT16}),
    Family("gemma3", "gemma3", windows=Windows(6),
           quirks={Q.IMAGES_ATTEND_BOTH_WAYS, Q.LIMIT_INCLUDES_ROPE_SCALING, Q.SGLANG_ENCODER_IS_OPT_IN,
                   Q.SGLANG_NO_WINDOW_POOL_ON_FA3, Q.VLLM_REFUSES_FLOAT16},
           defaults={"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                     "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window": 4096}),
    Family("gemma3n", "gemma3n", windows=Windows(5), quirks={Q.SGLANG_NO_WINDOW_POOL}, gguf_cached_layers=20),
    Family("gemma4", "gemma4", windows=Windows(6, must_be_listed=True),
           quirks={Q.TWO_HEAD_SIZES, Q.DENSE_BESIDE_EXPERTS, Q.SGLANG_ALWAYS_WINDOW_POOL}),
    Family("glm", "chatglm"),
    Family("glm4", "glm4", quirks={Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_REFUSES_FLOAT16}),
    Family("glm4_moe", "glm4moe"),
    Family("glm4_moe_lite", cache=Cache.LATENT, converts_to="deepseek2"),
    Family("glm_moe_dsa", "glm-dsa", Cache.SPARSE_LATENT, gguf_index_keys=1,
           quirks={Q.LLAMACPP_ASSUMES_SHARED_INDEXERS, Q.SGLANG_PACKS_FP8_ON_SM120,
                   Q.VLLM_FP8_CACHE_ON_BLACKWELL}),
    Family("gpt2", "gpt2", quirks={Q.UNGATED_FFN}),
    Family("gpt_bigcode", "starcoder", quirks={Q.UNGATED_FFN}),
    Family("gpt_neox", "gptneox", quirks={Q.UNGATED_FFN}),
    Family("gpt_oss", "gpt-oss", windows=Windows(2), quirks={Q.SINKS}),
    Family("granite", "granite"),
    Family("granitemoe", "granitemoe", quirks={Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("grok-1 grok1", cache=None, quirks={Q.LLAMACPP_NO_FLASH_ATTENTION}),
    Family("internlm2", "internlm2"),
    Family("internlm3", converts_to="llama", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("llama", "llama", quirks={Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_SECOND_WAVE}),
    Family("llama4", "llama4", windows=Windows(4, chunked=True, size=8192, overrides_file=True),
           quirks={Q.ONE_SHARED_EXPERT, Q.SGLANG_ALWAYS_WINDOW_POOL, Q.SGLANG_ENCODER_IS_OPT_IN,
                   Q.SGLANG_LOADS_SCALE_FILE, Q.SGLANG_NEEDS_CHUNK_KERNEL}),
    Family("mimo", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("minicpm3", "minicpm3", Cache.LATENT),
    Family("minimax_m2", "minimax-m2"),
    Family("ministral", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("ministral3", "mistral3", quirks={Q.SGLANG_LOADS_SCALE_FILE}),
    Family("mistral", converts_to="llama",
           quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_SECOND_WAVE}),
    Family("mixtral", converts_to="llama", quirks={Q.LLAMACPP_IGNORES_WINDOW}),
    Family("nemotron", "nemotron", quirks={Q.UNGATED_FFN}),
    Family("nemotron_h", "nemotron_h nemotron_h_moe", Cache.MAMBA_ATTENTION_OR_FFN,
           quirks={Q.UNGATED_FFN, Q.SGLANG_TRITON_CAME_LATE, Q.VLLM_FLOAT32_STATE}),
    Family("olmo", "olmo"),
    Family("olmo2", quirks={Q.SGLANG_NO_FLASHINFER}),
    Family("olmo3", "olmo2", windows=Windows(4), quirks={Q.SGLANG_NO_FLASHINFER}),
    Family("olmoe", "olmoe"),
    Family("opt", quirks={Q.UNGATED_FFN, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("phi", "phi2", quirks={Q.UNGATED_FFN}),
    Family("phi3", "phi3", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("phimoe", "phimoe", quirks={Q.LLAMACPP_IGNORES_WINDOW}),
    Family("qwen2", "qwen2", quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE}),
    Family("qwen2_moe", "qwen2moe", quirks={Q.VLLM_V2_RUNNER_THIRD_WAVE}),
    Family("qwen2_vl qwen2_5_vl", "qwen2vl"),
    Family("qwen3", "qwen3",
           quirks={Q.LLAMACPP_IGNORES_WINDOW, Q.SGLANG_LOADS_SCALE_FILE, Q.VLLM_V2_RUNNER_FIRST_WAVE}),
    Family("qwen3_5", "qwen35", Cache.GATED_DELTA),
    Family("qwen3_5_moe", "qwen35moe", Cache.GATED_DELTA),
    Family("qwen3_moe", "qwen3moe"),
    Family("qwen3_next", "qwen3next", Cache.GATED_DELTA, quirks={Q.GATED_ATTENTION}),
    Family("qwen3_vl", "qwen3vl"),
    Family("qwen3_vl_moe", "qwen3vlmoe"),
    Family("seed_oss", "seed_oss"),
    Family("smollm3", "smollm3"),
    Family("stablelm", "stablelm"),
    Family("starcoder2", "starcoder2", quirks={Q.UNGATED_FFN, Q.LLAMACPP_IGNORES_WINDOW}),

    # Known only from a GGUF.
    Family(gguf="afmoe", windows=Windows(4)),
    Family(gguf="arcee"),
    Family(gguf="arctic"),
    Family(gguf="baichuan"),
    Family(gguf="bailingmoe"),
    Family(gguf="bailingmoe2"),
    Family(gguf="bailingmoe3", cache=Cache.KIMI_DELTA),
    Family(gguf="beam", windows=_LISTED),
    Family(gguf="bitnet"),
    Family(gguf="bloom"),
    Family(gguf="chameleon"),
    Family(gguf="clover_moe", cache=Cache.GATED_DELTA),
    Family(gguf="codeshell"),
    Family(gguf="cogvlm"),
    Family(gguf="cohere2moe", windows=Windows(4, full_first=True)),
    Family(gguf="dbrx"),
    Family(gguf="deci"),
    Family(gguf="deepseek"),
    Family(gguf="deepseek2-ocr"),
    Family(gguf="deepseek4", cache=Cache.COMPRESSED, windows=Windows(everywhere=True)),
    Family(gguf="domynedge", windows=_LISTED),
    Family(gguf="dots1"),
    Family(gguf="ernie4_5"),
    Family(gguf="ernie4_5-moe"),
    Family(gguf="exaone"),
    Family(gguf="exaone-moe", windows=Windows(4)),
    Family(gguf="exaone4", windows=Windows(4, size=4096, only_with_layers=64)),
    Family(gguf="falcon"),
    Family(gguf="falcon-h1", cache=Cache.MAMBA_AND_ATTENTION),
    Family(gguf="flint", windows=_LISTED),
    Family(gguf="glm5-next", cache=Cache.KIMI_DELTA, gguf_index_keys=3),
    Family(gguf="granite_swa", windows=_LISTED),
    Family(gguf="granitehybrid", cache=Cache.MAMBA),
    Family(gguf="grok", quirks={Q.LLAMACPP_NO_FLASH_ATTENTION}),
    Family(gguf="grovemoe"),
    Family(gguf="hrm_text"),
    Family(gguf="hunyuan-dense"),
    Family(gguf="hunyuan-moe"),
    Family(gguf="hunyuan_vl"),
    Family(gguf="hy_v3"),
    Family(gguf="hy_v4", cache=Cache.SPARSE_LATENT, gguf_index_keys=1),
    Family(gguf="jais"),
    Family(gguf="jais2"),
    Family(gguf="jamba", cache=Cache.MAMBA),
    Family(gguf="k2-horizon"),
    Family(gguf="kimi-k3", cache=Cache.KIMI_DELTA),
    Family(gguf="kimi-k31", cache=Cache.KIMI_DELTA, gguf_index_keys=1),
    Family(gguf="kimi-linear", cache=Cache.KIMI_DELTA),
    Family(gguf="kolibri1", windows=_LISTED),
    Family(gguf="laguna", windows=Windows(4, full_first=True)),
    Family(gguf="lfm2", cache=Cache.SHORT_CONV, windows=Windows(only_if_named=True, everywhere=True)),
    Family(gguf="lfm2moe", cache=Cache.SHORT_CONV),
    Family(gguf="lfm3", cache=Cache.SHORT_CONV, windows=_LISTED),
    Family(gguf="limite", windows=Windows(4)),
    Family(gguf="maincoder"),
    Family(gguf="maion-coder", windows=_LISTED),
    Family(gguf="mamba", cache=Cache.MAMBA_ALONE),
    Family(gguf="mamba2", cache=Cache.MAMBA_ALONE),
    Family(gguf="maple", windows=_LISTED),
    Family(gguf="mellum", windows=Windows(4)),
    Family(gguf="metis16", cache=Cache.MAMBA),
    Family(gguf="mimo2", windows=_LISTED),
    Family(gguf="minicpm"),
    Family(gguf="minimax-01", cache=Cache.LIGHTNING),
    Family(gguf="minimax-m3", gguf_index_keys=1),
    Family(gguf="mistral-large4", cache=Cache.SPARSE_LATENT, gguf_index_keys=1),
    Family(gguf="mistral4", cache=Cache.LATENT),
    Family(gguf="mpt"),
    Family(gguf="muse-glimmer", windows=Windows(4)),
    Family(gguf="muse-spark", windows=_LISTED),
    Family(gguf="nanbeige"),
    Family(gguf="openelm"),
    Family(gguf="orion"),
    Family(gguf="paddleocr"),
    Family(gguf="pangu-embedded"),
    Family(gguf="plamo"),
    Family(gguf="plamo2", cache=Cache.MAMBA),
    Family(gguf="plamo3", windows=Windows(8)),
    Family(gguf="plm"),
    Family(gguf="qwen"),
    Family(gguf="qwen4exp", cache=Cache.GATED_DELTA, gguf_index_keys=2),
    Family(gguf="refact"),
    Family(gguf="ricursive", windows=Windows(5)),
    Family(gguf="rwkv6 rwkv6qwen2 rwkv7 arwkv7", cache=Cache.RWKV),
    Family(gguf="sensenova_u1"),
    Family(gguf="smallthinker",
           windows=Windows(4, full_first=True, size=4096, overrides_file=True, only_if_named=True)),
    Family(gguf="spark2_5", windows=_LISTED),
    Family(gguf="step35", windows=_LISTED),
    Family(gguf="talkie"),
    Family(gguf="xing4_0", cache=Cache.LATENT),
    Family(gguf="xverse"),
    Family(gguf="zaya1", cache=Cache.CONV_AND_ATTENTION),
)
# fmt: on

# These hold for every name that begins so, whether it has a row or not.
_PREFIXES = {
    Q.TIED_EMBEDDINGS: ("cohere", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2"),
    Q.NEEDS_FP8_SCALES: ("qwen2",),
    Q.SGLANG_NARROWS_TO_BF16: ("gemma",),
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
