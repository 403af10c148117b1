"""SGLang's memory. Its pool is `fraction x free memory - weights`; all else comes on top, unmeasured.

The measured terms are from SGLang 0.5.16 on an H100 and an H200, and from 1.0.1 on a CPU.
"""

from dataclasses import dataclass, replace
from math import floor

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import passed, pools
from kvserve.backends.sglang.attention import Kernels, choose_kernels, major
from kvserve.backends.sglang.cache_types import model_type
from kvserve.backends.sglang.pools import Layout, Pool
from kvserve.backends.sglang.scheduler import automatic_fraction, final_schedule, running_cap, runs_encoder
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.settings import Settings
from kvserve.core.units import GIB, MIB, ceil_div, round_up

HONOURS_FRACTION_ON_AMD = "0.5.19"

_NOTHING = Span.exactly(0)
_HOPPER_CONTEXT = Span(590, 622, 660) * MIB
_OTHER_CONTEXT = Span(300, 520, 800) * MIB
_CPU_PROCESSES = Span(2000, 2560, 3430) * MIB
_NCCL = Span(200, 900, 1800) * MIB
_LOADING = Span(0, 200, 400) * MIB
_ENCODER_CACHES = Span(0, 100, 1124) * MIB
_LIBRARY_BUFFERS = 250 * MIB
_FLASHINFER_WORKSPACE = 384 * MIB
_PER_DECODE_GRAPH_REQUEST = 1.25 * MIB
_ACTIVATION_BYTES, _ACTIVATION_BYTES_IN_GRAPHS = 7.2, 11.0
"""For each token of a chunk, and each value of the hidden and the feed-forward width."""
_AITER_FACTOR = 0.85


@dataclass(frozen=True)
class Sizing:
    memory: Memory
    fraction: float | None
    """SGLang's own: passed, converted or automatic."""
    cap: Pool | None
    """What `kv_cache.size` or a passed flag limits the pools to."""
    lacks_headroom: bool = False


def size_up(request: Request, settings: Settings) -> Sizing:
    kernels = choose_kernels(request, settings.k)
    layout = pools.layout_of(request, settings, kernels)
    weights, cap = _weights(request), _cap(request, settings, layout)
    total, free = _totals(request)
    start = Memory(place=Place.GPU if request.gpus else Place.HOST).with_weights(weights).with_cache(None)
    fraction = passed.ratio(request, "--mem-fraction-static")
    if not total or free is None:
        memory = _with_cache(start.with_overhead(None), request, layout, cap, None)
        return Sizing(memory, fraction or request.options.memory_fraction, cap)

    before = _before_loading(request)
    usable = max(1, free - before.likely)
    reserved = _ENCODER_CACHES if runs_encoder(request) else _NOTHING
    loaded = weights.likely + reserved.likely if weights else 0
    share = request.options.memory_fraction
    if not fraction and not share:
        fraction = automatic_fraction(request, kernels, settings.context, cap.tokens if cap else None)
    budget = min(free, (share or 1) * total)
    room = fraction * usable if fraction else budget - before.likely
    running = _running(request, settings, layout, cap or (layout.fill(room - loaded) if layout else None))
    runtime = _runtime(request, settings, kernels, running)
    if fraction is None:
        fraction = max(0.01, floor((budget - before.likely - runtime.likely) / usable * 10**4) / 10**4)
    effective = max(0.0, fraction) * _amd_factor(request, settings)
    static = effective * usable
    budget = min(budget, budget if share else static + before.likely + runtime.likely)

    # The runtime term was settled with the fraction, so only what precedes the pool can still move it.
    drift = (before + -before.likely) * min(1.0, effective)
    overhead = drift + reserved + round(max(0, budget - static))
    room_left = max(0, static - loaded) if weights else None
    memory = _with_cache(
        replace(start.with_overhead(overhead), budget_bytes=round(budget)), request, layout, cap, room_left
    )
    if weights is None or memory.kv_bytes is None:
        return Sizing(memory, fraction, cap)
    on_card = (
        replace(memory, budget_bytes=free, kv_is_fixed=True)
        .with_weights(weights if memory.kv_is_fixed else Span.exactly(weights.likely))
        .with_overhead(runtime + reserved.likely + (before if memory.kv_is_fixed else before.likely))
        .with_cache(max(memory.kv_bytes, memory.kv_needed_bytes or 0))
    )
    is_worse = (memory.fits and not on_card.fits) or (memory.fits is None and on_card.fits is False)
    return Sizing(on_card if is_worse else memory, fraction, cap, bool(is_worse))


