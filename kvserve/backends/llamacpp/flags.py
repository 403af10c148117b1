"""Profile keys as flags of llama-server."""

from kvserve.backends.arguments import PassedFlag
from kvserve.backends.records import Decision, Request
from kvserve.backends.table import Flag, as_float, as_int, as_switch, as_text, explicit
from kvserve.core.names import parse_precision
from kvserve.core.releases import Releases
from kvserve.core.units import MIB, ceil_div

EVERY_LAYER = 999

_SPELLINGS = {"fp8_e4m3": "f8_e4m3"}


def slot_count(request: Request) -> int:
    return max(request.options.concurrency, request.options.max_requests or 0)


def shares_pool(request: Request) -> bool:
    return slot_count(request) > request.options.concurrency


def gpu_layer_count(request: Request) -> int:
    layers = request.options.gpu_layers
    return 0 if not request.gpus else EVERY_LAYER if layers == "all" else layers


def _read_gpu_layers(flag: PassedFlag) -> int | str | None:
    if flag.value in ("all", "auto"):
        return "all" if flag.value == "all" else None
    return "all" if as_int(flag) < 0 or as_int(flag) >= 99 else as_int(flag)


def _read_type(flag: PassedFlag) -> str:
    return parse_precision(flag.value)


def _write_flash_attention(decision: Decision) -> str:
    return {True: "on", False: "off", None: "auto"}[decision.settings.flash_attention]


def _shifts(decision: Decision) -> bool:
    return decision.options.kv_cache.overflow == "shift"


TABLE = (
    Flag("--model", "model.gguf", lambda d: d.request.source.is_local and d.request.source.text, as_text),
    Flag(
        "--hf-repo",
        "model.gguf",
        lambda d: not d.request.source.is_local and d.request.source.text,
        as_text,
        "`up` downloads the file itself, and passes --model.",
    ),
    Flag("--alias", "model.served_name", lambda d: d.request.served_name, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port, as_int),
    Flag(
        "--ctx-size",
        "context",
        lambda d: d.settings.context * d.settings.concurrency,
        lambda flag: as_int(flag) or "model",
        "The total: context x concurrency.",
    ),
    Flag("--parallel", "concurrency", lambda d: slot_count(d.request), as_int, "Or max_requests, if higher."),
    Flag(
        "--kv-unified",
        "max_requests",
        lambda d: shares_pool(d.request),
        note="The slots share one pool.",
        releases=Releases(since="b6191"),
    ),
    Flag("--cache-type-k", "kv_cache.k", lambda d: _SPELLINGS.get(d.settings.k, d.settings.k), _read_type),
    Flag("--cache-type-v", "kv_cache.v", lambda d: _SPELLINGS.get(d.settings.v, d.settings.v), _read_type),
    Flag(
        "--flash-attn",
        "flash_attention",
        lambda d: bool(d.settings.flash_attention),
        lambda _: "on",
        releases=Releases(before="b6402"),
    ),
    Flag(
        "--flash-attn", "flash_attention", _write_flash_attention, as_text, releases=Releases(since="b6402")
    ),
    Flag("--n-gpu-layers", "gpu_layers", lambda d: gpu_layer_count(d.request), _read_gpu_layers),
    Flag(
        "--fit",
        None,
        lambda _: "off",
        note="Else the engine drops context or layers unasked.",
        releases=Releases(since="b7423"),
    ),
    Flag(
        "--cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: d.settings.prefix_caching,
        as_switch,
        releases=Releases(since="b7880"),
    ),
    Flag(
        "--no-cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: not d.settings.prefix_caching,
        releases=Releases(since="b7880"),
    ),
    Flag(
        "--cache-ram",
        "kv_cache.offload",
        lambda d: ceil_div(d.options.kv_cache.offload, MIB),
        lambda flag: f"{as_int(flag)}MiB" if as_int(flag) >= 0 else None,
        "In MiB.",
        Releases(since="b6999"),
    ),
    Flag("--swa-full", "kv_cache.full_window", lambda d: d.options.kv_cache.full_window, as_switch),
    Flag(
        "--no-context-shift",
        "kv_cache.overflow",
        lambda d: not _shifts(d),
        lambda flag: "shift" if flag.name == "--context-shift" else "error",
    ),
    Flag(
        "--context-shift",
        "kv_cache.overflow",
        _shifts,
        lambda flag: "shift" if flag.name == "--context-shift" else "error",
        releases=Releases(since="b6402"),
    ),
    Flag(
        "--keep",
        "kv_cache.keep_tokens",
        lambda d: d.options.kv_cache.keep_tokens if _shifts(d) else None,
        lambda flag: as_int(flag) if as_int(flag) >= 0 else None,
    ),
    Flag("--ubatch-size", "chunked_prefill", lambda d: explicit(d.options.chunked_prefill), as_int),
    Flag(
        "--rope-scaling",
        "model.rope_scaling.type",
        lambda d: d.options.model.rope_scaling and d.options.model.rope_scaling.type,
        as_text,
    ),
    Flag(
        "--rope-scale",
        "model.rope_scaling.factor",
        lambda d: d.options.model.rope_scaling and d.options.model.rope_scaling.factor,
        as_float,
    ),
    Flag(
        "--yarn-orig-ctx",
        "model.rope_scaling.original_context",
        lambda d: d.options.model.rope_scaling and d.request.unscaled_context,
        as_int,
    ),
    Flag("--metrics", None, lambda _: True, note="For `status` and hang detection."),
    Flag(
        "--verbosity",
        None,
        lambda _: 4,
        note="Only then does the log show the cache.",
        releases=Releases(since="b8647"),
    ),
)
