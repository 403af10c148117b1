"""Schema errors in words: the file, the line, the key, and what to write."""

from collections.abc import Iterator

from kvserve.core.names import closest
from kvserve.profile.layers import Layer
from kvserve.profile.schema import ENGINE_KEYS, Options
from kvserve.profile.sections import Fault, Section, keys_of
from kvserve.profile.yamltext import KeyPath

_ENGINES_OWN_NAMES = {
    "context": "max_model_len context_length ctx_size n_ctx max_seq_len max_context context_size num_ctx",
    "memory_fraction": "gpu_memory_utilization mem_fraction_static device_memory_utilization",
    "max_requests": "max_num_seqs max_running_requests",
    "concurrency": "n_parallel np slots",
    "flash_attention": "flash_attn fa",
    "chunked_prefill": "enable_chunked_prefill max_num_batched_tokens chunked_prefill_size ubatch_size",
    "gpu_layers": "n_gpu_layers ngl",
    "backend": "engine",
    "model.hf": "model_path path id repo",
    "model.served_name": "served_model_name alias model_alias",
    "kv_cache.precision": "kv_cache_dtype cache_type kv_cache_type dtype type",
    "kv_cache.k": "cache_type_k type_k ctk",
    "kv_cache.v": "cache_type_v type_v ctv",
    "kv_cache.prefix_caching": "enable_prefix_caching disable_radix_cache cache_prompt",
    "kv_cache.size": "kv_cache_memory_bytes max_total_tokens",
    "kv_cache.block_size": "page_size",
    "kv_cache.skip_layers": "kv_cache_dtype_skip_layers",
    "kv_cache.scales": "calculate_kv_scales quantization_param_path",
    "kv_cache.offload": "kv_offloading_size hicache_size cache_ram",
    "kv_cache.full_window": "swa_full",
    "kv_cache.overflow": "context_shift",
    "parallel.tensor": "tensor_parallel_size tp_size tp",
    "parallel.pipeline": "pipeline_parallel_size pp_size pp",
    "parallel.nodes": "nnodes",
    "server.api_key_env": "api_key",
}
_MODEL_ADVICE = "write a hub id, a folder or a .gguf file, as in model: Qwen/Qwen3-8B"


def describe(layer: Layer, path: KeyPath, fault: Fault | ValueError) -> str:
    if fault is Fault.UNKNOWN_KEY:
        advice = f"unknown key; {_advice_for_unknown(path)}"
    elif fault is Fault.MISSING_KEY:
        advice = f"is missing; {_MODEL_ADVICE if path == ('model',) else 'add it'}"
    elif fault is Fault.NO_LIST:
        advice = "expected a list; start each item with a dash"
    elif fault is Fault.NO_MAPPING:
        advice = f"expected keys under it: {', '.join(_keys_at(path)[:8])}"
    else:
        advice = str(fault)
    return at(layer, path, advice)


def at(layer: Layer, path: KeyPath, advice: str) -> str:
    known = path
    while known and known not in layer.places:
        known = known[:-1]
    place, key = layer.places[known], ".".join(map(str, path))
    return f"{place}: {advice}" if place in (f"--{key}", f"--set {key}") else f"{place}: {key}: {advice}"


def _keys_at(path: KeyPath) -> list[str]:
    section: type[Section] | None = Options
    for part in path:
        if section and isinstance(part, str):
            section = keys_of(section)[part].section
    keys = list(keys_of(section)) if section else []
    return keys if path else [*(key for key in keys if key not in ENGINE_KEYS), "extends", "backends"]


def _dotted_keys() -> Iterator[str]:
    for key, known in keys_of(Options).items():
        yield f"backends.ENGINE.{key}" if key in ENGINE_KEYS else key
        if known.section:
            yield from (f"{key}.{inner}" for inner in keys_of(known.section))


def _advice_for_unknown(path: KeyPath) -> str:
    word, siblings = str(path[-1]).lstrip("_"), _keys_at(path[:-1])
    if "." in word and word in _dotted_keys():
        outer, inner = word.split(".", 1)
        return f"nest it, as in {outer}: {{{inner}: ...}}"
    elsewhere = {key.rpartition(".")[2]: key for key in _dotted_keys()} | {
        name: key for key, foreign in _ENGINES_OWN_NAMES.items() for name in foreign.split()
    }
    if len(path) > 2:
        elsewhere = {}
    match = elsewhere.get(word) or closest(word, siblings) or elsewhere.get(closest(word, elsewhere) or "")
    return f"did you mean {match}?" if match else f"the keys here are {', '.join(siblings)}"
