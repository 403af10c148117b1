"""Whether vLLM keeps prefixes for reuse, on the GPU and beyond it."""

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history


def caches_prefixes(request: Request) -> bool:
    """Gated-delta layers could not resume from a prefix before 0.15."""
    states = (layer.state for layer in request.model.layers if layer.state)
    is_ignored = request.release not in history.GATED_DELTA_PREFIXES and any(
        state.kind != "mamba" for state in states
    )
    return request.options.kv_cache.prefix_caching and not is_ignored


def has_connector(request: Request) -> bool:
    return bool(offload_bytes(request) or request.passed.last("--kv-transfer-config"))


def offload_bytes(request: Request) -> int:
    return request.options.kv_cache.given_offload if request.gpus and caches_prefixes(request) else 0
