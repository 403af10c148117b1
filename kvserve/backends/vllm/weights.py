"""The weights on a GPU of each pipeline stage: the model's share, a draft, and the slots for adapters."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle
from math import prod

from kvserve.backends.contract.records import Request
from kvserve.backends.shared.makeup import Makeup, has_mtp_layers, head_values
from kvserve.backends.vllm import history
from kvserve.backends.vllm.adapters import slot_bytes
from kvserve.backends.vllm.answer import Stage, answer_of
from kvserve.backends.vllm.cache_types import capabilities
from kvserve.backends.vllm.kernels import BLACKWELL, HOPPER
from kvserve.backends.vllm.overheads import NOTHING, largest, scaled
from kvserve.backends.vllm.placement import Loaded, Offload
from kvserve.backends.vllm.resolve import Run
from kvserve.backends.vllm.speculation import mtp_depth
from kvserve.core.memory import Span
from kvserve.core.units import MIB, round_up
from kvserve.model.config_weights import expert_counts
from kvserve.model.description import Layer, Model
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_BUFFERS = Span(0, 48 * MIB, 96 * MIB)


def loaded_of(run: Run) -> tuple[Loaded, ...]:
    predicted = _predicted(run)
    if not (answer := answer_of(run.request)):
        return predicted
    return tuple(map(partial(_built, run, answer.knows_weights), answer.stages, cycle(predicted)))


def _built(run: Run, is_known: bool, stage: Stage, predicted: Loaded) -> Loaded:
    """The probe counts the model as it is built. Loading may then repack, quantize or offload it."""
    model = run.request.model

    def loaded(size: int) -> Span:
        exact = Span.exactly(size)
        return _repacked(run, model, exact) if _is_quantized(model) else scaled(exact, 1, 1, 1.01)

    draft = loaded(stage.draft_bytes)
    if stage.draft_bytes and run.drafting and run.drafting.method not in ("mtp", "draft"):
        # A head may bring an embedding of its own, which only its weights would tell.
        draft += Span(0, 0, (model.vocab_size or 0) * (model.hidden_size or 0) * _width(run) // run.tensor)
    is_altered = run.offload != Offload() or (run.quantizes_on_load and not _is_quantized(model))
    size = loaded(stage.model_bytes) + _BUFFERS if is_known and not is_altered else predicted.model
    return Loaded(size, draft, Span.exactly(stage.adapter_bytes), predicted.offloaded)


def _predicted(run: Run) -> tuple[Loaded, ...]:
    """On the CPU all workers share the RAM, so there it is one figure for all."""
    request, model = run.request, run.request.model
    stages = run.stages if request.gpus and model.layers else (range(len(model.layers)),)
    whole = _whole(run, model)
    makeup = Makeup(model, whole.likely if whole else 0, _width(run))
    loaded = []
    for stage in stages:
        layers = model.layers[stage.start : stage.stop]
        slots = slot_bytes(request, run.lora, layers, _width(run)) if run.lora else NOTHING
        size, offloaded = _share(run, makeup, whole, stage) if whole else (None, 0)
        loaded.append(Loaded(size, _draft(run, makeup) if stage is stages[-1] else NOTHING, slots, offloaded))
    return tuple(loaded)


def _width(run: Run) -> int:
    return 4 if run.dtype == "f32" else 2


def _is_quantized(model: Model) -> bool:
    return bool(model.quantization or model.weight_type)


def _repacked(run: Run, model: Model, size: Span) -> Span:
    """Kernels repack quantized weights, with wider scales and padding."""
    if model.weight_type == "nvfp4" and not model.experts:
        return scaled(size, 1, 1.005, 1.01)  # every kernel keeps its scales of one byte
    # Only kernels that pad an expert's input keep MXFP4 in the shape that it was built in.
    is_reshaped = model.weight_type == "mxfp4" and _expert_padding(run)[1] == 1
    return scaled(size, 1, 1.02, 1.08) if is_reshaped else scaled(size, 1, 1.005, 1.03)


def _whole(run: Run, model: Model) -> Span | None:
    if model.weights is None or not model.weights.total_bytes:
        return None
    size = Span.around(model.weights.total_bytes, model.weights.error)
    if _is_quantized(model):
        return _repacked(run, model, size)
    if run.quantizes_on_load and model is run.request.model:
        return scaled(size, 0.25, 0.57, 1)
    return size * (_width(run) / (4 if model.dtype == "f32" else 2))


def _expert_ranks(run: Run) -> int:
    """Copies for data parallelism share the routed experts among them, and each has all else."""
    return run.tensor * (run.request.workers.copies if run.request.gpus else 1)


def _is_undivided(request: Request) -> bool:
    return (
        request.model.has(Quirk.VLLM_COPIES_FEED_FORWARD)
        and request.release in history.BIGCODE_IN_TRANSFORMERS
    )


def _layers(run: Run, makeup: Makeup, layers: Iterable[tuple[int, Layer]]) -> list[float]:
    tensor = run.tensor
    dense, elsewhere = 1 if _is_undivided(run.request) else tensor, 1 / tensor - 1 / _expert_ranks(run)
    return [
        makeup.layer(at, each, tensor, dense, tensor) - makeup.experts(at) * elsewhere for at, each in layers
    ]


def _share(run: Run, makeup: Makeup, whole: Span, stage: range) -> tuple[Span, int]:
    """What stays on one GPU of the stage, and what it keeps on the host."""
    request, model, tensor = run.request, run.request.model, run.tensor
    is_first, is_last = stage.start == 0, stage.stop == len(model.layers)
    sizes = _layers(run, makeup, ((at, model.layers[at]) for at in stage))
    experts = [makeup.experts(at) / _expert_ranks(run) for at in stage]
    if not sizes:
        ranks = request.options.parallel.pipeline * (request.workers.copies if model.experts else 1)
        sizes = [makeup.body / tensor / (ranks if request.gpus else 1)]
    # A tied output on another stage is a copy of the embedding.
    ends = makeup.embedding * is_first + (makeup.output if is_first else makeup.embedding) * is_last
    has_spare = not is_first and not (is_last and model.tied_embeddings)
    has_spare = has_spare and request.release not in history.EMBEDDING_ON_ONE_STAGE
    ends += makeup.embedding * (has_spare and model.has(Quirk.VLLM_EMBEDS_ON_EVERY_STAGE))
    tower = makeup.tower * run.media.has_tower  # every stage builds it
    # Gemma 4 keeps its whole tower on each GPU, and its embeddings for each layer on every stage.
    tower *= tensor if model.has(Quirk.TWO_HEAD_SIZES) else 1
    layers = sum(sizes) + _layer_embeddings(run) * (len(model.layers) - len(stage)) / tensor
    # Files hold the MTP layers too, which an estimate from the config leaves out.
    in_files = has_mtp_layers(model) and model.weights and not model.weights.error
    unloaded = _mtp(run, makeup).likely * len(stage) / max(1, len(model.layers)) if in_files else 0
    size = max(0, layers - unloaded) + (ends + tower) / tensor
    part = whole * (size / max(1, whole.likely))
    if in_files and not (run.drafting and run.drafting.method == "mtp"):
        part = Span(round(part.low * 0.98), part.likely, round(part.high + unloaded))
    if model.multimodal and not run.media.has_tower:
        part = scaled(part, 0.97 if makeup.tower else 0.85, 1, 1)
    if not request.gpus:
        return part, 0
    if len(request.gpus) > 1 or request.options.parallel.nodes > 1:
        # Norms are on every GPU, and so is a tower whose heads do not divide.
        is_rough = model.experts and request.workers.copies > 1
        is_uneven = is_rough or len(run.stages) > 1
        part = scaled(part, 0.97 if is_uneven else 1, 1, 1.08 if is_rough else 1.03)
    if has_spare and not model.has(Quirk.VLLM_EMBEDS_ON_EVERY_STAGE):
        part += Span(0, 0, makeup.embedding // tensor)  # not every family was examined
    offloaded, staged = _offloaded(run.offload, experts if run.offload.only_experts else sizes)
    # Another kernel, or the model's class in Transformers, may do without these.
    padding, tables = round(sum(experts) * (prod(_expert_padding(run)) - 1)), _position_tables(run)
    part += Span(0, padding, padding) + (staged - offloaded)
    return largest(part, NOTHING) + largest(_BUFFERS, Span(0, tables, tables)), offloaded


def _expert_tile(run: Run, gpu: int) -> tuple[int, int]:
    """The multiples that the default kernel makes of an expert's width on one GPU, and of its input."""
    model, release, dtype = run.request.model, run.request.release, run.dtype
    if model.weight_type == "mxfp4":
        is_wide = gpu in BLACKWELL and release not in history.TRTLLM_PADS_MXFP4_LESS
        return (64, 1) if gpu in HOPPER else (256 if is_wide else 128, 256)
    if _is_quantized(model) or run.quantizes_on_load or dtype == "f32":
        return 1, 1
    is_gelu = "gelu" in (Metadata(model.config).text("hidden_activation", "hidden_act") or "")
    if gpu in BLACKWELL and release in history.TRTLLM_PADS_PLAIN_EXPERTS and dtype == "bf16" and not is_gelu:
        return 128, 1
    return 32 if gpu in HOPPER and release in history.CUTEDSL_EXPERTS else 1, 1


