"""What SGLang takes beside weights and cache, and what it keeps back for that.

The measured terms are from SGLang 0.5.16 on an H100 and an H200, and from 1.0.1 on a CPU.
"""

from bisect import bisect_right

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history
from kvserve.backends.sglang.kernels import is_on_amd, major
from kvserve.backends.sglang.resolve import Run
from kvserve.backends.sglang.scheduler import nominal_bytes
from kvserve.core.memory import Span
from kvserve.core.units import MIB, ceil_div
from kvserve.hardware.cuda_context import cuda_context
from kvserve.model.description import Model

# For a card that the catalogue lacks.
_HOPPER_CONTEXT = Span(590, 622, 660) * MIB
_OLDER_CONTEXT = Span(170, 350, 650) * MIB
_OTHER_CONTEXT = Span(300, 520, 800) * MIB
_CONTEXTS = {7: _OLDER_CONTEXT, 8: _OLDER_CONTEXT, 9: _HOPPER_CONTEXT}
_CPU_PROCESSES = Span(2000, 2560, 3430) * MIB
_NCCL = Span(200, 900, 1800) * MIB
_ROCM_CONTEXT, _RCCL = Span(200, 800, 2000) * MIB, Span(500, 4000, 9500) * MIB
_ROCM_BUFFERS = Span(0, 500, 3000) * MIB
_AITER_PARTITION = 256
_LOADING, _LOADING_AND_REPACKING = Span(0, 72, 300) * MIB, Span(0, 250, 400) * MIB
ENCODER_CACHES = Span(0, 100, 1124) * MIB
_LIBRARY_BUFFERS = 250 * MIB
_FLASHINFER_WORKSPACE, _DETERMINISTIC_WORKSPACE = 384 * MIB, 2048 * MIB
_DRAFT_BUFFERS = Span(100, 400, 1200) * MIB
_PER_DECODE_GRAPH_REQUEST = 1.25 * MIB
_ACTIVATION_BYTES, _ACTIVATION_BYTES_IN_GRAPHS = 7.2, 11.0
"""For each token of a chunk, and each value of the hidden and the feed-forward width."""
_UNCHUNKED_TOKENS = 16384
_GRAPH_STEPS = ((4, 32, 4), (48, 256, 16), (288, 512, 32), (576, 1024, 64), (1280, 4096, 256))
_SMALL_GRAPH_SIZES = [size for first, last, step in _GRAPH_STEPS for size in range(first, last + 1, step)]
_USUAL_TOWER = {"num_hidden_layers": 24, "hidden_size": 1152}


def before_loading(request: Request) -> Span:
    """What is taken before SGLang reads the free memory."""
    if not request.gpus:
        return _CPU_PROCESSES
    context = _CONTEXTS.get(major(request) or 0, _OTHER_CONTEXT)
    if bare := cuda_context(request.gpus[0]):
        # PyTorch added 17% on the H100, and 0 to 30% in public logs of the L4, L40S, A100 and RTX 5090.
        context = Span(bare.low, round(bare.likely * 1.17), round(bare.high * 1.3))
    context, links = (_ROCM_CONTEXT, _RCCL) if is_on_amd(request) else (context, _NCCL)
    split = request.options.parallel
    return context + (links if split.tensor * split.pipeline > 1 else 0)


def loading(model: Model) -> Span:
    """What stays beside the weights: a table of RoPE angles, and the leftovers of loading."""
    share = model.config.get("partial_rotary_factor")
    rotated = max((each.head_dim - (each.latent_rank or 0) for each in model.attentions), default=0)
    table = (
        4
        * min(model.max_context or 0, 2**20)
        * rotated
        * (share if isinstance(share, float) and 0 < share < 1 else 1)
    )
    return leftovers(model) + Span(0, round(table), round(table))


def leftovers(model: Model) -> Span:
    return _LOADING_AND_REPACKING if model.weight_type or model.is_mla else _LOADING


