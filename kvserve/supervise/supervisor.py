"""The state machine. One thread runs it and changes the state; all others only wake it."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from queue import Empty, SimpleQueue
from typing import TypeVar

from kvserve.core.errors import EngineFailed, ExitCode
from kvserve.core.observation import Counters, Observed, Verified
from kvserve.core.storage import explain_os_error
from kvserve.runstate.logfile import LogFile
from kvserve.runstate.record import Folder, State
from kvserve.supervise import secrets, startup, verify, warm
from kvserve.supervise.cache_health import advise, metrics_from
from kvserve.supervise.calls import Call
from kvserve.supervise.engine import Engine, mask_for
from kvserve.supervise.events import Event, Observer
from kvserve.supervise.gpus import GpuMemory
from kvserve.supervise.hangs import HangDetector
from kvserve.supervise.job import Job
from kvserve.supervise.launching import Launched, launch
from kvserve.supervise.notebook import Notebook
from kvserve.supervise.ports import port_taken
from kvserve.supervise.probes import Prober
from kvserve.supervise.reservation import first_record
from kvserve.supervise.restarts import RestartBudget

Result = TypeVar("Result")

TRANSITIONS = {
    State.STARTING: {State.READY, State.STOPPING},
    State.READY: {State.UNHEALTHY, State.RESTARTING, State.STOPPING},
    State.UNHEALTHY: {State.READY, State.RESTARTING, State.STOPPING},
    State.RESTARTING: {State.READY, State.RESTARTING, State.STOPPING},
    State.STOPPING: {State.STOPPED, State.FAILED},
}
_ORPHAN_GRACE_SECONDS = 0.5
"""For the workers of an engine that has died. They serve nobody, and hold the GPU."""
_KILL_SECONDS = 60.0
_GPU_SETTLE_SECONDS = 0.5
_PAUSE_SECONDS = 2.0
"""A longer gap in a loop of ours means that we were paused, and the engine with us."""
_WORKER_NODE_SECONDS = 2.0
"""A node with no API counts as started once it has lived this long."""


class GaveUp(EngineFailed):
    """The engine kept failing, and the profile's restarts are used up."""

    exit_code = ExitCode.GAVE_UP


class _Contradiction(EngineFailed):
    """The engine runs with other settings. It would do so again."""


class _StopRequested(Exception):
    pass


class _EngineExited(Exception):
    pass


