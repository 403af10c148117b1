"""Set what was asked against what the engine reports."""

import math
from collections.abc import Iterable, Iterator

from kvserve.core.observation import Buffers, Observed, Verified
from kvserve.supervise.job import Wanted

# Engines exchange these for each other: types of one width, and two names of one attention backend.
_ALIKE = (
    {"f16", "bf16"},
    {"fp8_e4m3", "fp8_ds_mla"},
    {"nvfp4", "nvfp4_ds_mla"},
    {"nsa", "dsa"},
    {"rocm_aiter_fa", "flash_attn"},
)
# Tensors are padded, and a log rounds each buffer to a hundredth of a MiB.
_PADDING_SHARE, _ROUNDING_BYTES = 0.005, 64 * 1024
_OVERRIDDEN = "Look for a wrapper script, a config file or a variable that overrides the setting."
_TOO_SMALL = (
    "Lower context or concurrency, choose a smaller kv_cache.precision, or give the cache more memory."
)
_FATAL = {
    "k": _OVERRIDDEN,
    "v": _OVERRIDDEN,
    "context": _TOO_SMALL,
    "concurrency": _TOO_SMALL,
    "flash_attention": "This build has no flash attention for the model or cache type; set it to auto.",
    "attention_backend": "The engine replaced it; remove attention_backend, or change kv_cache.precision.",
    "gpu_layers": "Check that the engine was built for this GPU, sees it, and finds enough memory free.",
    "attention_device": "This build has no GPU kernel for the cache type; use q8_0 for both K and V.",
}


def verify(wanted: Wanted, observed: Observed) -> tuple[Verified, ...]:
    settings = wanted.settings

    def row(setting: str, requested: object, effective: object, holds: object) -> Verified:
        if setting in wanted.left_open:
            requested, holds = "auto", True
        return Verified(setting, requested, effective, None if effective is None else bool(holds))

    def same(setting: str) -> Verified:
        requested, effective = getattr(settings, setting), getattr(observed, setting)
        pair = {str(requested).lower(), str(effective).lower()}
        return row(setting, requested, effective, len(pair) == 1 or pair in _ALIKE)

    # A context that the engine rounded up must not count against the number of requests.
    fitting = observed.concurrency
    if fitting and observed.context:
        fitting = round(fitting * observed.context / settings.context, 2)
        fitting = min(fitting, observed.max_requests or fitting)
    replicas = observed.replicas or 1
    if fitting and replicas > 1:
        fitting = int(fitting) * replicas  # a request cannot span two caches
    capacity = observed.capacity_tokens and observed.capacity_tokens * replicas
    needed = settings.context * settings.concurrency
    rows = [
        same("k"),
        same("v"),
        row("context", settings.context, observed.context, (observed.context or 0) >= settings.context),
        row("concurrency", settings.concurrency, fitting, (fitting or 0) >= settings.concurrency),
        # Before 0.20 vLLM understates the tokens of hybrid models, but not the requests that fit.
        row(
            "capacity_tokens",
            needed,
            capacity,
            (capacity or 0) >= needed or (fitting or 0) >= settings.concurrency,
        ),
        same("attention_backend" if _has_backends(wanted, observed) else "flash_attention"),
        *([same("block_size")] if settings.block_size or observed.block_size else []),
        same("prefix_caching"),
        *([same("speculation")] if settings.speculation else []),
    ]
    if settings.adapters:
        loaded = None if observed.adapters is None else ", ".join(observed.adapters) or "none"
        are_loaded = set(settings.adapters) <= set(observed.adapters or ())
        rows.append(row("adapters", ", ".join(settings.adapters), loaded, are_loaded))
    layers, on_gpu = observed.gpu_layers, observed.attention_on_gpu
    if wanted.gpu_layers == 0:
        return (*rows, row("gpu_layers", 0, layers, layers == 0))
    enough = isinstance(layers, int) and isinstance(wanted.gpu_layers, int) and layers >= wanted.gpu_layers
    rows.append(row("gpu_layers", wanted.gpu_layers, layers, layers == "all" or enough))
    if wanted.gpu_layers == "all" or layers == "all":
        rows.append(row("attention_device", "gpu", {True: "gpu", False: "cpu", None: None}[on_gpu], on_gpu))
    return (*rows, *_buffer_rows(wanted, observed))


def _buffer_rows(wanted: Wanted, observed: Observed) -> Iterator[Verified]:
    """They show whether experts, layers and a draft are where the plan has them."""
    reported = observed.buffers or ()
    for gpu, planned in enumerate(wanted.memory.buffers):
        found = reported[gpu] if gpu < len(reported) else Buffers(0, 0)
        for name, size, actual in zip(Buffers._fields, planned, found, strict=True):
            is_close = math.isclose(size, actual, rel_tol=_PADDING_SHARE, abs_tol=_ROUNDING_BYTES)
            effective, holds = (actual, is_close) if reported else (None, None)
            yield Verified(f"gpu{gpu}_{name}_bytes", size, effective, holds)


def _has_backends(wanted: Wanted, observed: Observed) -> bool:
    return bool(wanted.settings.attention_backend or observed.attention_backend or observed.block_size)


def contradiction(rows: Iterable[Verified]) -> str | None:
    """Why the server must not run like this, with the fix. Lesser differences are only reported."""
    broken = [row for row in rows if row.ok is False and _fix_for(row)]
    if not broken:
        return None
    listed = "; ".join(map(difference, broken))
    return f"The engine did not do what the profile asks: {listed}.\nFix: {_fix_for(broken[0])}"


def _fix_for(row: Verified) -> str | None:
    if row.setting == "prefix_caching":
        # Reuse that was refused can leak one user's prompt to another; reuse that is lost only costs time.
        return _OVERRIDDEN if row.effective else None
    if row.setting == "gpu_layers" and row.requested == 0:
        return None
    return _FATAL.get(row.setting)


def difference(row: Verified) -> str:
    return f"{row.setting} is {shown(row.effective)}, not {shown(row.requested)}"


def shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,.2f}".rstrip("0").rstrip(".")
    return "-" if value is None else str(value)


def memory_rows(wanted: Wanted, observed: Observed, gpu_bytes: int | None) -> list[dict[str, object]]:
    memory = wanted.memory
    parts = (
        memory.weights and memory.weights.likely,
        memory.kv_bytes,
        memory.overhead and memory.overhead.likely,
    )
    total = None if None in parts else sum(part or 0 for part in parts)
    rows = [
        ("weights_bytes", parts[0], observed.weights_bytes),
        ("kv_bytes", memory.kv_bytes, observed.kv_bytes),
        ("capacity_tokens", memory.capacity_tokens, observed.capacity_tokens),
        *([("gpu_bytes", total, gpu_bytes)] if wanted.gpu_layers else []),
    ]
    return [{"term": term, "predicted": predicted, "actual": actual} for term, predicted, actual in rows]
