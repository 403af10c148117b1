"""Addresses that a server listens on."""

from typing import NamedTuple

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    host: str
    port: int


def overlap(one: Address, other: Address) -> bool:
    """Whether two servers cannot both listen there. A name other than localhost is not looked up."""
    hosts = {one.host.lower(), other.host.lower()}
    is_covered = "::" in hosts or ("0.0.0.0" in hosts and not any(":" in host for host in hosts))
    is_same = len(hosts) == 1 or ("localhost" in hosts and not hosts.isdisjoint(_WILDCARDS.values()))
    return one.port == other.port and (is_covered or is_same)


def is_loopback(host: str) -> bool:
    return host.lower() in ("localhost", "::1") or (
        host.startswith("127.") and host.replace(".", "").isdigit()
    )


def local_url(host: str, port: int) -> str:
    """The URL under which this machine reaches a server that listens on `host`."""
    address = _WILDCARDS.get(host, host)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
