"""llama.cpp's memory against recorded runs, the real server and public logs."""

import json
import math
import tempfile
from collections import Counter
from functools import cache

import gguf

from kvserve.backends import get_backend
from kvserve.backends.llamacpp.layout import count_cells, rotation_bytes
from kvserve.backends.llamacpp.overheads import compute_buffer
from kvserve.core.units import MIB
from kvserve.hardware.machine import Gpu, Machine
from kvserve.model.gguf import describe_gguf
from kvserve.model.local import read_gguf
from kvserve.model.shape import describe_shape
from kvserve.profile.schema import Shape
from tests import corpus, support
from tests.accuracy.report import Log, Row, bounded_row
from tests.llamacpp import serving
from tests.tiny_models import sparse_32b, tiny_model

_SMOLLM2 = Shape(layers=30, attention_heads=9, kv_heads=3, head_dim=64, max_context=8192)
_RANDOM_RUNS = 12


def rows():
    return [*recorded_rows(), real_server_row(), field_row(), field_buffer_row(), worked_row()]


@cache
def recorded_model(name):
    if name.startswith("smollm2"):
        return describe_shape(_SMOLLM2)
    spec = json.loads(corpus.recorded(f"llamacpp/models/{name}.json").read_text())
    parts = Counter()
    placed = [(tensor[0].split(".")[0], tensor) for tensor in spec["tensors"]]
    for block in spec["blocks"]:
        placed += [(f"blk.{index}", tensor) for index in block["layers"] for tensor in block["tensors"]]
    for part, (_, shape, kind) in placed:
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        parts[part] += math.prod(shape) // values * size
    metadata = {key: value for key, (_, value) in spec["metadata"].items()}
    metadata["tokenizer.ggml.tokens"] = {"length": spec["vocab_size"]}
    return describe_gguf([{"metadata": metadata, "part_bytes": dict(parts)}])


def plan_recorded(row):
    """The run as a profile. What the engine chose by itself is taken from the start of its log."""
    backend, version = get_backend("llamacpp"), row["engine"].partition("-")[0]
    passed = backend.catalogue.grammar(support.release(version)).split(row["argv"][2:])
    model, is_server = recorded_model(row["model"]), row["tool"] == "llama-server"
    logged = (row.get("kv_caches") or [{}])[0]
    slots = row.get("slots") or passed.number("-np") or 1
    is_shared = is_server and version != "b5649" and logged["seqs"].endswith("/1")
    concurrency = 1 if is_shared else slots
    total = passed.number("-c") or logged["cells"]
    fused = passed.last("-fa")
    changes = {
        # The padding of the total comes first, so a total that does not divide loses nothing here.
        "context": math.ceil(total / concurrency),
        "concurrency": concurrency,
        "max_requests": slots,
        "kv_cache.k": logged.get("k") or passed.value("-ctk") or "f16",
        "kv_cache.v": logged.get("v") or passed.value("-ctv") or "f16",
        "flash_attention": (fused.value or "on") if fused else "off" if version == "b5649" else "auto",
        "chunked_prefill": passed.number("-ub") or "auto",
        "kv_cache.full_window": passed.is_on("--swa-full"),
        "gpu_layers": int(row["gpu_layers"].partition("/")[0]) if "gpu_layers" in row else "all",
        "backends.llamacpp.args": ["-nkvo"] if passed.last("-nkvo") else [],
    }
    machine = "none"
    if "H100" in row["device"]:
        machine = support.named_machine("h100")
        if free := row.get("free_mib_before_start"):
            machine = Machine((Gpu("H100", "nvidia", (9, 0), machine.gpus[0].total_bytes, free * MIB),))
    return support.planned("llamacpp", changes, gpu=machine, version=version, model=model), changes


def _as_run(plan, changes):
    """The recorded types, also where kvserve would have put others in their place."""
    request, backend = plan.decision.request, plan.backend
    k, v = (changes[f"kv_cache.{side}"].replace("f8_", "fp8_") for side in "kv")
    resolved = backend.resolve(request, k, v)
    settings = backend.settle(resolved, plan.settings.context)
    return resolved, settings, backend.memory(resolved, settings)