def _with_cache(
    memory: Memory, request: Request, layout: Layout | None, cap: Pool | None, room: float | None
) -> Memory:
    size = request.options.kv_cache.size
    if layout is None:
        return replace(_with_host_parts(memory, request), capacity_tokens=cap.tokens if cap else None)
    pool = None if room is None else layout.fill(room)
    needed, is_fixed = layout.least_room(), False
    if cap and size:
        pool, needed, is_fixed = cap, layout.bytes_of(layout.needed), True
    elif cap and (pool is None or cap.tokens <= max(pool.tokens, layout.needed.tokens - 1)):
        # A passed cap only ever lowers the pool, and leaves the states as they are.
        pool = Pool(cap.tokens, pool.slots if pool else layout.slots or layout.needed.slots)
        is_fixed = pool.slots >= layout.needed.slots
        needed = layout.bytes_of(Pool(layout.needed.tokens, pool.slots)) if is_fixed else needed
    allocated = None if pool is None else layout.bytes_of(pool)
    if layout.state and layout.slots and layout.slots < layout.needed.slots and allocated is not None:
        needed, is_fixed = allocated + (layout.needed.slots - layout.slots) * layout.state, True
    elif isinstance(size, int) and allocated is not None:
        allocated = min(allocated, size)
    return replace(
        _with_host_parts(memory.with_cache(allocated), request),
        kv_needed_bytes=needed,
        kv_is_fixed=is_fixed,
        capacity_tokens=pool.tokens if pool else None,
        bytes_per_token=layout.cell,
    )


