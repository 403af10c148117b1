"""Where SGLang's releases differ. Paths are 1.0's, under `sglang/srt/`; arg_groups/ was server_args.py."""

from kvserve.core.releases import Change, release

OLDEST, NEWEST = release("0.5.9"), release("1.0.1")

PLAIN_COUNTS_ONLY = Change(before="0.5.10", evidence="the parser of 0.5.9")
STOPS_ON_REMOVED_FLAGS = Change("1.0.0", evidence="the parser of 1.0.1")
STOPS_ON_REMOVED_VARIABLES = Change("1.0.0", evidence="environ.py")
LOGS_THE_KEY = Change(before="1.0.0", evidence="runs of 0.5.23 and 1.0.1")
OVERRIDE_DROPS_TEXT_CONFIG = Change(before="0.5.17", evidence="utils/hf_transformers/config.py")
FINDS_PACKAGED_NVCC = Change("1.0.0", evidence="../kernels/jit/utils/compile/toolchain.py")

READS_COMPRESSED_KV = Change("0.5.19", evidence="layers/quantization/compressed_tensors/")
NVFP4_BACKENDS_BY_HAND = Change(before="0.5.21", evidence="arg_groups/kv_cache_hook.py")
NATIVE_NVFP4 = Change("0.5.21", evidence="arg_groups/kv_cache_hook.py")
GATED_DELTA_TAKES_PAGES = Change("0.5.10", evidence="arg_groups/overrides.py")
TRTLLM_PAGES_OF_128 = Change("0.5.17", evidence="arg_groups/overrides.py")
FA4_PAGES_IN_BOTH_PHASES = Change("0.5.15", evidence="arg_groups/overrides.py")
SAVES_STATES_BY_DEFAULT = Change("0.5.14", evidence="arg_groups/mamba_hook.py")
NEMOTRON_NO_TRITON = Change(before="0.5.19", evidence="arg_groups/model_hook.py")
DEFAULT_FOLLOWS_HEAD_SIZE = Change("1.0.0", evidence="arg_groups/model_override_base.py")

SMALL_DECODE_GRAPHS = Change(before="1.0.0", evidence="arg_groups/memory_hook.py")
PREFILL_GRAPHS = Change("0.5.10", evidence="arg_groups/memory_hook.py")
PREFILL_GRAPHS_END_AT_CONTEXT = Change("0.5.14", "0.5.17", evidence="arg_groups/memory_hook.py")
RESERVES_FOR_UNUSED_GRAPHS = Change(before="0.5.16", evidence="arg_groups/memory_hook.py")
RESERVES_AFTER_BACKEND_CHOICE = Change("1.0.0", evidence="arg_groups/memory_hook.py")
REQUEST_CAP_LIMITS_GRAPHS = Change("0.5.22", evidence="arg_groups/memory_hook.py")
REQUEST_CAP_RAISES_GRAPHS = Change("1.0.0", evidence="arg_groups/memory_hook.py")
HONOURS_FRACTION_ON_AMD = Change("0.5.19", evidence="arg_groups/memory_hook.py")

SLIDING_POOL_FOR_ANY_FAMILY = Change("1.0.0", evidence="configs/model_config.py")
SLIDING_POOL_CAPS_REQUESTS = Change(before="0.5.11", evidence="managers/tp_worker.py")
SLIDING_POOL_FOLLOWS_CAP = Change("0.5.14", evidence="model_executor/pool_configurator.py")
INDEXER_IN_EVERY_LAYER = Change(before="0.5.18", evidence="model_executor/pool_configurator.py")
STOPS_ON_SMALL_OFFLOAD = Change(before="0.5.15", evidence="mem_cache/memory_pool_host.py of 0.5.9")
