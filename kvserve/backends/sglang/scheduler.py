"""The chunk size, the CUDA graphs and the cap on requests that SGLang picks by itself."""

from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history
from kvserve.backends.sglang.kernels import PLAIN, Kernels, is_on_amd
from kvserve.core.releases import ALL_RELEASES, Change, Releases
from kvserve.core.units import GIB, round_up
from kvserve.model.quirks import Quirk

REQUESTS_WITH_DRAFTS = 48
FEWER_RUNNING_REQUESTS = 256


class Tier(NamedTuple):
    below_gib: float
    chunk: int
    batch: int
    batch_from_four_gpus: int
    releases: Releases = ALL_RELEASES


_TIERS = (
    Tier(20, 2048, 8, 8),
    Tier(35, 2048, 24, 80, Change(before="0.5.20", evidence="arg_groups/memory_hook.py")),
    Tier(35, 4096, 48, 160, history.SMALL_DECODE_GRAPHS),
    Tier(60, 4096, 32, 160, history.SMALL_DECODE_GRAPHS),
    Tier(60, 4096, 128, 160),
    Tier(160, 8192, 256, 512),
    Tier(float("inf"), 16384, 512, 512),
)


class Schedule(NamedTuple):
    chunk: int | None
    """Of one group of data-parallel attention. None: chunked prefill is off."""
    batch: int
    """The largest batch that gets a decode graph."""
    decode_graphs: bool
    prefill_graphs: bool


def nominal_bytes(request: Request) -> int | None:
    """The total from which SGLang picks its defaults: nvidia-smi's, or the RAM."""
    if not request.gpus:
        return request.machine.ram_bytes
    return min(gpu.nominal_bytes or gpu.total_bytes or 0 for gpu in request.gpus) or None


def running_cap(request: Request, replicas: int, *, speculates: bool) -> int | None:
    """None where SGLang's own cap lets the concurrency through. It divides a cap among the replicas."""
    options, needed = request.options, round_up(request.options.concurrency, replicas)
    usual = FEWER_RUNNING_REQUESTS if request.model.has(Quirk.SGLANG_FEWER_RUNNING_REQUESTS) else 2048
    own = REQUESTS_WITH_DRAFTS if speculates else usual
    if options.max_requests:
        return needed if options.concurrency <= options.max_requests < needed else options.max_requests
    return needed if needed > own else None


def default_schedule(request: Request, cap: int | None, replicas: int) -> Schedule:
    options, release = request.options, request.release
    gib = (nominal_bytes(request) or 40 * GIB) / GIB
    tier = next(tier for tier in _TIERS if gib < tier.below_gib and release in tier.releases)
    batch = tier.batch if options.parallel.tensor < 4 else tier.batch_from_four_gpus
    if cap and release in history.REQUEST_CAP_LIMITS_GRAPHS:
        batch = max(1, cap // replicas) if release in history.REQUEST_CAP_RAISES_GRAPHS else min(batch, cap)
    split = options.parallel
    has_prefill_graphs = release in history.PREFILL_GRAPHS and split.pipeline == split.context == 1
    has_prefill_graphs &= not is_on_amd(request)
    chunk = tier.chunk if options.chunked_prefill == "auto" else options.chunked_prefill
    return Schedule(None if chunk == "off" else max(1, chunk // replicas), batch, True, has_prefill_graphs)


def with_kernels(request: Request, schedule: Schedule, kernels: Kernels) -> Schedule:
    if not request.gpus or kernels.main in (PLAIN, "flex_attention"):
        return schedule._replace(decode_graphs=False, prefill_graphs=False)
    if kernels.prefill == "trtllm_mla" and request.model.has(Quirk.SGLANG_PREFERS_TRTLLM_MLA):
        return schedule._replace(prefill_graphs=False)
    return schedule
