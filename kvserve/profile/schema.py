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
    conv_values: int = key(REQUIRED, values.whole(0), "Values of convolution state, per request.")
    ssm_values: int = key(REQUIRED, values.whole(0), "Values of recurrent state, per request.")
    ssm_dtype: str | None = key(None, values.DTYPE, "Its type, if the model asks for one.")


@record
class LayerShape(Section):
    attention_heads: int | None = key(None, values.COUNT, "Query heads.")
    kv_heads: int | None = key(None, values.COUNT, "Key/value heads. Default: attention_heads.")
    head_dim: int | None = key(None, values.COUNT, "Size of one head.")
    v_head_dim: int | None = key(None, values.COUNT, "Size of a value head, if it differs.")
    sliding_window: int | None = key(None, values.COUNT, "Tokens that a sliding layer sees.")
    attention_chunk: int | None = key(None, values.COUNT, "Tokens in a chunk of local attention.")
    kv_lora_rank: int | None = key(None, values.COUNT, "Size of the MLA latent.")
    qk_rope_head_dim: int | None = key(None, values.whole(0), "Size of MLA's RoPE part. Default: 64.")
    sparse: bool = key(False, values.SWITCH, "Sparse MLA.")
    index_head_dim: int | None = key(None, values.COUNT, "Head size of sparse MLA's indexer.")
    compression: int | None = key(
        None,
        values.COUNT,
        "Tokens in one entry of the compressed cache behind the window, as in DeepSeek-V4.",
    )
    sinks: bool = key(False, values.SWITCH, "Attention sinks, as in gpt-oss.")
    shares_kv: bool = key(False, values.SWITCH, "Reads an earlier layer's cache, and keeps none.")


@record
class LayerGroup(LayerShape):
    layers: tuple[int, ...] = key(REQUIRED, values.LAYER_NUMBERS, "Layer numbers: 3, 0-11 or 0-22/2.")
    attention: bool | None = key(None, values.SWITCH, "Default: true, or false with a state.")
    state: State | None = key(None, State, "The recurrent state that these layers keep.")


@record
class Shape(LayerShape):
    layers: int = key(REQUIRED, values.LAYER_COUNT, "Number of layers.")
    max_context: int | None = key(None, values.COUNT, "The longest context of the model.")
    weights: int | None = key(None, values.SIZE, "Size of the weight files.")
    dtype: str = key("bf16", values.DTYPE, "The type that the model computes in.")
    family: str | None = key(None, values.TEXT, "`model_type` of config.json, such as llama.")
    hidden_size: int | None = key(None, values.COUNT, "Narrows the overhead estimate.")
    ffn_size: int | None = key(None, values.COUNT, "Feed-forward width that one token uses.")
    vocab_size: int | None = key(None, values.COUNT, "Narrows the overhead estimate.")
    tied_embeddings: bool = key(False, values.SWITCH, "One matrix is input and output.")
    experts: int = key(0, values.whole(0), "Routed experts in a layer.")
    multimodal: bool = key(False, values.SWITCH, "Has an image or audio encoder.")
    quantization: str | None = key(None, values.TEXT, "`quant_method` of config.json.")
    weight_type: str | None = key(None, values.TEXT, "fp8, nvfp4, mxfp4, int8 or int4.")
    checkpoint_kv: str | None = key(None, values.PRECISION, "The cache type that it has scales for.")
    groups: tuple[LayerGroup, ...] = key(
        (), LayerGroup, "Layers that differ from the keys above.", is_list=True
    )


@record
class RopeScaling(Section):
    type: str = key("yarn", values.choice("yarn", "linear"), "The scaling method.")
    factor: float = key(REQUIRED, values.FACTOR, "Multiplies the model's limit.")
    original_context: int | None = key(None, values.COUNT, "What it multiplies, if not that limit.")


@record
class ModelFiles(Section):
    hf: str | None = key(None, values.TEXT, "A hub id or a folder.")
    gguf: str | None = key(None, values.TEXT, "`repo:quant` or a file. llama.cpp prefers it.")
    revision: str = key("main", values.TEXT, "A branch, tag or commit on the hub.")
    shape: Shape | None = key(None, Shape, "Used only when the model's own metadata cannot be read.")


