"""An engine and every process that it starts."""

import errno
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from kvserve.core.errors import EngineFailed
from kvserve.supervise.stamps import lives, stamp_of

# No site-packages and no environment: the keeper stays small, and starts in milliseconds.
_KEEPER = "import sys; sys.path.append(sys.argv[1]); from kvserve.supervise.keeper import main; main()"
PACKAGE_PARENT = Path(__file__).parents[2]


class Tree:
    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        secret_files: Sequence[Path],
        output: int,
        on_change: Callable[[], None],
    ) -> None:
        self.has_exited = False
        self.exit_code: int | None = None
        self.listener: psutil.Process | None = None
        self._known: list[psutil.Process] = []
        self._on_change = on_change
        self._line, theirs = socket.socketpair()
        self._reports = self._line.makefile("r", encoding="utf-8", errors="replace")
        keeper = None
        try:
            with theirs:
                command = [sys.executable, "-I", "-S", "-c", _KEEPER, str(PACKAGE_PARENT)]
                keeper = self._keeper = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=output, stderr=output, start_new_session=True
                )
            self._parent = psutil.Process(self._keeper.pid)
            self._line.sendall(marshal.dumps((list(argv), dict(environment), list(map(str, secret_files)))))
            word, _, rest = self._reports.readline().strip().partition(" ")
        except (OSError, psutil.Error) as error:
            word, rest = "failed", str(error)
        if word != "started":
            self._close_line()
            if keeper:
                keeper.wait()
            fix = "Check backends.NAME.command, and the file's permissions."
            if rest == os.strerror(errno.E2BIG):
                fix = "Put the longest value in a file, and pass the engine that file's name."
            raise EngineFailed(f"Cannot run {argv[0]}: {rest or 'it was killed at once'}.\nFix: {fix}")
        self.pid = int(rest)
        self.refresh()
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def _read_reports(self) -> None:
        with suppress(OSError):
            for report in self._reports:
                self.exit_code, self.has_exited = int(report.split()[1]), True
                self._on_change()
        self._keeper.wait()
        self.has_exited = True
        self._on_change()

    def refresh(self) -> list[psutil.Process]:
        """Look for new processes. That reads the whole process table, so routine probes do without it."""
        with suppress(psutil.Error):
            self._known += [each for each in self._parent.children(recursive=True) if each not in self._known]
        self._known = [process for process in self._known if lives(process)]
        return self._known

    def stamps(self) -> dict[str, str | None]:
        return {str(process.pid): stamp_of(process.pid) for process in self.refresh()}

    def owns(self, port: int) -> bool:
        """Whether one of its processes listens there. One that may not be inspected counts as yes."""
        may_be_hidden = False
        for process in self.refresh():
            try:
                if _sockets(process, port, psutil.CONN_LISTEN):
                    self.listener = process
                    return True
            except psutil.Error as error:
                may_be_hidden |= isinstance(error, psutil.AccessDenied) and lives(process)
        return may_be_hidden

    def has_clients(self, port: int) -> bool:
        with suppress(psutil.Error):
            return bool(self.listener and _sockets(self.listener, port, psutil.CONN_ESTABLISHED))
        return False

    def frozen(self) -> str | None:
        """The first process that a signal has stopped."""
        for process in self._known:
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED and process.is_running():
                    return f"{process.name()} (pid {process.pid})"
        return None

    def cpu_seconds(self) -> tuple[float, float]:
        """Of the process that listens, and of the others with their ended children, such as compilers."""
        spent = [0.0, 0.0]
        for process in self._known:
            with suppress(psutil.Error):
                spent[process is not self.listener] += sum(process.cpu_times()[:4])
        return spent[0], spent[1]

    def ask_to_end(self, *, everyone: bool) -> None:
        """At first only the server is told, so that it can end its workers in its own order."""
        self._resume_keeper()
        for process in self.refresh():
            with suppress(psutil.Error):
                if everyone or process.pid == self.pid or process is self.listener:
                    process.terminate()
                process.resume()

    def kill(self) -> None:
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        self._resume_keeper()
        # The keeper now kills them all; this is for a keeper that was itself killed.
        if not self._reader.is_alive() and self.exit_code is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        for process in self.refresh():
            with suppress(psutil.Error):
                process.kill()

    def _resume_keeper(self) -> None:
        with suppress(psutil.Error):
            self._parent.resume()

    @property
    def server_has_ended(self) -> bool:
        """A wrapper may exit at once, and leave the server under it to end in its own time."""
        return self.has_exited and not (self.listener and lives(self.listener))

    @property
    def is_gone(self) -> bool:
        return not self._reader.is_alive() and not any(map(lives, self._known))

    def close(self) -> None:
        if not self._reader.is_alive():
            self._close_line()

    def _close_line(self) -> None:
        self._reports.close()
        self._line.close()


def _sockets(process: psutil.Process, port: int, status: str) -> int:
    found = process.net_connections("tcp")
    return sum(1 for each in found if each.status == status and each.laddr and each.laddr.port == port)
