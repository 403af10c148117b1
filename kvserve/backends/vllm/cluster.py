"""vLLM over several machines, without Ray (vLLM 0.13 to 0.35, entrypoints/cli/serve.py)."""

from kvserve.backends.contract.cluster import Cluster, Node


def _write(node: Node) -> list[str]:
    words = ["--node-rank", node.rank, "--master-addr", node.head_host, "--master-port", str(node.head_port)]
    return words if node.is_head else [*words, "--headless"]


CLUSTER = Cluster(
    write=_write,
    flags=("--node-rank", "--master-addr", "--master-port", "--headless"),
    head_port=29501,
    worker_probe=None,
)
