"""The chunk size, the CUDA graphs and the memory fraction that SGLang picks by itself."""

from bisect import bisect_right
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import passed
from kvserve.backends.sglang.attention import PLAIN, Kernels
from kvserve.core.releases import ALL_RELEASES, Releases
from kvserve.core.units import GIB, MIB, round_up

_UNCHUNKED_TOKENS = 16384
_SMALL_GRAPH_SIZES = (
    *range(4, 33, 4),
    *range(48, 257, 16),
    *range(288, 513, 32),
    *range(576, 1025, 64),
    *range(1280, 4097, 256),
)
_USUAL_TOWER = {"num_hidden_layers": 24, "hidden_size": 1152}


class Tier(NamedTuple):
    below_gib: float
    chunk: int
    batch: int
    batch_from_four_gpus: int
    releases: Releases = ALL_RELEASES


_TIERS = (
    Tier(20, 2048, 8, 8),
    Tier(35, 2048, 24, 80, Releases(before="0.5.20")),
    Tier(35, 4096, 48, 160, Releases(before="1.0.0")),
    Tier(60, 4096, 32, 160, Releases(before="1.0.0")),
    Tier(60, 4096, 128, 160),
    Tier(160, 8192, 256, 512),
    Tier(float("inf"), 16384, 512, 512),
)


class Schedule(NamedTuple):
    chunk: int | None
    """None: chunked prefill is off."""
    batch: int
    """The largest batch that gets a decode graph."""
    decode_graphs: bool
    prefill_graphs: bool


def nominal_bytes(request: Request) -> int | None:
    """The total from which SGLang picks its defaults: nvidia-smi's, or the RAM."""
    if not request.gpus:
        return request.machine.ram_bytes
    return min(gpu.nominal_bytes or gpu.total_bytes or 0 for gpu in request.gpus) or None


def running_cap(request: Request) -> int | None:
    """None where SGLang's own cap lets the concurrency through. It divides a cap among the replicas."""
    options, own = request.options, 2048
    if request.passed.last("--speculative-algorithm", "--speculative-draft-model-path"):
        own = 48
    elif request.model.family == "deepseek_v4":
        own = 256
    needed = round_up(options.concurrency, passed.attention_replicas(request))
    if options.max_requests:
        return needed if options.concurrency <= options.max_requests < needed else options.max_requests
    return needed if needed > own else None


def asked_schedule(request: Request) -> Schedule:
    """Before the attention backend has turned any graphs off."""
    options, release, flags = request.options, request.release, request.passed
    gib = (nominal_bytes(request) or 40 * GIB) / GIB
    tier = next(tier for tier in _TIERS if gib < tier.below_gib and release in tier.releases)
    batch = tier.batch if options.parallel.tensor < 4 else tier.batch_from_four_gpus
    if (cap := running_cap(request)) and release.at_least("0.5.22"):
        batch = cap if release.at_least("1.0.0") else min(batch, cap)

    def is_off(phase: str) -> bool:
        is_disabled = flags.value(f"--cuda-graph-backend-{phase}") == "disabled"
        return is_disabled or flags.is_on("--disable-cuda-graph", f"--disable-{phase}-cuda-graph")

    has_prefill_graphs = release.at_least("0.5.10") and options.parallel.pipeline == 1
    chunk = tier.chunk if options.chunked_prefill == "auto" else options.chunked_prefill
    return Schedule(
        chunk=None if chunk == "off" else chunk,
        batch=passed.count(request, "--cuda-graph-max-bs-decode", "--cuda-graph-max-bs") or batch,
        decode_graphs=not is_off("decode"),
        prefill_graphs=has_prefill_graphs
        and not (is_off("prefill") or flags.is_on("--disable-piecewise-cuda-graph")),
    )


def final_schedule(request: Request, kernels: Kernels) -> Schedule:
    schedule = asked_schedule(request)
    if not request.gpus or kernels.main in (PLAIN, "flex_attention"):
        return schedule._replace(decode_graphs=False, prefill_graphs=False)
    if kernels.prefill == "trtllm_mla" and request.model.family in ("deepseek_v3", "kimi_k2"):
        return schedule._replace(prefill_graphs=False)
    return schedule


def automatic_fraction(
    request: Request, kernels: Kernels, context: int, pool_cap: int | None
) -> float | None:
    total = (nominal_bytes(request) or 0) / MIB
    if not total:
        return None
    split, release = request.options.parallel, request.release
    schedule = final_schedule(request, kernels) if release.at_least("1.0.0") else asked_schedule(request)
    reserve = 512 + 1.5 * max(schedule.chunk or _UNCHUNKED_TOKENS, 2048) + 128 * split.tensor * split.pipeline
    if schedule.decode_graphs or not release.at_least("0.5.16"):
        reserve += 2 * schedule.batch
    if (replicas := passed.attention_replicas(request)) > 1:
        reserve += schedule.batch * replicas * (4.5 if schedule.batch > 300 else 3)
    if schedule.prefill_graphs:
        caps = (pool_cap, context if release in Releases("0.5.14", "0.5.17") else None)
        longest = min([schedule.chunk or 0, *filter(None, caps)])
        graphs = bisect_right(_SMALL_GRAPH_SIZES, longest) + len(range(4608, longest + 1, 512))
        reserve += 1536 if request.model.is_mla else 8 * graphs
    if total > 60 * 1024:
        reserve = max(reserve, 10 * 1024)
    return round((total - reserve) / total, 3) * _vision_factor(request)


def runs_encoder(request: Request) -> bool:
    model, flags = request.model, request.passed
    is_opt_in = model.family in ("gemma3", "llama4") and not flags.is_on("--enable-multimodal")
    return model.multimodal and not (is_opt_in or flags.is_on("--language-only", "--language-model-only"))


def _vision_factor(request: Request) -> float:
    if not runs_encoder(request):
        return 1.0
    tower = request.model.vision_config or _USUAL_TOWER
    layers, hidden = tower.get("num_hidden_layers", 24), tower.get("hidden_size", 1024)
    if not isinstance(layers, int) or not isinstance(hidden, int):
        return 0.95
    relative_size = min(layers * hidden**2, 2**40) / (24 * 1024**2)
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (relative_size - 1)))
