"""Profile keys as flags of `sglang serve`."""

from kvserve.backends import hf_engine
from kvserve.backends.arguments import PassedFlag
from kvserve.backends.records import Decision
from kvserve.backends.table import Flag, above_one, as_int, as_suffixed, as_text, explicit
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.units import GIB, ceil_div

KEY_FILE = "sglang-key.yaml"

_count = as_suffixed({"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30})


def _write_type(decision: Decision) -> str:
    kind = decision.settings.k
    is_plain = NOMINAL_BITS[kind] >= 16 and not decision.request.model.checkpoint_kv
    if is_plain or "auto" in decision.options.wanted_types:
        return "auto"
    return "bf16" if kind == "f16" else kind


def _write_fraction(decision: Decision) -> float | None:
    share, gpus = decision.options.memory_fraction, decision.request.gpus
    total = gpus[0].total_bytes if gpus else None
    return round(share - 2 * GIB / total, 4) if share and total else None


def _write_chunk(decision: Decision) -> int | None:
    chunk = decision.options.chunked_prefill
    return -1 if chunk == "off" else explicit(chunk)


def _read_chunk(flag: PassedFlag) -> int | str:
    return "off" if _count(flag) <= 0 else _count(flag)


def _write_scales(decision: Decision) -> str | None:
    scales = decision.options.kv_cache.scales
    return None if scales in ("checkpoint", "calculate") else scales


def _write_pool(decision: Decision) -> int | None:
    needed = decision.settings.context * decision.settings.concurrency
    return needed if decision.options.kv_cache.size == "needed" else None


TABLE = (
    Flag("--model-path", "model.hf", lambda d: d.request.source.text, as_text),
    Flag("--served-model-name", "model.served_name", lambda d: d.request.served_name, as_text),
    Flag("--revision", "model.revision", hf_engine.write_revision, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port, as_int),
    Flag(
        "--config",
        "server.api_key_env",
        lambda d: d.options.server.api_key_env and KEY_FILE,
        note="SGLang reads no variable for the key, so it gets a private file.",
    ),
    Flag("--device", None, lambda d: None if d.request.gpus else "cpu"),
    Flag("--context-length", "context", lambda d: d.settings.context, _count),
    Flag(
        "--json-model-override-args",
        "model.rope_scaling",
        hf_engine.write_rope_override,
        hf_engine.read_rope_override,
    ),
    Flag(
        "--kv-cache-dtype",
        "kv_cache.precision",
        _write_type,
        lambda flag: parse_precision(flag.value),
        "One type for K and V.",
    ),
    Flag("--quantization-param-path", "kv_cache.scales", _write_scales, as_text),
    Flag(
        "--disable-radix-cache",
        "kv_cache.prefix_caching",
        lambda d: not d.settings.prefix_caching,
        lambda _: False,
    ),
    Flag(
        "--mem-fraction-static",
        "memory_fraction",
        _write_fraction,
        note="Converted: SGLang's fraction leaves out activations and graphs.",
    ),
    Flag("--max-total-tokens", "kv_cache.size", _write_pool, note="Converted to tokens."),
    Flag("--page-size", "kv_cache.block_size", lambda d: explicit(d.options.kv_cache.block_size), as_int),
    Flag("--enable-hierarchical-cache", "kv_cache.offload", lambda d: bool(d.options.kv_cache.offload)),
    Flag(
        "--hicache-size",
        "kv_cache.offload",
        lambda d: ceil_div(d.options.kv_cache.offload, 10**9) or None,
        lambda flag: f"{as_int(flag)}GB",
        "In whole GB.",
    ),
    Flag(
        "--disable-hybrid-swa-memory",
        "kv_cache.full_window",
        lambda d: d.options.kv_cache.full_window,
        lambda _: True,
    ),
    Flag("--max-running-requests", "max_requests", lambda d: d.options.max_requests, as_int),
    Flag("--chunked-prefill-size", "chunked_prefill", _write_chunk, _read_chunk),
    Flag(
        "--attention-backend",
        "attention_backend",
        lambda d: d.options.attention_backend and d.options.attention_backend.lower(),
        as_text,
    ),
    Flag("--tp-size", "parallel.tensor", lambda d: above_one(d.options.parallel.tensor), as_int),
    Flag("--pp-size", "parallel.pipeline", lambda d: above_one(d.options.parallel.pipeline), as_int),
    Flag("--nnodes", "parallel.nodes", lambda d: above_one(d.options.parallel.nodes), as_int),
    Flag("--enable-metrics", None, lambda _: True, note="For `status` and hang detection."),
    Flag("--enable-cache-report", None, lambda _: True, note="Replies count their cached tokens."),
)
