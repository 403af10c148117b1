"""Profile keys as flags of `vllm serve`."""

from kvserve.backends import hf_engine
from kvserve.backends.arguments import PassedFlag
from kvserve.backends.records import Decision
from kvserve.backends.table import (
    Flag,
    above_one,
    as_float,
    as_int,
    as_suffixed,
    as_switch,
    as_text,
    explicit,
)
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.releases import Releases
from kvserve.core.units import GIB

_SPELLINGS = {"f16": "float16", "bf16": "bfloat16"}
_count = as_suffixed({"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30})


def _write_type(decision: Decision) -> str:
    kind = decision.settings.k
    # `auto` is the one spelling of 16 bits that every release runs, unless the checkpoint redefines it.
    is_plain = NOMINAL_BITS[kind] >= 16 and not decision.request.model.checkpoint_kv
    return "auto" if is_plain or "auto" in decision.options.wanted_types else _SPELLINGS.get(kind, kind)


def _read_context(flag: PassedFlag) -> int | str:
    return "max" if flag.value in ("auto", "-1") else _count(flag)


def _write_chunk(decision: Decision) -> int | None:
    chunk = decision.options.chunked_prefill
    return max(decision.settings.context, 2048) if chunk == "off" else explicit(chunk)


TABLE = (
    Flag(
        "--served-model-name",
        "model.served_name",
        lambda d: d.request.served_name,
        lambda flag: flag.value if len(flag.values) == 1 else None,
    ),
    Flag("--revision", "model.revision", hf_engine.write_revision, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port, as_int),
    Flag("--max-model-len", "context", lambda d: d.settings.context, _read_context),
    Flag("--hf-overrides", "model.rope_scaling", hf_engine.write_rope_override, hf_engine.read_rope_override),
    Flag(
        "--kv-cache-dtype",
        "kv_cache.precision",
        _write_type,
        lambda flag: parse_precision(flag.value),
        "One type for K and V.",
    ),
    Flag(
        "--kv-cache-dtype-skip-layers",
        "kv_cache.skip_layers",
        lambda d: [str(layer) for layer in d.options.kv_cache.skip_layers],
        lambda flag: list(flag.values),
        releases=Releases(since="0.19"),
    ),
    Flag(
        "--calculate-kv-scales",
        "kv_cache.scales",
        lambda d: d.options.kv_cache.scales == "calculate",
        lambda flag: "checkpoint" if flag.is_negated else "calculate",
        releases=Releases(before="0.28"),
    ),
    Flag(
        "--enable-prefix-caching", "kv_cache.prefix_caching", lambda d: d.settings.prefix_caching, as_switch
    ),
    Flag("--no-enable-prefix-caching", "kv_cache.prefix_caching", lambda d: not d.settings.prefix_caching),
    Flag("--gpu-memory-utilization", "memory_fraction", lambda d: d.options.memory_fraction, as_float),
    Flag("--kv-cache-memory-bytes", "kv_cache.size", lambda d: d.cache_size, lambda flag: f"{_count(flag)}B"),
    Flag("--block-size", "kv_cache.block_size", lambda d: explicit(d.options.kv_cache.block_size), as_int),
    Flag(
        "--kv-offloading-size",
        "kv_cache.offload",
        lambda d: d.options.kv_cache.offload / GIB or None,
        lambda flag: f"{round(as_float(flag) * GIB)}B",
        "In GiB.",
    ),
    Flag("--kv-offloading-backend", None, lambda d: "native" if d.options.kv_cache.offload else None),
    Flag(
        "--disable-hybrid-kv-cache-manager",
        "kv_cache.full_window",
        lambda d: d.options.kv_cache.full_window,
        as_switch,
    ),
    Flag("--max-num-seqs", "max_requests", lambda d: d.options.max_requests, as_int),
    Flag(
        "--no-enable-chunked-prefill",
        "chunked_prefill",
        lambda d: d.options.chunked_prefill == "off",
        lambda flag: "off" if flag.is_negated else None,
    ),
    Flag(
        "--max-num-batched-tokens",
        "chunked_prefill",
        _write_chunk,
        _count,
        "With chunking off, it is raised to the context.",
    ),
    Flag(
        "--attention-backend",
        "attention_backend",
        lambda d: d.options.attention_backend and d.options.attention_backend.upper(),
        as_text,
    ),
    Flag("--tensor-parallel-size", "parallel.tensor", lambda d: above_one(d.options.parallel.tensor), as_int),
    Flag(
        "--pipeline-parallel-size",
        "parallel.pipeline",
        lambda d: above_one(d.options.parallel.pipeline),
        as_int,
    ),
    Flag("--nnodes", "parallel.nodes", lambda d: above_one(d.options.parallel.nodes), as_int),
    Flag("--enable-prompt-tokens-details", None, lambda _: True, note="Replies count their cached tokens."),
)
