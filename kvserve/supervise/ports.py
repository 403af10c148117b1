"""Pick or test a port before the launch. Most engines load the whole model before they find it taken."""

import errno
import socket
from contextlib import suppress
from zlib import crc32

from kvserve.backends.contract.monitor import PORT_FIX, new_monitor
from kvserve.core.errors import EngineFailed
from kvserve.core.network import local_url
from kvserve.supervise.job import Job

# Below those that the system and the engines hand out, and so far apart that the ports which SGLang
# derives from one of them meet no other's.
_AUTO_PORTS = range(12_000, 22_000, 16)


def hold_free_port(host: str, name: str) -> socket.socket:
    """A UDP socket on the number of a free TCP port. While it is open, no other kvserve picks that port.

    The search begins at a place that follows from the name, so a server tends to get its port again.
    """
    first = crc32(name.encode()) % len(_AUTO_PORTS)
    for port in (*_AUTO_PORTS[first:], *_AUTO_PORTS[:first]):
        hold = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            hold.bind(("127.0.0.1", port))
            _try_port(host, port)
        except (OSError, UnicodeError) as error:
            hold.close()
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise _cannot_listen(host, port, "server.port", error) from None
        else:
            return hold
    raise EngineFailed(f"server.port: auto found no free port.\nFix: {PORT_FIX}")


def _try_port(host: str, port: int) -> None:
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as trial:
        # Without it, connections that a server has just closed keep the port for a minute.
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind(address)


def url_of(job: Job) -> str:
    monitor, url = new_monitor(job.backend, job.launch.argv), local_url(job.host, job.port)
    url += (monitor.value_of("--api-prefix") or "").rstrip("/")
    return url.replace("http", "https", 1) if monitor.uses_tls else url


def require_free_port(host: str, port: int, setting: str = "server.port") -> None:
    try:
        _try_port(host, port)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise port_taken(port, setting) from None
        raise _cannot_listen(host, port, setting, error) from None


def _cannot_listen(host: str, port: int, setting: str, error: Exception) -> EngineFailed:
    reason = getattr(error, "strerror", None) or error
    return EngineFailed(
        f"Cannot listen on {host}, port {port}: {reason}.\nFix: Check server.host and {setting}."
    )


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
