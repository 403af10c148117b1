"""Every key of a profile, with its default and its meaning."""

from typing import Literal

from kvserve.core import units
from kvserve.core.records import record
from kvserve.core.releases import Release
from kvserve.profile import values
from kvserve.profile.sections import REQUIRED, Section, key, keys_of

FORMAT_VERSION = 1
USUAL_PORT = 8000
ENGINE_KEYS = ("command", "release", "attention_backend", "args", "env")
"""Keys that stand only under `backends.NAME`."""


@record
class State(Section):
    kind: str = key(
        REQUIRED, values.choice("mamba", "gated-delta", "conv", "linear"), "The kind of recurrent layer."
    )
    conv_values: int = key(
        REQUIRED, values.whole(0), "The number of values in one request's convolution state."
    )
    ssm_values: int = key(REQUIRED, values.whole(0), "The number of values in one request's recurrent state.")
    ssm_dtype: str | None = key(None, values.DTYPE, "The recurrent state's type, if the model sets one.")


@record
class LayerShape(Section):
    attention_heads: int | None = key(None, values.COUNT, "Query heads.")
    kv_heads: int | None = key(None, values.COUNT, "Key/value heads. Default: attention_heads.")
    head_dim: int | None = key(None, values.COUNT, "Size of one head.")
    v_head_dim: int | None = key(None, values.COUNT, "Size of a value head, if it differs.")
    sliding_window: int | None = key(
        None, values.COUNT, "The attention window of a sliding layer, in tokens."
    )
    attention_chunk: int | None = key(None, values.COUNT, "Tokens in a chunk of local attention.")
    kv_lora_rank: int | None = key(None, values.COUNT, "Size of the MLA latent.")
    qk_rope_head_dim: int | None = key(None, values.whole(0), "Size of MLA's RoPE part. Default: 64.")
    sparse: bool = key(False, values.SWITCH, "Whether the layer uses sparse MLA.")
    index_head_dim: int | None = key(None, values.COUNT, "Head size of sparse MLA's indexer.")
    compression: int | None = key(
        None,
        values.COUNT,
        "Tokens in one entry of the compressed cache behind the window, as in DeepSeek-V4.",
    )
    sinks: bool = key(False, values.SWITCH, "Whether the layer has attention sinks, as in gpt-oss.")
    shares_kv: bool = key(False, values.SWITCH, "Whether the layer reuses an earlier layer's KV cache.")


@record
class LayerGroup(LayerShape):
    layers: tuple[int, ...] = key(REQUIRED, values.LAYER_NUMBERS, "Layer numbers: 3, 0-11 or 0-22/2.")
    attention: bool | None = key(
        None, values.SWITCH, "Whether these layers have attention. Default: true, unless they have a state."
    )
    state: State | None = key(None, State, "The recurrent state that these layers keep.")


@record
class Shape(LayerShape):
    layers: int = key(REQUIRED, values.LAYER_COUNT, "Number of layers.")
    max_context: int | None = key(None, values.COUNT, "The longest context that the model supports.")
    weights: int | None = key(None, values.SIZE, "Size of the weight files.")
    dtype: str = key("bf16", values.DTYPE, "The type that the model computes in.")
    family: str | None = key(None, values.TEXT, "`model_type` of config.json, such as llama.")
    hidden_size: int | None = key(None, values.COUNT, "The hidden size, for a better overhead estimate.")
    ffn_size: int | None = key(None, values.COUNT, "The feed-forward width that is active for one token.")
    vocab_size: int | None = key(None, values.COUNT, "The vocabulary size, for a better overhead estimate.")
    tied_embeddings: bool = key(
        False, values.SWITCH, "Whether the input and output embeddings are one matrix."
    )
    experts: int = key(0, values.whole(0), "Routed experts in a layer.")
    multimodal: bool = key(False, values.SWITCH, "Whether the model has an image or audio encoder.")
    quantization: str | None = key(None, values.TEXT, "`quant_method` of config.json.")
    weight_type: str | None = key(
        None, values.TEXT, "The type of quantized weights: fp8, nvfp4, mxfp4, int8 or int4."
    )
    checkpoint_kv: str | None = key(
        None, values.PRECISION, "The KV cache type that the checkpoint has scales for."
    )
    groups: tuple[LayerGroup, ...] = key(
        (), LayerGroup, "Groups of layers whose shape differs from the rest.", is_list=True
    )


