"""SGLang over several machines (SGLang 0.5.9 to 1.0.1, entrypoints/engine.py)."""

from kvserve.backends.contract.cluster import Cluster, Node


def _write(node: Node) -> list[str]:
    host = f"[{node.head_host}]" if ":" in node.head_host else node.head_host
    return ["--node-rank", node.rank, "--dist-init-addr", f"{host}:{node.head_port}"]


CLUSTER = Cluster(
    write=_write,
    flags=("--node-rank", "--dist-init-addr"),
    head_port=20000,
    # It answers once its own workers have loaded, and says nothing of their health after that.
    worker_probe="/health",
)
