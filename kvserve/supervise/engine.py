"""One run of an engine: its processes, its output, and the way to its port."""

import signal
from collections.abc import Callable

from kvserve.backends.contract.monitor import Diagnosis, Monitor, new_monitor
from kvserve.core.errors import EngineFailed
from kvserve.core.secrets import Mask, secrets_of
from kvserve.supervise import secrets
from kvserve.supervise.client import Client
from kvserve.supervise.drain import Drain
from kvserve.supervise.job import Job
from kvserve.supervise.launching import Launched
from kvserve.supervise.ports import url_of
from kvserve.supervise.tally import Tally
from kvserve.supervise.tree import Tree


def key_of(job: Job) -> str | None:
    if job.key_variable:
        return secrets.secret(job.key_variable)
    return new_monitor(job.backend, job.launch.argv).api_key(secrets.environment_for(job.launch))


def mask_for(job: Job) -> Mask:
    """For all that the engine is given, the inherited variables too."""
    return Mask((key_of(job), *secrets_of([job.launch.argv, secrets.environment_for(job.launch)])))


class Engine:
    def __init__(
        self, job: Job, launched: Launched, store: Callable[[bytes], None], on_change: Callable[[], None]
    ) -> None:
        self.job = job
        self.monitor = new_monitor(job.backend, job.launch.argv)
        self.tally = Tally(self.monitor)
        self.was_ready = False
        self._url, self._key = url_of(job), key_of(job)
        self._files = launched.private_files
        self.output = Drain(launched.output, mask_for(job), store, self._read)
        try:
            self.tree = Tree(launched.keeper, on_change)
        except EngineFailed:
            secrets.remove_files(self._files)
            raise

    def _read(self, data: bytes) -> None:
        if self.was_ready and not self.monitor.logs_requests:
            return
        for line in self.monitor.sift(data):
            try:
                self.tally.read(line)
                if not self.was_ready:
                    self.monitor.read(line)
            except (ValueError, TypeError, RecursionError):
                continue  # a line that a parser trips over must not end the draining

    def client(self, timeout: float | None, *, with_key: bool = True) -> Client:
        return Client(self._url, timeout, self._key if with_key else None)

    def mark_ready(self) -> None:
        self.was_ready = True
        if self.job.serves_api:
            secrets.remove_files(self._files)

    def close(self) -> None:
        self.output.finish()
        self.tree.close()
        secrets.remove_files(self._files)

    def how_it_ended(self) -> str:
        code = self.tree.exit_code
        if code is None:
            return "was killed"
        if code >= 0:
            return f"exited with code {code}"
        try:
            return f"was killed by {signal.Signals(-code).name}"
        except ValueError:
            return f"was killed by signal {-code}"

    def witness(self) -> Monitor:
        """Before it was ready, one that has read all its output; later, the last of it."""
        if not self.was_ready:
            return self.monitor
        monitor = new_monitor(self.job.backend, self.job.launch.argv)
        for line in self.output.last_words():
            monitor.read(line)
        return monitor

    def diagnosis(self, *, died: bool) -> Diagnosis | None:
        monitor = self.witness()
        found = monitor.diagnosis()
        if found and found.fix:
            return found
        line = found.line if found else "" if self.was_ready else monitor.last_line
        code = self.tree.exit_code or 0
        # A wrapper's shell gives 128 plus the signal.
        fix = _FIXES.get(_SHELL_SIGNAL_BASE - code if code > 0 else code) if died and not found else None
        return Diagnosis(line, fix) if line or fix else None


_SHELL_SIGNAL_BASE = 128
_FIXES = {
    -9: "If nobody killed it, the system may have run out of memory; `dmesg` would say so.",
    -4: "The engine was built for a newer CPU; install a build for this one.",
    -11: (
        "It crashed before it could log a reason. Check any limit on its memory, such as `ulimit -v`; "
        "then try kv_cache.precision: 16bit, or a newer release."
    ),
    -6: "It aborted; check the values under backends.NAME.args, or try a newer engine or GPU driver.",
}
