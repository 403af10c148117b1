"""Servers that start one after another, each on the memory that those before it leave."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

from kvserve.core.findings import Changes, Finding
from kvserve.core.memory import Place, Role, Span
from kvserve.core.units import MIB, format_size
from kvserve.hardware.machine import Gpu
from kvserve.planning.fit import HOST_RAM
from kvserve.planning.fleet import rules
from kvserve.planning.passed_args import absorb
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan

_NOTHING = Span.exactly(0)
_LOW, _LIKELY, _HIGH = map(attrgetter, ("low", "likely", "high"))


def completed(plan: Plan, changes: Changes) -> Changes:
    return absorb(plan.backend, plan.facts.engine, plan.profile).completed(changes, plan.backend)


def changed(plan: Plan, changes: Changes) -> Plan:
    profile = plan.profile.with_changes(completed(plan, changes))
    return make_plan(profile, plan.backend, plan.facts, thorough=False)


def handles(plan: Plan) -> list[str]:
    return [gpu.handle for gpu in plan.decision.request.gpus]


def in_turn(plans: Sequence[Plan], *, thorough: bool) -> list[Plan]:
    """Each plan passes alone. One that is refused beside the others takes nothing from the later ones."""
    results: list[Plan] = []
    for plan in plans:
        running = [each for each in results if each.ok]
        results.append(_Turn(plan, running).judged(thorough=thorough) if running else plan)
    if not all(plan.ok for plan in results):
        return results
    return [
        plan.with_findings(_Turn(plans[at], results[:at] + results[at + 1 :]).review_restart())
        for at, plan in enumerate(results[:-1])
    ] + results[-1:]


def ram_held(plan: Plan, successor: Plan | None = None) -> Span:
    """Two processes that map one file may share its pages."""
    memory, request = plan.memory, plan.decision.request
    parts = [part for part in memory.parts if part.size and part.place is Place.HOST]
    held = memory.held if memory.place is Place.HOST else sum(filter(None, (p.size for p in parts)), _NOTHING)
    if successor and plan.backend.loads_gguf and successor.decision.request.source == request.source:
        mapped = sum(part.size.low for part in parts if part.size and part.role is Role.WEIGHTS)
        held = replace(held, low=max(0, held.low - mapped))
    on_gpus = zip(request.gpus, plan.backend.held(plan.decision), strict=True)
    return sum((size for gpu, size in on_gpus if gpu.unified), held)


class _Turn:
    def __init__(self, alone: Plan, running: Sequence[Plan]) -> None:
        self._alone = alone
        self._ram = sum((ram_held(each, alone) for each in running), _NOTHING)
        self._holders: dict[str, list[tuple[Plan, Span]]] = {}
        for each in running:
            for handle, size in zip(handles(each), each.backend.held(each.decision), strict=True):
                self._holders.setdefault(handle, []).append((each, size))
        self._neighbours = [each for each in running if set(handles(each)) & set(handles(alone))]
        self._running = running

    def judged(self, *, thorough: bool) -> Plan:
        plan = self._planned(_LIKELY, thorough=thorough)
        if shortage := self._overbooked() or self._out_of_ram(plan):
            return self._refused(plan, shortage)
        if plan.ok:
            is_sure = self._planned(_HIGH).verdict == plan.verdict
        elif (hopeful := self._planned(_LOW, thorough=thorough)).ok:
            plan, is_sure = hopeful, False
        else:
            return self._refused(plan, plan.errors[0].message)
        if not is_sure:
            message = f"{self._situation()} That is an estimate, and the fit depends on it."
            return plan.with_findings([rules.IN_DOUBT.found(message, fix="Try it, or leave more room.")])
        return plan.with_findings(self._review_loss(plan))

    def review_restart(self) -> list[Finding]:
        return [
            rules.NO_RESTART.found(
                f"It cannot restart while the others run. {error.message}",
                field=error.field,
                fix=error.fix,
                set=error.set,
            )
            for error in self._planned(_LOW).errors[:1]
        ]

    def _planned(self, end: Callable[[Span], int], *, thorough: bool = False) -> Plan:
        alone, machine = self._alone, self._alone.facts.machine
        machine = replace(
            machine.with_each_gpu(lambda gpu: self._left(gpu, end)),
            free_ram_bytes=machine.free_ram_bytes and max(1, machine.free_ram_bytes - end(self._ram)),
        )
        return make_plan(
            alone.profile, alone.backend, replace(alone.facts, machine=machine), thorough=thorough
        )

    def _left(self, gpu: Gpu, end: Callable[[Span], int]) -> Gpu:
        free = gpu.total_bytes if gpu.free_bytes is None else gpu.free_bytes
        if free is None:
            return gpu
        free -= sum(end(size) for _, size in self._holders.get(gpu.handle, ()))
        if gpu.unified and gpu.nominal_bytes:
            free = min(free, gpu.nominal_bytes - end(self._ram))
        return replace(gpu, free_bytes=max(1, free))  # 0 would pass for unknown

    def _overbooked(self) -> str | None:
        """SGLang, and vLLM with a cache that can grow, would start all the same, on less than their share."""
        alone, share = self._alone, self._alone.decision.options.memory_fraction
        if not share or alone.memory.kv_is_fixed:
            return None
        for gpu in alone.decision.request.gpus:
            total = gpu.total_bytes or 0
            # What a server takes beyond its own share is for the engine's rules to judge.
            booked = sum(
                min(size.low, total * (each.decision.options.memory_fraction or 1))
                for each, size in self._holders.get(gpu.handle, ())
            )
            if booked + share * total > total + MIB:
                return f"Its own fraction of {share} is {format_size(share * total)}."
        return None

    def _out_of_ram(self, plan: Plan) -> str | None:
        """For a server on a GPU, RAM that is merely not free is only a warning."""
        total = plan.facts.machine.ram_bytes
        if total and handles(plan) and (self._ram + ram_held(plan)).low > total:
            return next((each.message for each in plan.findings if each.code == HOST_RAM.code), None)
        return None

    def _refused(self, plan: Plan, reason: str) -> Plan:
        """One error stands for all that follow from the shortage."""
        own = next(
            (each for each in plan.findings if each.severity == "error" or each.code == HOST_RAM.code), None
        )
        error = rules.NO_ROOM.found(
            f"{self._situation()} {reason}",
            field=own.field if own else None,
            fix=own.fix if own and own.set else "Use smaller models, or more memory.",
            set=own.set if own else None,
        )
        known = {each.code for each in self._alone.findings}
        kept = tuple(each for each in plan.findings if each.code in known and each not in plan.errors)
        return replace(plan, findings=kept).with_findings([error])

    def _review_loss(self, plan: Plan) -> list[Finding]:
        figures = {"context": "settings.context", "capacity": "memory.capacity_tokens"}
        pairs = {name: (attrgetter(at)(plan), attrgetter(at)(self._alone)) for name, at in figures.items()}
        losses = [
            f" Its {name} is {now:,} tokens, and would be {alone:,} alone."
            for name, (now, alone) in pairs.items()
            if now and alone and now < alone
        ]
        return (
            [rules.SHARED.found(self._situation() + "".join(losses[:1]))]
            if losses or self._neighbours
            else []
        )

    def _situation(self) -> str:
        alone = self._alone
        names = ", ".join(each.profile.name for each in self._neighbours or self._running)
        if self._neighbours:
            gpu = min((self._left(each, _LIKELY) for each in alone.decision.request.gpus), key=_free)
            left, place = gpu.free_bytes and gpu.free_bytes - gpu.free_bytes % MIB, f"the {gpu.name}"
        else:
            left, place = max(0, (alone.facts.machine.free_ram_bytes or 0) - self._ram.likely), "the RAM"
        amount = "an unknown part" if left is None else format_size(left)
        return f"After the start of {names}, {amount} of {place} is free."


def _free(gpu: Gpu) -> int:
    return gpu.free_bytes or 0
