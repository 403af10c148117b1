"""llama-server's slots and flags as a `Runtime`."""

import re

from kvserve.backends.contract.records import Request
from kvserve.backends.llamacpp import runtime
from kvserve.backends.llamacpp.runtime import Runtime, first_passed
from kvserve.core.releases import release
from kvserve.core.units import GIB

USUAL_BATCH = 2048
AUTOMATIC_SLOTS = 4
USUAL_CACHE_RAM = 8 * GIB

# The first examined build with each flag that the oldest lacks.
FIRST_BUILDS = {
    "--kv-unified": "b6191",
    "--context-shift": "b6402",
    "--cache-ram": "b6999",
    "--fit": "b7423",
    "--cache-prompt": "b7880",
    "--no-cache-prompt": "b7880",
    "--kv-unified-per-slot": "1.0.0",
}
_MOVE_WEIGHTS = ("--override-tensor", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn", "--rpc")


def has_flag(request: Request, name: str) -> bool:
    """An installed build's own --help decides, since its release may be a guess."""
    if request.engine.grammar:
        return name in request.engine.grammar
    return name not in FIRST_BUILDS or request.release.at_least(FIRST_BUILDS[name])


def takes_attention_mode(request: Request) -> bool:
    """--flash-attn was a bare switch."""
    flag = request.engine.grammar and request.engine.grammar.by_name.get("--flash-attn")
    return flag.arity != "0" if flag else request.release.at_least("b6402")


def slot_count(request: Request) -> int:
    if (passed := request.passed.number("--parallel") or 0) > 0:
        return passed
    more = request.options.max_requests if has_flag(request, "--kv-unified") else None
    return max(request.options.concurrency, more or 0)


def shares_pool(request: Request) -> bool:
    return slot_count(request) > request.options.concurrency


def adds_slots(request: Request) -> bool:
    """These builds take one slot for four, unless the pool is unified."""
    return slot_count(request) == 1 and release("b6402") < request.release < release("b7700")


def offload_bytes(request: Request) -> int | None:
    wanted = request.options.kv_cache
    if not has_flag(request, "--cache-ram"):
        return 0
    if wanted.offload != "auto":
        return wanted.offload
    if request.passed.last("--cache-ram"):
        return None  # -1, which is no limit
    return USUAL_CACHE_RAM if wanted.prefix_caching else 0


def server_runtime(request: Request) -> Runtime:
    passed, inside = request.passed, runtime.comparable(request.release)
    layers = runtime.passed_gpu_layers(request, "--n-gpu-layers")
    split_mode = passed.value("--split-mode") or "layer"
    only = [int(number) for number in re.findall(r"\d{1,4}", passed.value("--device") or "")]
    if split_mode == "none":
        main = passed.number("--main-gpu") or 0
        only = only[main : main + 1] or [main]
    chunk, batch = runtime.wanted_chunk(request), passed.number("--batch-size") or 0
    offload = passed.last("--no-kv-offload")
    return Runtime(
        request,
        inside,
        gpus=runtime.gpus_with_layers(request, layers, only),
        gpu_layers=layers,
        chunk=min(chunk, batch) if batch > 0 else chunk,
        full_window=request.options.kv_cache.full_window,
        cache_on_gpu=offload is None or offload.name in ("-kvo", "--kv-offload"),
        slots=slot_count(request),
        shares_pool=shares_pool(request) or passed.is_on("--kv-unified"),
        split_mode=split_mode,
        shares=runtime.read_shares(re.split("[,/]", passed.value("--tensor-split") or "")),
        chooses_attention=takes_attention_mode(request),
        reserves_logits=not inside.at_least("0.1.0"),
        maps_weights=not first_passed(request, "--no-mmap", "--mlock", "--load-mode"),
        moves_weights=first_passed(request, *_MOVE_WEIGHTS),
    )
