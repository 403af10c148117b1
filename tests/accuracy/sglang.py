"""SGLang's rules and memory model against its recorded runs and public logs."""

from dataclasses import replace

from kvserve.core.units import GIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from tests.accuracy.report import Log, Row, bounded_row
from tests.corpus import recorded_rows
from tests.sglang.retelling import ARGS, card, differences, plan_args, plan_run, refusals
from tests.support import planned, recorded_model

# These pass SGLang's validation, and are refused once the weights have loaded (attention_registry.py).
_LATE_REFUSAL = "--attention-backend fa3"


def rows():
    return [matrix_row(), outcome_row(), cache_row(), verdict_row(), field_row()]


def gpu_runs():
    return [run for run in recorded_rows("gpu-runs/measurements.jsonl") if run["engine"] == "sglang"]


def matrix_row():
    recorded = recorded_rows("sglang/recordings/1.0.1-resolution-matrix.jsonl")
    cases = [case for case in recorded if case["model"] != "dummy"]
    wrong, late = [], 0
    for case in cases:
        name = case["model"].split()[0].replace("Llama", "Meta-Llama")
        model = replace(recorded_model(name), weights=None)
        plan = plan_args(case["args"], gpu=f"4x{card(case['cc'], case['mib'])}", model=model)
        major = int(case["cc"].split(".")[0])
        is_late = _LATE_REFUSAL in case["args"] and not (major == 9 or (major == 8 and not model.is_mla))
        is_late |= "--tp-size 3" in case["args"]
        late += is_late
        is_refused = bool(refusals(plan))
        differing = differences(plan, case["ok"]) if "ok" in case else None
        if is_refused != ("error" in case or is_late) or differing:
            wrong.append(f"{case['cc']} {name} {case['args']}: refused {is_refused}, {differing}")
    notes = (
        f"{late} rows (fa3, and 3 GPUs for 32 heads) pass validation and are refused here, as on loading.",
        f"{len(recorded) - len(cases)} rows are left out: SGLang checks nothing for their dummy model.",
    )
    return Row(
        "SGLang 1.0.1 argument resolution, simulated GPUs",
        "verdict, backend, page size, chunk and automatic fraction agree",
        len(cases),
        f"{len(cases) - len(wrong)} agree",
        not wrong,
        (*notes, *wrong),
    )


def _holds_context(run):
    return run["kv_tokens"] is not None and run["kv_tokens"] >= run["max_len"]


def outcome_row():
    wrong = []
    runs = gpu_runs()
    for run in runs:
        plan = plan_run(run)
        chosen = (plan.settings.attention_backend, plan.settings.block_size)
        is_wrong = not plan.ok if _holds_context(run) else plan.ok and not plan.memory.is_tight
        if is_wrong or (run["kv_tokens"] and chosen != (run["attention_backend"], run["block_size"])):
            wrong.append(f"{run['id']}: {[error.code for error in plan.errors]}, {chosen}")
    return Row(
        "SGLang 0.5.16 on an H100 and an H200",
        "verdict, backend and page size agree",
        len(runs),
        f"{len(runs) - len(wrong)} agree",
        not wrong,
        tuple(wrong),
    )


def cache_row():
    errors = {}
    for run in gpu_runs():
        if run["capacity_valid"] and run["kv_tokens"]:
            sizes, memory = run["bytes"], plan_run(run).memory
            budget = sizes["fraction"] * sizes["free_before_load"]
            allocated = budget - (sizes["free_before_load"] - sizes["free_after_load"])
            errors[run["id"]] = (
                (memory.kv_bytes - allocated) / budget,
                memory.capacity_tokens / run["kv_tokens"] - 1,
            )
    worst = max(errors, key=lambda name: abs(errors[name][0]))
    return Row(
        "SGLang 0.5.16 on an H100 and an H200, from the config alone",
        "cache bytes within 2% of the budget",
        len(errors),
        f"worst {abs(errors[worst][0]):.2%}",
        abs(errors[worst][0]) <= 0.02,
        (
            "The budget is taken as SGLang's static share alone, the smallest reading of it.",
            *(
                f"{name}: {size:+.2%} of the budget, {tokens:+.2%} in tokens"
                for name, (size, tokens) in errors.items()
            ),
        ),
    )


def verdict_row():
    runs = [run for run in gpu_runs() if run["mem_fraction_static"]]
    fits = {run["id"]: plan_run(run).memory.fits for run in runs}
    wrong = [run["id"] for run in runs if fits[run["id"]] is (not _holds_context(run))]
    short = [run for run in runs if run["kv_tokens"] and not _holds_context(run)]
    wrong += [run["id"] for run in short if plan_run(run, {"context": "8k"}).memory.fits is not True]
    tight = sum(verdict is None for verdict in fits.values())
    note = (
        f"{len(short)} runs started with a pool below their context of 32k, and refuse long prompts. "
        "They must never come out as fitting at 32k, and must fit at 8k."
    )
    return Row(
        "SGLang 0.5.16 on an H100 and an H200, from the config alone",
        "no wrong fit verdict; tight for at most a fifth",
        len(runs),
        f"{len(wrong)} wrong, {tight} tight",
        not wrong and tight <= len(runs) / 5,
        (note, *wrong),
    )


def _four_h100(_case):
    changes = {"parallel.tensor": 4, "context": "model"}
    model = recorded_model("Qwen3-235B-A22B-FP8")
    return plan_args("--mem-fraction-static 0.93", changes, gpu="4xh100", version="0.5.9", model=model)


def _offloaded_weights(case):
    """The log names no GPU, so one is made with about the free memory that it printed."""
    (gpu,) = named_machine("sm86:20GiB").gpus
    gpus = (gpu, replace(gpu, handle="1"))
    shape = {"layers": 40, "attention_heads": 40, "kv_heads": 8, "head_dim": 128, "max_context": 40960}
    shape["weights"] = f"{2 * case['reported']['weights_gib']}GiB"
    changes = {"parallel.tensor": 2, ARGS: ["--mem-fraction-static", "0.65", "--dtype", "float16"]}
    return planned("sglang", changes, shape=shape, gpu=Machine(gpus), version="0.5.9")


def field_row():
    cases = {case["id"]: case for case in recorded_rows("field/capacity.jsonl") if case["engine"] == "sglang"}
    errors = {
        name: plan(cases[name]).memory.capacity_tokens / cases[name]["reported"]["kv_tokens"] - 1
        for name, plan in (("sglang-4xh100-235b", _four_h100), ("sglang-tp2-qwen14b", _offloaded_weights))
    }
    weights = round(cases["sglang-4090-gemma27b"]["reported"]["weights_gib"] * GIB)
    shape = {"layers": 62, "attention_heads": 32, "kv_heads": 16, "head_dim": 128, "weights": weights}
    # With no --context-length, SGLang takes the model's.
    is_refused = (
        planned("sglang", {"context": "128k"}, shape=shape, gpu="rtx4090", version="0.5.9").memory.fits
        is False
    )
    logs = [Log(name, error, "in tokens") for name, error in errors.items()]
    row = bounded_row("SGLang, public logs: capacity", logs, typical=0.05, worst=0.1)
    notes = (
        "sglang-tp2-qwen14b names no GPU: a 20 GiB card and the logged weights are assumed.",
        f"sglang-4090-gemma27b failed to start, and is {'' if is_refused else 'not '}refused.",
    )
    holds = row.holds and is_refused and len(cases) == len(errors) + 1
    return replace(row, holds=holds, notes=(*row.notes, *notes))