def recorded_rows():
    recorded = corpus.recorded_rows("llamacpp/measurements.jsonl")
    caches, estimates, processes, refused = [], [], [], []
    for row in recorded:
        if row["outcome"] != "ok" or not row.get("mib"):
            continue
        runtime, _, memory = _as_run(*plan_recorded(row))
        buffers = [row["mib"]["CUDA0"]] if "CUDA0" in row["mib"] else row["mib"].values()
        measured = sum(sizes.get(part, 0) for sizes in buffers for part in ("kv", "rs", "context"))
        if row["tool"] == "llama-fit-params":
            estimates.append(math.floor((memory.kv_bytes + rotation_bytes(runtime)) / MIB) - measured)
            continue
        caches.append(memory.kv_bytes / MIB - measured)
        refused += [row] if memory.fits is False else []
        used = [row[moment] for moment in ("nvml_ready_mib", "nvml_after_mib") if moment in row]
        if used:
            span = memory.required
            error = max((span.likely / MIB / each - 1 for each in used), key=abs)
            processes.append((error, span.low <= min(used) * MIB and max(used) * MIB <= span.high))
    source, worst = "llama.cpp, recorded runs", max(map(abs, caches))
    errors = [error for error, _ in processes]
    inside = sum(is_inside for _, is_inside in processes)
    unsized = len(recorded) - len(caches) - len(estimates)
    return [
        Row(
            f"{source}: cache and state",
            "within 0.02 MiB",
            len(caches),
            f"at most {worst:.3f} MiB off",
            worst <= 0.02,
            (
                f"{unsized} of the {len(recorded)} runs failed to start or logged no sizes. Slots, "
                "types and any context that the engine chose itself are taken from its log.",
            ),
        ),
        Row(
            f"{source}: llama-fit-params",
            "the same whole MiB",
            len(estimates),
            f"at most {max(map(abs, estimates))} MiB off",
            not any(estimates),
        ),
        Row(
            f"{source}: whole process on an H100",
            "within 2%",
            len(processes),
            f"{min(errors):+.1%} to {max(errors):+.1%}",
            max(map(abs, errors)) <= 0.02 and inside == len(processes) and not refused,
            (
                f"Against NVML when ready and after a prompt; {inside} lie inside the predicted range. "
                "The overhead terms were fitted on these runs.",
            ),
        ),
    ]


def real_server_row():
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("dense", "swa", "hybrid"):
            model = tiny_model(kind, folder)
            for seed in range(_RANDOM_RUNS):
                plan = serving.plan_here(model, serving.random_settings(f"{kind} {seed}"))
                ran = serving.run(plan)
                is_sound = plan.ok and ran.generated
                errors.append(abs(plan.memory.kv_bytes / MIB - ran.cache_mib) if is_sound else math.inf)
    reference = "The real llama-server on the CPU, seeded random settings on three tiny models"
    worst = max(errors)
    return Row(reference, "cache within 0.02 MiB", len(errors), f"at most {worst:.3f} MiB off", worst <= 0.02)


# What a log's own shape leaves out, from the model's published config.
_GATED_DELTA = {"kind": "gated-delta", "conv_values": 3 * 8192, "ssm_values": 128 * 4096}
_FIELD_SHAPES = {
    "llama-t4-gemma4": {
        "groups": [
            {"layers": [at for at in range(30) if at % 6 != 5], "sliding_window": 1024},
            {"layers": "5-29/6", "kv_heads": 2, "head_dim": 512},
        ]
    },
    "llama-t4-gptoss": {"groups": [{"layers": "0-22/2", "sliding_window": 128}]},
    "llama-a6000-hybrid": {
        "groups": [{"layers": [at for at in range(40) if at % 4 != 3], "state": _GATED_DELTA}]
    },
    "llama-m4-gemma4-e4b": {
        "groups": [
            {"layers": [at for at in range(24) if at % 6 != 5], "head_dim": 256, "sliding_window": 512},
            {"layers": "24-41", "shares_kv": True},
        ]
    },
}
# Hidden size, feed-forward width of one token, and vocabulary.
_FIELD_SIZES = {
    "llama-3090-qwen14b": (5120, 13824, 152064),
    "llama-3090ti-glm32b": (6144, 23040, 151552),
    "llama-2x3090-235b-q8": (4096, 12288, 151936),
    "llama-4090-5090-no-fa": (2048, 6144, 151936),
    "llama-t4-gemma4": (2816, 5632, 262144),
    "llama-t4-gptoss": (2880, 11520, 201088),
    "llama-m4-gemma4-e4b": (2560, 10240, 262144),
    "llama-m3pro-mistral24b": (5120, 32768, 131072),
}
_BUFFER_REMARKS = {
    "llama-3090ti-glm32b": "a patched build older than the rules took 45 MiB beyond its logits",
    "llama-2x3090-235b-q8": "experts on the CPU are copied to the first GPU for each prompt, which this term "
    "leaves out; the other GPU's buffer is within 1%",
}
_ABORTED = {
    "llama-cpu-scout-q8": "the engine's size overflowed: it logged a fifth of cells x bytes, then aborted",
}