@record
class ModelOptions(ModelFiles):
    served_name: str | None = key(None, values.TEXT, "What clients send. Default: the model's id.")
    rope_scaling: RopeScaling | None = key(None, RopeScaling, "Raises the model's context limit.")
    vision: str | None = key(
        None,
        values.choice("on", "off", off="off", otherwise=values.parse_text),
        "Image input: on, off, or a projector's GGUF. Default: on, if the model has it.",
    )
    adapters: dict[str, str] = key(
        {}, values.ADAPTERS, "LoRA adapters by name: each a folder, a hub id or a GGUF."
    )


@record
class Speculation(Section):
    method: str | None = key(
        None,
        values.choice("mtp", "draft", "eagle3", "ngram"),
        "mtp, draft, eagle3 or ngram. Default: draft, if a model is named.",
    )
    model: ModelFiles | None = key(None, ModelFiles, "For draft and eagle3, in the forms that `model` takes.")
    tokens: int | None = key(None, values.whole(1, 1024), "Tokens guessed in one step.")

    @property
    def chosen(self) -> str | None:
        """The method in use, or None for no speculation."""
        return self.method or ("draft" if self.model else None)


@record
class CacheOptions(Section):
    precision: str = key("16bit", values.PRECISION, "Sets k and v: a class or an exact type.")
    k: str | None = key(None, values.PRECISION, "The type of keys.")
    v: str | None = key(None, values.PRECISION, "The type of values.")
    prefix_caching: bool = key(True, values.SWITCH, "Reuse the cache of a shared prompt prefix.")
    size: int | Literal["needed"] | None = key(
        None,
        values.choice("needed", otherwise=values.above(0, units.parse_size, "8GiB")),
        "Cache per GPU; `needed` is just context x concurrency.",
    )
    block_size: int | Literal["auto"] = key(
        "auto", values.choice("auto", otherwise=units.parse_tokens), "Tokens in a block or page."
    )
    skip_layers: tuple[int | str, ...] = key(
        (), values.SKIPPED_LAYERS, "Layers that stay at 16 bits: numbers or sliding_window."
    )
    scales: str = key(
        "checkpoint",
        values.choice("checkpoint", "calculate", otherwise=values.parse_text),
        "FP8 scales: checkpoint, calculate or a file.",
    )
    offload: int | Literal["auto"] = key(
        "auto",
        values.choice("auto", otherwise=units.parse_size),
        "Host RAM for reusable prefixes. auto is the engine's default, within the free RAM; 0 is none.",
    )
    persist: bool = key(False, values.SWITCH, "Keep reusable prefixes on disk across restarts.")
    persist_size: int = key(16 * units.GIB, values.ROOM, "The most that `persist` keeps on disk.")
    full_window: bool = key(
        False, values.SWITCH, "Keep sliding-window layers at full length, for prefix reuse."
    )
    overflow: str = key(
        "error",
        values.choice("error", "shift"),
        "At the context's end: error, or shift out the oldest tokens.",
    )
    keep_tokens: int = key(4, values.whole(0), "Tokens at the start that a shift keeps.")

    @property
    def given_offload(self) -> int:
        """The bytes that the profile insists on. `auto` takes only what is left over, so it needs none."""
        return 0 if self.offload == "auto" else self.offload


@record
class Parallel(Section):
    tensor: int = key(1, values.whole(1, 1024), "GPUs that share each layer.")
    pipeline: int = key(1, values.whole(1, 1024), "Stages that the layers are split into.")
    nodes: int = key(1, values.whole(1, 1024), "Machines that the GPUs are spread over.")
    data: int = key(1, values.whole(1, 1024), "Copies of the whole split, each on its own GPUs.")
    expert: bool = key(False, values.SWITCH, "Give each GPU whole experts, not a slice of each.")
    context: int = key(1, values.whole(1, 1024), "Tensor-parallel GPUs that share out a request's cache.")


@record
class Server(Section):
    host: str = key("127.0.0.1", values.HOST, "The address to listen on.")
    port: int | Literal["auto"] = key(
        USUAL_PORT,
        values.choice("auto", otherwise=values.whole(1, 65535).parse),
        "The port to listen on; with auto, `up` picks a free one.",
    )
    api_key_env: str | None = key(None, values.VARIABLE, "The variable that holds the API key.")

    @property
    def port_number(self) -> int:
        """`auto` stands for the usual port until a start has picked one."""
        return USUAL_PORT if self.port == "auto" else self.port


