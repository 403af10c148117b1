"""Asking the installed SGLang. The code that runs in its Python is in `probe/`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvserve.backends.contract.asking import Asker, Ended, Outcome, Question, Run
from kvserve.backends.contract.records import Answer, Decision, Engine
from kvserve.backends.sglang import overheads
from kvserve.backends.sglang.answer import Sizes
from kvserve.backends.sglang.flags import KEY_FILE, write_type
from kvserve.backends.sglang.memory import size_up, totals
from kvserve.backends.sglang.scheduler import nominal_bytes
from kvserve.backends.shared import python_probe
from kvserve.core.plain import from_plain
from kvserve.core.records import record
from kvserve.hardware.vendor import Accelerator

_PROBE = "kvserve.backends.sglang.probe.main"
_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}


@record
class _OfStage(Question):
    stage: int = 0


class SglangAsker(Asker):
    seconds = 300

    def obstacle(self, engine: Engine, decision: Decision) -> str | None:
        # One wheel serves all hardware, so a torch for the CPU can speak for a described GPU.
        is_for_cpu = engine.accelerator is Accelerator.CPU
        return python_probe.cuda_obstacle(
            replace(engine, accelerator=None) if is_for_cpu else engine, decision
        )

    def ask(self, engine: Engine, questions: Sequence[Question], run: Run, scratch: Path) -> list[Outcome]:
        """SGLang picks its kernels as it is imported, so each kind of GPU takes a run of its own."""
        by_gpu: dict[str, list[tuple[int, Question]]] = {}
        for at, question in enumerate(questions):
            gpu = json.dumps(python_probe.described(question)["gpu"] | {"count": 1})
            stages = range(question.decision.options.parallel.pipeline)
            by_gpu.setdefault(gpu, []).extend((at, _OfStage(**vars(question), stage=each)) for each in stages)
        outcomes: list[list[Outcome]] = [[] for _ in questions]
        for gpu, batch in by_gpu.items():
            asked, on_gpu = [question for _, question in batch], partial(_run_for, gpu, run)
            said = python_probe.put(_PROBE, engine, asked, on_gpu, scratch, read=_read, describe=_describe)
            for (at, _), outcome in zip(batch, said, strict=True):
                outcomes[at].append(outcome)
        return [_of_all(stages) for stages in outcomes]

    def covers(self, answer: Answer, decision: Decision) -> bool:
        """A longer context may be refused, or lengthen the table of RoPE angles."""
        run, context = decision.resolved, decision.settings.context
        if not run.said or context > run.said.context:
            return False
        # Beside a draft the slots grow in uneven steps, and are exact only at the asked fraction.
        return (
            not (run.drafting and run.said.pools.state) or size_up(run, context).fraction == run.said.fraction
        )


def _run_for(gpu: str, run: Run, argv: Sequence[str], env: Mapping[str, str]) -> Ended:
    return run(argv, {**env, "KVSERVE_PROBED_GPU": gpu})


def _describe(question: Question) -> dict[str, Any]:
    request, words = question.decision.request, list(question.arguments)
    while KEY_FILE in words:
        at = words.index(KEY_FILE)
        del words[at - 1 : at + 1]
    return python_probe.described(question) | {
        "arguments": words,
        "variables": {
            name: value for name, value in question.launch.env.items() if name.startswith("SGLANG")
        },
        "stage": question.stage if isinstance(question, _OfStage) else 0,
        "nominal_bytes": nominal_bytes(request),
        "free_bytes": (totals(request)[1] or 0) - overheads.before_loading(request).likely,
        "leftovers": overheads.leftovers(request.model).likely,
    }


def _read(question: Question, said: dict[str, Any]) -> Answer:
    decision, earlier = question.decision, question.earlier
    run, automatic = decision.resolved, earlier.automatic_type if isinstance(earlier, Sizes) else None
    kind = run.k
    if write_type(decision) == "auto":
        kind = automatic = _TYPES.get(said["cache_type"], said["cache_type"])
    asked = {"context": decision.settings.context, "named": run.wish[:3]}
    return from_plain(Sizes, said | asked | {"cache_type": kind, "automatic_type": automatic})


def _of_all(stages: list[Outcome]) -> Outcome:
    """All stages size their pools from the least free memory, and take the fewest tokens."""
    answers = [each for each in stages if isinstance(each, Sizes)]
    if len(answers) < len(stages):
        return next(each for each in stages if not isinstance(each, Sizes))
    fullest = max(answers, key=lambda each: each.weights + each.draft)
    return replace(fullest, pools=max((each.pools for each in answers), key=lambda pools: pools.token))


ASKER = SglangAsker()
