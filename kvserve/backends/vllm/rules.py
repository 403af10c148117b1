"""What can be wrong with a setting on vLLM. Paths in the evidence start at vLLM's package folder."""

from kvserve.backends.vllm import history
from kvserve.core.findings import Rule, Severity

NO_BACKEND = Rule(
    "vllm-no-attention-backend",
    Severity.ERROR,
    "No attention backend takes this combination",
    "vLLM tries its attention backends in a fixed order, and stops at start-up if each objects to the GPU, "
    "the cache type, the head size, attention sinks or the block size. Sparse MLA needs Hopper or "
    "Blackwell.",
    "platforms/cuda.py and v1/attention/backends/, 0.13 to 0.35",
)
FORCED_BACKEND = Rule(
    "vllm-forced-backend",
    Severity.ERROR,
    "The forced attention backend does not take this combination",
    "A forced backend has no fallback. FLASH_ATTN takes FP8 only on Hopper, and from 0.27 on compute "
    "capability 10.x; elsewhere vLLM runs FP8 through FLASHINFER if it is left to choose.",
    "v1/attention/backends/, 0.13 to 0.35; a run of 0.26 on an H100",
)
BACKEND_UNKNOWN = Rule(
    "vllm-backend-not-covered",
    Severity.WARNING,
    "No rules for this attention backend",
    "kvserve has rules for the backends that vLLM picks by itself on NVIDIA GPUs. A name that no release "
    "from 0.13 to 0.35 has is an error.",
    "v1/attention/backends/registry.py, 0.13 to 0.35",
    unknown=True,
)
TRITON_FP8 = Rule(
    "vllm-fp8-needs-sm89",
    Severity.ERROR,
    "Triton has no FP8 below compute capability 8.9",
    "On Ampere an FP8 cache runs only through FLASHINFER, which takes neither attention sinks, MLA nor "
    "unusual head sizes. Those fall to a Triton backend, which refuses from 0.24 (MLA: 0.26), and crashed "
    "before. int8_per_token_head runs on Triton on every GPU.",
    "v1/attention/backends/triton_attn.py and mla/triton_mla.py, 0.35; vllm-project/vllm issue 26431, PR "
    "35720",
)
E5M2_CRASH = Rule(
    "vllm-e5m2-crashes",
    Severity.ERROR,
    "fp8_e5m2 is accepted, and then crashes",
    "vLLM quantizes queries to e4m3 only. TRITON_ATTN and FLASH_ATTN always quantize them, as does "
    "FLASHINFER on compute capability 10.x, and from 0.25 on 9.0. So e5m2 works only through FLASHINFER on "
    "7.5, 8.x and 12.x, and on 9.0 before 0.25.",
    "Runs of 0.26 on an H100 and an H200; model_executor/layers/attention/attention.py and "
    "v1/attention/backends/flashinfer.py, 0.13 to 0.35",
)
E5M2_CHECKPOINT = Rule(
    "vllm-e5m2-fp8-checkpoint",
    Severity.ERROR,
    "fp8_e5m2 cannot be used with this checkpoint",
    "Checkpoints whose format can carry cache scales are refused with an e5m2 cache: fp8, ModelOpt and "
    "Quark. So is compressed-tensors: before 0.24 every one, and since then those that declare a cache "
    "scheme.",
    "model_executor/layers/attention/attention.py, 0.13 to 0.35; vllm-project/vllm issues 8409 and 39137",
)
FP8_FLOAT16 = Rule(
    "vllm-fp8-float16-model",
    Severity.ERROR,
    "FlashAttention 3 cannot run an FP8 cache for a float16 model",
    "With FP8 input its kernel writes bfloat16 only, and vLLM hands it a buffer of the model's type. The "
    "server crashes after sizing the cache. This is Hopper's default backend, and most AWQ and GPTQ "
    "checkpoints are float16. By the source, `--dtype bfloat16` or `attention_backend: FLASHINFER` avoids "
    "it; neither was run.",
    "A run of 0.26 on an H200; model_executor/layers/attention/attention.py, unchanged from 0.13 to 0.35",
)
ON_ROCM = Rule(
    "vllm-rocm",
    Severity.INFO,
    "The rules for AMD GPUs were simulated, and not run",
    "The choice of backend agrees with vLLM's own selector on described GPUs. Memory besides weights and "
    "cache is NVIDIA's, with wider ranges, and `up` reports the true capacity.",
    "platforms/rocm.py and v1/worker/extensible_kv_cache.py in 0.35",
)
ROCM_LATE_STOP = Rule(
    "vllm-rocm-late-stop",
    Severity.ERROR,
    "The backend is chosen, and then refuses this GPU",
    "vLLM's selector does not know that the packed FP8 cache of sparse MLA needs gfx950.",
    "v1/attention/backends/mla/rocm_aiter_mla_sparse.py in 0.35",
)
FP8_IN_SOFTWARE = Rule(
    "vllm-fp8-in-software",
    Severity.WARNING,
    "This Radeon has no FP8 hardware",
    "On gfx11 an FP8 cache saves memory as elsewhere, but attention converts it as it reads. One report "
    "found decoding much slower for that, and another found no difference.",
    "vllm-project/vllm issue 56992",
)
DOUBTFUL_KERNEL = Rule(
    "vllm-kernel-doubtful",
    Severity.WARNING,
    "The combination passes vLLM's checks, and may not run",
    "No run shows that it works, and the source gives reason for doubt. A class such as 8bit passes over it.",
    "v1/attention/backends/, 0.13 to 0.35",
    unknown=True,
)
TYPE_NAME = Rule(
    "vllm-cache-type-name",
    Severity.ERROR,
    "This release does not take that name of a cache type",
    "vLLM's names differ by release: no backend took `bfloat16` before 0.15, and from 0.33 a 16-bit name "
    "must be the model's own type. `kv_cache.precision` is written in the spelling that the release takes.",
    "config/cache.py and config/vllm.py, 0.13 to 0.35; vllm-project/vllm issue 42587",
)
BFLOAT16_OLD_GPU = Rule(
    "vllm-bfloat16-needs-sm80",
    Severity.ERROR,
    "bfloat16 needs compute capability 8.0",
    "Left to itself, vLLM runs a bfloat16 model in float16 on older GPUs.",
    "platforms/cuda.py and v1/attention/backends/triton_attn.py, 0.35",
)
CHECKPOINT_FORCES = Rule(
    "vllm-checkpoint-forces-fp8",
    Severity.ERROR,
    "The checkpoint's cache type cannot be overruled",
    "These releases give a compressed-tensors checkpoint with a cache scheme an FP8 cache, whatever is "
    "asked.",
    "model_executor/layers/attention/attention.py, 0.15 to 0.21",
    history.CHECKPOINT_FORCES_FP8,
)
AUTO_IS_QUANTIZED = Rule(
    "vllm-checkpoint-cache-type",
    Severity.INFO,
    "The checkpoint declares a cache type",
    "With such a checkpoint vLLM's `auto` means that type. `16bit` is passed by name, so it stays 16 bits.",
    "utils/torch_utils.py, 0.14 to 0.35",
    history.CHECKPOINT_CACHE_TYPE,
)
PACKED_FP8 = Rule(
    "vllm-fp8-packed",
    Severity.INFO,
    "FP8 is stored as fp8_ds_mla",
    "This sparse backend keeps 656 bytes per token and layer, where plain FP8 takes 576. Memory is planned "
    "for it.",
    "model_executor/layers/attention/mla_attention.py, 0.35",
)
STORAGE_ONLY = Rule(
    "vllm-fp8-storage-only",
    Severity.INFO,
    "FP8 saves memory here, but no time",
    "The backend widens the cache to 16 bits as it reads it, so attention is computed as before.",
    "v1/attention/backends/flashinfer.py, 0.13 to 0.35",
)
BLOCK_REFUSED = Rule(
    "vllm-block-size",
    Severity.ERROR,
    "The block size is refused",
    "GPU backends take multiples of 16, some MLA backends of 32, 64 or 128, and the indexer of sparse MLA "
    "of 64. Before 0.18 the parser took only powers of two up to 256. From 0.29 the CPU takes multiples of "
    "32.",
    "v1/attention/backends/, 0.13 to 0.35; vllm-project/vllm issue 48286",
)
BLOCK_CHANGED = Rule(
    "vllm-block-size-changed",
    Severity.WARNING,
    "vLLM uses another block size",
    "It raises the block size until a block holds one layer's recurrent state, or a skipped layer's page. "
    "Before 0.18 MLA backends overwrote it. A prefix is reused only in whole blocks.",
    "platforms/interface.py, 0.35; platforms/cuda.py, 0.16; a run of 0.26 on an H100",
)
BLOCK_DEMOTES = Rule(
    "vllm-block-size-changes-backend",
    Severity.WARNING,
    "The block size rules out the preferred attention backend",
    "vLLM keeps a given block size, and falls to a slower backend that takes it.",
    "A run of 0.26 on an H100",
    history.BACKEND_CHOOSES_BLOCK,
)
CPU_CACHE = Rule(
    "vllm-cpu-cache",
    Severity.ERROR,
    "The CPU build cannot run this cache",
    "It has an FP8 cache from 0.21, on x86 with AVX-512 or AMX and for head sizes that divide by 32, and no "
    "other quantized type. It runs MLA from 0.28, and no sparse MLA.",
    "platforms/cpu.py and v1/attention/backends/cpu_attn.py, 0.13 to 0.35",
)
WRONG_BUILD = Rule(
    "vllm-wrong-build",
    Severity.ERROR,
    "The build is for other hardware",
    "vLLM's usual build stops without a GPU, and has no CPU kernels. Its CPU build is a separate package, "
    "which uses no GPU. Where the build is not known, `gpus: none` says that it is the CPU build.",
    "Runs of 0.35 and 0.32 on a host with no GPU",
)
GPU_TOO_OLD = Rule(
    "vllm-gpu-too-old",
    Severity.ERROR,
    "The build has no code for this GPU",
    "vLLM's kernels and Triton start at compute capability 7.0. From 0.20, its packages and images start at "
    "7.5, as does any build for CUDA 13. A build from source, with PyTorch for CUDA 12.6, can hold 7.0.",
    "The GPU code in the wheels of 0.13, 0.19, 0.20, 0.21, 0.26 and 0.35; vllm-project/vllm PR 39878",
)
UUID_REFUSED = Rule(
    "vllm-gpu-uuid",
    Severity.ERROR,
    "This release cannot be given a GPU by UUID",
    "It reads CUDA_VISIBLE_DEVICES as numbers. kvserve passes numbers where it can, but most MIG instances "
    "have none, nor has a card that follows one which this user may not open.",
    "platforms/interface.py, 0.13 to 0.24",
    history.REFUSES_UUID,
)
FLAG_ABSENT = Rule(
    "vllm-flag-absent",
    Severity.ERROR,
    "This release has no such flag",
    "vLLM exits on a flag that it does not know. For flags near the cache, the very release that added or "
    "removed them is known.",
    "engine/arg_utils.py, 0.13 to 0.35; unslothai/unsloth-zoo issue 1210",
)
CPU_BUILD_ASSUMED = Rule(
    "vllm-cpu-build-assumed",
    Severity.WARNING,
    "This needs vLLM's CPU build",
    "The profile asks for the CPU, and nothing tells whether the engine is the separate CPU build.",
    unknown=True,
)
NOT_COMPILED = Rule(
    "vllm-not-compiled",
    Severity.INFO,
    "On the CPU the model is not compiled",
    "A bare vLLM compiles the model with Inductor, which takes minutes at the start. kvserve passes "
    "--enforce-eager, so a server that runs for long may generate more slowly than it could.",
    "platforms/cpu.py, 0.35",
)
FRACTION_ABOVE_FREE = Rule(
    "vllm-fraction-above-free",
    Severity.ERROR,
    "The memory fraction is more than is free",
    "The fraction is a share of all memory, and vLLM stops unless that much is free, even with "
    "`kv_cache.size` on a GPU. From 0.34, and without a size, it is only a cap. On the CPU it is a share of "
    "the RAM.",
    "A run of 0.26 on an H100; v1/worker/utils.py and cpu_worker.py, 0.13 to 0.35",
)
OVERRUN = Rule(
    "vllm-memory-beyond-fraction",
    Severity.WARNING,
    "What vLLM takes beyond its fraction may not fit",
    "The CUDA context, and in some releases the sampler, the graphs and TRITON_MLA's workspace, come on top "
    "of the fraction. The workspace grows with `max_requests` and the context; it is an error where it "
    "surely does not fit.",
    "Runs of 0.26 on an H100; v1/attention/backends/mla/triton_mla.py, 0.25 to 0.35",
)
SIZE_ABOVE_FRACTION = Rule(
    "vllm-size-above-fraction",
    Severity.WARNING,
    "kv_cache.size overrules the memory fraction",
    "With a size, vLLM allocates it whatever the fraction says.",
    "v1/worker/gpu_worker.py, 0.13 to 0.35",
)
STATE_BLOCKS = Rule(
    "vllm-requests-above-state-blocks",
    Severity.ERROR,
    "More requests than blocks of recurrent state",
    "To capture CUDA graphs, a model with recurrent layers needs one block for each request that may run, "
    "and from 0.20 vLLM stops otherwise. Before that step it measures the graphs on a trial cache, which no "
    "fraction limits: a block for each request, or before 0.26 for each token of the largest graph. Where "
    "`max_requests` is not set, kvserve lowers vLLM's default and says so.",
    "config/compilation.py and v1/worker/, 0.18 to 0.35",
    history.TRIAL_CACHE,
)
HYBRID_PREFIX = Rule(
    "vllm-recurrent-prefix-caching",
    Severity.INFO,
    "Prefix caching costs memory with recurrent layers",
    "Each request holds further copies of the state. Before 0.28 Mamba layers kept one for every block. "
    "Before 0.15 vLLM switched prefix caching off for gated-delta layers.",
    "model_executor/models/config.py and v1/kv_cache_interface.py, 0.13 to 0.35",
)
BATCH_LIMITS = Rule(
    "vllm-batch-limits",
    Severity.ERROR,
    "vLLM refuses this chunk size",
    "A chunk must have a token for each running request, and with chunking off it must hold the whole "
    "context. From 0.15 to 0.32, prefix caching for recurrent layers needs chunking, and from 0.17 to 0.26 "
    "a chunk that holds a block. Where images attend in both directions, it must hold the largest media "
    "item. Left unset, kvserve raises it to those and says so.",
    "config/scheduler.py and model_executor/models/config.py, 0.13 to 0.35",
)
RECURRENT_OFFLOAD = Rule(
    "vllm-offload-drops-windows",
    Severity.WARNING,
    "Offloading switches the hybrid cache manager off",
    "Sliding layers then keep every token, which memory is planned for. A model with recurrent layers "
    "cannot start.",
    "config/vllm.py, 0.13 to 0.21",
    history.OFFLOAD_DROPS_WINDOWS,
)
IGNORED = Rule(
    "vllm-setting-ignored",
    Severity.WARNING,
    "A setting has no effect",
    "This release lacks the setting, or it does not apply to this model or cache type. vLLM itself would "
    "not say so.",
    "engine/arg_utils.py and model_executor/layers/attention/attention.py, 0.13 to 0.35",
)
UNSCALED = Rule(
    "vllm-fp8-unscaled",
    Severity.INFO,
    "The FP8 cache has no scales",
    "Without scales in the checkpoint vLLM uses 1.0, and clips what lies outside FP8's range. Most models "
    "bear that. Qwen2's keys do not, so there it is a warning. The per_token_head types compute their own "
    "scales.",
    "model_executor/layers/quantization/kv_cache.py, 0.35; QwenLM/Qwen3 issue 840",
)
CALCULATED_SCALES = Rule(
    "vllm-calculated-scales-recurrent",
    Severity.ERROR,
    "Calculated scales are wrong with recurrent layers",
    "They are taken from a first pass with uninitialised state, and the answers are garbage. From 0.19 vLLM "
    "switches the calculation off for such models.",
    "vllm-project/vllm PR 37565",
    history.CALCULATES_RECURRENT_SCALES,
)
VARIABLE = Rule(
    "vllm-variable",
    Severity.WARNING,
    "An environment variable is not used",
    "This release no longer reads it, or it would overrule the profile, so kvserve takes it out of the "
    "engine's environment. VLLM_ATTENTION_BACKEND was read up to 0.14.",
    "envs.py, 0.13 to 0.35; vllm-project/vllm issue 50292",
)
KEY_IN_ARGS = Rule(
    "vllm-key-in-args",
    Severity.WARNING,
    "The API key stands in the command",
    "Every user of the machine can read it there, and it overrules `server.api_key_env`.",
)
NO_STATS = Rule(
    "vllm-stats-off",
    Severity.WARNING,
    "vLLM's statistics are turned off",
    "`status` then shows no cache health, and the block size and prefix caching are unverified. Only "
    "answered requests show progress, so a server that answers none for five times "
    "`health.stall_timeout` is restarted, however busy it is.",
    "v1/engine/async_llm.py, 0.35",
)
NOT_COUNTED = Rule(
    "vllm-args-not-counted",
    Severity.WARNING,
    "A passed flag changes what the check rests on",
    "Cache connectors and some kinds of speculation change the memory, and a config file or an "
    "override can set anything. Flags that kvserve writes win over a config file.",
    unknown=True,
)
DATA_PARALLEL = Rule(
    "vllm-data-parallel-gpus",
    Severity.ERROR,
    "Data parallelism needs more GPUs",
    "Each copy takes tensor x pipeline GPUs, and keeps a cache of its own, so a request must still fit in "
    "one copy.",
    "config/parallel.py, 0.35",
)
TURBOQUANT_REFUSED = Rule(
    "vllm-turboquant",
    Severity.ERROR,
    "TurboQuant does not run for this model",
    "From 0.26 its backend refuses sliding-window layers, unless `kv_cache.skip_layers` leaves them out. "
    "0.20 refuses recurrent layers. In 0.25 and 0.26 it crashes in model runner V1, which runs hybrids and "
    "most MoEs.",
    "engine/arg_utils.py and v1/worker/gpu_model_runner.py, 0.20 to 0.35; vllm-project/vllm issue 50709",
)
SPECULATION_REFUSED = Rule(
    "vllm-speculation",
    Severity.ERROR,
    "vLLM cannot speculate this way",
    "MTP needs a model with MTP layers, and a draft model the same vocabulary and release 0.15. Before 0.17, "
    "Qwen3-Next is the only model with recurrent layers that speculates, and only without prefix caching.",
    "config/speculative.py and model_executor/layers/mamba/abstract.py, 0.13 to 0.35",
)
ADAPTERS_REFUSED = Rule(
    "vllm-adapters",
    Severity.ERROR,
    "vLLM refuses these LoRA settings",
    "Every slot has the rank of --max-lora-rank, which is one of a few sizes and at least each adapter's. "
    "Where the flag is left out, kvserve writes the smallest that is enough.",
    "config/lora.py and lora/peft_helper.py, 0.13 to 0.35",
)
SPLIT_REFUSED = Rule(
    "vllm-split",
    Severity.ERROR,
    "The model cannot be split this way",
    "Beside the heads, the vocabulary and each feed-forward must divide over the GPUs, in whole blocks for "
    "an FP8 checkpoint. Copies for data parallelism split the experts further. `parallel.context` shares a "
    "request among GPUs that would hold the same cache: any with MLA, and else those with the same K/V head.",
    "config/model.py, config/parallel.py and model_executor/layers/quantization/fp8.py, 0.13 to 0.35",
)
FEATURE_UNKNOWN = Rule(
    "vllm-feature-unknown",
    Severity.WARNING,
    "It is not known whether this runs",
    "A draft or adapters cannot be sized, or only some models and backends support the combination.",
    unknown=True,
)
VALUE_REFUSED = Rule(
    "vllm-flag-value",
    Severity.ERROR,
    "vLLM refuses a passed flag as it stands",
    "No release has that value, or the flag needs another flag or another kind of checkpoint.",
    "config/model.py and the parser of `vllm serve`, 0.13 to 0.35",
)
ROPE_BASE = Rule(
    "vllm-rope-base-unknown",
    Severity.WARNING,
    "RoPE scaling needs the model's config.json",
    "The override replaces the config's whole RoPE section, so kvserve repeats the base frequency in it. "
    "With only `model.shape` at hand it cannot, and vLLM fails or falls back to a default base.",
    "config/model.py, 0.35, run without a GPU",
    unknown=True,
)