class Supervisor:
    def __init__(
        self, job: Job, observer: Observer, *, owns_process: bool, head_start: Launched | None = None
    ) -> None:
        self.job, self._observer, self._head_start = job, observer, head_start
        self.folder = Folder(job.name)
        self.record = first_record(job, owns_process=owns_process)
        self.observed = Observed()
        self.verified: tuple[Verified, ...] = ()
        self._engine: Engine | None = None
        self._warm: warm.WarmStart | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._stop_requests = 0
        self._start_deadline = 0.0
        self._mask = mask_for(job)
        self._gpus = GpuMemory(job.gpu_meters)
        self._log = LogFile(self.folder.log, lambda text: observer.event(Event("warning", text), self.record))
        self._saved: dict[str, object] = {}
        self._has_lost_state = False
        self._advised: set[str] = set()

    def request_stop(self) -> None:
        """Safe in any thread and in a signal handler. A second request kills without waiting."""
        self._stop_requests += 1
        self._wake()

    def request_save(self) -> None:
        """The state folder was deleted and made anew. Safe in any thread."""
        self._has_lost_state = True
        self._wake()

    def run(self) -> None:
        """Return after a requested stop, or raise EngineFailed. Either way no process is left."""
        try:
            self._emit(State.STARTING, f"Starting {self.job.title}")
            self._keep_alive()
        except _StopRequested:
            self._shut_down(State.STOPPED, "Stopped")
        except EngineFailed as error:
            kind = GaveUp if isinstance(error, GaveUp) else EngineFailed
            failure = kind(self._mask.text(f"{error}\nLog: {self.folder.log}"))
            self._shut_down(State.FAILED, str(failure))
            raise failure from None
        finally:
            if self._engine:
                self._engine.tree.kill()
            self._log.close()

    def _keep_alive(self) -> None:
        policy, budget = self.job.policy, RestartBudget(self.job.policy)
        while True:
            cause, was_ready = self._run_once()
            if was_ready and self._warm and self._warm.restored_tokens:
                warm.forget(self.job.name)  # it may be the cause, and would be so again
            self.record.last_failure = cause = self._mask.text(cause)
            if self.record.state is State.STARTING or policy.policy == "never":
                raise EngineFailed(cause)
            delay = budget.next_delay(time.monotonic(), was_ready=was_ready)
            if delay is None:
                raise GaveUp(f"Gave up after {self.record.restarts} restarts. {cause}")
            self.record.restarts += 1
            self._enter(State.RESTARTING, f"{cause}\nRestarting" + (f" in {delay:g} s." if delay else "."))
            self._end_engine()
            gc.collect()  # an ended run is a cycle, and an idle process seldom makes a full collection
            self._wait(delay)

    def _run_once(self) -> tuple[str, bool]:
        """Why the engine must go, and whether it had been ready."""
        title, has_died = self.job.title, False
        try:
            cause = f"{title} hangs: {self._watch(*self._start())}."
        except _Contradiction:
            raise
        except EngineFailed as error:
            cause = str(error)
        except OSError as error:
            cause = f"Cannot run {title}: {explain_os_error(error)}."
        except _EngineExited:
            assert self._engine
            has_died, when = True, "" if self._engine.was_ready else f" while {self._engine.monitor.phase}"
            cause = f"{title} {self._engine.how_it_ended()}{when}."
        if not (engine := self._engine):
            return cause, False
        engine.output.catch_up()
        if "\nFix:" not in cause and (found := engine.diagnosis(died=has_died)):
            cause += f"\nIt said: {found.line}" if found.line else ""
            cause += f"\nFix: {found.fix.replace('.NAME.', f'.{self.job.backend}.')}" if found.fix else ""
        if self.job.notebook:
            self._note_failure(engine, self.job.notebook)
        return cause, engine.was_ready

    def _start(self) -> tuple[Engine, Counters | None]:
        job, began = self.job, time.monotonic()
        self._start_deadline = began + job.policy.startup_timeout
        launched, self._head_start = self._head_start, None
        if not launched:
            self._wait(0)
        kept = self._warm = self._prepare_warm_start()
        launched = launched or launch(job, kept.arguments if kept else ())
        self._gpus = launched.gpus
        engine = self._engine = Engine(job, launched, self._store_output, self._wake)
        self.record.engine_pid, self.record.processes = engine.tree.pid, engine.tree.stamps()
        self.record.detail = engine.monitor.phase
        self._save()
        if not job.serves_api:
            self._wait(_WORKER_NODE_SECONDS)
            engine.mark_ready()
            self._enter(State.READY, "This node is running; clients talk to rank 0")
            return engine, None
        self._while_loading(engine, began, lambda: startup.await_health(engine))
        if not engine.tree.owns(job.port):
            self._wait(_ORPHAN_GRACE_SECONDS)  # it may just have died
            raise port_taken(job.port)
        if kept:
            self._restore_cache(engine, kept, began)
        engine.monitor.phase = "computing a first token"
        proof = self._while_loading(engine, began, lambda: startup.prove(engine))
        self.record.processes = engine.tree.stamps()
        self._verify(proof.observed)
        engine.mark_ready()
        self._publish(engine.tally.added_to(proof.counters), proof.counters)
        self._enter(State.READY, f"Ready after {time.monotonic() - began:.1f} s at {self.record.url}")
        return engine, proof.counters

    def _prepare_warm_start(self) -> warm.WarmStart | None:
        if not self.job.persist_bytes:
            warm.forget(self.job.name)
            return None
        try:
            return warm.WarmStart(self.job, secrets.environment_for(self.job.launch))
        except OSError as error:
            self._emit("warning", f"The cache is not kept: {explain_os_error(error)}.")
            return None

    def _restore_cache(self, engine: Engine, kept: warm.WarmStart, began: float) -> None:
        engine.monitor.phase = "restoring the cache"
        for event in self._while_loading(engine, began, lambda: kept.restore(engine.client(None))):
            self._emit(event.kind, event.message)
        if kept.restored_tokens:
            engine.monitor.routes = ()  # a request of ours would take one of the slots

    def _save_cache(self) -> None:
        if not ((engine := self._engine) and (kept := self._warm)):
            return
        is_recurrent = bool(self.observed.has_recurrent_state)
        call = Call(lambda: kept.save(engine.client(None), is_recurrent=is_recurrent), self._wake)
        self._idle(self.job.policy.stop_timeout, lambda: call.is_done or self._stop_requests > 1)
        late = Event("warning", "Stopping before every slot is saved; health.stop_timeout sets the wait.")
        for event in call.result() if call.is_done else [late]:
            self._emit(event.kind, event.message)

    def _while_loading(self, engine: Engine, began: float, work: Callable[[], Result]) -> Result:
        call, limit, told = Call(work, self._wake), self.job.policy.startup_timeout, began
        now = time.monotonic()
        while not self._wait(0.25, lambda: call.is_done):
            before, now, phase = now, time.monotonic(), engine.monitor.phase
            if now - before > _PAUSE_SECONDS:
                self._start_deadline += now - before
            if now > self._start_deadline:
                raise EngineFailed(
                    f"{self.job.title} was not ready after {limit:g} s, and still {phase}. "
                    "If it is only slow, raise health.startup_timeout."
                )
            if phase != self.record.detail or now - told >= 30:
                self.record.detail, told = phase, now
                self._emit("phase", f"{phase.capitalize()} ({now - began:.0f} s)")
        return call.result()

    def _verify(self, observed: Observed) -> None:
        wanted, earlier = self.job.wanted, self.verified
        self.observed, self.verified = observed, verify.verify(wanted, observed)
        self.record.verified = [asdict(row) for row in self.verified]
        self.record.memory = verify.memory_rows(wanted, observed, self._gpu_bytes())
        self._note_verified()
        if self.verified != earlier:
            listed = (f"{row.setting} {verify.shown(row.effective)}" for row in self.verified)
            self._emit("verified", f"In effect: {', '.join(listed)}")
        if self.job.verify and (cause := verify.contradiction(self.verified)):
            raise _Contradiction(f"{cause} To serve all the same, pass --no-verify.")
        for row in self.verified:
            if row.ok is False:
                self._emit("warning", f"{verify.difference(row)}.")

    def _note_verified(self) -> None:
        """A restart is left out: the plan's free memory is long out of date."""
        if (notebook := self.job.notebook) and not self.record.restarts:
            pids = set(map(int, self.record.processes))
            is_alone = not self._gpus.others_changed(notebook.in_use, pids)
            notebook.verified(self.observed, self.verified, self._gpus.held_by(pids), is_alone=is_alone)

    def _note_failure(self, engine: Engine, notebook: Notebook) -> None:
        if engine.was_ready:
            notebook.failed_while_serving(engine.witness())
        elif self.record.state is State.STARTING:
            with suppress(EngineFailed):
                self._end_engine()  # what is still in use then belongs to others
            if not self._gpus.others_changed(notebook.in_use, ()):
                notebook.failed_to_start(engine.monitor, self._mask)

    def _watch(self, engine: Engine, at_start: Counters | None) -> str:
        """Return only when the engine hangs."""
        policy = self.job.policy
        while not (self.job.probes and self.job.serves_api):
            self._wait(policy.interval)
            self._save()
        prober = Prober(engine, at_start, self._wake)
        detector = HangDetector(policy, on_gpu=self.job.wanted.gpu_layers == "all")
        while True:
            self._wait(policy.interval)
            calls = prober.begin_round()
            alive = calls[0]
            self._wait(policy.timeout, lambda: all(call.is_done for call in calls))  # noqa: B023
            self._wait(float("inf"), lambda: alive.is_done)  # noqa: B023
            reading = prober.reading(alive.result())
            if cause := detector.judge(reading):
                return cause
            self._publish(engine.tally.added_to(prober.counters), prober.own_traffic)
            if detector.failures and self.record.state is State.READY:
                self._enter(State.UNHEALTHY, f"{self.job.title} is unhealthy: {reading.fault}.")
            elif not detector.failures and self.record.state is State.UNHEALTHY:
                self._enter(State.READY, f"{self.job.title} answers again.")
            self._save()

    def _publish(self, counters: Counters | None, own: Counters | None) -> None:
        self.record.metrics = metrics_from(counters, own) | {
            "capacity_tokens": self.observed.capacity_tokens,
            "gpu_memory_bytes": self._gpu_bytes(),
            "restarts_total": self.record.restarts,
        }
        advice = advise(self.record.metrics, self.job.name)
        self.record.advice = list(advice.values())
        for subject in advice.keys() - self._advised:
            self._advised.add(subject)
            self._emit("warning", advice[subject])

    def _gpu_bytes(self) -> int | None:
        return self._gpus.taken_by(set(map(int, self.record.processes)))

    def _shut_down(self, final: State, message: str) -> None:
        was_serving = self.record.state is State.READY and final is State.STOPPED
        self._enter(State.STOPPING, f"Stopping {self.job.title}")
        if was_serving:
            self._save_cache()
        with suppress(EngineFailed):
            self._end_engine()
        if self._warm:
            self._warm.close()
        self.record.pid = self.record.stamp = None
        self._enter(final, message)

    def _end_engine(self) -> None:
        """TERM and CONT, TERM again, then KILL. Return when the processes and their GPU memory are gone."""
        if not (engine := self._engine):
            return
        tree, timeout = engine.tree, self.job.policy.stop_timeout
        self._engine, pids = None, {process.pid for process in tree.refresh()} | {tree.pid}

        def is_pointless() -> bool:
            return tree.server_has_ended or self._stop_requests > 1

        if not tree.server_has_ended:
            tree.ask_to_end(everyone=False)
            self._idle(timeout / 4, is_pointless)
        tree.ask_to_end(everyone=True)
        self._idle(timeout * 3 / 4, is_pointless)
        self._idle(min(timeout, _ORPHAN_GRACE_SECONDS), lambda: tree.is_gone)
        tree.kill()
        is_gone = self._idle(_KILL_SECONDS, lambda: tree.is_gone and not self._gpus.is_held_by(pids))
        engine.close()
        if not is_gone:
            raise EngineFailed(f"{self.job.title} outlived SIGKILL. A driver or a network disk may be stuck.")
        # Where NVML names no pid of ours, wait until the memory is back, or has stopped coming back.
        used = None
        while not self._gpus.is_as_before() and (used is None or sum(self._gpus.in_use() or ()) < used):
            used = sum(self._gpus.in_use() or ())
            self._idle(_GPU_SETTLE_SECONDS, self._gpus.is_as_before)
        self.record.engine_pid, self.record.processes, self.record.advice = None, {}, []
        self.record.metrics = metrics_from(None, None) | {"restarts_total": self.record.restarts}

    def _wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Like `_idle`, but a stop request or the engine's exit breaks in."""

        def check() -> bool:
            if self._stop_requests:
                raise _StopRequested
            if self._engine and self._engine.tree.has_exited:
                raise _EngineExited
            return until()

        return self._idle(seconds, check, self._observer.pulse_seconds)

    def _idle(self, seconds: float, until: Callable[[], bool], step: float = 0.02) -> bool:
        """Whether `until` came true in time."""
        deadline = time.monotonic() + seconds
        while not until():
            self._observer.pulse(self.record)
            if self._has_lost_state:
                self._has_lost_state, self._saved = False, {}
                self._log.close()
                self._emit("warning", f"Files in {self.folder.path} were deleted, and have been made anew.")
            if (left := deadline - time.monotonic()) <= 0:
                return False
            with suppress(Empty):
                self._wakeups.get(timeout=min(left, step))
        return True

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _enter(self, state: State, message: str) -> None:
        assert state in TRANSITIONS[self.record.state], (self.record.state, state)
        self.record.state, self.record.since = state, time.time()
        self.record.detail = message if state in (State.UNHEALTHY, State.RESTARTING, State.FAILED) else None
        self._emit(state, message)

    def _emit(self, kind: str, message: str) -> None:
        self._save()
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        lines = "".join(f"[kvserve {stamp}] {line}\n" for line in message.splitlines())
        self._log.write(lines.encode(errors="backslashreplace"))
        self._observer.event(Event(str(kind), message), self.record)

    def _store_output(self, data: bytes) -> None:
        self._log.write(data)
        self._observer.output(data)

    def _save(self) -> None:
        """A full disk must not stop the server; the next round tries again."""
        with suppress(OSError):
            if (current := asdict(self.record)) != self._saved or not self.folder.has_record():
                self.folder.write(self.record)
                self._saved = current
