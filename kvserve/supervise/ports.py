"""Test a port before the launch. Most engines load the whole model before they find it taken."""

import errno
import socket
from contextlib import suppress

from kvserve.backends.contract.monitor import PORT_FIX
from kvserve.core.errors import EngineFailed


def require_free_port(host: str, port: int, setting: str = "server.port") -> None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            # Without it, connections that a server has just closed keep the port for a minute.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise port_taken(port, setting) from None
        reason = getattr(error, "strerror", None) or error
        raise EngineFailed(
            f"Cannot listen on {host}, port {port}: {reason}.\nFix: Check server.host and {setting}."
        ) from None


def port_taken(port: int, setting: str = "server.port") -> EngineFailed:
    return EngineFailed(
        f"Port {port} is already in use{_holder(port)}.\nFix: {PORT_FIX.replace('server.port', setting)}"
    )


def _holder(port: int) -> str:
    import psutil

    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return f" by {psutil.Process(each.pid).name()} (pid {each.pid})"
    return ""