@record
class RopeScaling(Section):
    type: str = key("yarn", values.choice("yarn", "linear"), "The RoPE scaling method: yarn or linear.")
    factor: float = key(REQUIRED, values.FACTOR, "The factor by which the model's context limit grows.")
    original_context: int | None = key(
        None, values.COUNT, "The context that the factor multiplies. Default: the model's limit."
    )


@record
class ModelFiles(Section):
    hf: str | None = key(None, values.TEXT, "A Hugging Face repository or a local folder.")
    gguf: str | None = key(
        None, values.TEXT, "A GGUF, as `repo:quant` or a file. llama.cpp uses it instead of `hf`."
    )
    revision: str = key("main", values.TEXT, "A branch, tag or commit of the repository.")
    shape: Shape | None = key(
        None, Shape, "The model's dimensions, used only if its metadata cannot be read."
    )


@record
class ModelOptions(ModelFiles):
    served_name: str | None = key(
        None, values.TEXT, "The model name that clients send. Default: the model's id."
    )
    rope_scaling: RopeScaling | None = key(
        None, RopeScaling, "RoPE scaling, which raises the model's context limit."
    )
    vision: str | None = key(
        None,
        values.choice("on", "off", off="off", otherwise=values.parse_text),
        "Image input: on, off, or a projector's GGUF. Default: on, if the model has it.",
    )
    adapters: dict[str, str] = key(
        {}, values.ADAPTERS, "LoRA adapters by name: each a folder, a repository or a GGUF."
    )


@record
class Speculation(Section):
    method: str | None = key(
        None,
        values.choice("mtp", "draft", "eagle3", "ngram"),
        "The method of speculative decoding: mtp, draft, eagle3 or ngram. Default: draft, if a "
        "model is named.",
    )
    model: ModelFiles | None = key(
        None, ModelFiles, "The draft model for draft and eagle3, written like `model`."
    )
    tokens: int | None = key(None, values.whole(1, 1024), "Draft tokens per step.")

    @property
    def chosen(self) -> str | None:
        """The method in use, or None for no speculation."""
        return self.method or ("draft" if self.model else None)


@record
class CacheOptions(Section):
    precision: str = key(
        "16bit",
        values.PRECISION,
        "The KV cache type: 16bit, 8bit, 4bit, auto, or an exact type such as fp8_e4m3 or q8_0.",
    )
    k: str | None = key(None, values.PRECISION, "The cache type for keys, if it differs from `precision`.")
    v: str | None = key(None, values.PRECISION, "The cache type for values, if it differs from `precision`.")
    prefix_caching: bool = key(True, values.SWITCH, "Reuse the cache of a shared prompt prefix.")
    size: int | Literal["needed"] | None = key(
        None,
        values.choice("needed", otherwise=values.above(0, units.parse_size, "8GiB")),
        "The KV cache size per GPU, such as 8GiB. `needed` is just enough for context x concurrency.",
    )
    block_size: int | Literal["auto"] = key(
        "auto", values.choice("auto", otherwise=units.parse_tokens), "Tokens in a KV cache block, or page."
    )
    skip_layers: tuple[int | str, ...] = key(
        (), values.SKIPPED_LAYERS, "Layers whose cache stays at 16 bits: layer numbers, or sliding_window."
    )
    scales: str = key(
        "checkpoint",
        values.choice("checkpoint", "calculate", otherwise=values.parse_text),
        "Where an FP8 cache gets its scales: checkpoint, calculate or a file.",
    )
    offload: int | Literal["auto"] = key(
        "auto",
        values.choice("auto", otherwise=units.parse_size),
        "Host RAM for offloaded prefixes. auto is the engine's default, capped by free RAM; 0 turns it off.",
    )
    persist: bool = key(
        False, values.SWITCH, "Save llama-server's KV cache to disk at a stop, and load it at the next start."
    )
    persist_size: int = key(16 * units.GIB, values.ROOM, "The disk space that `persist` may use.")
    full_window: bool = key(
        False, values.SWITCH, "Cache the whole context in sliding-window layers too, for prefix reuse."
    )
    overflow: str = key(
        "error",
        values.choice("error", "shift"),
        "What happens when the context is full: error, or shift, which drops the oldest tokens.",
    )
    keep_tokens: int = key(
        4, values.whole(0), "Tokens at the start of the prompt that a context shift keeps."
    )

    @property
    def given_offload(self) -> int:
        """The bytes that the profile insists on. `auto` takes only what is left over, so it needs none."""
        return 0 if self.offload == "auto" else self.offload