@record
class Health(Section):
    startup_timeout: float = key(1200.0, values.DURATION, "Time to get ready, without downloads.")
    interval: float = key(5.0, values.DURATION, "Time between probes.")
    timeout: float = key(5.0, values.DURATION, "Time that one probe may take.")
    failures: int = key(3, values.COUNT, "Failed probes in a row before a restart.")
    stall_timeout: float = key(120.0, values.DURATION, "Time with work but no progress.")
    stop_timeout: float = key(20.0, values.DURATION, "Time to stop before SIGKILL.")


@record
class Restart(Section):
    policy: str = key("on-failure", values.choice("on-failure", "never", off="never"), "on-failure or never.")
    max_restarts: int = key(5, values.whole(0), "Restarts within the window before giving up.")
    window: float = key(600.0, values.DURATION, "The time over which restarts are counted.")


@record
class Options(Section):
    """A profile as one engine sees it: `extends`, its `backends` section and `--set` are applied."""

    version: int = key(FORMAT_VERSION, values.COUNT, "The profile format.")
    name: str | None = key(None, values.NAME, "The server's name. Default: the file's stem.")
    backend: str = key("auto", values.BACKEND, "vllm, sglang, llamacpp, llamacpp-python or auto.")
    target: str | None = key(None, values.TEXT, "Stands in for `--gpu` where this machine has no GPU.")
    accept: tuple[str, ...] = key((), values.CODES, "The codes of warnings that `--strict` lets pass.")
    model: ModelOptions = key(REQUIRED, ModelOptions, "Or one string: a hub id, a folder or a .gguf file.")
    context: int | Literal["auto", "max", "model"] = key(
        "auto",
        values.choice("auto", "max", "model", otherwise=units.parse_tokens),
        "Tokens that one request gets; or auto, max or model.",
    )
    concurrency: int = key(1, values.COUNT, "Full-context requests that must fit at once.")
    max_requests: int | None = key(None, values.COUNT, "Cap on running requests of any length.")
    memory_fraction: float | None = key(
        None, values.FRACTION, "Share of each GPU's memory for the whole server."
    )
    flash_attention: str = key(
        "auto", values.choice("auto", "on", "off", off="off"), "A fused attention kernel: auto, on or off."
    )
    chunked_prefill: int | Literal["auto", "off"] = key(
        "auto",
        values.choice("auto", "off", off="off", otherwise=units.parse_tokens),
        "auto, off, or tokens per chunk.",
    )
    kv_cache: CacheOptions = key(CacheOptions(), CacheOptions, "The cache.")
    gpus: tuple[int | str, ...] | None = key(
        None, values.GPUS, "Indices or UUIDs among the visible GPUs; none is the CPU."
    )
    gpu_layers: int | Literal["all", "auto"] = key(
        "all",
        values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
        "Layers that llama.cpp puts on the GPU; all, or auto for the most that fit.",
    )
    cpu_experts: int | Literal["all", "auto"] = key(
        0,
        values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
        "Layers whose experts stay in host RAM; all, or auto for the fewest that fit.",
    )
    speculation: Speculation = key(Speculation(), Speculation, "Speculative decoding.")
    parallel: Parallel = key(Parallel(), Parallel, "Several GPUs.")
    server: Server = key(Server(), Server, "Where it listens.")
    health: Health = key(Health(), Health, "Probes and deadlines.")
    restart: Restart = key(Restart(), Restart, "After a failure.")
    command: tuple[str, ...] = key(
        (), values.WORDS, "The engine. Default: PATH, this Python, then those that kvserve installed."
    )
    release: Release | None = key(
        None, values.RELEASE, "Pins the engine, as 0.35.0 or b9222. `up` offers to install it."
    )
    attention_backend: str | None = key(None, values.TEXT, "Forces the engine's attention backend.")
    args: tuple[str, ...] = key((), values.WORDS, "Passed to the engine unchanged.")
    env: dict[str, str] = key({}, values.ENVIRONMENT, "Variables for the engine.")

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
