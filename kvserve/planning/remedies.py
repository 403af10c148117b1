"""Changes that would make a profile fit, the least harmful first. Each one is planned in full."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS
from kvserve.planning.cache_types import changes_for, describe_pair, pair_bits, precision_ladder
from kvserve.planning.plan import Plan
from kvserve.planning.spreading import full_splits, moved_experts, moved_layers
from kvserve.planning.workers import divides_heads

Replan = Callable[[Changes], Plan]

FRACTIONS = (0.8, 0.85, 0.9, 0.92, 0.95)
_USEFUL_CONTEXT = 2048


class Remedy(NamedTuple):
    words: str
    changes: Changes
    is_sure: bool = True


def find_remedies(
    backend: Backend, decision: Decision, longest: int | None, replan: Replan, fit_codes: set[str]
) -> list[Remedy]:
    """Each single change that fits, the sure ones first; failing that, the mildest pile of changes."""
    tolerated = {error.code for error in replan({}).errors} - fit_codes

    def passes(plan: Plan) -> bool:
        return {error.code for error in plan.errors} <= tolerated

    def can_go_on(plan: Plan, step: Remedy) -> bool:
        """Each new error has a fix of its own, which does not undo this step."""
        new = (error for error in plan.errors if error.code not in tolerated)
        return all(error.set and not error.set.keys() & step.changes.keys() for error in new)

    def mildest(steps: list[Remedy]) -> Remedy | None:
        possible = None
        for step in steps:
            plan = replan(step.changes)
            if "gpu_layers" in step.changes and plan.decision.request.placed.gpu_layers == "all":
                continue
            if passes(plan) and plan.memory.fits:
                return _as_planned(step, plan)
            may_fit = plan.memory.is_tight or (plan.memory.is_partly_unsized and plan.memory.fits is None)
            if passes(plan) and may_fit and not decision.memory.is_tight:
                possible = possible or _as_planned(step, plan)
        return possible

    ladders = [steps for steps in _ladders(backend, decision, longest) if steps]
    singles = [remedy for steps in ladders if (remedy := mildest(steps))]
    if singles or decision.memory.is_tight:
        return sorted(singles, key=lambda remedy: not remedy.is_sure)
    cramped = doubtful = stepping_stone = None
    piles = _piles([steps[-1] for steps in ladders])
    if replan(piles[-1].changes).memory.fits is False:
        return []
    for pile in piles:
        plan = replan(pile.changes)
        if passes(plan):
            remedy = _as_planned(pile, plan)
            if not remedy.is_sure:
                doubtful = doubtful or remedy
            elif plan.settings.context < min(_USEFUL_CONTEXT, decision.settings.context):
                cramped = cramped or remedy
            else:
                return [remedy]
        elif plan.memory.fits is not False and can_go_on(plan, pile):
            stepping_stone = stepping_stone or _as_planned(pile, plan)._replace(is_sure=False)
    return [remedy for remedy in (cramped, doubtful, stepping_stone) if remedy][:1]


def _piles(steps: list[Remedy]) -> list[Remedy]:
    """Combinations of the most drastic step of each kind, before any that takes a later kind."""
    piles = [Remedy("", {})]
    for step in steps:
        piles += [Remedy(f"{pile.words}{step.words}, ", {**pile.changes, **step.changes}) for pile in piles]
    shortened = (Remedy(pile.words, {**pile.changes, "context": "auto"}) for pile in piles)
    return [pile for pair in zip(piles, shortened, strict=True) for pile in pair if pile.changes]


def _as_planned(remedy: Remedy, plan: Plan) -> Remedy:
    """Put the numbers that `auto` came to in their place."""
    request, changes = plan.decision.request, remedy.changes
    placed, count = request.placed, len(request.model.layers)
    experts = "all" if placed.cpu_experts == "all" else f"{placed.cpu_experts} of"
    words = remedy.words.removesuffix(", ").format(
        experts=f"{experts} {count}", layers=f"{placed.gpu_layers} of {count}"
    )
    if changes.get("gpu_layers") == "auto":
        changes = {**changes, "gpu_layers": placed.gpu_layers}
    if changes.get("context") == "auto":
        context = plan.settings.context
        words = f"{words} and a context of {context:,}".removeprefix(" and ")
        changes = {**changes, "context": context}
    return Remedy(words, changes, plan.memory.fits is True)


def _ladders(backend: Backend, decision: Decision, longest: int | None) -> Iterator[list[Remedy]]:
    """For each kind of change, its steps from mild to drastic."""
    settings, cache = decision.settings, decision.options.kv_cache
    could_shrink = decision.memory.cache_too_small or decision.request.model.is_recurrent
    if isinstance(cache.size, int) or (could_shrink and cache.size is None):
        yield [Remedy("a cache of just the needed size", {"kv_cache.size": "needed"})]
    if cache.full_window:
        yield [Remedy("sliding layers kept at their window", {"kv_cache.full_window": False})]
    narrower = {
        pair: Remedy(f"a cache of {describe_pair(pair)}", changes_for(pair))
        for pair in precision_ladder(backend, decision.request)
        if pair_bits(pair) < pair_bits((settings.k, settings.v))
    }
    yield [remedy for pair, remedy in narrower.items() if NOMINAL_BITS[pair[0]] > 4]
    if experts := moved_experts(backend, decision.request):
        yield [Remedy("the experts of {experts} layers in host RAM", experts)]
    if longest and min(_USEFUL_CONTEXT, settings.context // 2) <= longest < settings.context:
        yield [Remedy(f"a context of {longest:,}", {"context": longest})]
    counts = {settings.concurrency * eighths // 8 for eighths in range(8)} | {1}
    fewer = sorted((count for count in counts if 0 < count < settings.concurrency), reverse=True)
    yield [Remedy(f"concurrency {count}", {"concurrency": count}) for count in fewer]
    if (decision.options.max_requests or 0) > settings.concurrency:
        yield [Remedy(f"max_requests {settings.concurrency}", {"max_requests": settings.concurrency})]
    yield _other_fractions(backend, decision)
    yield more_gpus(backend, decision)
    yield from _fewer_features(decision)
    # 4-bit keys can ruin answers, and layers on the CPU ruin the speed.
    yield [remedy for pair, remedy in narrower.items() if NOMINAL_BITS[pair[0]] <= 4]
    if layers := moved_layers(backend, decision.request):
        yield [Remedy("only {layers} layers on the GPU (slow)", {**experts, **layers})]


def _fewer_features(decision: Decision) -> Iterator[list[Remedy]]:
    request, vision = decision.request, decision.options.model.vision
    if decision.options.speculation.chosen:
        yield [Remedy("no speculation", {"speculation": None})]
    if vision != "off" and (vision or request.model.multimodal or request.source.projector):
        yield [Remedy("text only", {"model.vision": "off"})]


def _other_fractions(backend: Backend, decision: Decision) -> list[Remedy]:
    fraction = decision.options.memory_fraction
    if not backend.fills_share:
        return [Remedy("all free memory", {"memory_fraction": None})] if fraction else []
    # Above the highest safe share, what the engine takes beyond its budget can be the obstacle.
    shares = [share for share in FRACTIONS if share > (fraction or 0)] or [FRACTIONS[-2]]
    return [Remedy(f"a memory fraction of {share}", {"memory_fraction": share}) for share in shares]


def more_gpus(backend: Backend, decision: Decision) -> list[Remedy]:
    """The profile's own stages and copies are kept for as long as that gains GPUs."""
    request, split = decision.request, decision.options.parallel
    present = len(request.machine.gpus)
    if backend.splits_by_layer or not request.gpus:
        return [Remedy("every GPU", {"gpus": None})] if len(request.gpus) < present else []
    count = present * split.nodes
    sizes = range(split.tensor + 1, count // (split.pipeline * split.data) + 1)
    wider = [size for size in sizes if divides_heads(request, size)]
    steps = [
        Remedy(f"{size * split.pipeline * split.data} GPUs", {"gpus": None, "parallel.tensor": size})
        for size in wider
    ]
    if max(wider, default=split.tensor) * split.pipeline < count:
        one_copy = {"parallel.data": None} if split.data > 1 else {}
        steps += [
            Remedy(
                f"{'one copy on ' * bool(one_copy)}{count} GPUs, as tensor {tensor} x pipeline {pipeline}",
                {"gpus": None, "parallel.tensor": tensor, "parallel.pipeline": pipeline, **one_copy},
            )
            for tensor, pipeline in full_splits(request, count)[:1]
        ]
    return steps