@record
class Parallel(Section):
    tensor: int = key(1, values.whole(1, 1024), "The tensor-parallel size: GPUs that share each layer.")
    pipeline: int = key(1, values.whole(1, 1024), "The number of pipeline-parallel stages.")
    nodes: int = key(1, values.whole(1, 1024), "Machines that the GPUs are spread over.")
    data: int = key(1, values.whole(1, 1024), "Data-parallel replicas, each on its own GPUs.")
    expert: bool = key(False, values.SWITCH, "Expert parallelism: each GPU holds whole experts.")
    context: int = key(
        1,
        values.whole(1, 1024),
        "Decode context parallelism: the tensor-parallel GPUs that split one request's KV cache.",
    )


@record
class Server(Section):
    host: str = key("127.0.0.1", values.HOST, "The address to listen on.")
    port: int | Literal["auto"] = key(
        USUAL_PORT,
        values.choice("auto", otherwise=values.whole(1, 65535).parse),
        "The port to listen on; with auto, `up` picks a free one.",
    )
    api_key_env: str | None = key(None, values.VARIABLE, "The environment variable that holds the API key.")

    @property
    def port_number(self) -> int:
        """`auto` stands for the usual port until a start has picked one."""
        return USUAL_PORT if self.port == "auto" else self.port


@record
class Health(Section):
    startup_timeout: float = key(
        1200.0, values.DURATION, "The time allowed for a start, not counting downloads."
    )
    interval: float = key(5.0, values.DURATION, "The time between health checks.")
    timeout: float = key(5.0, values.DURATION, "The time that one health check may take.")
    failures: int = key(3, values.COUNT, "Failed health checks in a row that cause a restart.")
    stall_timeout: float = key(
        120.0,
        values.DURATION,
        "How long requests may make no progress before the watchdog restarts the engine.",
    )
    stop_timeout: float = key(20.0, values.DURATION, "The time from SIGTERM to SIGKILL.")


@record
class Restart(Section):
    policy: str = key(
        "on-failure",
        values.choice("on-failure", "never", off="never"),
        "When to restart: on-failure or never.",
    )
    max_restarts: int = key(5, values.whole(0), "Restarts within the window before giving up.")
    window: float = key(600.0, values.DURATION, "The time over which restarts are counted.")


