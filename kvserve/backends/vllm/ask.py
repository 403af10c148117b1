"""Asking the installed vLLM. The code that runs in its Python is in `probe/`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvserve.backends.contract.asking import Asker, Outcome, Question, Run
from kvserve.backends.contract.records import Answer, Decision, Engine
from kvserve.backends.shared import python_probe
from kvserve.backends.vllm.answer import VllmAnswer
from kvserve.backends.vllm.monitor import SIDE_BACKEND
from kvserve.core.plain import from_plain
from kvserve.hardware.vendor import Accelerator

_PROBE = "kvserve.backends.vllm.probe.main"
_LONGEST_CONTEXT = 2**24


class VllmAsker(Asker):
    seconds = 300

    def obstacle(self, engine: Engine, decision: Decision) -> str | None:
        split = decision.options.parallel
        if engine.accelerator is Accelerator.CPU and not decision.request.gpus:
            is_single = split.tensor * split.pipeline * split.data == 1 and decision.request.machine.is_local
            return None if is_single else "its CPU build can be asked only about one worker on this machine"
        if split.nodes > 1 or decision.request.workers.may_be_elsewhere:
            return "it can be asked only about a server on one machine"
        if "--device-ids" in decision.request.unsized.values():
            return "--device-ids picks GPUs that may not be the checked ones"
        return python_probe.cuda_obstacle(engine, decision)

    def ask(self, engine: Engine, questions: Sequence[Question], run: Run, scratch: Path) -> list[Outcome]:
        return python_probe.put(_PROBE, engine, questions, run, scratch, read=_read, describe=_describe)


def _describe(question: Question) -> dict[str, Any]:
    """Where a short context holds the batch down, windows are sized for the batch of a long one."""
    run = question.decision.resolved
    now, longest = (
        run.batch(context).tokens for context in (question.decision.settings.context, _LONGEST_CONTEXT)
    )
    asked = python_probe.described(question) if run.request.gpus else {"arguments": question.arguments}
    return asked | {"largest_batch": longest if longest > now else None}


def _read(_question: Question, said: dict[str, Any]) -> Answer:
    backend = next((name for name in said["backends"] if not SIDE_BACKEND.search(name)), None)
    return from_plain(VllmAnswer, said | {"attention_backend": backend})


ASKER = VllmAsker()
