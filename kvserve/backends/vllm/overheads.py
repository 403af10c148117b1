"""What vLLM takes on one GPU besides the cache. These terms are measured, so they are spans.

The figures are fitted to runs of 0.26 on an H100 and an H200, and widened by public logs of other cards.
"""

from dataclasses import replace

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import cache_types, history, kernels, rocm
from kvserve.backends.vllm.resolve import Run
from kvserve.backends.vllm.scheduler import Batch
from kvserve.core.memory import Span
from kvserve.core.records import record
from kvserve.core.units import MIB
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

NOTHING = Span.exactly(0)

_USUAL_VOCABULARY = Span(32_000, 152_000, 262_144)
_PROFILED_SAMPLER_BYTES = Span(14, 15, 17)
_SORTING_SAMPLER_BYTES = Span(30, 37, 40)
_WARMED_SAMPLER_BYTES = Span(15, 27, 35)
_VERIFYING_BYTES = Span(0, 2, 6)
"""For each request, or each of its guesses, and vocabulary entry."""
_LARGEST_IMAGE_TOKENS = 16384
"""What the processor files of Qwen3.5 allow, and vLLM profiles."""
_MULTIPROCESSORS = {70: (80, 80), 75: (40, 72), 80: (56, 108), 86: (28, 84), 89: (24, 142), 90: (114, 132)}


def largest(*spans: Span) -> Span:
    return Span(max(s.low for s in spans), max(s.likely for s in spans), max(s.high for s in spans))


def _mib(low: int, likely: int, high: int) -> Span:
    return Span(low, likely, high) * MIB


def scaled(span: Span, low: float, likely: float, high: float) -> Span:
    return Span(round(span.low * low), round(span.likely * likely), round(span.high * high))


@record
class Overheads:
    profiled: Span
    """What vLLM measures, and subtracts from its share of the GPU to size the cache."""
    context: Span
    """Taken before vLLM looks at the free memory: the CUDA context, and NCCL's buffers."""
    resident: Span
    """All that stays allocated once it serves, but for weights, cache and context."""
    transient: Span
    """The peak of one step."""
    workspace: Span
    """The part of `resident` that TRITON_MLA reserves."""
    workspace_is_profiled: bool

    @property
    def total(self) -> Span:
        return self.context + self.resident + self.transient


def uses_second_runner(request: Request) -> bool:
    """Model runner V2 profiles without the sampler."""
    model, release = request.model, request.release
    if forced := request.options.env.get("VLLM_USE_V2_MODEL_RUNNER"):
        return forced != "0"
    is_dense = not model.experts and not model.is_recurrent
    return (
        release in history.V2_RUNNER
        or (is_dense and release in history.V2_RUNNER_DENSE)
        or (model.has(Quirk.VLLM_V2_RUNNER_THIRD_WAVE) and release in history.V2_RUNNER_THIRD_WAVE)
        or (model.has(Quirk.VLLM_V2_RUNNER_SECOND_WAVE) and release in history.V2_RUNNER_SECOND_WAVE)
        or (model.has(Quirk.VLLM_V2_RUNNER_FIRST_WAVE) and release in history.V2_RUNNER_FIRST_WAVE)
    )


