"""Plan a profile: pick the engine, gather the facts, run the planner."""

import os
from collections.abc import Iterator

from kvserve.backends import get_backend
from kvserve.backends.base import Backend
from kvserve.core.names import CHECKPOINT_BACKENDS, GGUF_BACKENDS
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


def candidate_backends(profile: Profile, gatherer: Gatherer) -> Iterator[Backend]:
    """The installed engines that could serve it, best first; where there is none, all that could."""
    options, machine = profile.options(), gatherer.machine
    if options.backend != "auto":
        yield get_backend(options.backend)
        return
    has_gpu = bool(machine.gpus) and options.gpus != () and machine.gpus[0].vendor != "apple"
    if not options.model.hf:
        names = GGUF_BACKENDS
    elif options.model.gguf or not has_gpu:
        names = GGUF_BACKENDS + CHECKPOINT_BACKENDS
    else:
        names = CHECKPOINT_BACKENDS + GGUF_BACKENDS
    absent = []
    for backend in gatherer.backends(names):
        if gatherer.engine(backend, profile.options(backend.name)).is_installed:
            yield backend
        else:
            absent.append(backend)
    if len(absent) == len(list(gatherer.backends(names))):
        yield from absent