def _expert_padding(run: Run) -> tuple[float, float]:
    """The factors by which the two sides of an expert's matrices grow."""
    request, hidden = run.request, run.request.model.hidden_size
    width = expert_counts(Metadata(request.model.config))[1]
    width //= 1 if request.options.parallel.expert else _expert_ranks(run)
    tiles = [_expert_tile(run, gpu) for gpu in capabilities(request)]
    if not width or not hidden or not tiles:
        return 1, 1
    width_tile, hidden_tile = max(tiles)
    return round_up(width, width_tile) / width, round_up(hidden, hidden_tile) / hidden


def _position_tables(run: Run) -> int:
    """They are as long as the model's limit, whatever the context, after layers/rotary_embedding/."""
    request, model = run.request, run.request.model
    config, limit = Metadata(model.config), model.max_context or 0
    if model.has(Quirk.LEARNED_POSITIONS, Quirk.NO_POSITIONS):
        return limit**2 * _is_undivided(request)  # Transformers keeps a causal mask
    tables, given = set(), config.section("rope_scaling", "rope_parameters")
    for attention in set(model.attentions):
        rope = given.section("sliding_attention" if attention.window else "full_attention") or given
        size = attention.head_dim - (attention.latent_rank or 0)
        if rope.get("rope_type") != "proportional":
            size = config.optional("rotary_dim") or round(
                size * _factor(config | rope, "partial_rotary_factor")
            )
        is_short = rope.get("mrope_interleaved") and request.release in history.SHORT_INTERLEAVED_ROPE
        stretch: float = 4 if "mrope_section" in rope and not is_short else 1
        if model.has(Quirk.LIMIT_INCLUDES_ROPE_SCALING) and not attention.window:
            stretch = _factor(rope, "factor")
        tables.add((size, stretch, str(rope)))
    return round(sum(size * stretch for size, stretch, _ in tables) * limit * _width(run))


