"""Every key of a profile, with its default and its meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvserve.core import units
from kvserve.core.releases import Release
from kvserve.profile import values

FORMAT_VERSION = 1
ENGINE_KEYS = ("command", "release", "attention_backend", "args", "env")
"""Keys that stand only under `backends.NAME`."""


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())


class State(Section):
    kind: Annotated[str, *values.choice("mamba", "gated-delta", "conv", "linear")] = _key(
        ..., "The kind of recurrent layer."
    )
    conv_values: Annotated[int, *values.whole(0)] = _key(..., "Values of convolution state, per request.")
    ssm_values: Annotated[int, *values.whole(0)] = _key(..., "Values of recurrent state, per request.")
    ssm_dtype: Annotated[str | None, *values.DTYPE] = _key(None, "Its type, if the model asks for one.")


class LayerShape(Section):
    attention_heads: Annotated[int | None, *values.COUNT] = _key(None, "Query heads.")
    kv_heads: Annotated[int | None, *values.COUNT] = _key(None, "Key/value heads. Default: attention_heads.")
    head_dim: Annotated[int | None, *values.COUNT] = _key(None, "Size of one head.")
    v_head_dim: Annotated[int | None, *values.COUNT] = _key(None, "Size of a value head, if it differs.")
    sliding_window: Annotated[int | None, *values.COUNT] = _key(None, "Tokens that a sliding layer sees.")
    attention_chunk: Annotated[int | None, *values.COUNT] = _key(
        None, "Tokens in a chunk of local attention."
    )
    kv_lora_rank: Annotated[int | None, *values.COUNT] = _key(None, "Size of the MLA latent.")
    qk_rope_head_dim: Annotated[int | None, *values.whole(0)] = _key(
        None, "Size of MLA's RoPE part. Default: 64."
    )
    sparse: Annotated[bool, *values.SWITCH] = _key(False, "Sparse MLA.")
    index_head_dim: Annotated[int | None, *values.COUNT] = _key(None, "Head size of sparse MLA's indexer.")
    compression: Annotated[int | None, *values.COUNT] = _key(
        None, "Tokens in one entry of the compressed cache behind the window, as in DeepSeek-V4."
    )
    sinks: Annotated[bool, *values.SWITCH] = _key(False, "Attention sinks, as in gpt-oss.")
    shares_kv: Annotated[bool, *values.SWITCH] = _key(
        False, "Reads an earlier layer's cache, and keeps none."
    )


class LayerGroup(LayerShape):
    layers: Annotated[tuple[int, ...], *values.LAYER_NUMBERS] = _key(..., "Layer numbers: 3, 0-11 or 0-22/2.")
    attention: Annotated[bool | None, *values.SWITCH] = _key(None, "Default: true, or false with a state.")
    state: State | None = _key(None, "The recurrent state that these layers keep.")


class Shape(LayerShape):
    layers: Annotated[int, *values.LAYER_COUNT] = _key(..., "Number of layers.")
    max_context: Annotated[int | None, *values.COUNT] = _key(None, "The longest context of the model.")
    weights: Annotated[int | None, *values.SIZE] = _key(None, "Size of the weight files.")
    dtype: Annotated[str, *values.DTYPE] = _key("bf16", "The type that the model computes in.")
    family: Annotated[str | None, *values.TEXT] = _key(None, "`model_type` of config.json, such as llama.")
    hidden_size: Annotated[int | None, *values.COUNT] = _key(None, "Narrows the overhead estimate.")
    ffn_size: Annotated[int | None, *values.COUNT] = _key(None, "Feed-forward width that one token uses.")
    vocab_size: Annotated[int | None, *values.COUNT] = _key(None, "Narrows the overhead estimate.")
    tied_embeddings: Annotated[bool, *values.SWITCH] = _key(False, "One matrix is input and output.")
    experts: Annotated[int, *values.whole(0)] = _key(0, "Routed experts in a layer.")
    multimodal: Annotated[bool, *values.SWITCH] = _key(False, "Has an image or audio encoder.")
    quantization: Annotated[str | None, *values.TEXT] = _key(None, "`quant_method` of config.json.")
    weight_type: Annotated[str | None, *values.TEXT] = _key(None, "fp8, nvfp4, mxfp4, int8 or int4.")
    checkpoint_kv: Annotated[str | None, *values.PRECISION] = _key(
        None, "The cache type that it has scales for."
    )
    groups: tuple[LayerGroup, ...] = _key((), "Layers that differ from the keys above.")


class RopeScaling(Section):
    type: Annotated[str, *values.choice("yarn", "linear")] = _key("yarn", "The scaling method.")
    factor: Annotated[float, *values.FACTOR] = _key(..., "Multiplies the model's limit.")
    original_context: Annotated[int | None, *values.COUNT] = _key(
        None, "What it multiplies, if not that limit."
    )


class ModelFiles(Section):
    hf: Annotated[str | None, *values.TEXT] = _key(None, "A hub id or a folder.")
    gguf: Annotated[str | None, *values.TEXT] = _key(None, "`repo:quant` or a file. llama.cpp prefers it.")
    revision: Annotated[str, *values.TEXT] = _key("main", "A branch, tag or commit on the hub.")
    shape: Shape | None = _key(None, "Used only when the model's own metadata cannot be read.")


class ModelOptions(ModelFiles):
    served_name: Annotated[str | None, *values.TEXT] = _key(
        None, "What clients send. Default: the model's id."
    )
    rope_scaling: RopeScaling | None = _key(None, "Raises the model's context limit.")
    vision: Annotated[str | None, *values.choice("on", "off", off="off", otherwise=values.parse_text)] = _key(
        None, "Image input: on, off, or a projector's GGUF. Default: on, if the model has it."
    )
    adapters: Annotated[dict[str, str], *values.ADAPTERS] = _key(
        {}, "LoRA adapters by name: each a folder, a hub id or a GGUF."
    )


class Speculation(Section):
    method: Annotated[str | None, *values.choice("mtp", "draft", "eagle3", "ngram")] = _key(
        None, "mtp, draft, eagle3 or ngram. Default: draft, if a model is named."
    )
    model: ModelFiles | None = _key(None, "For draft and eagle3, in the forms that `model` takes.")
    tokens: Annotated[int | None, *values.whole(1, 1024)] = _key(None, "Tokens guessed in one step.")

    @property
    def chosen(self) -> str | None:
        """The method in use, or None for no speculation."""
        return self.method or ("draft" if self.model else None)


class CacheOptions(Section):
    precision: Annotated[str, *values.PRECISION] = _key("16bit", "Sets k and v: a class or an exact type.")
    k: Annotated[str | None, *values.PRECISION] = _key(None, "The type of keys.")
    v: Annotated[str | None, *values.PRECISION] = _key(None, "The type of values.")
    prefix_caching: Annotated[bool, *values.SWITCH] = _key(True, "Reuse the cache of a shared prompt prefix.")
    size: Annotated[
        int | Literal["needed"] | None,
        *values.choice("needed", otherwise=values.above(0, units.parse_size, "8GiB")),
    ] = _key(None, "Cache per GPU; `needed` is just context x concurrency.")
    block_size: Annotated[int | Literal["auto"], *values.choice("auto", otherwise=units.parse_tokens)] = _key(
        "auto", "Tokens in a block or page."
    )
    skip_layers: Annotated[tuple[int | str, ...], *values.SKIPPED_LAYERS] = _key(
        (), "Layers that stay at 16 bits: numbers or sliding_window."
    )
    scales: Annotated[str, *values.choice("checkpoint", "calculate", otherwise=values.parse_text)] = _key(
        "checkpoint", "FP8 scales: checkpoint, calculate or a file."
    )
    offload: Annotated[int | Literal["auto"], *values.choice("auto", otherwise=units.parse_size)] = _key(
        "auto",
        "Host RAM for reusable prefixes. auto is the engine's default, within the free RAM; 0 is none.",
    )
    persist: Annotated[bool, *values.SWITCH] = _key(False, "Keep reusable prefixes on disk across restarts.")
    persist_size: Annotated[int, *values.ROOM] = _key(
        16 * units.GIB, "The most that `persist` keeps on disk."
    )
    full_window: Annotated[bool, *values.SWITCH] = _key(
        False, "Keep sliding-window layers at full length, for prefix reuse."
    )
    overflow: Annotated[str, *values.choice("error", "shift")] = _key(
        "error", "At the context's end: error, or shift out the oldest tokens."
    )
    keep_tokens: Annotated[int, *values.whole(0)] = _key(4, "Tokens at the start that a shift keeps.")

    @property
    def given_offload(self) -> int:
        """The bytes that the profile insists on. `auto` takes only what is left over, so it needs none."""
        return 0 if self.offload == "auto" else self.offload


class Parallel(Section):
    tensor: Annotated[int, *values.whole(1, 1024)] = _key(1, "GPUs that share each layer.")
    pipeline: Annotated[int, *values.whole(1, 1024)] = _key(1, "Stages that the layers are split into.")
    nodes: Annotated[int, *values.whole(1, 1024)] = _key(1, "Machines that the GPUs are spread over.")
    data: Annotated[int, *values.whole(1, 1024)] = _key(1, "Copies of the whole split, each on its own GPUs.")
    expert: Annotated[bool, *values.SWITCH] = _key(False, "Give each GPU whole experts, not a slice of each.")
    context: Annotated[int, *values.whole(1, 1024)] = _key(
        1, "Tensor-parallel GPUs that share out a request's cache."
    )


class Server(Section):
    host: Annotated[str, *values.HOST] = _key("127.0.0.1", "The address to listen on.")
    port: Annotated[int, *values.whole(1, 65535)] = _key(8000, "The port to listen on.")
    api_key_env: Annotated[str | None, *values.VARIABLE] = _key(None, "The variable that holds the API key.")


class Health(Section):
    startup_timeout: Annotated[float, *values.DURATION] = _key(
        1200.0, "Time to get ready, without downloads."
    )
    interval: Annotated[float, *values.DURATION] = _key(5.0, "Time between probes.")
    timeout: Annotated[float, *values.DURATION] = _key(5.0, "Time that one probe may take.")
    failures: Annotated[int, *values.COUNT] = _key(3, "Failed probes in a row before a restart.")
    stall_timeout: Annotated[float, *values.DURATION] = _key(120.0, "Time with work but no progress.")
    stop_timeout: Annotated[float, *values.DURATION] = _key(20.0, "Time to stop before SIGKILL.")


class Restart(Section):
    policy: Annotated[str, *values.choice("on-failure", "never", off="never")] = _key(
        "on-failure", "on-failure or never."
    )
    max_restarts: Annotated[int, *values.whole(0)] = _key(5, "Restarts within the window before giving up.")
    window: Annotated[float, *values.DURATION] = _key(600.0, "The time over which restarts are counted.")


class Options(Section):
    """A profile as one engine sees it: `extends`, its `backends` section and `--set` are applied."""

    version: Annotated[int, *values.COUNT] = _key(FORMAT_VERSION, "The profile format.")
    name: Annotated[str | None, *values.NAME] = _key(None, "The server's name. Default: the file's stem.")
    backend: Annotated[str, *values.BACKEND] = _key(
        "auto", "vllm, sglang, llamacpp, llamacpp-python or auto."
    )
    model: ModelOptions = _key(..., "Or one string: a hub id, a folder or a .gguf file.")
    context: Annotated[
        int | Literal["auto", "max", "model"],
        *values.choice("auto", "max", "model", otherwise=units.parse_tokens),
    ] = _key("auto", "Tokens that one request gets; or auto, max or model.")
    concurrency: Annotated[int, *values.COUNT] = _key(1, "Full-context requests that must fit at once.")
    max_requests: Annotated[int | None, *values.COUNT] = _key(None, "Cap on running requests of any length.")
    memory_fraction: Annotated[float | None, *values.FRACTION] = _key(
        None, "Share of each GPU's memory for the whole server."
    )
    flash_attention: Annotated[str, *values.choice("auto", "on", "off", off="off")] = _key(
        "auto", "A fused attention kernel: auto, on or off."
    )
    chunked_prefill: Annotated[
        int | Literal["auto", "off"], *values.choice("auto", "off", off="off", otherwise=units.parse_tokens)
    ] = _key("auto", "auto, off, or tokens per chunk.")
    kv_cache: CacheOptions = Field(default_factory=CacheOptions.model_construct, description="The cache.")
    gpus: Annotated[tuple[int | str, ...] | None, *values.GPUS] = _key(
        None, "Indices or UUIDs among the visible GPUs; none is the CPU."
    )
    gpu_layers: Annotated[
        int | Literal["all", "auto"],
        *values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
    ] = _key("all", "Layers that llama.cpp puts on the GPU; all, or auto for the most that fit.")
    cpu_experts: Annotated[
        int | Literal["all", "auto"],
        *values.choice("all", "auto", otherwise=lambda value: units.parse_tokens(value, 0)),
    ] = _key(0, "Layers whose experts stay in host RAM; all, or auto for the fewest that fit.")
    speculation: Speculation = Field(
        default_factory=Speculation.model_construct, description="Speculative decoding."
    )
    parallel: Parallel = Field(default_factory=Parallel.model_construct, description="Several GPUs.")
    server: Server = Field(default_factory=Server.model_construct, description="Where it listens.")
    health: Health = Field(default_factory=Health.model_construct, description="Probes and deadlines.")
    restart: Restart = Field(default_factory=Restart.model_construct, description="After a failure.")
    command: Annotated[tuple[str, ...], *values.WORDS] = _key(
        (), "The engine. Default: PATH, this Python, then those that kvserve installed."
    )
    release: Annotated[Release | None, *values.RELEASE] = _key(
        None, "Pins the engine, as 0.35.0 or b9222. `up` offers to install it."
    )
    attention_backend: Annotated[str | None, *values.TEXT] = _key(
        None, "Forces the engine's attention backend."
    )
    args: Annotated[tuple[str, ...], *values.WORDS] = _key((), "Passed to the engine unchanged.")
    env: Annotated[dict[str, str], *values.ENVIRONMENT] = _key({}, "Variables for the engine.")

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
            key: ModelFiles(gguf=text) if values.looks_like_gguf(text) else ModelFiles(hf=text)
            for key, text in named.items()
        }
        return files | ({"speculation.model": self.speculation.model} if self.speculation.model else {})

    def sets(self, key: str) -> bool:
        """Whether the profile gives this dotted key a value, even one equal to the default."""
        section: object = self
        for part in key.split("."):
            if not isinstance(section, Section) or part not in section.model_fields_set:
                return False
            section = getattr(section, part)
        return True

    def departs_from_default(self, key: str) -> bool:
        *parents, last = key.split(".")
        section: Section = self
        for part in parents:
            section = getattr(section, part)
        return bool(getattr(section, last) != type(section).model_fields[last].default)
