"""Passed flags that change memory by an amount that kvserve cannot work out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.effects import Effect, Kind
from kvserve.backends.contract.records import Answer, Request
from kvserve.core.findings import Finding
from kvserve.core.memory import Memory, Place, Role
from kvserve.planning import fit, general, workers

_NOT_CLASSIFIED = Effect(Kind.CHANGES, "is new to kvserve, and may change the memory")
_MAY_FREE = {Kind.FREES, Kind.CHANGES, Kind.REDEFINES}
_REST_ON_THE_MODEL = (
    general.CONTEXT_ABOVE_LIMIT,
    workers.HEADS_DO_NOT_DIVIDE,
    workers.MORE_STAGES_THAN_LAYERS,
)


def find_unsized(
    backend: Backend, flags: Iterable[PassedFlag], answer: Answer | None = None
) -> dict[Effect, str]:
    """Each effect, with the first flag that has it."""
    found: dict[Effect, str] = {}
    for flag in flags:
        effect = backend.effect(flag) or _NOT_CLASSIFIED
        if effect.does and not (answer and answer.accounts_for(flag.name, effect)):
            found.setdefault(effect, flag.name)
    return found


def _kinds(request: Request) -> set[Kind]:
    return {effect.kind for effect in request.unsized}


def with_unsized(backend: Backend, request: Request, memory: Memory) -> Memory:
    """The flags become parts of unknown size, and no figure is left that they make wrong."""
    kinds = _kinds(request)
    for effect, name in request.unsized.items():
        if effect.kind is not Kind.FREES:
            place = Place.HOST if effect.kind is Kind.ADDS_HOST else None
            memory = memory.with_part(name, Role.UNSIZED, None, place)
    if kinds & _MAY_FREE:
        memory = replace(memory, may_be_less=True)
    if kinds & {Kind.FREES, Kind.REDEFINES}:
        memory = memory.with_weights(None)
    if Kind.REDEFINES in kinds or (backend.fills_share and memory.is_partly_unsized):
        is_given = memory.kv_is_fixed and backend.fills_share and Kind.REDEFINES not in kinds
        memory = replace(memory if is_given else memory.with_cache(None), capacity_tokens=None)
    return memory


def doubted_codes(backend: Backend, request: Request) -> set[str]:
    """The errors whose cause the flags may have removed."""
    kinds = _kinds(request)
    rules = [*backend.memory_rules, fit.HOST_RAM] if kinds & _MAY_FREE else []
    return {rule.code for rule in (*rules, *(_REST_ON_THE_MODEL if Kind.REDEFINES in kinds else ()))}


def review_unsized(backend: Backend, request: Request) -> Iterator[Finding]:
    for effect, name in request.unsized.items():
        yield backend.unsized_rule.found(
            f"{name} {effect.does}.",
            field=f"backends.{backend.name}.args",
            fix="kvserve cannot size that, so only a launch can tell whether it fits.",
        )
