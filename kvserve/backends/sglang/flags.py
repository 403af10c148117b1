"""Profile keys as flags of `sglang serve`."""

from collections.abc import Callable

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import Flag, above_one, as_float, as_int, as_text, explicit
from kvserve.backends.sglang.attention import PICKS_NVFP4_BACKENDS, choose_kernels, wish_of
from kvserve.backends.sglang.cache_types import automatic_type, quantized_types
from kvserve.backends.sglang.memory import offload_gb, size_up
from kvserve.backends.sglang.passed import as_count, attention_replicas
from kvserve.backends.sglang.scheduler import running_cap
from kvserve.backends.shared import hf_engine
from kvserve.core.names import parse_precision
from kvserve.core.releases import Releases

KEY_FILE = "sglang-key.yaml"

_NVFP4_BY_HAND = Releases("0.5.16", PICKS_NVFP4_BACKENDS)


def _write_type(decision: Decision) -> str:
    """`auto` is the only word for the model's own type that is sure to be right."""
    request, kind = decision.request, decision.settings.k
    is_automatic = kind == automatic_type(request)
    is_open = kind not in quantized_types(request) or decision.options.wanted_types == ("auto", "auto")
    return "auto" if is_automatic and is_open else kind


def _write_fraction(decision: Decision) -> float | None:
    return size_up(decision.request, decision.settings).fraction if decision.options.memory_fraction else None


def _write_tokens(decision: Decision) -> int | None:
    cap = size_up(decision.request, decision.settings).cap
    return max(1, cap.tokens) if cap else None


def _write_states(decision: Decision) -> int | None:
    cap = size_up(decision.request, decision.settings).cap
    return cap.slots * attention_replicas(decision.request) if cap and cap.slots else None


def _kept_exact(read: Callable[[PassedFlag], float]) -> Callable[[PassedFlag], None]:
    """The flag's unit is not the profile's, so it stays a flag, and the memory model reads it."""

    def check(flag: PassedFlag) -> None:
        if read(flag) <= 0:
            raise ValueError("it takes a number above 0")

    return check


def _write_chunk(decision: Decision) -> int | None:
    chunk = decision.options.chunked_prefill
    return -1 if chunk == "off" else explicit(chunk)


def _read_chunk(flag: PassedFlag) -> int | str:
    return "off" if as_count(flag) <= 0 else as_count(flag)


def _write_scales(decision: Decision) -> str | None:
    scales = decision.options.kv_cache.scales
    return None if scales in ("checkpoint", "calculate") else scales


def _for_nvfp4(phase: str) -> Flag:
    def write(decision: Decision) -> str | None:
        kind = decision.settings.k
        return getattr(choose_kernels(decision.request, kind), phase) if kind == "nvfp4" else None

    note = "For nvfp4, whose two backends later releases pick themselves."
    return Flag(f"--{phase}-attention-backend", None, write, note=note, releases=_NVFP4_BY_HAND)


TABLE = (
    Flag("--model-path", "model.hf", lambda d: d.request.source.text, as_text),
    Flag(
        "--served-model-name",
        "model.served_name",
        lambda d: d.request.served_name,
        as_text,
        "A folder is served under its name, not its path.",
    ),
    Flag("--revision", "model.revision", hf_engine.write_revision, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port, as_int),
    Flag(
        "--config",
        "server.api_key_env",
        lambda d: d.options.server.api_key_env and KEY_FILE,
        note="SGLang reads no variable for the key, so it gets a private file.",
    ),
    Flag("--device", None, lambda d: None if d.request.gpus else "cpu", note="Only where no GPU is used."),
    Flag("--context-length", "context", lambda d: d.settings.context, as_count),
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
        lambda d: not d.options.kv_cache.prefix_caching,
        lambda _: False,
    ),
    Flag("--page-size", "kv_cache.block_size", lambda d: explicit(d.options.kv_cache.block_size), as_int),
    Flag("--enable-hierarchical-cache", "kv_cache.offload", lambda d: bool(offload_gb(d.request))),
    Flag(
        "--hicache-size",
        "kv_cache.offload",
        lambda d: offload_gb(d.request) or None,
        lambda flag: f"{as_int(flag)}GB",
        "In whole GB for each GPU.",
    ),
    Flag(
        "--disable-hybrid-swa-memory",
        "kv_cache.full_window",
        lambda d: d.options.kv_cache.full_window,
        lambda _: True,
    ),
    Flag(
        "--max-running-requests",
        "max_requests",
        lambda d: running_cap(d.request),
        as_int,
        "Unset, it is written only for a concurrency above SGLang's own cap.",
    ),
    Flag("--chunked-prefill-size", "chunked_prefill", _write_chunk, _read_chunk),
    Flag(
        "--attention-backend",
        "attention_backend",
        lambda d: wish_of(d.request).main,
        as_text,
        "`flash_attention: off` is torch_native.",
    ),
    Flag("--tp-size", "parallel.tensor", lambda d: above_one(d.options.parallel.tensor), as_int),
    Flag("--pp-size", "parallel.pipeline", lambda d: above_one(d.options.parallel.pipeline), as_int),
    Flag("--nnodes", "parallel.nodes", lambda d: above_one(d.options.parallel.nodes), as_int),
    Flag(
        "--enable-metrics",
        None,
        lambda _: True,
        note="For `status` and hang detection. It opens /metrics, which needs no API key.",
    ),
    Flag("--enable-cache-report", None, lambda _: True, note="Replies count their cached tokens."),
    # An imported command keeps these as args, which come last: so must they, for the same command.
    _for_nvfp4("prefill"),
    _for_nvfp4("decode"),
    Flag(
        "--mem-fraction-static",
        "memory_fraction",
        _write_fraction,
        _kept_exact(as_float),
        "Converted: SGLang's fraction leaves out the CUDA context, activations and graphs.",
    ),
    Flag("--max-total-tokens", "kv_cache.size", _write_tokens, _kept_exact(as_count), "Converted to tokens."),
    Flag(
        "--max-mamba-cache-size", "kv_cache.size", _write_states, _kept_exact(as_int), "For recurrent layers."
    ),
)