@record
class Options(Section):
    """A profile as one engine sees it: `extends`, its `backends` section and `--set` are applied."""

    version: int = key(FORMAT_VERSION, values.COUNT, "The version of the profile format.")
    name: str | None = key(
        None, values.NAME, "The server's name. Default: the file's name, without its extension."
    )
    backend: str = key("auto", values.BACKEND, "The engine: vllm, sglang, llamacpp, llamacpp-python or auto.")
    target: str | None = key(
        None,
        values.TEXT,
        "The GPUs that the profile is meant for, such as l40s. Used as `--gpu` on a machine with no GPU.",
    )
    accept: tuple[str, ...] = key((), values.CODES, "The codes of warnings that `--strict` lets pass.")
    model: ModelOptions = key(
        REQUIRED,
        ModelOptions,
        "A Hugging Face repository, a folder or a .gguf file, or a mapping of the model's keys.",
    )
    context: int | Literal["auto", "max", "model"] = key(
        "auto",
        values.choice("auto", "max", "model", otherwise=units.parse_tokens),
        "The context length of one request. max is the longest that fits, model is the model's "
        "limit, and auto is max capped at 32k.",
    )
    concurrency: int = key(1, values.COUNT, "Full-length requests that must fit in the KV cache at once.")
    max_requests: int | None = key(
        None, values.COUNT, "The most requests that may run at once, whatever their length."
    )
    memory_fraction: float | None = key(
        None,
        values.FRACTION,
        "The share of each GPU's memory for the whole server, as in vLLM's --gpu-memory-utilization.",
    )
    flash_attention: str = key(
        "auto", values.choice("auto", "on", "off", off="off"), "A fused attention kernel: auto, on or off."
    )
    chunked_prefill: int | Literal["auto", "off"] = key(
        "auto",
        values.choice("auto", "off", off="off", otherwise=units.parse_tokens),
        "Chunked prefill: auto, off, or tokens per chunk.",
    )
    kv_cache: CacheOptions = key(CacheOptions(), CacheOptions, "The KV cache.")
    gpus: tuple[int | str, ...] | None = key(
        None, values.GPUS, "The GPUs to use, by index or UUID among the visible ones. none runs on the CPU."
    )
    gpu_layers: int | Literal["all", "auto"] = key(
        "all",
        values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
        "Layers that llama.cpp puts on the GPU: a number, all, or auto for the most that fit.",
    )
    cpu_experts: int | Literal["all", "auto"] = key(
        0,
        values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
        "Layers whose experts stay in host RAM: a number, all, or auto for as few as are needed to fit.",
    )
    speculation: Speculation = key(Speculation(), Speculation, "Speculative decoding.")
    parallel: Parallel = key(Parallel(), Parallel, "How the model is spread over several GPUs.")
    server: Server = key(Server(), Server, "The server's address and API key.")
    health: Health = key(Health(), Health, "Health checks and timeouts.")
    restart: Restart = key(Restart(), Restart, "Restarts after a failure.")
    command: tuple[str, ...] = key(
        (),
        values.WORDS,
        "The command that starts the engine. Default: the first found on PATH, in this Python, or "
        "among those that kvserve installed.",
    )
    release: Release | None = key(
        None, values.RELEASE, "The engine release to use, such as 0.35.0 or b9222. `up` offers to install it."
    )
    attention_backend: str | None = key(None, values.TEXT, "Forces the engine's attention backend.")
    args: tuple[str, ...] = key((), values.WORDS, "Extra flags, passed to the engine unchanged.")
    env: dict[str, str] = key({}, values.ENVIRONMENT, "Environment variables for the engine.")

    @property
    def wanted_types(self) -> tuple[str, str]:
        """The K and V precision as the profile asks for them: classes, `auto` or exact types."""
        cache = self.kv_cache
        return cache.k or cache.precision, cache.v or cache.precision

    @property
    def companions(self) -> dict[str, ModelFiles]:
        """The models that are loaded beside the main one, by the key that names each."""
        named = {f"model.adapters.{name}": text for name, text in self.model.adapters.items()}
        if self.model.vision not in (None, "on", "off"):
            named["model.vision"] = self.model.vision or ""
        files = {
            name: ModelFiles(gguf=text) if values.looks_like_gguf(text) else ModelFiles(hf=text)
            for name, text in named.items()
        }
        return files | ({"speculation.model": self.speculation.model} if self.speculation.model else {})

    def sets(self, dotted: str) -> bool:
        """Whether the profile gives this dotted key a value, even one equal to the default."""
        section: object = self
        for part in dotted.split("."):
            if not isinstance(section, Section) or part not in section.given:
                return False
            section = getattr(section, part)
        return True

    def departs_from_default(self, dotted: str) -> bool:
        *parents, last = dotted.split(".")
        section: Section = self
        for part in parents:
            section = getattr(section, part)
        return bool(getattr(section, last) != keys_of(type(section))[last].default)
