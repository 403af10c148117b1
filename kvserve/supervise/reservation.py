"""Take a server's name before its engine starts, and end a server from another process."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvserve.backends.contract.monitor import PORT_FIX, new_monitor
from kvserve.core.errors import EngineFailed, KvserveError
from kvserve.runstate.claim import Claim
from kvserve.runstate.record import Folder, Record, State, all_records
from kvserve.supervise.cache_health import metrics_from
from kvserve.supervise.job import Job
from kvserve.supervise.ports import require_free_port, url_of
from kvserve.supervise.stamps import kill_recorded, signal_recorded, stamp_of

_SPARE_SECONDS = 10


@contextmanager
def reserved(job: Job, *, owns_process: bool) -> Iterator[Claim]:
    """The block fetches the weights. If it ends well, the caller keeps the claim and must release it."""
    claim, folder = Claim.take(job.name), Folder(job.name)
    record = first_record(job, owns_process=owns_process)
    try:
        if earlier := folder.read():
            # They survive only if their keeper was killed along with their supervisor.
            kill_recorded(earlier.processes.items())
        record.detail = "fetching the weights"
        with suppress(OSError):
            folder.write(record)
        if job.serves_api:
            require_free_port(job.host, job.port)
            _require_unclaimed_url(record)
        yield claim
    except BaseException as error:
        has_failed = isinstance(error, KvserveError)
        record.state, record.detail = (State.FAILED, str(error)) if has_failed else (State.STOPPED, None)
        record.pid = record.stamp = None
        with suppress(OSError):
            folder.write(record)
        claim.release()
        raise


def _require_unclaimed_url(ours: Record) -> None:
    """An engine that is still loading has not opened its port yet, and some would later share it."""
    for other in all_records():
        runs_here = other.pid and other.stamp and other.stamp == stamp_of(other.pid)
        if runs_here and other.url == ours.url and other.name != ours.name:
            raise EngineFailed(f"{other.name} is starting at {other.url}.\nFix: {PORT_FIX}")


def first_record(job: Job, *, owns_process: bool) -> Record:
    url = url_of(job) if job.serves_api else None
    return Record(
        name=job.name,
        since=time.time(),
        backend=job.backend,
        model=job.model,
        url=url,
        pid=os.getpid(),
        metrics=metrics_from(None, None) | {"restarts_total": 0},
        alive_url=url and url + new_monitor(job.backend).alive_path,
        stop_timeout=job.policy.stop_timeout * (2 if job.persist_bytes else 1),
        stamp=stamp_of(os.getpid()) if owns_process else None,
    )


def stop_server(record: Record) -> None:
    """Return when it is gone. A supervisor that does not answer is killed, and its keeper ends the engine."""
    folder = Folder(record.name)
    if folder.ask_to_stop() and record.pid:
        signal_recorded([(record.pid, record.stamp)], signal.SIGCONT)
    deadline = time.monotonic() + record.stop_timeout + _SPARE_SECONDS
    while folder.is_supervised() and time.monotonic() < deadline:
        time.sleep(0.05)
    if folder.is_supervised() and record.pid:
        kill_recorded([(record.pid, record.stamp)])
    if folder.is_supervised():
        raise EngineFailed(f"{record.name} did not stop; end the program that started it (pid {record.pid}).")
    # Only the holder of a name writes its record, and another `up` may have taken it already.
    with suppress(KvserveError, OSError):
        claim = Claim.take(record.name)
        try:
            last = folder.read() or record
            kill_recorded(last.processes.items())
            if last.state is not State.STOPPED:
                folder.write(Record(last.name, State.STOPPED, since=time.time(), backend=last.backend))
        finally:
            claim.release()