def _widths(request: Request) -> tuple[Span, Span, Span]:
    """Hidden, feed-forward and vocabulary size. A shape may leave them out."""
    model = request.model
    first = model.attentions[0] if model.attentions else None
    queries = first.heads * (128 if first.is_mla else first.head_dim) if first else 4096
    hidden = (
        Span.exactly(model.hidden_size)
        if model.hidden_size
        else Span(queries // 2, queries, queries * 3 // 2)
    )
    ffn = Span.exactly(model.ffn_size) if model.ffn_size else scaled(hidden, 2.5, 3.5, 5.5)
    return hidden, ffn, Span.exactly(model.vocab_size) if model.vocab_size else _USUAL_VOCABULARY


def _times(one: Span, other: Span) -> Span:
    return Span(one.low * other.low, one.likely * other.likely, one.high * other.high)


def _expert_copies(request: Request) -> int:
    return request.workers.copies if request.model.experts else 1


def _tower_peak(run: Run) -> Span:
    """Qwen3.5's tower reads the largest image at once, and peaks in a feed-forward. Others are a guess."""
    vision = Metadata(run.request.model.vision_config)
    keys = ("hidden_size", "intermediate_size", "patch_size", "spatial_merge_size")
    hidden, ffn, patch, merge = (vision.optional(key) or 0 for key in keys)
    if vision.get("deepstack_visual_indexes") != [] or not (hidden and ffn and patch and merge):
        return _mib(200, 1500, 3500)
    # A patch has its pixels in two frames, four copies of its state, and two of the feed-forward's width.
    value_bytes, kept = 2 * _LARGEST_IMAGE_TOKENS * merge**2, 2 * 3 * patch**2 + 4 * hidden
    likely, unsplit = (value_bytes * (kept + 2 * ffn // ranks) for ranks in (run.tensor, 1))
    return Span(min(200 * MIB, likely), likely, round(unsplit * 1.1))


def largest_graph(run: Run, batch: Batch) -> int:
    """The most tokens for which a CUDA graph is captured, after config/vllm.py."""
    is_larger = run.request.release in history.LARGER_BLACKWELL_GRAPHS and any(
        gpu in kernels.BLACKWELL for gpu in cache_types.capabilities(run.request)
    )
    step = 1 + (run.drafting.tokens if run.drafting else 0)
    return min(2 * step * batch.requests, 1024 if is_larger else 512, batch.tokens)


def trial_blocks(run: Run, batch: Batch) -> int:
    """The cache on which vLLM measures its graphs, whatever the fraction. Only state makes it large."""
    request, release = run.request, run.request.release
    first = history.ROCM_TRIAL_CACHE if rocm.is_used(request) else history.TRIAL_CACHE
    is_tried = release in (history.V2_PROFILES_GRAPHS if uses_second_runner(request) else first)
    if not (is_tried and run.is_recurrent) or run.is_eager or request.options.kv_cache.size:
        return 0
    blocks = largest_graph(run, batch)
    return min(blocks, batch.requests) if release in history.TRIAL_CACHE_BY_REQUESTS else blocks


def _latents(run: Run) -> tuple[int, int] | None:
    """MLA's heads on one GPU, and its rank. Of an unknown family, only the backend tells that it is MLA."""
    model, tensor = run.request.model, run.request.options.parallel.tensor
    if model.is_mla:
        return model.attentions[0].heads // tensor, model.attentions[0].latent_rank or 0
    if model.layers or not run.request.answer or "MLA" not in (run.backend or ""):
        return None
    config = Metadata(model.config)
    return (config.optional("num_attention_heads") or 128) // tensor, config.optional("kv_lora_rank") or 512


def forward_pass(run: Run, batch: Batch, context: int) -> Span:
    model, tensor = run.request.model, run.request.options.parallel.tensor
    hidden, ffn, _ = _widths(run.request)
    peak = scaled((hidden + ffn * (1 / tensor)) * (6 * batch.tokens), 0.9, 1, 1.6 if model.experts else 1.15)
    # The experts get the batches of all copies.
    peak += scaled(hidden * (4 * batch.tokens * (_expert_copies(run.request) - 1)), 1, 4, 10)
    if latents := _latents(run):
        # Prefill expands up to 64k cached latents into whole keys and values.
        expanded = min(max(8 * context, 64 * batch.requests), 65536)
        peak += expanded * latents[0] * 512
    if model.is_sparse or (not model.layers and "SPARSE" in (run.backend or "")):
        peak += _mib(200, 1500, 5000)
    if run.media.has_tower:
        peak = largest(peak, _tower_peak(run))
    return peak + 32 * MIB


def _triton_workspace(request: Request, batch: Batch, context: int, heads: int, rank: int) -> Span:
    """Partial results for each request, head and split of the longest context, in float32."""
    is_h20 = "H20" in request.gpus[0].name.split()
    fewest, most = (
        (78, 78) if is_h20 else _MULTIPROCESSORS.get(cache_types.capabilities(request)[0], (36, 188))
    )
    splits = 1 << (max(1, context // 512) - 1).bit_length()
    each = batch.requests * heads * (rank + 1) * 4
    return Span(min(splits, 2 * fewest), min(splits, 2 * most), min(splits, 2 * most)) * each


def on_gpu(run: Run, batch: Batch, context: int) -> Overheads:
    request = run.request
    release, split, gpus = request.release, request.options.parallel, cache_types.capabilities(request)
    hidden, _, vocabulary = _widths(request)
    is_eager, is_second = run.is_eager, uses_second_runner(request)
    logits = vocabulary * batch.requests
    forward = forward_pass(run, batch, context)
    per_logit = _PROFILED_SAMPLER_BYTES if release in history.LEAN_SAMPLER else _SORTING_SAMPLER_BYTES
    peak = largest(forward, logits * 2 + 32 * MIB if is_second else _times(logits, per_logit))
    # The sampler of later releases was not measured, and may be leaner.
    warmed = (
        replace(_WARMED_SAMPLER_BYTES, low=4)
        if release in history.UNMEASURED_SAMPLER
        else _WARMED_SAMPLER_BYTES
    )
    transient = largest(peak, _times(logits, warmed)) if is_second else peak
    if run.drafting:
        verifying = _times(logits, _VERIFYING_BYTES)
        peak, transient = peak + verifying, transient + verifying * run.drafting.tokens
    if is_second and not is_eager:
        # A first start compiles the model, and tunes kernels on a copy of the embedding.
        cold = _times(hidden, vocabulary) * (2 / split.tensor) + hidden * (4 * batch.tokens)
        peak = largest(peak, Span(0, cold.likely, cold.high))
    is_recent = not gpus or gpus[0] >= 90
    libraries = _mib(200, 232, 350) if is_recent else _mib(20, 64, 350)
    graphs = (
        NOTHING
        if is_eager
        else _mib(100, 130 + 2 * min(batch.requests, 230), 400 + 4 * min(batch.requests, 220))
    )
    counts_graphs = (
        release in (history.V2_PROFILES_GRAPHS if is_second else history.PROFILES_GRAPHS) and not is_eager
    )
    is_triton_mla = run.backend == kernels.TRITON_MLA and release in history.TRITON_MLA_WORKSPACE and gpus
    latents = _latents(run)
    workspace = _triton_workspace(request, batch, context, *latents) if is_triton_mla and latents else NOTHING
    context_bytes = _mib(450, 527, 650) if is_recent else _mib(250, 420, 530)
    if rocm.is_used(request):
        # Nobody measured these. AITER and the BLAS libraries keep workspaces of their own.
        context_bytes, libraries = _mib(200, 700, 1500), _mib(50, 400, 1500)
        workspace = _mib(0, 500, 4000) if request.model.is_mla else NOTHING
    if split.tensor * split.pipeline * _expert_copies(request) > 1:
        context_bytes += _mib(100, 500, 1800)
    flashinfer = _mib(0, 394, 394) if run.backend == kernels.FLASHINFER else NOTHING
    counted = graphs + workspace if counts_graphs else NOTHING
    if release in history.OVERCOUNTS_STATE_GRAPHS:
        # vLLM's estimate takes a warm-up's buffers for graphs. The worst log of one GPU lost 11 GiB at 512.
        counted += _mib(0, 0, 22) * trial_blocks(run, batch)
    return Overheads(
        profiled=peak + libraries + counted,
        context=context_bytes,
        resident=libraries + graphs + workspace + flashinfer,
        transient=transient,
        workspace=workspace,
        workspace_is_profiled=counts_graphs,
    )


def on_cpu(run: Run, batch: Batch, context: int) -> Span:
    """Four Python processes with torch came to 2.4 GiB in a run of 0.32."""
    split = run.request.options.parallel
    worker = _mib(500, 800, 1500) + forward_pass(run, batch, context)
    return _mib(1000, 1550, 1900) + worker * (split.tensor * split.pipeline)
