"""Plan a profile: pick the engine, gather the facts, run the planner."""

import os

from kvserve.backends import get_backend
from kvserve.backends.base import Backend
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
    for backend in candidate_backends(profile, gatherer):
        plans.append(make_plan(profile, backend, gatherer.facts(backend, profile.options(backend.name))))
        if plans[-1].ok:
            return plans[-1]
    return plans[0]


def candidate_backends(profile: Profile, gatherer: Gatherer) -> list[Backend]:
    options, machine = profile.options(), gatherer.machine
    if options.backend != "auto":
        return [get_backend(options.backend)]
    has_gpu = bool(machine.gpus) and options.gpus != () and machine.gpus[0].vendor != "apple"
    gguf_first = bool(options.model.gguf) or not has_gpu
    backends = sorted(map(get_backend, BACKENDS), key=lambda backend: backend.reads_gguf != gguf_first)
    if not options.model.hf:
        backends = [backend for backend in backends if backend.reads_gguf]
    backends = gatherer.with_release(backends)
    installed = [each for each in backends if gatherer.engine(each, profile.options(each.name)).is_installed]
    return installed or backends
