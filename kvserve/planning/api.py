"""Plan a profile: pick the engine, gather the facts, run the planner."""

import os
from collections.abc import Iterator, Sequence

from kvserve.backends.contract.backend import Backend
from kvserve.core.engines import ENGINES
from kvserve.hardware.vendors import vendor_of
from kvserve.planning.facts import Gatherer
from kvserve.planning.general import ENGINE_PASSED_OVER, review_command
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.planning.running import as_if_stopped
from kvserve.planning.targets import gpu_for
from kvserve.profile.loading import Profile, load_profile


def plan(
    profile: Profile | str | os.PathLike[str],
    *,
    backend: str | None = None,
    gpu: str | Sequence[str] | None = None,
    engine_version: str | None = None,
) -> Plan:
    """Check a profile against this machine, or against the one that `gpu` or its `target` describes."""
    loaded = profile if isinstance(profile, Profile) else load_profile(profile)
    named = gpu if gpu is None or isinstance(gpu, str) else ",".join(gpu) or "none"
    gatherer = Gatherer(gpu_for(loaded, named), engine_version)
    chosen = loaded.with_changes({"backend": backend} if backend else {})
    if (machine := as_if_stopped(gatherer.machine, [chosen.name])).stopped:
        gatherer = Gatherer(machine, engine_version)
    return plan_with(chosen, gatherer)


def plan_with(profile: Profile, gatherer: Gatherer) -> Plan:
    """With `backend: auto`: the first engine that passes, or else the first one's refusal."""
    refused: list[Plan] = []
    for backend in candidate_backends(profile, gatherer):
        tried = make_plan(profile, backend, gatherer.facts(backend, profile))
        if tried.ok:
            return _with_reasons_for_choice(tried, refused, gatherer)
        refused.append(tried)
    return _with_reasons_for_choice(refused[0], [], gatherer)


def _with_reasons_for_choice(chosen: Plan, refused: list[Plan], gatherer: Gatherer) -> Plan:
    reasons = [
        ENGINE_PASSED_OVER.found(
            f"{each.backend.title} was passed over. {each.errors[0].message}", field="backend"
        )
        for each in refused
    ]
    names = _preferred_names(chosen.profile, gatherer)
    for backend in gatherer.backends(names[: names.index(chosen.backend.name)]):
        options = chosen.profile.options(backend.name)
        reasons += review_command(backend, gatherer.engine(backend, options), options)
    return chosen.with_findings(reasons)


def _preferred_names(profile: Profile, gatherer: Gatherer) -> tuple[str, ...]:
    options, machine = profile.options(), gatherer.machine
    if options.backend != "auto":
        return (options.backend,)
    for_gguf = tuple(name for name, engine in ENGINES.items() if engine.loads_gguf)
    others = tuple(name for name in ENGINES if name not in for_gguf)
    if not options.model.hf:
        return for_gguf
    has_gpu = bool(machine.gpus) and options.gpus != () and vendor_of(machine.gpus[0]).runs_checkpoints
    if options.model.gguf or not has_gpu:
        return for_gguf + others
    return others + for_gguf


def candidate_backends(profile: Profile, gatherer: Gatherer) -> Iterator[Backend]:
    """The installed or pinned engines that could serve it, best first; with none, all that could."""
    names = _preferred_names(profile, gatherer)
    # On another machine none is installed, which spares loading each engine's package to look.
    may_be_there = gatherer.machine.is_local or any(profile.options(name).release for name in names)
    is_any_there = False
    for backend in gatherer.backends(names) if may_be_there else ():
        options = profile.options(backend.name)
        if options.release or gatherer.engine(backend, options).is_installed:
            is_any_there = True
            yield backend
    if not is_any_there:
        yield from gatherer.backends(names)
