"""Serve a profile for the length of a `with` block."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvserve.core.errors import CheckFailed, EngineFailed
from kvserve.core.observation import Observed, Verified
from kvserve.fetch.weights import fetch_weights
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import Plan
from kvserve.profile.loading import Profile, load_profile
from kvserve.runstate.claim import Claim
from kvserve.runstate.record import Record, State
from kvserve.supervise.events import Event, Observer
from kvserve.supervise.prepare import make_job, require_launchable, with_port
from kvserve.supervise.reservation import reserved
from kvserve.supervise.supervisor import Supervisor


class Server:
    """A running server. Its properties follow it through restarts."""

    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        self.plan = plan
        self.name: str = supervisor.job.name
        self.model: str = supervisor.job.model
        """What clients send as "model"."""
        self.url: str = supervisor.record.url or ""
        """Without /v1."""
        self.log_path: Path = supervisor.folder.log
        self._supervisor = supervisor

    def __repr__(self) -> str:
        return f"<Server {self.name} at {self.url}: {self._supervisor.record.state}>"

    @property
    def engine_pid(self) -> int | None:
        return self._supervisor.record.engine_pid

    @property
    def verified(self) -> tuple[Verified, ...]:
        return self._supervisor.verified

    @property
    def observed(self) -> Observed:
        return self._supervisor.observed

    def status(self) -> dict[str, Any]:
        """What `kvserve status NAME --json` prints."""
        return self._supervisor.record.as_json()


class _Progress(Observer):
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self.settled = threading.Event()
        self.ended = threading.Event()
        self.failure: Exception | None = None
        self.was_ready = False

    def event(self, event: Event, record: Record) -> None:
        self._report(event.message)
        if event.kind == State.READY:
            self.was_ready = True
            self.settled.set()

    def supervise(self, supervisor: Supervisor, claim: Claim) -> None:
        """The name is free once the server has ended, even if the program stays in its block."""
        try:
            with ExitStack() as cleanup:
                cleanup.callback(claim.release)
                cleanup.callback(claim.listen(supervisor.request_stop, supervisor.request_save))
                supervisor.run()
        except Exception as error:
            self.failure = error
        finally:
            self.ended.set()
            self.settled.set()


@contextmanager
def serve(
    profile: Plan | Profile | str | os.PathLike[str],
    *,
    verify: bool = True,
    force: bool = False,
    probes: bool = True,
    name: str | None = None,
    report: Callable[[str], None] = lambda step: None,
) -> Iterator[Server]:
    """Check, start, verify and supervise a server; stop all its processes when the block or program ends.

    Raises CheckFailed if the check has errors, unless `force`. Raises EngineFailed if the server does not
    start or, unless `verify` is off, runs with other settings; and on leaving, if it has failed for good.
    With `probes` off, kvserve sends a ready engine nothing: it notices an exit, but no hang.
    `report` is told each step, from another thread.
    """
    plan = _plan_here(profile)
    if not (plan.ok or force):
        raise CheckFailed(plan.errors)
    with with_port(plan, name) as (plan, _):
        yield from _supervised(plan, name, report, verify=verify, probes=probes)


def _plan_here(source: Plan | Profile | str | os.PathLike[str]) -> Plan:
    """A start is judged on the real machine, whatever the profile's target, and with all that runs on it."""
    if isinstance(source, Plan):
        machine = source.facts.machine
        if not machine.stopped and (machine.is_local or not source.decision.options.target):
            return source
        source = source.profile
    return plan_with(source if isinstance(source, Profile) else load_profile(source), Gatherer())


def _supervised(
    plan: Plan, name: str | None, report: Callable[[str], None], *, verify: bool, probes: bool
) -> Iterator[Server]:
    job = make_job(plan, name=name)
    require_launchable(plan, job)
    progress = _Progress(report)
    with reserved(job, owns_process=False) as claim:
        plan = fetch_weights(plan, report)
        job = replace(make_job(plan, name=name), verify=verify, probes=probes)
        supervisor = Supervisor(job, progress, owns_process=False)
    stop = partial(_stop, supervisor, progress.ended, os.getpid())
    threading.Thread(target=progress.supervise, args=(supervisor, claim), daemon=True).start()
    try:
        # A block that is never left is closed only after Python has halted the supervisor's thread.
        atexit.register(stop)
        progress.settled.wait()
        if not progress.was_ready:
            raise progress.failure or EngineFailed(f"{job.name} was stopped before it was ready.")
        yield Server(plan, supervisor)
    finally:
        atexit.unregister(stop)
        stop()
    if progress.failure:
        raise progress.failure


def _stop(supervisor: Supervisor, ended: threading.Event, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child has no supervisor to wait for, and the server is its parent's
    supervisor.request_stop()
    try:
        ended.wait()
    except BaseException:
        # A second Ctrl-C hurries the stop, and must not abandon it.
        supervisor.request_stop()
        ended.wait()
        raise
