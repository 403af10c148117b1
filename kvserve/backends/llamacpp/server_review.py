"""Findings about llama-server's own features: slots, prefix reuse, context shift and outside settings."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.llamacpp import cache, flags, rules, server
from kvserve.backends.llamacpp.build import SYSTEM_CONFIG
from kvserve.backends.llamacpp.review import idle, withheld
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.findings import Finding, Severity

_MULTIMODAL_ROPE = ("qwen2vl", "qwen25vl", "qwen3vl", "qwen35", "paddleocr")
_SLOT_KEYS = ("concurrency", "max_requests")
_SWITCHES = ("LLAMA_API_KEY", "LLAMA_ATTN_ROT_DISABLE", "LLAMA_KV_ROWS_DISABLE", "LLAMA_SET_ROWS")


def review_server(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    yield from _review_absent_flags(runtime.request)
    yield from _review_slots(runtime, decision)
    yield from _review_shifting(runtime, decision)
    yield from _review_prefixes(runtime, decision)
    yield from _review_cap(decision)
    yield from _review_outside_settings(runtime)


def _review_absent_flags(request: Request) -> Iterator[Finding]:
    options = request.options
    wishes = (
        ("kv_cache.prefix_caching", "--no-cache-prompt", not options.kv_cache.prefix_caching),
        ("kv_cache.offload", "--cache-ram", options.kv_cache.given_offload),
        ("max_requests", "--kv-unified", (options.max_requests or 0) > options.concurrency),
    )
    for key, flag, is_wished in wishes:
        if is_wished and not server.has_flag(request, flag):
            yield rules.NEEDS_NEWER.found(
                f"llama-server {request.release} has no {flag}, which {key} needs.",
                field=key,
                fix=f"Upgrade to {server.FIRST_BUILDS[flag]} or later, or remove the key.",
                set={key: None},
                severity=Severity.ERROR if key == "kv_cache.prefix_caching" else None,
            )


def _review_slots(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    settings, most = decision.settings, 256 if runtime.since("b6403") else 64
    if runtime.slots > most:
        key = "concurrency" if settings.concurrency > most else "max_requests"
        message = f"{runtime.slots} slots are more than the {most} that this build has."
        yield rules.TOO_MANY_SLOTS.found(message, field=key, fix=f"Use {most} or fewer.", set={key: most})
    elif server.shares_pool(runtime.request):
        pool = cache.count_cells(runtime, settings).total
        is_limited = settings.concurrency == 1 or server.has_flag(runtime.request, "--kv-unified-per-slot")
        yield rules.SHARED_POOL.found(
            f"{runtime.slots} slots share {pool:,} tokens; if they overfill it, every running request fails."
            + ("" if is_limited else f" This build lets one request take more than {settings.context:,}."),
            field="max_requests",
            fix="Remove max_requests, and further requests wait for a slot.",
            set={"max_requests": None},
        )
    elif runtime.release in rules.ONE_SLOT.releases and not any(map(decision.options.sets, _SLOT_KEYS)):
        yield rules.ONE_SLOT.found("One request runs at a time, and others wait.", field="concurrency")


def _is_trimmed(runtime: Runtime, decision: Decision) -> bool:
    cells = cache.count_cells(runtime, decision.settings)
    return 0 < cells.window < cells.full


def _review_shifting(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    request, wanted = runtime.request, decision.options.kv_cache
    shifts, model = wanted.overflow == "shift", request.model
    if not shifts and decision.options.departs_from_default("kv_cache.keep_tokens"):
        yield idle("kv_cache.keep_tokens", "overflow is not shift")
    if not shifts and not request.passed.number("--cache-reuse"):
        return
    subject = "Context shift" if shifts else "--cache-reuse"
    field, severity = ("kv_cache.overflow", None) if shifts else (None, Severity.WARNING)
    family = (model.family or "").replace("_", "")
    if family.startswith((*_MULTIMODAL_ROPE, "step35")) or request.passed.last("--mmproj", "--mmproj-url"):
        yield rules.CANNOT_SHIFT.found(
            f"{subject} is turned off for this model, whose positions cannot be moved.",
            field=field,
            fix="Do without it.",
            set={"kv_cache.overflow": "error"} if shifts else None,
            severity=severity,
        )
    elif request.source.projector:
        yield rules.CANNOT_SHIFT.found(
            f"{subject} is turned off while the projector {request.source.projector} is loaded.",
            field=field,
            fix="Do without it, or add --no-mmproj to args to serve text only.",
            set={"kv_cache.overflow": "error"} if shifts else None,
            severity=severity,
        )
    elif _is_trimmed(runtime, decision):
        yield rules.CANNOT_SHIFT.found(
            f"{subject} is turned off while sliding-window layers keep only their window.",
            field=field,
            fix="Keep them at full length, which takes more memory, or do without it.",
            # Full length may not fit, and the fix for that would lead back here.
            set={"kv_cache.overflow": "error"} if shifts else {"kv_cache.full_window": True},
            severity=severity,
        )
    elif model.is_recurrent:
        message = f"{subject} may fail or mislead on a model with recurrent layers."
        yield rules.STATE_NOT_SHIFTED.found(message, field=field, fix="Do without it.")


def _review_prefixes(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    wanted, is_recurrent = decision.options.kv_cache, runtime.request.model.is_recurrent
    if not wanted.prefix_caching:
        if wanted.given_offload:
            yield idle("kv_cache.offload", "prefix_caching is off")
    elif is_recurrent or _is_trimmed(runtime, decision):
        kind = "recurrent" if is_recurrent else "sliding-window"
        yield rules.PREFIX_REUSE_LIMITED.found(
            f"With {kind} layers, a prompt that leaves the previous one early is processed again.",
            field="kv_cache.prefix_caching",
            fix=None if is_recurrent else "Keep them at full length, which takes more memory.",
            set=None if is_recurrent else {"kv_cache.full_window": True},
            severity=None if runtime.since("b6999") else Severity.WARNING,
        )


def _review_cap(decision: Decision) -> Iterator[Finding]:
    request = decision.request
    if not flags.would_be_capped(decision):
        return
    passed = [flag.value for flag in request.passed.called("--override-kv")]
    if any(".context_length=" in value for value in passed) or (request.model.family and not passed):
        return
    yield rules.CONTEXT_CAPPED.found(
        f"llama-server would cap each request at {request.model.max_context:,} tokens.",
        field="context",
        fix=f"Pass --override-kv ARCH.context_length=int:{request.context_limit}, or stay within it.",
        set={"context": request.model.max_context},
    )


def overriding_variables(request: Request) -> list[str]:
    """Those that the engine would inherit, but for the ones that the profile sets itself."""
    return sorted(
        name
        for name in request.environment - request.options.env.keys()
        if name.startswith(("LLAMA_ARG_", "LLAMA_LOG_")) or name in _SWITCHES
    )


def config_keys(runtime: Runtime, which: str) -> list[str]:
    keys = runtime.request.engine.traits.get(f"{which}_config")
    return keys if isinstance(keys, list) and runtime.since("b9223") else []


def _review_outside_settings(runtime: Runtime) -> Iterator[Finding]:
    request = runtime.request
    inherited = overriding_variables(request) if request.machine.is_local else []
    ignored = [
        name for name in inherited if name != "LLAMA_API_KEY" or not request.options.server.api_key_env
    ]
    ignored += ["your llama.cpp/config.ini"] if config_keys(runtime, "user") else []
    if ignored:
        yield withheld(ignored, "LLAMA_API_KEY")
    if keys := config_keys(runtime, "system"):
        yield rules.SETTINGS_UNCHECKED.found(
            f"{SYSTEM_CONFIG} sets {', '.join(keys)}.", fix="Move those settings into the profile."
        )
    if names := [name for name in request.options.env if name.startswith("LLAMA_ARG_")]:
        yield rules.SETTINGS_UNCHECKED.found(
            f"env sets {', '.join(names)}, which kvserve's flags override or the check does not see.",
            field="backends.llamacpp.env",
            fix="Write them as profile keys, or as flags in args.",
        )