def field_shape(row):
    keys = ("layers", "attention_heads", "kv_heads", "head_dim", "max_context")
    sizes = zip(("hidden_size", "ffn_size", "vocab_size"), _FIELD_SIZES.get(row["id"], ()), strict=False)
    return {key: row["shape"][key] for key in keys} | dict(sizes) | _FIELD_SHAPES.get(row["id"], {})


def field_plans():
    for row in corpus.recorded_rows("field/capacity.jsonl"):
        if row["engine"] != "llama.cpp":
            continue
        given, slots = row["settings"], row["settings"].get("slots", 1)
        concurrency = 1 if given.get("unified") else slots
        changes = {
            "context": given["context"] // concurrency,
            "concurrency": concurrency,
            "max_requests": slots,
            "kv_cache.k": given["k"],
            "kv_cache.v": given["v"],
            "flash_attention": given.get("flash_attention", "auto"),
            "chunked_prefill": given.get("ubatch", "auto"),
        }
        plan = support.planned(
            "llamacpp", changes, shape=field_shape(row), gpu="none", version=row["engine_version"]
        )
        yield row, plan


def field_buffer_row():
    """Only the term for the mask of older builds was shaped by one of these logs."""
    logs = []
    for row, plan in field_plans():
        if "compute_gpu_mib" not in row["reported"]:
            continue
        logged = row["reported"]["compute_gpu_mib"]
        logged = max(logged) if isinstance(logged, list) else logged
        runtime = plan.decision.resolved
        span = compute_buffer(runtime, plan.settings, count_cells(runtime, plan.settings))
        place = "inside" if span.low <= logged * MIB <= span.high else "outside"
        remark = "; ".join(filter(None, (f"{place} the predicted range", _BUFFER_REMARKS.get(row["id"]))))
        is_covered = plan.facts.engine.release >= plan.backend.oldest
        logs.append(Log(row["model"], span.likely / MIB / logged - 1, remark, is_covered))
    reference = "llama.cpp, public logs: compute buffer"
    return bounded_row(reference, logs, typical=0.03, worst=0.1, unfair="from builds older than the rules")


def field_row():
    logs = []
    for row, plan in field_plans():
        reported = row["reported"]["kv_mib"] + row["reported"].get("recurrent_state_mib", 0)
        name, error = f"{row['model']} on {row['gpu'] or 'a CPU'}", plan.memory.kv_bytes / MIB / reported - 1
        logs.append(Log(name, error, _ABORTED.get(row["id"], ""), row["id"] not in _ABORTED))
    reference = "llama.cpp, public logs: cache and state"
    return bounded_row(reference, logs, typical=0.001, worst=0.005, unfair="whose size overflowed")


def worked_row():
    with tempfile.TemporaryDirectory() as folder:
        model = read_gguf(sparse_32b(folder))[0]
    wide, narrow = (
        support.planned("llamacpp", {"context": "32k"} | types, gpu="rtx4090", model=model).memory
        for types in ({}, {"kv_cache.k": "q8_0", "kv_cache.v": "q4_0"})
    )
    found = (wide.kv_bytes / MIB, narrow.kv_bytes / MIB, wide.fits, narrow.fits)
    return Row(
        "Qwen2.5-32B at 32k on llama.cpp, RTX 4090",
        "f16 8192 MiB, does not fit; q8_0/q4_0 3328 MiB, fits",
        2,
        "{:g} and {:g} MiB; fits: {} and {}".format(*found).lower().replace("mib", "MiB"),
        found == (8192, 3328, False, True),
    )
