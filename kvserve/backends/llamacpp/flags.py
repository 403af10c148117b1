"""Profile keys as flags of llama-server."""

import re
from collections.abc import Callable, Mapping

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.contract.table import Flag, Written, as_float, as_int, as_switch, as_text, explicit
from kvserve.backends.llamacpp import companion_flags, history, memory, overrides
from kvserve.backends.llamacpp.layout import ggml_name
from kvserve.backends.llamacpp.resolve import EVERY_LAYER, TRUE_WORDS, Server
from kvserve.backends.llamacpp.spellings import CACHE_TYPES
from kvserve.core.names import parse_precision
from kvserve.core.units import MIB, ceil_div
from kvserve.profile.schema import RopeScaling

_SIZELESS_OVERRIDE = re.compile(r"[\w-]+\.context_length=int:\d|tokenizer\.[\w.]+=(int|float|bool|str):")
_USUAL_BATCH = 2048
_AUTOMATIC_SLOTS = 4
_ATTENTION_MODES = {
    **dict.fromkeys(TRUE_WORDS, "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}
# What people write for "every layer".
_ALL_BY_HABIT = 99


def health_path(request: Request) -> str:
    return f"{request.passed.value('--api-prefix') or ''}/health"


def read_gpu_layers(flag: PassedFlag) -> int | str:
    if flag.value in ("all", "auto"):
        return "all"
    count = as_int(flag)
    return count if 0 <= count < EVERY_LAYER and count != _ALL_BY_HABIT else "all"


def context_cap(decision: Decision[Server]) -> int | None:
    """The trained length, where the server would hold a slot to it."""
    server, scaling = decision.resolved, decision.options.model.rope_scaling
    trained = server.stated_length or (server.model.max_context if scaling else None)
    is_lifted = scaling and scaling.type == "yarn" and server.release in history.YARN_LIFTS_CAP
    is_capped = server.release in history.CAPS_AT_TRAINED_LENGTH and not is_lifted
    return trained if is_capped and trained and trained < decision.settings.context else None


def leaves_sizes_alone(flag: PassedFlag) -> bool:
    """An override of the trained length or of the tokenizer changes no layer."""
    return flag.is_called("--override-kv") and all(map(_SIZELESS_OVERRIDE.match, flag.value.split(",")))


def combine(read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
    """--ctx-size is the total, and --parallel is either the concurrency or, in one pool, the cap."""
    values = dict(read)
    is_unified, slots = values.pop("max_requests", False), values.get("concurrency")
    each = passed.number("--kv-unified-per-slot") if "context" in values else None
    total = passed.number("--ctx-size") if "context" in values else None
    if isinstance(slots, int) and slots < 0:
        is_unified, slots = True, _AUTOMATIC_SLOTS
    if isinstance(slots, int) and slots > 0:
        concurrency = slots
        if is_unified and slots > 1:
            concurrency = min(slots, max(1, total // each) if total else slots) if each else 1
            values |= {"concurrency": concurrency, "max_requests": slots}
    if "cpu_experts" in values:  # every use of these flags counts
        counts = (int(flag.value) for flag in passed.called("--n-cpu-moe") if flag.value.isdecimal())
        values["cpu_experts"] = "all" if passed.last("--cpu-moe") else max(counts)
    if "model.adapters" in values:
        paths = (path for flag in passed.called("--lora") for path in flag.value.split(","))
        values["model.adapters"] = companion_flags.read_adapters(paths)
    if total:
        values["context"] = min(each or total, total // concurrency)
    elif each:
        values["context"] = each
    return values


def _read_type(flag: PassedFlag) -> str:
    if flag.value not in CACHE_TYPES:
        raise ValueError(f"llama.cpp's types are {', '.join(CACHE_TYPES)}")
    return parse_precision(flag.value)


def _read_cpu_experts(flag: PassedFlag) -> int:
    overrides.read_override(flag)
    return int(flag.value)


def _write_split(decision: Decision[Server]) -> str | None:
    return ",".join(map(str, memory.balanced_layers(decision.resolved, decision.settings))) or None


def _write_flash_attention(decision: Decision[Server]) -> str | bool:
    if not decision.resolved.chooses_attention:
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


def _write_trained_length(decision: Decision[Server]) -> str | None:
    architecture, limit = decision.resolved.architecture, decision.request.context_limit
    return f"{architecture}.context_length=int:{limit}" if architecture and context_cap(decision) else None


def _write_repo(decision: Decision) -> str | None:
    source = decision.request.source
    return None if source.is_local else source.repo if source.file_to_name else source.text


def if_scaled(write: Callable[[RopeScaling], Written]) -> Callable[[Decision], Written]:
    return lambda decision: write(scaling) if (scaling := decision.options.model.rope_scaling) else None


def unscaled_context(decision: Decision) -> int | None:
    return decision.request.unscaled_context if decision.options.model.rope_scaling else None


def _write_unified(decision: Decision[Server]) -> bool:
    """Some builds take one slot for four, unless the pool is unified."""
    server = decision.resolved
    return server.is_overbooked or (server.slots == 1 and server.release in history.ONE_SLOT_MEANS_FOUR)


TABLE = (
    Flag("--model", "model.gguf", lambda d: d.request.source.is_local and d.request.source.text, as_text),
    Flag(
        "--hf-repo", "model.gguf", _write_repo, as_text, "`up` downloads the file itself, and passes --model."
    ),
    Flag(
        "--hf-file",
        None,
        lambda d: d.request.source.file_to_name,
        note="Where the quantization alone would not lead to the file.",
    ),
    Flag("--alias", "model.served_name", lambda d: d.request.served_name, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port_number, as_int),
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
        lambda d: d.resolved.slots,
        as_int,
        "Or max_requests, if higher. Further requests wait; a bare server runs 4 that share one context.",
    ),
    Flag(
        "--kv-unified",
        "max_requests",
        _write_unified,
        as_switch,
        "The slots share one pool.",
        history.CACHE_FOR_EACH_SLOT,
    ),
    Flag(
        "--kv-unified-per-slot",
        "context",
        lambda d: d.resolved.is_overbooked and d.settings.context,
        as_int,
        "Holds a request in a shared pool to its context.",
        history.LIMIT_FOR_EACH_SLOT,
    ),
    Flag("--cache-type-k", "kv_cache.k", lambda d: ggml_name(d.settings.k), _read_type),
    Flag("--cache-type-v", "kv_cache.v", lambda d: ggml_name(d.settings.v), _read_type),
    Flag(
        "--flash-attn",
        "flash_attention",
        _write_flash_attention,
        _read_flash_attention,
        f"A bare switch before {history.FLASH_ATTENTION_MODES.since}.",
    ),
    Flag("--n-gpu-layers", "gpu_layers", lambda d: d.resolved.gpu_layers, read_gpu_layers),
    Flag(
        "--cpu-moe",
        "cpu_experts",
        lambda d: d.resolved.cpu_experts == "all",
        lambda _: "all",
        releases=history.CPU_EXPERT_FLAGS,
    ),
    Flag(
        "--n-cpu-moe",
        "cpu_experts",
        lambda d: explicit(d.resolved.cpu_experts) or None,
        _read_cpu_experts,
        "Counted from the first layer.",
        history.CPU_EXPERT_FLAGS,
    ),
    Flag(
        "--tensor-split",
        None,
        _write_split,
        note="Where an `auto` placement has several GPUs: layers without experts are smaller than the rest.",
    ),
    Flag(
        "--device",
        "gpus",
        lambda d: not d.request.gpus and "none",
        lambda flag: "none" if flag.value == "none" else None,
        "Else a GPU build takes prompts to a GPU even with no layer there.",
    ),
    *companion_flags.TABLE,
    Flag(
        "--fit",
        None,
        lambda _: "off",
        note="Else the engine drops context or layers unasked. The check refuses what does not fit.",
        releases=history.FITS_BY_ITSELF,
    ),
    Flag(
        "--cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: d.settings.prefix_caching,
        as_switch,
        releases=history.PREFIX_REUSE_SWITCH,
    ),
    Flag(
        "--no-cache-prompt",
        "kv_cache.prefix_caching",
        lambda d: not d.settings.prefix_caching,
        releases=history.PREFIX_REUSE_SWITCH,
    ),
    Flag(
        "--cache-ram",
        "kv_cache.offload",
        lambda d: ceil_div(d.settings.offload_bytes or 0, MIB),
        lambda flag: f"{as_int(flag)}MiB" if as_int(flag) >= 0 else None,
        "In MiB. `auto` is 8192, as in a bare server, or less where RAM is short.",
        history.PROMPT_CACHE_IN_RAM,
    ),
    Flag("--swa-full", "kv_cache.full_window", lambda d: d.options.kv_cache.full_window, as_switch),
    Flag("--no-context-shift", "kv_cache.overflow", lambda d: not _shifts(d), _read_overflow),
    Flag("--context-shift", "kv_cache.overflow", _shifts, _read_overflow, releases=history.SHIFT_IS_OPT_IN),
    Flag(
        "--keep",
        "kv_cache.keep_tokens",
        lambda d: d.options.kv_cache.keep_tokens if _shifts(d) else None,
        lambda flag: as_int(flag) if as_int(flag) >= 0 else None,
    ),
    Flag("--ubatch-size", "chunked_prefill", lambda d: explicit(d.options.chunked_prefill), as_int),
    Flag("--rope-scaling", "model.rope_scaling.type", if_scaled(lambda scaling: scaling.type), as_text),
    Flag("--rope-scale", "model.rope_scaling.factor", if_scaled(lambda scaling: scaling.factor), as_float),
    Flag("--yarn-orig-ctx", "model.rope_scaling.original_context", unscaled_context, as_int),
    Flag(
        "--batch-size",
        None,
        lambda d: d.resolved.chunk > _USUAL_BATCH and d.resolved.chunk,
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
        releases=history.QUIET_LOG,
    ),
)


def finds_projector(env: Mapping[str, str], passed: Passed) -> bool:
    """llama-server takes the repository's own, unless it is given another or told to take none."""
    if passed.last("--mmproj", "--mmproj-url") or {"LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"} & set(env):
        return False
    if switch := passed.last("--mmproj-auto", "--no-mmproj"):
        return switch.name == "--mmproj-auto"
    refused = {"LLAMA_ARG_NO_MMPROJ", "LLAMA_ARG_NO_MMPROJ_AUTO"} & set(env)
    return not refused and env.get("LLAMA_ARG_MMPROJ_AUTO", "1") in ("1", "true", "on", "enabled")
