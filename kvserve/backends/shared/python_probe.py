"""kvserve's side of a probe that runs in the engine's own Python. The other side is in `probing/`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvserve.backends.contract.asking import Outcome, ProbeError, Question, Refusal, Run
from kvserve.backends.contract.records import Answer, Decision, Engine
from kvserve.core import pythons
from kvserve.hardware.vendor import Accelerator

_LAUNCHER = Path(__file__).with_name("probing")


def cuda_obstacle(engine: Engine, decision: Decision) -> str | None:
    gpus = decision.request.gpus
    if not pythons.interpreter_of(engine.command[0]):
        return "its command is not a Python program"
    if not gpus or not all(gpu.capability and gpu.total_bytes for gpu in gpus):
        return "it can be asked only about NVIDIA GPUs of known size"
    if len({gpu.capability for gpu in gpus}) > 1:
        return "it can be asked only about GPUs of one generation"
    if engine.accelerator not in (None, Accelerator.CUDA):
        return "only its CUDA build can be asked"
    return None


def described(question: Question) -> dict[str, Any]:
    """The arguments, and what `described_gpu.describe` takes."""
    gpus = question.decision.request.gpus
    smallest = min(gpus, key=lambda gpu: gpu.total_bytes or 0)
    gpu = {"name": smallest.name, "capability": smallest.capability, "total_bytes": smallest.total_bytes}
    return {"arguments": question.arguments, "gpu": gpu | {"count": len(gpus)}}


def put(
    probe: str,
    engine: Engine,
    questions: Sequence[Question],
    run: Run,
    scratch: Path,
    *,
    read: Callable[[Question, Any], Answer],
    describe: Callable[[Question], object] = described,
) -> list[Outcome]:
    """Engines read some variables as they are imported, so only questions that agree in them share a run."""
    batches: dict[frozenset[tuple[str, str]], list[int]] = {}
    for at, question in enumerate(questions):
        batches.setdefault(frozenset(question.decision.options.env.items()), []).append(at)
    outcomes: dict[int, Outcome] = {}
    for variables, members in batches.items():
        asked, replies = (scratch / f"{name}-{members[0]}.json" for name in ("questions", "replies"))
        asked.write_text(json.dumps([describe(questions[at]) for at in members]))
        replies.write_text("")
        python = pythons.interpreter_of(engine.command[0]) or engine.command[0]
        ended = run([python, str(_LAUNCHER), probe, str(asked), str(replies)], dict(variables))
        lines = replies.read_text(errors="replace").splitlines()
        last_words = ended.output.strip().rpartition("\n")[2] or f"it ended with status {ended.code}"
        outcomes |= dict.fromkeys(members, ProbeError(last_words))
        outcomes |= {
            at: _outcome(line, questions[at], read) for at, line in zip(members, lines, strict=False)
        }
    return [outcomes[at] for at in range(len(questions))]


def _outcome(line: str, question: Question, read: Callable[[Question, Any], Answer]) -> Outcome:
    try:
        match json.loads(line):
            case {"refusal": str(words)}:
                return Refusal(words)
            case {"failure": str(words)}:
                return ProbeError(words)
            case reply:
                return read(question, reply["answer"])
    except (ValueError, LookupError, TypeError):
        return ProbeError("its reply could not be read")
