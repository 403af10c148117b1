"""What a check can find about SGLang. Paths in the evidence are under `sglang/srt/`."""

from kvserve.backends.sglang import history
from kvserve.core.findings import Finding, Rule, Severity

GPU_TOO_OLD = Rule(
    "sglang-gpu-too-old",
    Severity.ERROR,
    "SGLang needs compute capability 7.5",
    "It stops when it loads the model. llama.cpp still runs on older cards.",
    "SGLang 1.0.1 model_executor/model_runner_components/load_model_utils.py",
)
TURING = Rule(
    "sglang-turing-kernels",
    Severity.WARNING,
    "SGLang's packages may lack kernels for this GPU",
    "Compute capability 7.5 passes SGLang's own check, but users report `no kernel image` after the "
    "weights have loaded. Only a launch can tell.",
    "sgl-project/sglang issues 24224 and 24302",
    unknown=True,
)
BACKEND_ABSENT = Rule(
    "sglang-backend-absent",
    Severity.ERROR,
    "This release has no such attention backend",
    "SGLang's names differ from vLLM's (fa3, not FLASH_ATTN), and they come and go between releases.",
    "The parsers of SGLang 0.5.9, 0.5.16, 0.5.23 and 1.0.1",
)
BACKEND_GPU = Rule(
    "sglang-backend-gpu",
    Severity.ERROR,
    "The attention backend does not run on this hardware",
    "Most backends are built for some GPU generations only. A consumer Blackwell card is 12.0 and no "
    "10.0. SGLang finds out about fa3 only after it has loaded the weights.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/attention_hook.py and layers/attention/attention_registry.py",
)
BACKEND_MODEL = Rule(
    "sglang-backend-model",
    Severity.ERROR,
    "The attention backend does not run this model",
    "MLA, attention sinks, Llama 4, Gemma 4, OLMo and gated-delta layers each have their own list.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/model_hook.py and layers/attention/attention_registry.py",
)
BACKEND_TYPE = Rule(
    "sglang-backend-cache-type",
    Severity.ERROR,
    "The attention backend cannot read this cache type",
    "SGLang picks its backend mostly without regard to the cache type, so fp4_mx_block16 fails with the "
    "default backend on every GPU but 10.0.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/kv_cache_hook.py and arg_groups/overrides.py",
)
TRITON_E4M3 = Rule(
    "sglang-triton-e4m3",
    Severity.ERROR,
    "Triton has no fp8_e4m3 below compute capability 8.9",
    "SGLang does not check this, and the kernel fails to compile after the weights have loaded. Triton is "
    "the default backend of MLA, gpt-oss and Gemma 4 on these cards. fp8_e5m2 compiles.",
    "sgl-project/sglang issue 38291; vllm-project/vllm issue 26431",
)
TYPE_GPU = Rule(
    "sglang-cache-type-gpu",
    Severity.ERROR,
    "The cache type does not run on this hardware",
    "nvfp4 and mxfp8 need Blackwell, every FP4 type needs CUDA, and int8 needs an Ascend NPU.",
    "SGLang 0.5.16 to 1.0.1 arg_groups/kv_cache_hook.py",
)
TYPE_MODEL = Rule(
    "sglang-cache-type-model",
    Severity.ERROR,
    "The cache type does not run with this model",
    "Sparse MLA takes only bf16 and fp8_e4m3, and fp4_e4m3_block16 is for one architecture.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/overrides.py and arg_groups/kv_cache_hook.py",
)
TYPE_SPELLING = Rule(
    "sglang-cache-type-spelling",
    Severity.ERROR,
    "This release does not take the passed cache type",
    "A flag in `args` is passed unchanged. `fp8` and `float16` are vLLM's words, the FP4 names changed in "
    "0.5.16, and trtllm_mla takes `bf16` but not `bfloat16`.",
    "The parsers of SGLang 0.5.9, 0.5.16, 0.5.23 and 1.0.1; arg_groups/overrides.py",
)
KERNEL_UNKNOWN = Rule(
    "sglang-kernel-unknown",
    Severity.WARNING,
    "SGLang may have no kernel for this",
    "SGLang has no check against this combination, but nothing in its source shows a kernel for it. A "
    "failure would come after the weights have loaded.",
    "SGLang 1.0.1 layers/attention/",
    unknown=True,
)
FA3_FP8_QUALITY = Rule(
    "sglang-fa3-fp8-quality",
    Severity.WARNING,
    "fa3 with an unscaled FP8 cache can give nonsense",
    "fa3 casts the queries to FP8 as well. Some models start cleanly and then repeat one word. Many are "
    "fine; `kvserve compare` measures yours.",
    "sgl-project/sglang issues 20820 and 5700; layers/attention/flashattention_backend.py",
)
SPARSE_FP8_QUALITY = Rule(
    "sglang-sparse-fp8-quality",
    Severity.WARNING,
    "An FP8 cache can cost a sparse-MLA model much accuracy",
    "One report lost 15 to 19 points on two benchmarks, and none with bf16. Its cause was not isolated.",
    "sgl-project/sglang issue 22671",
)
BACKEND_REPLACED = Rule(
    "sglang-backend-replaced",
    Severity.WARNING,
    "fp8_e5m2 turns fa3 into triton",
    "fa3 reads only fp8_e4m3. SGLang takes the slower backend, and says so in one line of its log.",
    "A run of SGLang 0.5.16 on an H100; arg_groups/overrides.py",
)
TYPE_REPLACED = Rule(
    "sglang-cache-type-replaced",
    Severity.WARNING,
    "On AMD GPUs fp8_e5m2 means fp8_e4m3",
    "SGLang takes the GPU's own FP8 type for both words, and does not say so.",
    "SGLang 1.0.1 mem_cache/kv_cache_dtype.py",
)
ON_ROCM = Rule(
    "sglang-rocm",
    Severity.INFO,
    "What differs on an AMD GPU",
    "The rules were read in SGLang's source, and nothing was run. aiter keeps a workspace that grows with "
    "the context and the running requests, and `max_requests` makes it smaller.",
    "SGLang 1.0.1 arg_groups/memory_hook.py and layers/attention/aiter_backend.py",
)
FLASH_ATTENTION = Rule(
    "sglang-flash-attention",
    Severity.WARNING,
    "flash_attention is not honoured",
    "SGLang has no such switch. `off` stands for the torch_native backend, which only plain attention can "
    "use, and every other backend is fused.",
)
PAGE_OVERRIDDEN = Rule(
    "sglang-page-size-overridden",
    Severity.WARNING,
    "SGLang replaces the block size",
    "Some backends and models work with certain page sizes only, and SGLang then takes one of those.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/overrides.py",
)
PAGE_REFUSED = Rule(
    "sglang-page-size",
    Severity.ERROR,
    "SGLang refuses the block size",
    "A prefill chunk must be whole pages. With recurrent layers and prefix caching, the page must divide "
    "the 256 tokens between saved states; before 0.5.14 it must be 1.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/validation_hook.py and arg_groups/mamba_hook.py",
)
PREFIX_CACHE_OFF = Rule(
    "sglang-prefix-cache-off",
    Severity.WARNING,
    "SGLang turns prefix caching off",
    "It does so for deterministic inference on flashinfer, and for recurrent layers: before 0.5.14 on "
    "trtllm_mha, and before 0.5.10 with speculation.",
    "SGLang 1.0.1 arg_groups/attention_hook.py; 0.5.9 server_args.py",
)
OFFLOAD_REFUSED = Rule(
    "sglang-offload",
    Severity.ERROR,
    "SGLang refuses the offload",
    "The host tier is part of the prefix cache, so it needs that. It cannot hold nvfp4 on 10.0.",
    "SGLang 1.0.1 arg_groups/kv_cache_hook.py",
)
OFFLOAD_SMALL = Rule(
    "sglang-offload-below-pool",
    Severity.WARNING,
    "The offload is smaller than the cache on the GPU",
    "The host tier keeps a copy of what the GPU holds, so a smaller one adds little. Before 0.5.15 SGLang "
    "stops on it, and this is an error.",
    "SGLang 0.5.9 mem_cache/memory_pool_host.py; 1.0.1 mem_cache/pool_host/base.py",
)
IGNORED = Rule(
    "sglang-setting-ignored",
    Severity.WARNING,
    "A setting has no effect here",
    "SGLang cannot calculate scales, reads a file of them only for fp8_e4m3, and offloads only from a GPU. "
    "A size in bytes needs the model's layers, since SGLang takes tokens. It loads no projector, and has "
    "a text-only mode from 1.0.",
)
SCALES_REFUSED = Rule(
    "sglang-scales-file",
    Severity.ERROR,
    "This model cannot load a file of scales",
    "Only a few dense architectures can, Llama and Qwen among them. The others stop after loading.",
    "SGLang 1.0.1 model_executor/model_runner_components/load_model_utils.py",
)
SCALES_DEFAULT = Rule(
    "sglang-scales-default",
    Severity.INFO,
    "The FP8 scales are 1.0",
    "The checkpoint declares no scales and no file gives them. Values beyond 448 are then cut off.",
    "SGLang 1.0.1 layers/quantization/kv_cache.py",
)
CONVERTED = Rule(
    "sglang-converted",
    Severity.INFO,
    "A setting is converted to SGLang's unit",
    "SGLang's fraction is a share of free memory for weights and cache alone, so the CUDA context, "
    "activations and graphs are taken off first. Its pool is in tokens, its offload in whole GB per GPU.",
    "Runs of SGLang 0.5.16 on an H100 and an H200",
)
FRACTION_UNCONVERTED = Rule(
    "sglang-fraction-unconverted",
    Severity.WARNING,
    "The memory fraction is passed as it is",
    "The conversion needs the size of the memory. SGLang takes activations and graphs on top of its flag.",
    unknown=True,
)
AUTOMATIC_FRACTION = Rule(
    "sglang-automatic-fraction",
    Severity.INFO,
    "SGLang's own memory fraction is the limit",
    "Unless it is told otherwise, SGLang keeps back far more than it was measured to use: 30% of a 24 GB "
    "card. `memory_fraction` gives the rest to the cache.",
    "SGLang 1.0.1 arg_groups/memory_hook.py; runs of 0.5.16 on an H100",
)
NO_HEADROOM = Rule(
    "sglang-no-headroom",
    Severity.WARNING,
    "Little memory is left beside weights and cache",
    "SGLang fills its fraction with weights and cache, and measures nothing. Graphs, activations and a "
    "table of 4 bytes x context x running requests come on top, and can run out of memory later.",
    "Runs of SGLang 0.5.16 on an H100 and an H200",
)
UNBALANCED = Rule(
    "sglang-memory-unbalanced",
    Severity.ERROR,
    "The GPUs' free memory differs by more than a tenth",
    "With tensor parallelism SGLang takes this for a stray process, and stops.",
    "SGLang 1.0.1 distributed/bootstrap.py",
)
HOST_RAM_FILLED = Rule(
    "sglang-fills-host-ram",
    Severity.WARNING,
    "The cache takes most of the host's RAM",
    "On a CPU the automatic fraction is a share of all free RAM, whatever limit a container has.",
    "A run of SGLang 1.0.1 on a CPU",
)
CPU_BUILD = Rule(
    "sglang-cpu-build",
    Severity.WARNING,
    "SGLang's usual build is not made for a CPU",
    "Its CPU engine is a build of its own, for Xeons with AMX, and SGLANG_USE_CPU_ENGINE turns it on. The "
    "usual build runs on a CPU only if it can import vllm._custom_ops.",
    "Runs of SGLang 0.5.23 and 1.0.1 on a CPU with AVX2",
    unknown=True,
)
FULL_WINDOW = Rule(
    "sglang-window-stored-in-full",
    Severity.INFO,
    "Sliding layers are stored at full length",
    "SGLang has a smaller pool for the sliding layers of some models only. Memory is planned accordingly.",
    "SGLang 0.5.9 to 1.0.1 configs/model_config.py",
)
ROPE_REFUSED = Rule(
    "sglang-rope-multimodal",
    Severity.ERROR,
    "This release cannot scale the RoPE of a multimodal model",
    "The override would replace the whole text part of the config.",
    "SGLang 0.5.16 utils/hf_transformers/config.py",
    history.OVERRIDE_DROPS_TEXT_CONFIG,
)
NAME_REFUSED = Rule(
    "sglang-served-name",
    Severity.ERROR,
    "The served name has a colon",
    "SGLang keeps the colon for `model:adapter`.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/validation_hook.py",
)
KEY_IN_LOG = Rule(
    "sglang-key-in-log",
    Severity.WARNING,
    "This release prints the API key",
    "It logs all of its arguments at start-up, also those from a file, and repeats them in /server_info.",
    "A run of SGLang 0.5.23",
    history.LOGS_THE_KEY,
)
KEY_REPLACED = Rule(
    "sglang-key-replaced",
    Severity.ERROR,
    "A passed --api-key replaces server.api_key_env",
    "The command line wins over the private file that holds the key, and every user can read it.",
    "SGLang 1.0.1 utils/server_args_config_parser.py",
)
NOT_MODELLED = Rule(
    "sglang-not-modelled",
    Severity.WARNING,
    "A passed flag or variable is beyond the check",
    "It changes the memory or the settings in a way that kvserve has no formula for. SGLang reads one "
    "`--config` file only, so one cannot stand beside `server.api_key_env`, which needs its own.",
    unknown=True,
)
FLAG_REMOVED = Rule(
    "sglang-flag-removed",
    Severity.ERROR,
    "This release has replaced the flag",
    "It still looks like the abbreviation of a longer flag, but SGLang 1.0 stops on it.",
    "The parser of SGLang 1.0.1",
    history.STOPS_ON_REMOVED_FLAGS,
)
COPIES_REFUSED = Rule(
    "sglang-copies",
    Severity.ERROR,
    "SGLang refuses these data-parallel copies",
    "Whole copies of the server run on one machine only, and not beside data-parallel attention.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/validation_hook.py and arg_groups/parallel_hook.py",
)
SPECULATION_REFUSED = Rule(
    "sglang-speculation",
    Severity.ERROR,
    "SGLang refuses this speculation",
    "It does not go with pipeline stages, and only MTP and EAGLE go with data-parallel attention. A tree of "
    "guesses needs blocks of one token on most backends.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/speculative_hook.py, lora_hook.py and validation_hook.py",
)
ADAPTERS_REFUSED = Rule(
    "sglang-adapters",
    Severity.ERROR,
    "SGLang refuses these LoRA settings",
    "It allocates its slots at the start, so it must know their rank, and no adapter may exceed that.",
    "SGLang 1.0.1 arg_groups/lora_hook.py and lora/lora_manager.py",
)
ADAPTER_NAMES = Rule(
    "sglang-adapter-names",
    Severity.INFO,
    "Clients name an adapter after the model",
    "A request gets an adapter only as MODEL:ADAPTER. With the adapter's name alone, which /v1/models lists, "
    "the base model answers, and there is no error.",
    "SGLang 0.5.9 to 1.0.1 entrypoints/openai/serving_base.py; a run of 1.0.1",
)
TOWER_REFUSED = Rule(
    "sglang-tower",
    Severity.ERROR,
    "SGLang cannot leave out this model's tower",
    "It can for a few architectures only. `model.vision: off` picks the flag that the model takes.",
    "SGLang 0.5.23 and 1.0.1 arg_groups/model_hook.py",
)
QUANTIZATION_REFUSED = Rule(
    "sglang-quantization",
    Severity.ERROR,
    "SGLang cannot quantize by this method",
    "AWQ and GPTQ are made from calibration data. SGLang only loads them, and stops without their config.",
    "SGLang 1.0.1 model_loader/weight_utils.py",
)
SPLIT_REFUSED = Rule(
    "sglang-split",
    Severity.ERROR,
    "SGLang refuses this split of the experts or the cache",
    "Each GPU gets equally many experts, and before 1.0 its slice of one must be whole FP8 blocks. "
    "`parallel.context` must divide the GPUs that share the attention.",
    "SGLang 0.5.9 to 1.0.1 arg_groups/parallel_hook.py and layers/quantization/fp8.py",
)
FEATURE_UNKNOWN = Rule(
    "sglang-feature-unknown",
    Severity.WARNING,
    "Only a launch can tell whether this feature runs",
    "A draft or an adapter could not be read, or SGLang has no check and its source shows no support.",
    unknown=True,
)
COUNT_SUFFIX = Rule(
    "sglang-count-suffix",
    Severity.ERROR,
    "This release takes plain numbers only",
    "Suffixes such as 32k and 32Ki came later.",
    "The parser of SGLang 0.5.9",
    history.PLAIN_COUNTS_ONLY,
)
VARIABLE_CLEARED = Rule(
    "sglang-variable-cleared",
    Severity.INFO,
    "An inherited variable is cleared",
    "It would change what was checked, or stop this release. Put it in the profile's `env` to keep it.",
    "SGLang 1.0.1 environ.py",
)
VARIABLE_REMOVED = Rule(
    "sglang-variable-removed",
    Severity.ERROR,
    "This release stops on the variable",
    "SGLang 1.0 refuses to start with a variable that it has removed.",
    "SGLang 1.0.1 environ.py",
    history.STOPS_ON_REMOVED_VARIABLES,
)


def setting(rule: Rule, message: str, key: str, value: object, fix: str) -> Finding:
    """A finding on a key, which another value of that key cures."""
    return rule.found(message, field=key, fix=fix, set={key: value})
