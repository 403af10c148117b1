"""From `auto`, `max` and `model` to a number of tokens."""

from collections.abc import Callable

from kvserve.backends.contract.records import Decision, Request
from kvserve.core.findings import Finding, Rule, Severity

CHOSEN = Rule(
    "context-chosen",
    Severity.INFO,
    "The context in tokens",
    "`auto` is the least of 32k, the model's limit and what fits. `max` is the longest that is sure to "
    "fit, and `model` is the model's limit.",
)
UNDECIDED = Rule(
    "context-unknown",
    Severity.WARNING,
    "The context cannot be worked out",
    "`max` needs the model's layers and the memory, and `model` needs the model's limit. Without them "
    "the context is that of `auto`.",
    unknown=True,
)

AUTO_CONTEXT = 32 * 1024
STEP = 256
_CONTEXT_OF_AN_UNKNOWN_MODEL = 4096
_LONGEST_SEARCHED = 2**24

Decide = Callable[[int], Decision]


def choose_context(request: Request, decide: Decide, sized: Decide) -> tuple[int, list[Finding]]:
    """`sized` leaves out the passed flags of unknown size, and is the best guide where there are any."""
    wanted, limit = request.options.context, request.context_limit
    if isinstance(wanted, int):
        return wanted, []
    if wanted == "model" and limit:
        return limit, [CHOSEN.found(f"The context is {limit:,} tokens, the model's limit.", field="context")]
    if wanted == "max" and (longest := longest_context(request, decide)):
        why = "the model's limit" if longest == limit else "the longest that fits"
        return longest, [CHOSEN.found(f"The context is {longest:,} tokens, {why}.", field="context")]
    usual = min(AUTO_CONTEXT, limit or (AUTO_CONTEXT if request.is_sized else _CONTEXT_OF_AN_UNKNOWN_MODEL))
    context = largest(lambda tokens: is_possible(sized(tokens), surely=True), usual)
    context = (
        context or largest(lambda tokens: is_possible(sized(tokens), surely=False), min(usual, 4096)) or usual
    )
    if context < min(usual, _CONTEXT_OF_AN_UNKNOWN_MODEL) and decide(context).memory.may_be_less:
        context = usual
    if wanted != "auto" and decide(context).memory.fits is not False:
        message = f"context: {wanted} cannot be worked out, so it is {context:,}."
        return context, [
            UNDECIDED.found(message, field="context", fix="Give a number.", set={"context": context})
        ]
    why = ", the model's limit" if context == limit else ""
    if context < usual:
        why = ", as memory is short" if request.unsized else ", the longest that fits"
    return context, [CHOSEN.found(f"The context is {context:,} tokens{why}.", field="context")]


def longest_context(request: Request, decide: Decide) -> int | None:
    """The longest that is sure to fit: 0 where none can, None where that is unknown."""
    longest = largest(
        lambda tokens: decide(tokens).memory.fits is True, request.context_limit or _LONGEST_SEARCHED
    )
    return longest or (0 if decide(STEP).memory.fits is False else None)


def is_possible(decision: Decision, *, surely: bool) -> bool:
    return decision.memory.fits is not False and not (surely and decision.memory.is_tight)


def largest(holds: Callable[[int], bool], ceiling: int, step: int = STEP) -> int:
    """The ceiling, or else the largest multiple of the step below it for which it holds; else 0."""
    if holds(ceiling):
        return ceiling
    low, high = 0, ceiling // step
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle * step) else (low, middle - 1)
    return low * step
