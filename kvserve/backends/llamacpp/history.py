"""What changed in llama.cpp, and when. Not every build was examined, so a change may be a little older."""

from kvserve.core.releases import Change, Release, release

OLDEST = release("b5649")
NEWEST = release("1.0.0")

# llama-server
CACHE_FOR_EACH_SLOT = Change("b6191", evidence="--kv-unified in --help of b6191; runs of b5649 and b7700")
CPU_EXPERT_FLAGS = Change("b6191", evidence="--help of b5649 and b6191")
FLASH_ATTENTION_MODES = Change("b6402", evidence="--help of b6191 and b6402")
SHIFT_IS_OPT_IN = Change("b6402", evidence="--help of b6191 and b6402")
GPU_BY_DEFAULT = Change("b6402", evidence="--help of b6191 and b6402")
FEW_SLOTS = Change(before="b6403", evidence="LLAMA_MAX_SEQ in src/llama-cparams.h; runs of b6402 and b6999")
CAPS_AT_TRAINED_LENGTH = Change("b6403", evidence="Runs of b6999 to b9222; ggml-org/llama.cpp issue 22140")
ONE_SLOT_MEANS_FOUR = Change("b6403", "b7700", evidence="Runs of b6999, b7423 and b7700")
FOUR_SLOTS_BY_DEFAULT = Change("b6999", evidence="tools/server/server.cpp in 1.0; runs of b6999 and 1.0")
PROMPT_CACHE_IN_RAM = Change("b6999", evidence="--help of b6402 and b6999")
MANY_CHECKPOINTS = Change("b6999", evidence="--help of b6191 (3 checkpoints), b6999 (8) and b8224 (32)")
FITS_BY_ITSELF = Change("b7423", evidence="--help of b6999 and b7423")
PREFIX_REUSE_SWITCH = Change("b7880", evidence="--help of b7700 and b7880")
QUIET_LOG = Change("b8647", evidence="Logs of b8646 and b9222")
CONFIG_FILES = Change("b9223", evidence="common/arg.cpp in 0.1; runs of b9222 and 1.0")
LIMIT_FOR_EACH_SLOT = Change("1.0.0", evidence="--help of b9222 and 1.0")
YARN_LIFTS_CAP = Change("1.0.0", evidence="ggml-org/llama.cpp pull request 28030")
PORT_9931 = Change("1.0.0", evidence="--help of b9222 and 1.0")

# Speculative decoding. The numbers of builds after b9222 are estimated from the dates of pull requests.
NGRAM_DRAFTS = Change("b8646", evidence="--help of b7700 and b8646")
OLD_DRAFT_FLAGS = Change(before="b9180", evidence="--help of b8646 and b9222")
DRAFT_TYPES = Change("b9180", evidence="ggml-org/llama.cpp pull request 22673; runs of b9222")
ONE_DRAFT_CONTEXT = Change("b9180", evidence="--ctx-size-draft in --help of b8646; runs of b9222")
SHORT_DRAFTS = Change("b9223", evidence="--help of b9222 (16 tokens) and 1.0 (3)")
MTP_HAS_OWN_TYPES = Change("b9320", evidence="Runs of b9222; common/speculative.cpp in 1.0")
EAGLE3 = Change("b9600", evidence="libllama of b9222 lacks it; ggml-org/llama.cpp issue 24758, on b9692")
SKIPS_IDLE_MTP = Change("b10215", evidence="Runs of b9222; ggml-org/llama.cpp pull request 26296")
MTP_FOR_MANY = Change("1.0.0", evidence="src/models/ in 1.0")

# The cache and the working memory
PADS_UNFUSED_VALUES = Change("b6191", evidence="src/llama-kv-cache.cpp")
PADS_WHOLE_CONTEXT = Change("b6999", evidence="src/llama-context.cpp")
OUTPUT_IS_FIRST_OFFLOADED = Change("b7700", evidence="src/llama-model.cpp")
MLA_STORES_ONLY_KEYS = Change("b7880", evidence="Runs of b7880 to b9222")
CHECKS_HEAD_SIZE = Change("b9222", evidence="Runs of b8646 and b9222")
TENSOR_SPLIT_IS_UNQUANTIZED = Change(before="b9455", evidence="ggml-org/llama.cpp pull request 23792")
INDEXER_CACHE = Change("b9223", evidence="GLM-5 in llama-fit-params of b9222, and in libllama 1.0")
MLA_NEEDS_ONE_TYPE = Change("0.1.0", evidence="src/llama-context.cpp in 0.1")
SERVER_RESERVES_LOGITS = Change(before="b9460", evidence="ggml-org/llama.cpp pull request 23861")
RESERVES_CONVERTED_CACHE = Change("b9490", evidence="ggml-cuda/fattn-common.cuh; pull request 23764")
FP8_CACHE = Change("1.0.0", evidence="The source of 0.5; --help of 1.0")
ROTATIONS_FOR_EACH_LAYER = Change("1.0.0", evidence="Rotation buffers in runs of 1.0")

# The flash-attention kernels of a default CUDA build. Between a lack and its remedy, nothing is known.
QUANTIZED_NEEDS_HEADS_OF_128 = Change(before="b6192", evidence="supports_op of ggml-cuda in August 2025")
QUANTIZED_TAKES_ANY_HEAD = Change("b7700", evidence="Runs of b7700 on an H100")
LACKS_BF16_KERNEL = Change(before="b7701", evidence="Runs of b7700 on an H100")
BF16_AND_F32_KERNELS = Change("b9222", evidence="ggml-cuda/fattn.cu in May 2026")
GROUPED_HEAD_KERNELS = Change("b9222", evidence="ggml-cuda/fattn.cu in May 2026")
ONLY_EQUAL_PAIRS = Change(before="0.4.0", evidence="ggml-org/llama.cpp issue 28455, on b10819")
ANY_PAIR = Change("0.5.0", evidence="ggml-cuda/fattn.cu in 0.5; ggml-org/llama.cpp pull request 28079")

# The same for Vulkan, Metal and SYCL
VULKAN_FEW_PAIRS = Change(before="b8647", evidence="Runs of b8224 and b8646 on Mesa's software driver")
VULKAN_MIXES_TYPES = Change("b9222", evidence="Runs of b9222 on Mesa's software driver")
VULKAN_LACKS_TWO_TYPES = Change(before="b9223", evidence="Runs of b8224 to b9222 with bf16 and iq4_nl")
OTHER_GPUS_EXAMINED = Change("1.0.0", evidence="supports_op of ggml-vulkan, ggml-metal and ggml-sycl in 1.0")

# Build numbers went on beside the dotted versions.
_DOTTED = {
    "0.4.0": Change("b10820", evidence="b10819 is the last build reported without pull request 28079"),
    "0.3.0": Change("b10791", evidence="ggml-org/llama.cpp issue 28455: b10791 calls itself 0.3.0"),
}


def comparable(named: Release) -> Release:
    """A late build as the dotted version whose rules apply to it."""
    dotted = (release(text) for text, builds in _DOTTED.items() if named.is_build and named in builds)
    return next(dotted, named)
