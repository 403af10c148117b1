"""vLLM's rows of the accuracy table: predictions beside the engine's own figures."""

from dataclasses import replace

from kvserve.core.units import GIB
from kvserve.model.description import Weights
from tests import support
from tests.accuracy.report import Log, Row, bounded_row
from tests.corpus import recorded_rows
from tests.vllm import cases

_MEMORY_ERRORS = ("out of memory", "No available memory", "To serve at least one request")
_FREE_ON_THE_CROWDED_CARD = round((5.61 + 0.4) * GIB)
"""Other servers took memory while this run started. This is what its log shows it had in the end."""


def plan_capacity(row):
    gpu = cases.machine(f"sm{row['capability']}:{row['gpu_gib']}GiB", name=row["gpu"])
    model = replace(cases.recorded_model(row["model"]), weights=Weights(GIB))
    if row["quantization_config_removed"]:
        model = replace(model, quantization=None, weight_type=None, checkpoint_kv=None)
    words = [*row["args"].split(), "--enforce-eager", "--kv-cache-memory-bytes", str(row["kv_bytes"])]
    changes = {} if "--kv-cache-dtype" in words else {"kv_cache.precision": "auto"}
    return cases.command(words, changes, gpu=gpu, model=model, version=row["version"])


def capacity():
    errors, notes, families = [], [], {}
    rows = recorded_rows("vllm/capacity.jsonl")
    for row in rows:
        plan, name = plan_capacity(row), f"{row['model']} {row['args']}"
        if row.get("tokens"):
            errors.append(abs(plan.memory.capacity_tokens / row["tokens"] - 1))
            families.setdefault(_family(plan.decision.request.model), []).append(errors[-1])
            if errors[-1] > 0.005:
                notes.append(f"{name}: {plan.memory.capacity_tokens:,} for {row['tokens']:,}")
        elif plan.ok:
            notes.append(f"{name}: passed, and vLLM refuses it")
    result = f"worst {max(errors):.2%} of {len(errors)}; {len(rows) - len(errors)} that vLLM refuses"
    worst = ", ".join(f"{family} {max(each):.2%}" for family, each in families.items())
    return Row(
        "vLLM 0.35's planner, given the cache bytes",
        "tokens within 0.5%",
        len(rows),
        result + ("" if notes else " are refused"),
        not notes,
        (*notes, f"Worst by cache family: {worst}."),
    )


def _family(model):
    state = next((layer.state.kind for layer in model.layers if layer.state), None)
    is_mixed = len({attention.head_dim for attention in model.attentions}) > 1
    is_chunked = any(attention.chunked for attention in model.attentions)
    traits = {
        "sparse MLA": model.is_sparse,
        "MLA": model.is_mla,
        "mixed head sizes": is_mixed,
        "chunked": is_chunked,
        "sliding": model.has_window,
    }
    return state or next((name for name, holds in traits.items() if holds), "GQA")


def gpu_runs():
    return [row for row in recorded_rows("gpu-runs/measurements.jsonl") if row["engine"] == "vllm"]


def plan_run(row):
    """From the config alone. Where a run gave no context, it had the model's."""
    held, total = row["other_process_gib"], row["cuda_total"]
    name = "h200" if "H200" in row["gpu"] else "h100"
    total = total or cases.machine(name).gpus[0].total_bytes
    is_crowded = held is None and "out of memory" in (row["error"] or "")
    free = _FREE_ON_THE_CROWDED_CARD if is_crowded else total - (held or 0) * GIB
    words = row["argv"][3:]
    return cases.command(
        words,
        ({} if "--max-model-len" in words else {"context": "model"})
        # vLLM 0.26 left prefix caching off for recurrent layers, unless it was asked for.
        | ({"kv_cache.prefix_caching": False} if cases.recorded_model(row["model"]).is_recurrent else {}),
        gpu=cases.machine(name, total_bytes=total, free_bytes=free),
        model=cases.recorded_model(row["model"]),
        version=row["version"],
    )


def real_gpus():
    errors, notes, tight, rows = [], [], 0, gpu_runs()
    for row in rows:
        memory, measured = plan_run(row).memory, row["bytes"]
        tight += memory.is_tight
        if measured and row["capacity_valid"]:
            errors.append(abs(memory.kv_bytes - max(0, measured["available_kv"])) / measured["requested"])
            if errors[-1] > 0.02:
                notes.append(f"{row['id']}: the cache is off by {errors[-1]:.1%} of the budget")
        if memory.fits and any(text in (row["error"] or "") for text in _MEMORY_ERRORS):
            notes.append(f"{row['id']}: said to fit, and ran out of memory")
        if memory.fits is False and row["outcome"] != "exited":
            notes.append(f"{row['id']}: said not to fit, and served")
    return Row(
        "vLLM 0.26 on an H100 and an H200, from the config alone",
        "cache within 2% of the budget; no wrong fit; at most a fifth tight",
        len(rows),
        f"worst {max(errors):.2%} of {len(errors)}; {len(notes)} misses; {tight} tight",
        not notes and tight <= len(rows) / 5,
        (
            *notes,
            "The overheads were fitted to these runs, so this is no independent test of them.",
            "In one run other servers took memory during the start. It is planned with the 6 GiB that it was "
            "left with; with the 43.5 GiB that it saw first, it would be said to fit.",
        ),
    )


