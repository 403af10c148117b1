"""vLLM's findings on the ways to split a model: by tensor, by expert, by context and by stage."""

from collections.abc import Iterator
from math import gcd

from kvserve.backends.vllm import cache_types, history, kernels, rules, selection
from kvserve.backends.vllm.placement import PARTITION_VARIABLE, given_partition
from kvserve.backends.vllm.resolve import Run
from kvserve.core.findings import Changes, Finding
from kvserve.core.units import round_up
from kvserve.model.config_weights import expert_counts
from kvserve.model.metadata import Metadata

_VOCABULARY_PADDING = 64
_FINEST_BLOCK = 32
_STATE_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
_WITHOUT_LOG_SUMS = (kernels.TRITON, "FLEX_ATTENTION", "TURBOQUANT")
"""Merging the attention of several GPUs needs each one's log-sum-exp, which these do not return."""


def review_split(run: Run) -> Iterator[Finding]:
    request, split = run.request, run.request.options.parallel
    yield from _tensor(run)
    yield from _experts(run)
    if split.context > 1:
        yield from _context(run)
    if split.pipeline > 1 and selection.diffuses(request):
        changes = {"parallel.pipeline": 1, "parallel.tensor": split.tensor * split.pipeline}
        yield _refused("vLLM runs a diffusion model in one stage only.", "Split it by tensor.", changes)
    if PARTITION_VARIABLE in request.options.env and request.model.layers and not given_partition(request):
        key = f"backends.vllm.env.{PARTITION_VARIABLE}"
        message = f"{PARTITION_VARIABLE} must share all layers among {split.pipeline} stages."
        yield _refused(message, "Correct the variable, or remove it.", {key: None})


def _refused(message: str, fix: str, changes: Changes) -> Finding:
    return rules.SPLIT_REFUSED.found(message, field=next(iter(changes)), fix=fix, set=changes)


def _undivided(run: Run, tensor: int) -> str | None:
    model, config = run.request.model, Metadata(run.request.model.config)
    if round_up(model.vocab_size or 0, _VOCABULARY_PADDING) % tensor:
        return f"A vocabulary of {model.vocab_size:,} does not divide over {tensor} GPUs."
    for heads in filter(None, map(config.optional, _STATE_HEADS if model.is_recurrent else ())):
        if heads % tensor:
            return f"{heads} heads of the recurrent layers do not divide over {tensor} GPUs."
    has_dense = not model.experts or config.optional("first_k_dense_replace")
    width, block = (config.optional("intermediate_size") or 0) if has_dense else 0, model.weight_block
    if width % tensor or (tensor > 1 and width % (tensor * block)):
        whole = f" in whole FP8 blocks of {block}" if block > 1 else ""
        return f"A feed-forward width of {width:,} does not divide over {tensor} GPUs{whole}."
    return None


def _tensor(run: Run) -> Iterator[Finding]:
    split, attentions = run.request.options.parallel, run.request.model.attentions

    def divides_heads(size: int) -> bool:
        return all(
            each.heads % size == 0 and gcd(each.kv_heads, size) in (each.kv_heads, size)
            for each in attentions
        )

    # Planning has its own finding for the heads.
    if divides_heads(split.tensor) and (message := _undivided(run, split.tensor)):
        sizes = (size for size in range(split.tensor, 0, -1) if split.tensor % size == 0)
        size = next(size for size in sizes if divides_heads(size) and not _undivided(run, size))
        stages = split.pipeline * split.tensor // size
        changes = {"parallel.tensor": size, "parallel.pipeline": stages}
        yield _refused(message, f"Use tensor {size} with pipeline {stages}.", changes)


def _experts(run: Run) -> Iterator[Finding]:
    request, model, split = run.request, run.request.model, run.request.options.parallel
    if split.expert and model.config and model.layers and not model.experts:
        yield _refused("The model has no experts to share out.", "Remove the key.", {"parallel.expert": None})
    width, ranks = expert_counts(Metadata(model.config))[1], split.tensor * request.workers.copies
    if split.expert or not width or ranks == 1:
        return
    block = model.weight_block
    if width % ranks:
        message = f"An expert's width of {width:,} does not divide over {ranks} GPUs."
    elif width // ranks % block and not _mends_blocks(run, gcd(block, width // ranks)):
        message = f"Split over {ranks} GPUs, an expert is not whole FP8 blocks of {block}."
    else:
        return
    yield _refused(message, "Give each GPU whole experts.", {"parallel.expert": True})


def _mends_blocks(run: Run, finer: int) -> bool:
    """Later releases refine the blocks for Triton's FP8 kernels, or pad the experts for a named kernel."""
    release, flags = run.request.release, run.flags
    is_named = flags.value("--moe-backend") not in (None, "auto") or any(
        flag.name.startswith("--kernel-config") for flag in flags
    )
    if is_named and release in history.PADS_FP8_EXPERTS and not run.lora:
        return True
    has_kernel = all(gpu >= 89 for gpu in cache_types.capabilities(run.request))
    return finer >= _FINEST_BLOCK and release in history.REFINES_FP8_BLOCKS and has_kernel


def _context(run: Run) -> Iterator[Finding]:
    request, model, split = run.request, run.request.model, run.request.options.parallel
    size, release = split.context, request.release
    ordinary = [each for each in model.attentions if not each.is_mla]
    obstacles = {
        f"it does not divide the {split.tensor} tensor-parallel GPUs": split.tensor % size,
        f"it needs {size} GPUs for each K/V head": any(
            each.kv_heads * size > split.tensor for each in ordinary
        ),
        "it does not divide the query heads of a K/V head": any(
            each.heads // each.kv_heads % size for each in ordinary
        ),
        "sliding-window layers cannot be shared out": model.has_window and run.keeps_windows,
        "recurrent layers cannot be shared out": model.is_recurrent and release not in history.SHARDS_HYBRIDS,
        "an FP8 cache of MLA cannot be shared out": model.is_mla
        and run.k in kernels.FP8
        and release not in history.SHARDS_FP8_LATENTS,
        f"{run.backend} cannot merge the shares": run.backend in _WITHOUT_LOG_SUMS,
    }
    changes = {"parallel.context": None}
    if reason := next((words for words, holds in obstacles.items() if holds), None):
        message = f"vLLM {release} refuses a parallel.context of {size}: {reason}."
        yield _refused(message, "Keep each request's cache on one GPU.", changes)
    elif model.is_sparse or not run.backend or not request.gpus:
        message = f"{run.backend or 'The attention backend'} may not share out this model's cache."
        fix = "Try it, or remove the key."
        yield rules.FEATURE_UNKNOWN.found(message, field="parallel.context", fix=fix, set=changes)
