"""systemd's notification protocol: one datagram for each message."""

import os
import socket
import time
from contextlib import suppress

from kvserve.runstate.record import State

_EXTENSION_MICROSECONDS = 60_000_000
_LONGEST_GAP_SECONDS = 10.0


class ServiceManager:
    """Does nothing where kvserve is no `Type=notify` service."""

    def __init__(self) -> None:
        address, period = os.environ.get("NOTIFY_SOCKET", ""), os.environ.get("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._has_watchdog = is_ours and period.isdecimal() and int(period) > 0
        self.period = min(_LONGEST_GAP_SECONDS, int(period) / 4e6 if self._has_watchdog else float("inf"))
        self._last_pulse = float("-inf")

    def announce(self, state: State, text: str) -> None:
        words = {State.READY: ["READY=1"], State.STOPPING: ["STOPPING=1"]}.get(state, [])
        self._send(*words, f"STATUS={text.partition(chr(10))[0]}")

    def pulse(self, state: State) -> None:
        """The watchdog watches kvserve, which watches the engine; so it is fed through restarts too."""
        if time.monotonic() - self._last_pulse < self.period:
            return
        self._last_pulse = time.monotonic()
        if self._has_watchdog:
            self._send("WATCHDOG=1")
        if state is State.STARTING:  # health.startup_timeout is the limit, not the unit's
            self._send(f"EXTEND_TIMEOUT_USEC={_EXTENSION_MICROSECONDS}")

    def _send(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.setblocking(False)
                line.sendto("\n".join(lines).encode(errors="replace"), self._address)
