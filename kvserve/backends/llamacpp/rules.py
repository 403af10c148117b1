"""What can be found about llama.cpp. Release ranges are llama.cpp's, also inside llama-cpp-python."""

from kvserve.backends.llamacpp import history
from kvserve.core.findings import Rule, Severity

VALUES_NEED_FLASH = Rule(
    "llamacpp-quantized-v-needs-flash-attention",
    Severity.ERROR,
    "A quantized V cache needs flash attention",
    "Without flash attention V is stored transposed, which blocks of 32 values do not allow. The server "
    "exits or crashes after loading the weights. Quantized keys alone work. Grok models never use it.",
    "src/llama-context.cpp in 1.0; runs of b5649, b9222 and 1.0",
)
HEAD_NOT_IN_BLOCKS = Rule(
    "llamacpp-head-size-not-in-blocks",
    Severity.ERROR,
    "The head size is no multiple of 32",
    "Quantized types store blocks of 32 values. With flash attention, builds from b9222 on refuse a head "
    "that does not fill whole blocks; every build aborts where all heads of a layer together do not.",
    "src/llama-context.cpp in 1.0; runs of b8646, b9222 and 1.0",
)
HEAD_MISREAD = Rule(
    "llamacpp-head-size-misread",
    Severity.WARNING,
    "The server starts, but reads the cache wrongly",
    "The head size is no multiple of 32, and this build or setting skips the check. Heads then start in the "
    "middle of a block, so the server answers with noise.",
    "A run of b9222 with random weights, heads of 80 and q8_0 keys: its logits were not numbers",
    unknown=True,
)
MLA_MIXED = Rule(
    "llamacpp-mla-mixed-types",
    Severity.ERROR,
    "An MLA model has one cache type",
    "Its values are read out of its keys. Builds from July 2026 on refuse two types; earlier ones start.",
    "src/llama-context.cpp in 0.1 and 1.0; ggml-org/llama.cpp pull request 25871",
    history.MLA_NEEDS_ONE_TYPE,
)
MLA_VALUE_TYPE_IDLE = Rule(
    "llamacpp-mla-value-type-ignored",
    Severity.WARNING,
    "An MLA model ignores the type of V",
    "Its values are read out of its keys, so only the type of K counts. Builds from July 2026 on refuse to "
    "start with two types.",
    "Runs of b7880 to b9222; ggml-org/llama.cpp pull request 25871",
    history.MLA_STORES_ONLY_KEYS,
)
MLA_FP8 = Rule(
    "llamacpp-mla-fp8",
    Severity.ERROR,
    "No FP8 cache for MLA models",
    "They read the cache directly, without the step that applies FP8 scales. q8_0 is about as small.",
    "src/llama-context.cpp in 1.0; a run of 1.0",
    history.FP8_CACHE,
)
FP8_SCALES = Rule(
    "llamacpp-fp8-scales",
    Severity.WARNING,
    "FP8 scales come from the GGUF, or are 1.0",
    "Few GGUF files carry cache scales, and without them large values clip. q8_0 scales each block of 32 "
    "values as it is written, and is 6% larger.",
    "k_cache_s and v_cache_s in src/llama-kv-cache.cpp in 1.0",
    history.FP8_CACHE,
)
ATTENTION_ON_CPU = Rule(
    "llamacpp-attention-on-cpu",
    Severity.ERROR,
    "Attention would run on the CPU",
    "The build has no flash-attention kernel for this cache type or head size. The log still says that "
    "every layer is offloaded, and prompts are up to 70 times slower. Default CUDA and ROCm builds from "
    "before September 2026 have kernels only for K and V of one type, among f16, q8_0 and q4_0; "
    "GGML_CUDA_FA_ALL_QUANTS=ON added the rest. Metal needs K and V of one type. Only recent Vulkan builds "
    "have one for iq4_nl. With an unquantized cache this is a warning.",
    "Each backend's supports_op in 1.0; runs of b7700 and 1.0 on an H100, and of b8224 to b9222 on Vulkan",
)
TYPE_UNWRITABLE = Rule(
    "llamacpp-type-unwritable",
    Severity.ERROR,
    "The GPU cannot store this cache type",
    "Metal, Vulkan and SYCL cannot write FP8, so the engine aborts. q8_0 is about as small.",
    "supports_op of ggml-metal, ggml-vulkan and ggml-sycl in 1.0",
    history.FP8_CACHE,
)
OVERHEADS_UNMEASURED = Rule(
    "llamacpp-overheads-unmeasured",
    Severity.INFO,
    "Working memory is a wide range on this GPU",
    "Weights and cache have the same size everywhere. The driver's share and the compute buffers were "
    "measured only with CUDA. A Vulkan driver may spill into host RAM in place of failing, and Metal fails "
    "only at the first token, which `up` asks for.",
)
KERNEL_UNKNOWN = Rule(
    "llamacpp-kernel-unknown",
    Severity.WARNING,
    "The GPU may have no kernel for this cache",
    "No examined build tells whether this one keeps these types on this GPU. Where it does not, attention "
    "runs on the CPU. `up` looks for that in the engine's log.",
    "ggml-org/llama.cpp pull request 28079 (CUDA) and issue 8918 (Metal)",
    unknown=True,
)
CONVERTED_EACH_STEP = Rule(
    "llamacpp-cache-converted",
    Severity.INFO,
    "The cache is converted to f16 at every step",
    "The build has no decode kernel for this pair. It stays on the GPU, and decoding was 14% slower than "
    "with q8_0 for both. GGML_CUDA_FA_QUANTS names the pairs that a build compiles.",
    "ggml-cuda/fattn.cu in 1.0; runs of 1.0 on an H100",
    history.ANY_PAIR,
)
FLASH_ATTENTION_OFF = Rule(
    "llamacpp-flash-attention-off",
    Severity.WARNING,
    "Flash attention is not used",
    "The model, the cache type or the GPU rules it out. The scores of a whole chunk are then held in "
    "memory, which takes 2 GiB for an 8B model at 32k, and is planned for.",
    "src/llama-context.cpp in 1.0; a run of 1.0 on an H100",
)
CPU_BUILD = Rule(
    "llamacpp-cpu-only-build",
    Severity.WARNING,
    "The build cannot use the GPU",
    "It has no GPU library, or that library finds no device. It takes the GPU flags without a word and runs "
    "on the CPU, so the memory is planned for host RAM.",
    "Runs of llama-server b9222 and llama-cpp-python 0.3.38",
)
GPUS_NOT_PINNED = Rule(
    "llamacpp-gpus-not-pinned",
    Severity.WARNING,
    "This build chooses its GPUs by itself",
    "A Vulkan build numbers the GPUs in its own way, which only an installed llama-server tells.",
    "ggml-vulkan/ggml-vulkan.cpp in 1.0",
    unknown=True,
)
ARCHITECTURE_ABSENT = Rule(
    "llamacpp-architecture-unknown",
    Severity.ERROR,
    "The build is older than the model",
    "The name of the GGUF's architecture is not in the build's library, so the model will not load.",
    "Runs of b5649 and b7423 with a qwen35 file",
)
PARTIAL_OFFLOAD = Rule(
    "llamacpp-partial-offload",
    Severity.WARNING,
    "Part of the model stays on the CPU",
    "A layer's cache stays with the layer. With 54 of 65 layers on the GPU, a 32B model decoded 13 tokens "
    "a second, against 56 with all of them. `gpu_layers` counts the output matrix as one layer.",
    "Runs of 1.0 on an H100",
)
SPLIT_BY_LAYER = Rule(
    "llamacpp-split-by-layer",
    Severity.WARNING,
    "The model is split by layer, over every listed GPU",
    "That is a pipeline with one stage for each GPU, in proportion to free memory. llama.cpp's own tensor "
    "split is experimental and lacks many architectures, so it is used only if `args` ask for it.",
    "src/llama-model.cpp and src/llama-arch.cpp in 1.0",
)
TENSOR_SPLIT = Rule(
    "llamacpp-tensor-split",
    Severity.ERROR,
    "The tensor split rules this model or cache out",
    "`--split-mode tensor` needs flash attention, and before June 2026 an unquantized cache. Most MLA and "
    "Mamba models cannot be split so.",
    "src/llama-context.cpp and src/llama-arch.cpp in 1.0; ggml-org/llama.cpp pull request 23792",
)
NEEDS_NEWER = Rule(
    "llamacpp-setting-needs-newer-build",
    Severity.WARNING,
    "This build has no flag for a setting",
    "The setting is left out. That is an error for `prefix_caching: false`, which clients rely on, and for "
    "a method of speculation.",
    "--help of b5649 to 1.0",
)
VALUE_REFUSED = Rule(
    "llamacpp-value-refused",
    Severity.ERROR,
    "The server would refuse a passed flag",
    "It exits at once where a value is no number, is none of its choices, or names a device that it does not "
    "have. Its --help still lists some flags that it has removed.",
    "common/arg.cpp in 1.0; runs of b9222",
)
COMPANION_UNUSABLE = Rule(
    "llamacpp-companion-unusable",
    Severity.ERROR,
    "The draft, projector or adapter does not suit the model",
    "An adapter needs the model's architecture, and a projector or an EAGLE-3 draft its own. Multi-token "
    "prediction needs a GGUF that kept those layers, of an architecture for which llama.cpp runs them.",
    "src/llama-adapter.cpp and common/speculative.cpp in 1.0; runs of b9222",
)
MTP_UNCONFIRMED = Rule(
    "llamacpp-mtp-unconfirmed",
    Severity.WARNING,
    "This build may lack multi-token prediction for the model",
    "It came for Qwen3.5 in May 2026, and for other architectures one at a time until 1.0.",
    "ggml-org/llama.cpp pull requests 22673 and 24868; src/models/ in 1.0",
    unknown=True,
)
DRAFT_VOCABULARY = Rule(
    "llamacpp-draft-vocabulary",
    Severity.WARNING,
    "The draft has another vocabulary",
    "The sizes may differ by 128 tokens at most. Else the draft takes memory, and its guesses are of no use.",
    "common_speculative_are_compatible in 1.0",
    unknown=True,
)
NO_PROJECTOR = Rule(
    "llamacpp-no-projector",
    Severity.ERROR,
    "Image input needs a projector",
    "llama.cpp keeps a model's image encoder in a second GGUF. It is found unasked only on the hub.",
    "common/arg.cpp in 1.0",
)
ADAPTERS_APPLY = Rule(
    "llamacpp-adapters-apply",
    Severity.INFO,
    "Adapters apply to every request",
    "llama.cpp does not serve an adapter under a name. In llama-server, a request's `lora` field scales "
    "each by its position, and --lora-init-without-apply in `args` leaves them off until then.",
    "tools/server/README.md in 1.0",
)
TOO_MANY_SLOTS = Rule(
    "llamacpp-too-many-slots",
    Severity.ERROR,
    "More slots than llama.cpp has",
    "Each running request takes a slot. There are at most 256, and 64 up to b6402.",
    "LLAMA_MAX_SEQ in src/llama-cparams.h; runs of b6402 and b6999",
)
SHARED_POOL = Rule(
    "llamacpp-shared-pool",
    Severity.WARNING,
    "The slots share one pool, which can overfill",
    "The pool holds `concurrency` full requests, and more may run. llama.cpp does not queue or preempt "
    "them: once the pool is full, every running request fails with HTTP 500.",
    "Runs of b9222 and 1.0",
)
ONE_SLOT = Rule(
    "llamacpp-one-slot",
    Severity.INFO,
    "A second request waits for the first",
    "A bare llama-server runs 4 requests in one context, and fails them all once they overfill it. kvserve "
    "gives each running request a whole context. Prefixes are reused about as well either way, from "
    "`kv_cache.offload`. Set `concurrency` for more slots, or `max_requests: 4` for the bare server's.",
    "tools/server/server.cpp in 1.0; runs of b9222 and 1.0",
    history.FOUR_SLOTS_BY_DEFAULT,
)
NO_LOGPROBS = Rule(
    "llamacpp-logprobs-off",
    Severity.INFO,
    "llama-cpp-python gives no logprobs",
    "By default it keeps the logits of the whole context, which take 18.5 GiB of RAM for a Qwen model at "
    "32k. kvserve turns that off, and a request for logprobs then gets HTTP 500.",
    "llama_cpp/llama.py in 0.3.38; a run of 0.3.38",
)
CONTEXT_ROUNDED = Rule(
    "llamacpp-context-rounded",
    Severity.INFO,
    "The context is rounded up",
    "llama.cpp pads its cache to 256 cells, so a request may be a little longer than asked.",
    "src/llama-context.cpp in 1.0",
)
CONTEXT_CAPPED = Rule(
    "llamacpp-context-capped",
    Severity.ERROR,
    "The server would cap the context at the trained length",
    "From b6999 on, llama-server caps each slot at the trained length despite RoPE scaling; 1.0 makes an "
    "exception for YaRN. kvserve lifts the cap with --override-kv, for which it needs the architecture.",
    "Runs of b6999 to b9222; ggml-org/llama.cpp issue 22140 and pull request 28030",
    history.CAPS_AT_TRAINED_LENGTH,
)
CANNOT_SHIFT = Rule(
    "llamacpp-cannot-shift",
    Severity.ERROR,
    "This cache cannot be shifted",
    "The server turns context shift and --cache-reuse off, with one line in its log, for a trimmed "
    "sliding-window cache, for multimodal RoPE, as in Qwen3.5 and Qwen-VL, and with a projector. For "
    "--cache-reuse this is a warning.",
    "get_can_shift in src/llama-kv-cache*.cpp in 1.0; runs of b9222 and 1.0",
)
STATE_NOT_SHIFTED = Rule(
    "llamacpp-state-not-shifted",
    Severity.WARNING,
    "Recurrent layers cannot drop tokens",
    "The server accepts context shift for this model, but its state keeps what the attention layers drop.",
    "src/llama-memory-hybrid.cpp in 1.0",
    unknown=True,
)
PREFIX_REUSE_LIMITED = Rule(
    "llamacpp-prefix-reuse-limited",
    Severity.INFO,
    "A prefix is reused only where the state was kept",
    "A trimmed window or a recurrent state cannot be rewound, so a prompt that leaves the previous one early "
    "is processed again from a checkpoint, or from its start. Checkpoints take host RAM: up to 32 for each "
    "slot, of 150 MiB for Qwen3.5-27B. Before b6999 they are few or absent, and this is a warning.",
    "Runs of b5649, b9222 and 1.0; ggml-org/llama.cpp issue 14157",
)
WINDOW_ALWAYS_FULL = Rule(
    "llamacpp-window-always-full",
    Severity.WARNING,
    "Sliding-window layers are kept at full length",
    "llama-cpp-python's server has no flag to trim them, so the cache is larger than llama-server's.",
    "llama_cpp/server/model.py in 0.3.38; a run of 0.3.38",
)
SETTING_IDLE = Rule(
    "llamacpp-setting-has-no-effect",
    Severity.WARNING,
    "A setting changes nothing here",
    "The engine takes it, but this model or another setting leaves it nothing to do.",
)
CHUNK_CHANGED = Rule(
    "llamacpp-chunk-size",
    Severity.WARNING,
    "Prompts are processed in other chunks than asked",
    "llama.cpp always works in chunks, and reserves memory in proportion to their size. A chunk is at most "
    "the logical batch.",
    "src/llama-context.cpp in 1.0",
)
CACHE_BY_CONTEXT = Rule(
    "llamacpp-cache-size-is-a-limit",
    Severity.INFO,
    "kv_cache.size is only a limit",
    "llama.cpp allocates context x concurrency and no more. `context: max` grows the cache up to the size.",
)
FRACTION_IS_BUDGET = Rule(
    "llamacpp-fraction-is-a-budget",
    Severity.INFO,
    "memory_fraction is the budget of the check",
    "llama.cpp has no such flag. It allocates what the context needs, and the check holds that to the share.",
)
WEIGHTS_NOT_PINNED = Rule(
    "llamacpp-download-differs",
    Severity.WARNING,
    "The engine's own download is not the one that was checked",
    "Neither server can ask for a revision, and llama-cpp-python fetches only one file of a split model. "
    "`up` downloads the right files itself; a rendered command leaves that to the engine.",
    "common/arg.cpp in 1.0; Llama.from_pretrained in llama-cpp-python 0.3.38",
)
MEMORY_UNCOUNTED = Rule(
    "llamacpp-memory-uncounted",
    Severity.WARNING,
    "Something changes the memory by an unknown amount",
    "A draft, projector or adapter that could not be read adds to it. Tensors on other hosts take from it.",
    unknown=True,
)
SETTINGS_IGNORED = Rule(
    "llamacpp-outside-settings-ignored",
    Severity.INFO,
    "Variables or a config file are kept from the engine",
    "The engine would take settings from them that the check has not seen. What the server needs belongs "
    "in the profile's `args` or `env`. For an API key this is a warning, since the server then takes anyone.",
    "common/arg.cpp in 1.0; llama_cpp/server/__main__.py in 0.3.38; runs of both",
)
SETTINGS_UNCHECKED = Rule(
    "llamacpp-outside-settings-unchecked",
    Severity.WARNING,
    "The engine gets settings that the check does not cover",
    "/etc/llama.cpp/config.ini cannot be turned off, and the profile's `env` is passed as it is. A flag "
    "that kvserve writes wins over both; any other setting there takes effect.",
    "common/arg.cpp in 0.1 and 1.0",
    unknown=True,
)
FLAGS_OVERRIDDEN = Rule(
    "llamacpp-flags-overridden",
    Severity.ERROR,
    "A variable or file would replace the profile's settings",
    "In llama-cpp-python, HOST and PORT beat the flags, and a config file replaces all of them.",
    "llama_cpp/server/__main__.py in 0.3.38; runs of 0.3.38",
)
NOT_PERSISTED = Rule(
    "llamacpp-not-persisted",
    Severity.WARNING,
    "The cache cannot be kept across restarts",
    "`kv_cache.persist` works through llama-server's slot files. Where they would be of no use, or could "
    "give wrong answers, the server starts with an empty cache.",
    "tools/server/server-context.cpp in 1.0; runs of b9222",
)