def _dense(layers, heads, kv_heads, hidden, ffn, vocabulary, weights, **more):
    sizes = {"hidden_size": hidden, "ffn_size": ffn, "vocab_size": vocabulary, "weights": f"{weights}GiB"}
    return {
        "layers": layers,
        "attention_heads": heads,
        "kv_heads": kv_heads,
        "head_dim": 128,
        **sizes,
        **more,
    }


_QWEN_14B = (48, 40, 8, 5120, 13824, 152064)
_FIRST_ENGINE = "the old V0 engine profiled a whole context at once, so its peak grew with the context"
_LOGS = {
    # What a log leaves out: the card, the nearest release with rules, the shape, a large error's cause.
    "vllm-3090-llama8b-20k": ("3090", "0.13", support.LLAMA_8B, _FIRST_ENGINE),
    "vllm-3090-llama8b-29k": ("3090", "0.13", support.LLAMA_8B, _FIRST_ENGINE),
    "vllm-24g-qwen3b": ("4090", "0.13", _dense(36, 16, 2, 2048, 11008, 151936, 5.75), None),
    "vllm-24g-qwen14b-awq": ("a5000", "0.13", _dense(*_QWEN_14B, 9.29, quantization="awq"), None),
    "vllm-24g-llama8b": ("l4", "0.13", support.LLAMA_8B, None),
    "vllm-24g-qwen3-1.7b": ("4090", "0.13", "Qwen3-1.7B", None),
    "vllm-2x4090-14b": ("2x4090", "0.13", _dense(*_QWEN_14B, 27.51), None),
    "vllm-3090-qwen7b-gptq": (
        *("3090", "0.13", _dense(32, 32, 32, 4096, 11008, 151936, 5.46, quantization="gptq")),
        _FIRST_ENGINE,
    ),
    "vllm-2x3090-hybrid-e5m2": (
        *("2x3090", "0.22", cases.HYBRID | {"weights": "17.7GiB", "quantization": "auto-round"}),
        "the log gives neither the weights' size nor the fraction, and its draft layers are not counted",
    ),
    "vllm-5090-hybrid-fp8": (
        *("5090", "0.24", "Qwen3.6-35B-A3B-NVFP4"),
        "the log gives no fraction",
    ),
    "vllm-a100-gptoss": ("a100", "0.19", "gpt-oss-20b", None),
    "vllm-80g-llama8b": ("h100", "0.13", support.LLAMA_8B, None),
    "vllm-tp4-llama8b": ("4xh100", "0.13", support.LLAMA_8B, None),
    "vllm-4xh100-235b": (
        *("4xh100", "0.13", "Qwen3-235B-A22B-FP8"),
        "the log gives no fraction, and what LMCache takes on the GPU is not counted",
    ),
}
# The V0 engine was the default until 0.8, of March 2025. These are all the logs from before then.
_FIRST_ENGINE_LOGS = {
    "vllm-3090-llama8b-20k",
    "vllm-3090-llama8b-29k",
    "vllm-2x4090-14b",
    "vllm-3090-qwen7b-gptq",
    "vllm-80g-llama8b",
}
_KEYS = {
    "context": "context",
    "fraction": "memory_fraction",
    "kv": "kv_cache.precision",
    "tp": "parallel.tensor",
    "max_seqs": "max_requests",
    "max_batched_tokens": "chunked_prefill",
}


def public_logs():
    rows = [row for row in recorded_rows("field/capacity.jsonl") if row["engine"] == "vllm"]
    logs, notes = [], []
    for row in rows:
        if row["id"] not in _LOGS:
            notes.append(f"{row['id']}: not predicted, since the log does not give the model's layers")
            continue
        gpu, version, model, cause = _LOGS[row["id"]]
        changes = {_KEYS[key]: value for key, value in row["settings"].items() if key in _KEYS and value}
        described = {"model": cases.recorded_model(model)} if isinstance(model, str) else {"shape": model}
        memory, reported = cases.plan(changes, gpu=gpu, version=version, **described).memory, row["reported"]
        tokens = reported.get("kv_tokens")
        error = (
            memory.capacity_tokens / tokens if tokens else memory.kv_bytes / GIB / reported["kv_gib"]
        ) - 1
        remark = f"in {'tokens' if tokens else 'cache bytes'}{f'; {cause}' if cause else ''}"
        if cause and tokens and "kv_gib" in reported:
            changes["kv_cache.size"] = f"{reported['kv_gib']}GiB"
            given = cases.plan(changes, gpu=gpu, version=version, **described).memory.capacity_tokens
            remark += f"; {given / tokens - 1:+.1%} given the log's cache bytes"
        logs.append(Log(row["id"], error, remark, row["id"] not in _FIRST_ENGINE_LOGS))
    reference = "vLLM, public logs: capacity"
    row = bounded_row(reference, logs, typical=0.05, worst=0.3, unfair="from before the V1 engine")
    return replace(row, notes=(*row.notes, *notes))


def rows() -> list[Row]:
    return [capacity(), real_gpus(), public_logs()]
