"""Passed-through flags that stand for no profile key, read as SGLang reads them."""

from kvserve.backends.contract.records import Request
from kvserve.backends.contract.table import as_float, as_suffixed
from kvserve.core.findings import Changes

ARGS_KEY = "backends.sglang.args"

as_count = as_suffixed({"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30})


def count(request: Request, *names: str) -> int | None:
    """None where the flag is absent, or its value is no number above 0."""
    flag = request.passed.last(*names)
    try:
        return max(0, as_count(flag)) or None if flag else None
    except ValueError:
        return None


def ratio(request: Request, name: str) -> float | None:
    flag = request.passed.last(name)
    try:
        return as_float(flag) or None if flag else None
    except ValueError:
        return None


def attention_replicas(request: Request) -> int:
    """Groups of GPUs that each keep the cache of their own requests."""
    legacy = count(request, "--dp-size") if request.passed.is_on("--enable-dp-attention") else None
    return count(request, "--attn-dp-size") or legacy or 1


def dropping(request: Request, *names: str) -> Changes:
    flags = request.passed.called(*names)
    return {ARGS_KEY: request.passed.words_without(*flags)} if flags else {}
