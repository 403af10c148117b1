"""Profile keys as flags of llama-server."""

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import Flag, as_float, as_int, as_switch, as_text, explicit
from kvserve.backends.llamacpp import server
from kvserve.backends.llamacpp.runtime import EVERY_LAYER, wanted_chunk, wanted_gpu_layers
from kvserve.core.names import parse_precision
from kvserve.core.releases import Releases
from kvserve.core.units import MIB, ceil_div

_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_ATTENTION_MODES = {
    **dict.fromkeys(("on", "enabled", "true", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}
# What people write for "every layer".
_ALL_BY_HABIT = 99


def read_gpu_layers(flag: PassedFlag) -> int | str:
    if flag.value in ("all", "auto"):
        return "all"
    count = as_int(flag)
    return count if 0 <= count < EVERY_LAYER and count != _ALL_BY_HABIT else "all"


def would_be_capped(decision: Decision) -> bool:
    """The server caps a slot at the trained length, which only YaRN in 1.0 raises."""
    request, scaling = decision.request, decision.options.model.rope_scaling
    if not scaling or not request.model.max_context or decision.settings.context <= request.model.max_context:
        return False
    return request.release.at_least("b6403") and not (
        scaling.type == "yarn" and request.release.at_least("1.0.0")
    )


def combine(read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
    """--ctx-size is the total, and --parallel is either the concurrency or, in one pool, the cap."""
    values = dict(read)
    is_unified, slots = values.pop("max_requests", False), values.get("concurrency")
    each = passed.number("--kv-unified-per-slot") if "context" in values else None
    total = passed.number("--ctx-size") if "context" in values else None
    if isinstance(slots, int) and slots < 0:
        is_unified, slots = True, server.AUTOMATIC_SLOTS
    if isinstance(slots, int) and slots > 0:
        concurrency = slots
        if is_unified and slots > 1:
            concurrency = min(slots, max(1, total // each) if total else slots) if each else 1
            values |= {"concurrency": concurrency, "max_requests": slots}
    if total:
        values["context"] = min(each or total, total // concurrency)
    elif each:
        values["context"] = each
    return values


def _read_type(flag: PassedFlag) -> str:
    if flag.value not in _TYPES:
        raise ValueError(f"llama.cpp's types are {', '.join(_TYPES)}")
    return parse_precision(flag.value)


def _write_flash_attention(decision: Decision) -> str | bool:
    if not server.takes_attention_mode(decision.request):
        return bool(decision.settings.flash_attention)
    return {True: "on", False: "off", None: "auto"}[decision.settings.flash_attention]


def _read_flash_attention(flag: PassedFlag) -> str:
    if flag.values and flag.value not in _ATTENTION_MODES:
        raise ValueError("it takes on, off or auto")
    return _ATTENTION_MODES[flag.value or "on"]


def _shifts(decision: Decision) -> bool:
    return decision.options.kv_cache.overflow == "shift"


def _read_overflow(flag: PassedFlag) -> str:
    return "shift" if flag.name == "--context-shift" else "error"


def _write_trained_length(decision: Decision) -> str | None:
    request = decision.request
    if not would_be_capped(decision) or not request.model.family:
        return None
    # A shape names its family as config.json does: qwen3_moe for qwen3moe.
    architecture = request.model.family if request.model.config else request.model.family.replace("_", "")
    return f"{architecture}.context_length=int:{request.context_limit}"


def _write_repo(decision: Decision) -> str | None:
    source = decision.request.source
    return None if source.is_local else source.repo if source.file_to_name else source.text


def _since(name: str) -> Releases:
    return Releases(since=server.FIRST_BUILDS[name])


TABLE = (
    Flag("--model", "model.gguf", lambda d: d.request.source.is_local and d.request.source.text, as_text),
    Flag(
        "--hf-repo",
        "model.gguf",
        _write_repo,
        as_text,
        "`up` downloads the file itself, and passes --model.",
    ),
    Flag(
        "--hf-file",
        None,
        lambda d: d.request.source.file_to_name,
        note="Where the quantization alone would not lead to the file.",
    ),
    Flag(
        "--mmproj",
        None,
        lambda d: d.request.source.projector_path,
        note="With `up`: the repository's projector, which --hf-repo loads unasked.",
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
    Flag(
        "--parallel",
        "concurrency",
        lambda d: server.slot_count(d.request),
        as_int,
        "Or max_requests, if higher. Further requests wait; a bare server runs 4 that share one context.",
    ),
    Flag(
        "--kv-unified",
        "max_requests",
        lambda d: server.shares_pool(d.request) or server.adds_slots(d.request),
        as_switch,
        "The slots share one pool.",
        _since("--kv-unified"),
    ),
    Flag(
        "--kv-unified-per-slot",
        "context",
        lambda d: server.shares_pool(d.request) and d.settings.context,
        as_int,
        "Holds a request in a shared pool to its context.",
        _since("--kv-unified-per-slot"),
    ),
    Flag("--cache-type-k", "kv_cache.k", lambda d: d.settings.k.replace("fp8", "f8"), _read_type),
    Flag("--cache-type-v", "kv_cache.v", lambda d: d.settings.v.replace("fp8", "f8"), _read_type),
    Flag(
        "--flash-attn",
        "flash_attention",
        _write_flash_attention,
        _read_flash_attention,
        "A bare switch before b6402.",
    ),
    Flag("--n-gpu-layers", "gpu_layers", lambda d: wanted_gpu_layers(d.request), read_gpu_layers),
    Flag(
        "--device",
        "gpus",
        lambda d: not d.request.gpus and "none",
        lambda flag: "none" if flag.value == "none" else None,
        "Else a GPU build takes prompts to a GPU even with no layer there.",
    ),
    Flag(
        "--fit",
        None,
        lambda _: "off",
        note="Else the engine drops context or layers unasked. The check refuses what does not fit.",
        releases=_since("--fit"),
    ),
    Flag(
        "--cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: d.settings.prefix_caching,
        as_switch,
        releases=_since("--cache-prompt"),
    ),
    Flag(
        "--no-cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: not d.settings.prefix_caching,
        releases=_since("--cache-prompt"),
    ),
    Flag(
        "--cache-ram",
        "kv_cache.offload",
        lambda d: ceil_div(d.settings.offload_bytes or 0, MIB),
        lambda flag: f"{as_int(flag)}MiB" if as_int(flag) >= 0 else None,
        "In MiB. `auto` is 8192, as in a bare server, or less where RAM is short.",
        _since("--cache-ram"),
    ),
    Flag("--swa-full", "kv_cache.full_window", lambda d: d.options.kv_cache.full_window, as_switch),
    Flag(
        "--no-context-shift",
        "kv_cache.overflow",
        lambda d: not _shifts(d),
        _read_overflow,
    ),
    Flag(
        "--context-shift",
        "kv_cache.overflow",
        _shifts,
        _read_overflow,
        releases=_since("--context-shift"),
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
        lambda d: scaling.type if (scaling := d.options.model.rope_scaling) else None,
        as_text,
    ),
    Flag(
        "--rope-scale",
        "model.rope_scaling.factor",
        lambda d: scaling.factor if (scaling := d.options.model.rope_scaling) else None,
        as_float,
    ),
    Flag(
        "--yarn-orig-ctx",
        "model.rope_scaling.original_context",
        lambda d: d.request.unscaled_context if d.options.model.rope_scaling else None,
        as_int,
    ),
    Flag(
        "--batch-size",
        None,
        lambda d: wanted_chunk(d.request) > server.USUAL_BATCH and wanted_chunk(d.request),
        note="Only for a chunk above the usual batch, which would cap it.",
    ),
    Flag(
        "--override-kv",
        None,
        _write_trained_length,
        note="With RoPE scaling: else the server caps each request at the trained length.",
    ),
    Flag(
        "--metrics",
        None,
        lambda _: True,
        note="For `status` and hang detection. It opens /metrics, behind the API key.",
    ),
    Flag(
        "--verbosity",
        None,
        lambda _: 4,
        note="Only then does the log show the cache. It logs more for each request, but no prompts.",
        releases=Releases(since="b8647"),
    ),
)
