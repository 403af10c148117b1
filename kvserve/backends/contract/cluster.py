"""One server over several machines, in the engine's own multi-node mode: `<engine>/cluster.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvserve.backends import load_part
from kvserve.backends.contract.backend import Backend
from kvserve.core.errors import UsageError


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
