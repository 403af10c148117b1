"""Profile keys as flags of `python -m llama_cpp.server`."""

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import Flag, as_float, as_int, as_text, explicit
from kvserve.backends.llamacpp.companion_flags import as_path, read_adapters
from kvserve.backends.llamacpp.flags import if_scaled, read_gpu_layers, unscaled_context
from kvserve.backends.llamacpp_python import history
from kvserve.core.units import GIB, size_literal
from kvserve.model.files import DEFAULT_QUANT

TYPE_IDS = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
    "fp8_e4m3": 43,
}
BEAT_THE_FLAGS = {"CONFIG_FILE", "HOST", "PORT"}

_USUAL_BATCH = 512
_ROPE_TYPE_IDS = {"linear": 1, "yarn": 2}
_USUAL_CACHE_SIZE = 2 * GIB
_TRUE, _FALSE = ("1", "on", "t", "true", "y", "yes"), ("0", "off", "f", "false", "n", "no")


def is_true(passed: Passed, name: str, usual: bool) -> bool:
    value = (passed.value(name) or "").lower().strip()
    return value in _TRUE or (usual and value not in _FALSE)


def combine(read: dict[str, object], passed: Passed) -> dict[str, object]:
    """--cache turns the prompt cache on, and --cache_size counts only then."""
    values = dict(read)
    if "kv_cache.offload" in values:
        size = passed.number("--cache_size")
        size = _USUAL_CACHE_SIZE if size is None else size
        values["kv_cache.offload"] = size_literal(size) if is_true(passed, "--cache", False) else 0
    # A frequency scale with no type is linear scaling.
    if "model.rope_scaling.factor" in values:
        values.setdefault("model.rope_scaling.type", "linear")
    return values


def _write_model(decision: Decision) -> str:
    source = decision.request.source
    if source.is_local:
        return source.text
    quant = "".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in source.quant or DEFAULT_QUANT)
    return source.files[0] if source.files else source.file_to_name or f"*{quant}.gguf"


def _read_type(flag: PassedFlag) -> str:
    names = {str(number): name for name, number in TYPE_IDS.items()}
    if flag.value not in names:
        raise ValueError("it takes a ggml type id, not a bit count: f16 is 1, q8_0 is 8 and q4_0 is 2")
    return names[flag.value]


def _read_boolean(flag: PassedFlag) -> bool:
    if flag.value.lower().strip() not in (*_TRUE, *_FALSE):
        raise ValueError("it takes true or false")
    return flag.value.lower().strip() in _TRUE


def _read_rope_type(flag: PassedFlag) -> str | None:
    return next((name for name, number in _ROPE_TYPE_IDS.items() if number == as_int(flag)), None)


def _read_rope_factor(flag: PassedFlag) -> float | None:
    return float(f"{1 / as_float(flag):.7g}") if 0 < as_float(flag) < 1 else None


def _write_projector(decision: Decision) -> str | None:
    named = decision.request.companions.get("model.vision")
    return named.source.text if named else None


def _uses_ngrams(decision: Decision) -> bool:
    return decision.options.speculation.method == "ngram"


TABLE = (
    Flag("--model", "model.gguf", _write_model, as_text),
    Flag(
        "--hf_model_repo_id",
        "model.gguf",
        lambda d: not d.request.source.is_local and d.request.source.repo,
        note="`up` downloads the file itself, and passes its path.",
    ),
    Flag("--model_alias", "model.served_name", lambda d: d.request.served_name, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port_number, as_int),
    Flag("--n_ctx", "context", lambda d: d.settings.context, lambda flag: as_int(flag) or "model"),
    Flag("--type_k", "kv_cache.k", lambda d: TYPE_IDS[d.settings.k], _read_type, "A ggml type id."),
    Flag("--type_v", "kv_cache.v", lambda d: TYPE_IDS[d.settings.v], _read_type, "A ggml type id."),
    Flag(
        "--flash_attn",
        "flash_attention",
        lambda d: str(bool(d.settings.flash_attention)).lower(),
        _read_boolean,
    ),
    Flag("--n_gpu_layers", "gpu_layers", lambda d: d.resolved.gpu_layers, read_gpu_layers),
    Flag("--cache", "kv_cache.offload", lambda d: str(bool(d.settings.offload_bytes)).lower(), _read_boolean),
    Flag("--cache_size", "kv_cache.offload", lambda d: d.settings.offload_bytes or None, as_int, "In bytes."),
    Flag("--n_ubatch", "chunked_prefill", lambda d: explicit(d.options.chunked_prefill), as_int),
    Flag(
        "--rope_scaling_type",
        "model.rope_scaling.type",
        if_scaled(lambda scaling: _ROPE_TYPE_IDS[scaling.type]),
        _read_rope_type,
        "1 is linear, 2 is YaRN.",
    ),
    Flag(
        "--rope_freq_scale",
        "model.rope_scaling.factor",
        if_scaled(lambda scaling: 1 / scaling.factor),
        _read_rope_factor,
        "1 / factor.",
    ),
    Flag(
        "--yarn_orig_ctx",
        "model.rope_scaling.original_context",
        unscaled_context,
        lambda flag: as_int(flag) or None,
    ),
    Flag(
        "--draft_model",
        "speculation.method",
        lambda d: _uses_ngrams(d) and "prompt-lookup-decoding",
        lambda _: "ngram",
        "It then keeps the logits of the whole context.",
    ),
    Flag(
        "--draft_model_num_pred_tokens",
        "speculation.tokens",
        lambda d: d.options.speculation.tokens,
        as_int,
    ),
    Flag("--clip_model_path", "model.vision", _write_projector, lambda flag: as_path(flag.value)),
    Flag(
        "--chat_format",
        None,
        lambda d: _write_projector(d) and "mtmd",
        note="With a projector, which only a chat format loads.",
        releases=history.GENERIC_VISION,
    ),
    Flag(
        "--lora_path",
        "model.adapters",
        lambda d: next((each.source.text for each in d.request.adapters.values()), None),
        lambda flag: read_adapters([flag.value]),
    ),
    Flag(
        "--n_batch",
        None,
        lambda d: d.resolved.chunk > _USUAL_BATCH and d.resolved.chunk,
        note="Only for a chunk above the usual batch, which would cap it.",
    ),
    Flag(
        "--logits_all",
        None,
        lambda _: "false",
        note="Else it keeps context x vocabulary x 4 bytes. Requests for logprobs then fail.",
    ),
    Flag(
        "--use_mlock",
        None,
        lambda _: "false",
        note="As in llama-server: a host that is short of RAM may read weights from disk again.",
    ),
    Flag(
        "--interrupt_requests",
        None,
        lambda _: "false",
        note="A second client waits, where it would cut the first one off.",
    ),
    Flag("--verbose", None, lambda _: "true", note="Only then does the log show the cache."),
)
