"""What sets a model family apart, beyond its cache. The rows of `families.py` say which has which."""

from enum import Enum, auto


class Quirk(Enum):
    """A name that begins with an engine says how that engine treats the model."""

    # Attention and cache.
    SINKS = auto()
    TWO_HEAD_SIZES = auto()  # full layers may have larger heads than sliding ones
    NARROW_VALUES = auto()  # v_head_dim holds for ordinary attention
    INDEXED_BLOCKS = auto()  # an indexer picks blocks of ordinary keys and values
    TWO_ATTENTIONS_IN_A_LAYER = auto()
    IMAGES_ATTEND_BOTH_WAYS = auto()
    NEEDS_FP8_SCALES = auto()  # reported to return garbage from an FP8 cache without them
    LIMIT_INCLUDES_ROPE_SCALING = auto()

    # Weights, where config.json does not tell.
    WEIGHTS_NOT_ESTIMATED = auto()
    WEIGHTS_ROUGHLY_ESTIMATED = auto()
    TIED_EMBEDDINGS = auto()
    GATED_ATTENTION = auto()
    UNGATED_FFN = auto()  # two matrices, not three
    ONE_SHARED_EXPERT = auto()
    DENSE_BESIDE_EXPERTS = auto()
    LEARNED_POSITIONS = auto()
    NO_POSITIONS = auto()

    LLAMACPP_ASSUMES_SHARED_INDEXERS = auto()  # in a long-context file that does not list them
    LLAMACPP_CANNOT_SHIFT = auto()
    LLAMACPP_IGNORES_WINDOW = auto()  # which config.json names (src/models/phi3.cpp, starcoder2.cpp)
    LLAMACPP_MTP = auto()  # it runs the layers for multi-token prediction (src/models/ in 1.0)
    LLAMACPP_MTP_FIRST = auto()  # and has done so since it first had that method
    LLAMACPP_NO_FLASH_ATTENTION = auto()
    LLAMACPP_NO_TENSOR_SPLIT = auto()  # src/llama-arch.cpp
    LLAMACPP_ROLLS_BACK = auto()  # it keeps the recurrent state after each guessed token

    SGLANG_ALWAYS_WINDOW_POOL = auto()  # a pool for the sliding layers, in every release
    SGLANG_NO_WINDOW_POOL = auto()
    SGLANG_NO_WINDOW_POOL_ON_FA3 = auto()
    SGLANG_DRAFTS_A_TREE = auto()  # by default, where other families get one chain of guesses
    SGLANG_DROPS_TOWER = auto()
    SGLANG_ENCODER_IS_OPT_IN = auto()
    SGLANG_FEWER_RUNNING_REQUESTS = auto()
    SGLANG_IGNORES_CHECKPOINT_CACHE = auto()  # `auto` stays at 16 bits
    SGLANG_LOADS_SCALE_FILE = auto()
    SGLANG_NARROWS_TO_BF16 = auto()  # float32 weights, which otherwise become float16
    SGLANG_NEEDS_CHUNK_KERNEL = auto()  # only a few backends run its chunked attention
    SGLANG_NO_FLASHINFER = auto()
    SGLANG_PACKS_FP8_ON_SM120 = auto()  # its sparse latents keep their scales there
    SGLANG_PREFERS_TRTLLM_MLA = auto()
    SGLANG_TRITON_CAME_LATE = auto()  # until then refused, with FlashInfer as the default on Blackwell

    VLLM_COPIES_FEED_FORWARD = auto()  # its class in Transformers has no plan for tensor parallelism
    VLLM_DIFFUSES = auto()  # a block of tokens at once, which attend in both directions
    VLLM_EMBEDS_ON_EVERY_STAGE = auto()
    VLLM_EXPANDS_LATENTS = auto()  # and caches them as ordinary keys and values
    VLLM_FLOAT32_STATE = auto()
    VLLM_FP8_CACHE_ON_BLACKWELL = auto()
    VLLM_PREFERS_SPARSE_FLASHMLA = auto()  # the only sparse backend that applies its sinks
    VLLM_REFUSES_FLOAT16 = auto()
    # Model runner V2 became the default for a few families at a time.
    VLLM_V2_RUNNER_FIRST_WAVE = auto()
    VLLM_V2_RUNNER_SECOND_WAVE = auto()
    VLLM_V2_RUNNER_THIRD_WAVE = auto()
