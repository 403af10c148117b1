"""Plan a profile: pick the engine, gather the facts, run the planner."""

import os

from kvserve.backends import get_backend
from kvserve.core.names import BACKENDS
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import Profile, load_profile


def plan(
    profile: Profile | str | os.PathLike[str],
    *,
    backend: str | None = None,
    gpu: str | None = None,
    engine_version: str | None = None,
) -> Plan:
    """Check a profile against this machine, or against the one that `gpu` describes."""
    loaded = profile if isinstance(profile, Profile) else load_profile(profile)
    return plan_with(
        loaded.with_changes({"backend": backend} if backend else {}), Gatherer(gpu, engine_version)
    )


def plan_with(profile: Profile, gatherer: Gatherer) -> Plan:
    """With `backend: auto`: the first engine that passes, or else the first one's refusal."""
    plans = []
    for name in _candidates(profile, gatherer):
        backend = get_backend(name)
        plans.append(make_plan(profile, backend, gatherer.facts(backend, profile.options(name))))
        if plans[-1].ok:
            return plans[-1]
    return plans[0]


def _candidates(profile: Profile, gatherer: Gatherer) -> list[str]:
    options, machine = profile.options(), gatherer.machine
    if options.backend != "auto":
        return [options.backend]
    has_gpu = bool(machine.gpus) and options.gpus != () and machine.gpus[0].vendor != "apple"
    gguf_first = bool(options.model.gguf) or not has_gpu
    backends = sorted(map(get_backend, BACKENDS), key=lambda backend: backend.reads_gguf != gguf_first)
    if not options.model.hf:
        backends = [backend for backend in backends if backend.reads_gguf]
    if wanted := gatherer.release:
        backends = [each for each in backends if each.oldest <= wanted <= each.newest] or backends
    installed = [each for each in backends if gatherer.engine(each, profile.options(each.name)).is_installed]
    return [backend.name for backend in installed or backends]
