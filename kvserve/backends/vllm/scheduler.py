"""How many tokens and requests vLLM schedules at once, after engine/arg_utils.py."""

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history
from kvserve.core.records import record
from kvserve.core.units import GIB
from kvserve.profile.schema import Options


@record
class Batch:
    tokens: int
    """--max-num-batched-tokens"""
    requests: int
    """--max-num-seqs"""


def default_batch(request: Request, *, is_doubled: bool) -> Batch:
    split = request.options.parallel
    if not request.gpus:
        return Batch(2048 * split.tensor * split.pipeline, 128 * split.tensor * split.pipeline)
    gpu = request.gpus[0]
    memory, name = gpu.nominal_bytes or gpu.total_bytes or 0, gpu.name.lower()
    if memory >= 160 * GIB and request.release in history.LARGE_GPU_BATCH:
        batch = Batch(16384, 1024)
    elif memory >= 70 * GIB and "a100" not in name and "gb10" not in name:
        batch = Batch(8192, 1024)
    else:
        batch = Batch(2048, 256)
    return Batch(batch.tokens * 2, batch.requests * 2) if is_doubled else batch


def batch_limits(options: Options, default: Batch, chunk: int | None, context: int, least: int) -> Batch:
    requests = options.max_requests or max(
        options.concurrency, min(default.requests, chunk or default.requests)
    )
    whole = context if options.chunked_prefill == "off" else 0
    return Batch(chunk or max(min(max(default.tokens, whole), requests * context), requests, least), requests)
