"""Profile keys as flags of `python -m llama_cpp.server`."""

from kvserve.backends.arguments import PassedFlag
from kvserve.backends.llamacpp.flags import gpu_layer_count
from kvserve.backends.records import Decision
from kvserve.backends.table import Flag, as_int, as_text, explicit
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
}


def _write_model(decision: Decision) -> str:
    source = decision.request.source
    if source.is_local:
        return source.text
    quant = "".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in source.quant or DEFAULT_QUANT)
    return source.files[0] if source.files else f"*{quant}.gguf"


def _read_type(flag: PassedFlag) -> str:
    names = {str(number): name for name, number in TYPE_IDS.items()}
    if flag.value not in names:
        raise ValueError("it takes a ggml type id, not a bit count: f16 is 1, q8_0 is 8 and q4_0 is 2")
    return names[flag.value]


def _read_boolean(flag: PassedFlag) -> bool:
    return flag.value.lower() in ("1", "on", "t", "true", "y", "yes")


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
    Flag("--port", "server.port", lambda d: d.options.server.port, as_int),
    Flag("--n_ctx", "context", lambda d: d.settings.context, lambda flag: as_int(flag) or "model"),
    Flag("--type_k", "kv_cache.k", lambda d: TYPE_IDS[d.settings.k], _read_type, "A ggml type id."),
    Flag("--type_v", "kv_cache.v", lambda d: TYPE_IDS[d.settings.v], _read_type, "A ggml type id."),
    Flag(
        "--flash_attn",
        "flash_attention",
        lambda d: str(bool(d.settings.flash_attention)).lower(),
        _read_boolean,
    ),
    Flag(
        "--n_gpu_layers",
        "gpu_layers",
        lambda d: gpu_layer_count(d.request),
        lambda flag: as_int(flag) if 0 <= as_int(flag) < 99 else "all",
    ),
    Flag("--cache", "kv_cache.offload", lambda d: str(bool(d.options.kv_cache.offload)).lower()),
    Flag(
        "--cache_size",
        "kv_cache.offload",
        lambda d: d.options.kv_cache.offload or None,
        lambda flag: f"{as_int(flag)}B",
    ),
    Flag("--n_ubatch", "chunked_prefill", lambda d: explicit(d.options.chunked_prefill), as_int),
    Flag("--logits_all", None, lambda _: "false", note="Else it keeps context x vocabulary x 4 bytes."),
    Flag("--use_mlock", None, lambda _: "false"),
    Flag(
        "--interrupt_requests", None, lambda _: "false", note="Else a second client cuts the first one off."
    ),
    Flag("--verbose", None, lambda _: "true", note="Only then does the log show the cache."),
)
