"""The long-lived half of `kvserve up`.

`up` turns into this program once it has a job, and so sheds the memory of planning and converting.
"""

import os
import pickle
import signal
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from kvserve.cli import server_report
from kvserve.cli.console import Console, Style
from kvserve.core.errors import EngineFailed, ExitCode, KvserveError
from kvserve.runstate.claim import Claim
from kvserve.runstate.record import Record, State
from kvserve.supervise.drain import lines_of
from kvserve.supervise.events import Event, Observer
from kvserve.supervise.job import Job
from kvserve.supervise.launching import Launched, launch
from kvserve.supervise.notify import ServiceManager

_VARIABLE = "KVSERVE_HANDOVER_{}"
_VARIABLE_BYTES = 100_000
"""Linux allows one variable 128 KiB. A file has no such limit, but a disk or quota may be full."""


@dataclass(frozen=True)
class Handover:
    job: Job
    claim: Claim
    style: Style
    metrics_port: int | None
    port_hold: int | None = None
    """The open file that keeps other servers off an automatic port."""
    ready_pipe: int | None = None
    """With --detach: where the waiting `up` learns that the server is ready."""
    head_start: Launched | None = None
    """The engine, which loads while the resident does."""


def stop_signals() -> list[signal.Signals]:
    """A hang-up stays ignored under nohup."""
    hang_up = getattr(signal, "SIGHUP", None)
    heeded = [hang_up] if hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *heeded]


def hand_over(handover: Handover, *, detach: bool, meanwhile: Callable[[], None]) -> NoReturn:
    """Become the resident, or with `detach` start it and wait until its server is ready.

    `meanwhile` is work that the engine's start need not wait for.
    """
    # A signal that comes from here on waits for its new handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    files = [handover.claim.lock, handover.claim.control]
    runs_from_checkout = Path(sys.path[0]).absolute() == Path(__file__).parents[2]
    command = [sys.executable, *([] if runs_from_checkout else ["-P"]), "-m", __name__, handover.job.name]
    if not detach:
        # Only a supervisor restores a kept cache. It also tries again what fails here, and tells why.
        with suppress(EngineFailed, OSError):
            if not handover.job.persist_bytes:
                launched = launch(handover.job)
                handover = replace(handover, head_start=launched)
                files += [launched.keeper.line, launched.output]
        meanwhile()
        for file in files:
            os.set_inheritable(file, True)
        os.execve(sys.executable, command, _environment_with(handover))
    meanwhile()
    ready, theirs = os.pipe()
    environment = _environment_with(replace(handover, ready_pipe=theirs))
    inherited = [*files, theirs, *filter(None, [handover.port_hold])]
    resident = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True
    )
    for file in (*files, theirs):
        os.close(file)
    for number in stop_signals():
        signal.signal(number, lambda *_: resident.terminate())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    code = 0 if os.read(ready, 1) else resident.wait()
    sys.exit(code if code >= 0 else ExitCode.ENGINE_FAILED)


def _environment_with(handover: Handover) -> dict[str, str]:
    text = b64encode(pickle.dumps(handover)).decode()
    parts = (text[at : at + _VARIABLE_BYTES] for at in range(0, len(text), _VARIABLE_BYTES))
    return os.environ | {_VARIABLE.format(number): part for number, part in enumerate(parts)}


def _take_handover() -> Handover:
    parts: list[str] = []
    while part := os.environ.pop(_VARIABLE.format(len(parts)), None):
        parts.append(part)
    handover: Handover = pickle.loads(b64decode("".join(parts)))
    return handover


class _Reporter(Observer):
    def __init__(self, handover: Handover, console: Console) -> None:
        self._handover, self._console = handover, console
        self._service = ServiceManager()
        self._was_ready = False
        self.pulse_seconds = min(self.pulse_seconds, self._service.period)

    def event(self, event: Event, record: Record) -> None:
        console = self._console
        self._service.announce(record.state, event.message)
        if event.kind == "verified":
            if console.style.json_log:
                console.log(event.kind, event.message, verified=record.verified, memory=record.memory)
            else:
                console.write(2, "\n".join([*server_report.verification(record, sys.stderr), ""]))
        elif event.kind != State.FAILED:
            console.log(event.kind, event.message, state=record.state, url=record.url)
        if event.kind == State.READY and not self._was_ready:
            self._was_ready = True
            self._announce_first_readiness(record)

    def _announce_first_readiness(self, record: Record) -> None:
        console, handover = self._console, self._handover
        console.document(record.as_json())
        if record.url and not (handover.style.json_document or handover.style.json_log):
            stop = "Ctrl-C" if handover.ready_pipe is None else f"`kvserve down {record.name}`"
            lines = server_report.invitation(record, handover.job.key_variable)
            console.write(1, "\n".join([*lines, f"Stop it with {stop}."]))
        if handover.ready_pipe is not None:
            console.flush()
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), 1)
                os.dup2(nowhere.fileno(), 2)
            with suppress(OSError):
                os.write(handover.ready_pipe, b"!")
            os.close(handover.ready_pipe)

    def pulse(self, record: Record) -> None:
        self._service.pulse(record.state)

    def output(self, data: bytes) -> None:
        if self._console.style.engine_output:
            self._console.engine_output(lines_of(data))


def _reap_strays(*_: object) -> None:
    """PID 1 inherits every orphan of its container."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> int:
    from kvserve.supervise.supervisor import Supervisor

    handover = _take_handover()
    job, console = handover.job, Console(handover.style, handover.job.name)
    supervisor = Supervisor(
        job, _Reporter(handover, console), owns_process=True, head_start=handover.head_start
    )
    for number in stop_signals():
        signal.signal(number, lambda *_: supervisor.request_stop())
    if os.getpid() == 1:
        signal.signal(signal.SIGCHLD, _reap_strays)
        _reap_strays()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    stop_listening = handover.claim.listen(supervisor.request_stop, supervisor.request_save)
    try:
        if handover.metrics_port:
            from kvserve.supervise.exporter import export

            export(supervisor.record, job.host, handover.metrics_port)
        supervisor.run()
        console.document(supervisor.record.as_json())
    except KvserveError as error:
        console.fail(error)
        return error.exit_code
    finally:
        stop_listening()
        handover.claim.release()
        console.flush()
    return ExitCode.OK


if __name__ == "__main__":
    code = main()
    # Python's shutdown restores the default handlers, and a late signal would then change the exit code.
    os._exit(code)