def runtime(run: Run, context: int, running: int) -> Span:
    """What SGLang takes after its pool: the request table, buffers, graphs and activations."""
    model, schedule, kernels = run.request.model, run.schedule, run.kernels
    hidden = model.hidden_size or max(
        (each.heads * min(each.head_dim, 128) for each in model.attentions), default=4096
    )
    width = hidden + (model.ffn_size or 4 * hidden) / run.ranks.tensor
    in_graphs = schedule.prefill_graphs and schedule.chunk is not None
    # The feed-forward sees the chunks of all groups.
    tokens = (schedule.chunk or max(context, run.prefill_cap or 0)) * run.replicas
    activations = tokens * width * (_ACTIVATION_BYTES_IN_GRAPHS if in_graphs else _ACTIVATION_BYTES)
    in_batch = min(schedule.batch, running) * (run.drafting.tokens if run.drafting else 1)
    held = _LIBRARY_BUFFERS + schedule.decode_graphs * in_batch * _PER_DECODE_GRAPH_REQUEST
    if run.wish.is_deterministic and "flashinfer" in (kernels.prefill, kernels.decode):
        held += _DETERMINISTIC_WORKSPACE
    elif {kernels.prefill, kernels.decode} & {"flashinfer", "trtllm_mha", "trtllm_mla"}:
        held += _FLASHINFER_WORKSPACE
    # Without graphs, only a long prompt takes the activations.
    low = (held + activations * in_graphs) * 0.4
    high = (held + activations) * (1.5 if model.hidden_size and model.ffn_size else 2)
    table = 4 * (running + 1) * (context + 4)
    drafts = _DRAFT_BUFFERS * bool(run.drafting and run.drafting.method != "ngram")
    return (
        Span(round(low), round(held + activations), round(high))
        + table
        + drafts
        + _on_rocm(run, context, running)
    )


def _on_rocm(run: Run, context: int, running: int) -> Span:
    """aiter keeps partial results for every 256 tokens of every request that may run."""
    model = run.request.model
    heads = [each.heads * (4 * each.head_dim + 8) for each in model.attentions if not each.is_mla]
    workspace = running * ceil_div(context, _AITER_PARTITION) * max(heads, default=0) // run.ranks.attention
    # Models with a window take another kernel, in some releases.
    aiter = Span(0 if model.has_window else workspace, workspace, workspace) * (run.kernels.decode == "aiter")
    return aiter + _ROCM_BUFFERS * is_on_amd(run.request)


def automatic_fraction(run: Run, context: int, pool_cap: int | None) -> float | None:
    if run.said:
        return run.said.fraction
    total = (nominal_bytes(run.request) or 0) / MIB
    if not total:
        return None
    split, release = run.request.options.parallel, run.request.release
    schedule = run.schedule if release in history.RESERVES_AFTER_BACKEND_CHOICE else run.asked_schedule
    tokens = (schedule.chunk or 0) * run.replicas or run.prefill_cap or _UNCHUNKED_TOKENS
    reserve = 512 + 1.5 * max(tokens, 2048) + 128 * split.tensor * split.pipeline
    if schedule.decode_graphs or release in history.RESERVES_FOR_UNUSED_GRAPHS:
        reserve += 2 * schedule.batch
    if run.replicas > 1:
        reserve += schedule.batch * run.replicas * (4.5 if schedule.batch > 300 else 3)
    if schedule.prefill_graphs:
        caps = (pool_cap, context if release in history.PREFILL_GRAPHS_END_AT_CONTEXT else None)
        groups = 1 if release in history.GRAPHS_FOLLOW_DIVIDED_CHUNK else run.replicas
        longest = min([(schedule.chunk or 0) * groups, *filter(None, caps)])
        graphs = bisect_right(_SMALL_GRAPH_SIZES, longest) + len(range(4608, longest + 1, 512))
        reserve += 1536 if run.request.model.is_mla else 8 * graphs
    if total > 60 * 1024:
        reserve = max(reserve, 10 * 1024)
    if run.drafting and release not in history.LOADS_DRAFT_BEFORE_POOL:
        for_head = 4 if release in history.LARGER_DRAFT_RESERVE else 2
        reserve += 1024 * {"ngram": 0, "draft": 6}.get(run.drafting.method, for_head)
    factor = _vision_factor(run.request) if run.media.lowers_fraction else 1.0
    return round((total - reserve) / total, 3) * factor


def _vision_factor(request: Request) -> float:
    tower = request.model.vision_config or _USUAL_TOWER
    layers, hidden = tower.get("num_hidden_layers", 24), tower.get("hidden_size", 1024)
    if not isinstance(layers, int) or not isinstance(hidden, int):
        return 0.95
    relative_size = min(layers * hidden**2, 2**40) / (24 * 1024**2)
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (relative_size - 1)))
