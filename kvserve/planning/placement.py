"""From `cpu_experts: auto` and `gpu_layers: auto` to the fastest placement that fits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Placement, Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.planning.context import AUTO_CONTEXT, Decide, is_possible, largest
from kvserve.planning.measurements import history_of

CHOSEN = Rule(
    "placement-chosen",
    Severity.INFO,
    "What stays in host RAM",
    "`auto` keeps as much on the GPU as is sure to fit. Experts move first, since a token reads few of "
    "them, and whole layers only after that. With `gpu_layers: auto`, a context of `auto` or `max` shrinks "
    "to 4,096 tokens before a layer moves, and `max` takes only the room that is left over.",
    "common/fit.cpp in llama.cpp 1.0",
)

_SHORTEST_CONTEXT = 4096

Decider = Callable[[Request], Decide]


def for_context_search(backend: Backend, request: Request, decider: Decider) -> Request:
    """The placement under which `context: auto` and `max` are worked out."""
    ladder = _ladder(backend, request)
    if request.placement and request.options.gpu_layers == "auto":
        return request
    with_all_layers = [step for step in ladder if step.gpu_layers == ladder[0].gpu_layers]
    roomiest = replace(request, placement=with_all_layers[-1]) if ladder else request
    if not ladder or request.options.gpu_layers != "auto" or request.options.context not in ("auto", "max"):
        return roomiest
    decide, usual = decider(roomiest), min(AUTO_CONTEXT, request.context_limit or AUTO_CONTEXT)
    context = largest(lambda tokens: is_possible(decide(tokens), surely=True), usual)
    return fastest(backend, request, decider, max(context, min(usual, _SHORTEST_CONTEXT)))


def fastest(backend: Backend, request: Request, decider: Decider, context: int) -> Request:
    """The first step that is sure to fit; else the first that is likely to, or may; else the last."""
    steps = [replace(request, placement=step) for step in _ladder(backend, request)]
    for is_enough in (partial(is_possible, surely=True), _is_likely, partial(is_possible, surely=False)):

        def holds(step: Request, is_enough: Callable[[Decision], bool] = is_enough) -> bool:
            return is_enough(decider(step)(context))

        # The first step can need less than the second, which makes room for copies from the host.
        at = 0 if not steps or holds(steps[0]) else bisect_left(steps, True, lo=1, key=holds)
        if at < len(steps):
            # A step that has been measured may be sure to fit although the next ones are not.
            return next((step for step in steps[:at] if history_of(step).starts and holds(step)), steps[at])
    return steps[-1] if steps else request


def _is_likely(decision: Decision) -> bool:
    memory = decision.memory
    return bool(memory.is_tight and memory.required and memory.required.likely <= (memory.budget_bytes or 0))


def review_placement(request: Request) -> Iterator[Finding]:
    chosen, options, count = request.placement, request.options, len(request.model.layers)
    if chosen and options.cpu_experts == "auto" and chosen.cpu_experts:
        some = "all" if chosen.cpu_experts == "all" else f"{chosen.cpu_experts} of"
        yield CHOSEN.found(f"The experts of {some} {count} layers stay in host RAM.", field="cpu_experts")
    if chosen and options.gpu_layers == "auto" and chosen.gpu_layers != "all":
        message = f"gpu_layers is {chosen.gpu_layers}, the most that fit."
        yield CHOSEN.found(message, field="gpu_layers")


def _ladder(backend: Backend, request: Request) -> list[Placement]:
    """From fast to slow. It is empty where there is nothing to choose."""
    options, count = request.options, len(request.model.layers)
    if not (backend.splits_by_layer and request.gpus and "auto" in (options.gpu_layers, options.cpu_experts)):
        return []
    steps = [first := replace(request, placement=None).placed]
    if options.cpu_experts == "auto" and request.model.experts and "cpu_experts" not in backend.unsupported:
        steps += [first._replace(cpu_experts=layers) for layers in range(1, count)]
        steps += [first._replace(cpu_experts="all")] if count else []
    if options.gpu_layers == "auto":
        # A run without the GPU has no more room than one that shares the host's memory.
        last, fewest = steps[-1], int(request.gpus[0].unified)
        steps += [last._replace(gpu_layers=layers) for layers in range(count, fewest - 1, -1) if count]
    return steps