def _factor(keys: dict[str, object], key: str) -> float:
    value = keys.get(key)
    return value if isinstance(value, int | float) and 0 < value < 2**20 else 1


def _layer_embeddings(run: Run) -> int:
    config = Metadata(run.request.model.config)
    width, count = (config.optional(f"{name}_size_per_layer_input") or 0 for name in ("hidden", "vocab"))
    return width * count * _width(run)


def _offloaded(offload: Offload, sizes: list[float]) -> tuple[int, int]:
    """What goes to the host, and the buffers that it is fetched into. Only the layers' weights can go."""
    if not offload.group:
        return min(offload.size, round(sum(sizes))), 0
    moved = [size for at, size in enumerate(sizes) if at % offload.group >= offload.group - offload.in_group]
    return round(sum(moved)), round(max(moved, default=0) * offload.ahead)


def _mtp(run: Run, makeup: Makeup) -> Span:
    """Each is a layer of the model, and a matrix that joins the embedding to the hidden state."""
    model = run.request.model
    attention = next((each for each in model.attentions if not each.window), None)
    own = Layer(attention or next(iter(model.attentions), None))
    (layer,) = _layers(run, makeup, [(len(model.layers), own)])
    joint = 2 * (model.hidden_size or 0) ** 2 * _width(run)
    # Checkpoints of 4 bits often keep this layer unquantized.
    likely, high = (1, 1.1) if model.weight_type in (None, "fp8", "int8") else (2.5, 4)
    size = Span(round(layer * 0.9), round(layer * likely), round(layer * high)) + joint
    return size * min(mtp_depth(model), len(model.layers))


def _draft(run: Run, makeup: Makeup) -> Span | None:
    """A head shares the model's embedding, unless that is on another stage."""
    model, known = run.request.model, run.request.draft
    method = run.drafting.method if run.drafting else None
    if method in (None, "ngram"):
        return NOTHING
    draft = known.model if known else Model()
    if method == "draft":
        is_plain = draft.layers and not draft.is_recurrent and "draft_vocab_size" not in draft.config
        whole = _whole(run, draft) if is_plain else None
        return whole and whole * (1 / run.tensor)
    if not model.hidden_size or not model.layers or not model.weights:
        return None
    embedding = round(makeup.embedding / run.tensor) * (len(run.stages) > 1)
    if method == "mtp":
        if known and not has_mtp_layers(draft):
            return None
        size = _mtp(run, makeup)
        is_in_files = has_mtp_layers(model) and not model.weights.error
        return (Span.exactly(size.likely) if is_in_files else size) + embedding
    head = _width(run) * head_values(model, draft, run.tensor, is_eagle3=True)
    # A head may bring an embedding of its own, which only its weights would tell.
    own = (model.vocab_size or 0) * (draft.hidden_size or model.hidden_size) * _width(run) / run.tensor
    size = Span.around(head, 0.03 if draft.layers else 0.2) + embedding
    return Span(size.low, size.likely, size.high + round(own) * (not embedding))
