"""The command of one machine of a server that spans several, from `--node-rank` and `--head`."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.cluster import Node, cluster_of
from kvserve.backends.contract.records import Decision
from kvserve.core.errors import UsageError
from kvserve.core.launch import Launch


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
