"""One server over several machines, in the engine's own multi-node mode: `<engine>/cluster.py`."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvserve.backends import load_part
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision
from kvserve.core.errors import UsageError
from kvserve.core.launch import Launch


@dataclass(frozen=True)
class Node:
    """One machine's place. Rank and host are text, so that a manifest can leave them to the cluster."""

    rank: str
    head_host: str
    head_port: int

    @property
    def is_head(self) -> bool:
        return self.rank == "0"


@dataclass(frozen=True)
class Cluster:
    """The flag table writes the number of nodes; this writes what differs between them."""

    write: Callable[[Node], Sequence[str]]
    flags: tuple[str, ...]
    """Every flag that `write` may use."""
    head_port: int
    """Where the nodes meet, if the user has no say."""
    worker_probe: str | None
    """The path that a node other than the head answers on the server's port. None: it opens no port."""


def cluster_of(backend: Backend) -> Cluster:
    cluster: Cluster | None = load_part(backend.name, "cluster", "CLUSTER")
    if cluster is None:
        raise UsageError(f"{backend.title} has no multi-node mode; run it on one machine, or change engine")
    return cluster


def node_launch(decision: Decision, backend: Backend, rank: int, head: str) -> Launch:
    """The command of one node. `head` is HOST:PORT of rank 0, where the nodes meet."""
    words = node_words(decision, backend, read_node(decision, backend, rank, head))
    launch = backend.launch(decision)
    return replace(launch, argv=(*launch.argv, *words))


def read_node(decision: Decision, backend: Backend, rank: int, head: str) -> Node:
    example = f"node0:{cluster_of(backend).head_port}"
    nodes = decision.options.parallel.nodes
    if nodes == 1:
        raise UsageError("--node-rank needs a profile for several machines; set parallel.nodes above 1")
    if not 0 <= rank < nodes:
        raise UsageError(f"--node-rank {rank}: with {nodes} nodes, ranks go from 0 to {nodes - 1}")
    match = re.fullmatch(r"(?:\[([^\]]+)\]|(\w[\w.-]*)):(\d{1,5})", head.strip(), re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16 or (match[1] and not _is_ipv6(match[1])):
        raise UsageError(f"--head {head}: write HOST:PORT, as in {example} or [fd00::1]:29501")
    host, port = match[1] or match[2], int(match[3])
    if host in ("0.0.0.0", "::"):
        raise UsageError(f"--head {head}: name the address under which the other nodes reach rank 0")
    if port == decision.options.server.port:
        raise UsageError(f"--head {head}: clients use that port; the nodes need their own, as in {example}")
    return Node(str(rank), host, port)


def node_words(decision: Decision, backend: Backend, node: Node) -> Sequence[str]:
    cluster = cluster_of(backend)
    if passed := decision.request.passed.last(*cluster.flags):
        raise UsageError(
            f"{passed.name} differs between nodes, so kvserve writes it; "
            f"drop it from backends.{backend.name}.args"
        )
    return cluster.write(node)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
