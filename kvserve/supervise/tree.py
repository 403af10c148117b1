"""An engine and every process that it starts."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from kvserve.supervise.launching import Keeper, cannot_run
from kvserve.supervise.stamps import lives, stamp_of


class Tree:
    def __init__(self, keeper: Keeper, on_change: Callable[[], None]) -> None:
        self.has_exited = False
        self.exit_code: int | None = None
        self.listener: psutil.Process | None = None
        self._known: list[psutil.Process] = []
        self._keeper, self._on_change = keeper, on_change
        self._line = socket.socket(fileno=keeper.line)
        self._reports = self._line.makefile("r", encoding="utf-8", errors="replace")
        self._parent: psutil.Process | None = None
        with suppress(psutil.Error):  # as PID 1, we may have reaped it already
            self._parent = psutil.Process(keeper.pid)
        try:
            word, _, rest = self._reports.readline().strip().partition(" ")
        except OSError as error:
            word, rest = "failed", str(error)
        if word != "started":
            self._close_line()
            self._await_keeper()
            raise cannot_run(keeper.program, rest or "it was killed at once")
        self.pid = int(rest)
        self.refresh()
        self._reader = threading.Thread(target=self._read_reports, daemon=True)
        self._reader.start()

    def _read_reports(self) -> None:
        with suppress(OSError):
            for report in self._reports:
                self.exit_code, self.has_exited = int(report.split()[1]), True
                self._on_change()
        self._await_keeper()
        self.has_exited = True
        self._on_change()

    def _await_keeper(self) -> None:
        with suppress(ChildProcessError):
            os.waitpid(self._keeper.pid, 0)

    def refresh(self) -> list[psutil.Process]:
        """Look for new processes. That reads the whole process table, so routine probes do without it."""
        with suppress(psutil.Error):
            found = self._parent.children(recursive=True) if self._parent else []
            self._known += [each for each in found if each not in self._known]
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
            if self._parent:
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