def _cap(request: Request, settings: Settings, layout: Layout | None) -> Pool | None:
    size, page = request.options.kv_cache.size, settings.block_size or 1
    if isinstance(size, int):
        return layout.sized(size) if layout else None
    if size is None:
        tokens = passed.count(request, "--max-total-tokens")
        return Pool(tokens // page * page) if tokens else None
    if layout is None:
        page = settings.block_size or 128
        return Pool(pools.with_spare(settings.concurrency * round_up(settings.context, page), page))
    slots = (layout.slots or layout.needed.slots) if layout.state else 0
    return Pool(pools.with_spare(layout.needed.tokens, page), slots)


def _totals(request: Request) -> tuple[int | None, int | None]:
    """Every rank takes the figures of the one that has least."""
    if not request.gpus:
        return request.machine.ram_bytes, request.machine.free_ram_bytes
    if any(gpu.total_bytes is None or gpu.vendor == "apple" for gpu in request.gpus):
        return None, None
    totals = [gpu.total_bytes or 0 for gpu in request.gpus]
    frees = [gpu.free_bytes for gpu in request.gpus if gpu.free_bytes is not None]
    return min(totals), min(frees + totals)


def _before_loading(request: Request) -> Span:
    """What is taken before SGLang reads the free memory."""
    if not request.gpus:
        return _CPU_PROCESSES
    context = _HOPPER_CONTEXT if major(request) == 9 else _OTHER_CONTEXT
    split = request.options.parallel
    return context + (_NCCL if split.tensor * split.pipeline > 1 else _NOTHING)


def _amd_factor(request: Request, settings: Settings) -> float:
    is_amd = bool(request.gpus) and request.gpus[0].vendor == "amd"
    is_aiter = settings.attention_backend == "aiter" or (is_amd and settings.attention_backend is None)
    is_honoured = request.options.memory_fraction and request.release.at_least(HONOURS_FRACTION_ON_AMD)
    return _AITER_FACTOR if is_aiter and settings.context > 8192 and not is_honoured else 1.0


def _weights(request: Request) -> Span | None:
    model, split = request.model, request.options.parallel
    if model.weights is None:
        return None
    whole = Span.around(model.weights.total_bytes, model.weights.error)
    widths = [4 if dtype == "f32" else 2 for dtype in (model.dtype, model_type(request))]
    if not (model.weight_type or model.quantization):
        whole *= widths[1] / widths[0]
        if request.passed.value("--quantization", "--torchao-config"):
            whole = Span(whole.low // 4, whole.likely * 6 // 10, whole.high)
    if model.weight_type == "mxfp4" and request.gpus:
        # The kernels pad the experts: gpt-oss-20b took 1.17 times its files.
        hidden = model.hidden_size or 256
        padded = (round_up(hidden, 256) / hidden) ** 2
        whole = Span(whole.low, round(whole.likely * min(padded, 1.2)), round(whole.high * 1.2))
    if model.multimodal or model.config.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}:
        whole = replace(whole, low=round(whole.low * 0.96))  # files hold parts that may not be loaded
    if not request.gpus:
        return whole
    share = 1 / split.pipeline
    if split.pipeline > 1 and model.layers:
        matrix = 2 * (model.vocab_size or 0) * (model.hidden_size or 0) / max(1, whole.likely)
        layers = len(pools.stages(request)[-1]) / len(model.layers)
        share = min(1.0, layers * max(0.0, 1 - 2 * matrix) + matrix)
    part = whole * (share / split.tensor)
    if split.tensor > 1:
        part = replace(part, high=round(part.high * 1.03))  # norms, routers and latents are on every GPU
    offloaded = (passed.count(request, "--cpu-offload-gb") or 0) * GIB
    return Span(*(max(0, size - offloaded) for size in (part.low, part.likely, part.high))) + _LOADING


def _running(request: Request, settings: Settings, layout: Layout | None, pool: Pool | None) -> int:
    cap = running_cap(request)
    if pool is None:
        return cap or 2048
    usual = max(2048, min(4096, pool.tokens * 512 // settings.context))
    running = min(pools.requests_per_gpu(request, cap) if cap else usual, pool.tokens // 2)
    if layout and layout.state and pool.slots:
        return min(running, pool.slots // pools.slots_per_request(request, settings))
    return running


def _runtime(request: Request, settings: Settings, kernels: Kernels, running: int) -> Span:
    """What SGLang takes after its pool: the request table, buffers, graphs and activations."""
    model, schedule = request.model, final_schedule(request, kernels)
    hidden = model.hidden_size or max(
        (each.heads * min(each.head_dim, 128) for each in model.attentions), default=4096
    )
    width = hidden + (model.ffn_size or 4 * hidden) / request.options.parallel.tensor
    in_graphs = schedule.prefill_graphs and schedule.chunk is not None
    tokens = schedule.chunk or settings.context
    activations = tokens * width * (_ACTIVATION_BYTES_IN_GRAPHS if in_graphs else _ACTIVATION_BYTES)
    held = (
        _LIBRARY_BUFFERS + schedule.decode_graphs * min(schedule.batch, running) * _PER_DECODE_GRAPH_REQUEST
    )
    if {kernels.prefill, kernels.decode} & {"flashinfer", "trtllm_mha", "trtllm_mla"}:
        held += _FLASHINFER_WORKSPACE
    # Without graphs, only a long prompt takes the activations.
    low = (held + activations * in_graphs) * 0.4
    high = (held + activations) * (1.5 if model.hidden_size and model.ffn_size else 2)
    table = 4 * (running + 1) * (settings.context + 4)
    return Span(round(low), round(held + activations), round(high)) + table


def local_workers(request: Request) -> int:
    split = request.options.parallel
    return max(1, split.tensor * split.pipeline // split.nodes)


def offload_gb(request: Request) -> int:
    """For each worker, as `--hicache-size` takes it."""
    if not request.gpus:
        return 0
    shared = ceil_div(request.options.kv_cache.given_offload, 10**9 * local_workers(request))
    return (passed.count(request, "--hicache-size") or shared) if shared else 0


def offload_bytes(request: Request) -> int | None:
    """For all workers of this machine. None where SGLang sizes it as a multiple of the cache."""
    size = offload_gb(request) * 10**9 * local_workers(request)
    return None if not size and request.passed.is_on("--enable-hierarchical-cache") else size


def _with_host_parts(memory: Memory, request: Request) -> Memory:
    tier: float = offload_gb(request) * 10**9
    if not tier and request.passed.is_on("--enable-hierarchical-cache"):
        tier = (passed.ratio(request, "--hicache-ratio") or 2) * (memory.kv_bytes or 0)
    weights = request.model.weights.total_bytes if request.model.weights else 0
    offloaded = (passed.count(request, "--cpu-offload-gb") or 0) * GIB * local_workers(request)
    memory = memory.with_host_part("prefixes", Role.CACHE, round(tier * local_workers(request)))
    return memory.with_host_part("weights", Role.WEIGHTS, min(weights, offloaded))
