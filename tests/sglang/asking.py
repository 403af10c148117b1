"""Put recorded cases to a real SGLang, and plan with its answers.

usage: python -m tests.sglang.asking        records the answers that the quick tests replay
"""

import gzip
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest

from kvserve.asking.questions import put
from kvserve.backends.sglang import overheads
from kvserve.backends.sglang.answer import Sizes
from kvserve.backends.sglang.ask import ASKER
from kvserve.core.memory import Span
from kvserve.model import families
from kvserve.planning import answers
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests import corpus
from tests.support import tool

ARGS = "backends.sglang.args"
ROWS = {row["name"]: row for row in corpus.recorded_rows("sglang/architectures.jsonl")}
KINDS = {
    "dense": "Ernie4_5_MoeForCausalLM",
    "multi-query": "ChatGLMModel",
    "sliding": "MellumForCausalLM",
    "sliding with sinks": "GraniteSWAForCausalLM",
    "short convolutions": "Lfm2MoeForCausalLM",
    "Mamba beside attention": "FalconH1ForCausalLM",
    "linear attention and MLA": "BailingMoeV2_5ForCausalLM",
    "sparse MLA": "HYV4ForCausalLM",
}
_H200_FREE_BYTES = 149456683008


def as_recorded(monkeypatch):
    """The recordings have torch's total, one context on any number of GPUs, and no leftovers of loading."""

    def context(request):
        return Span.exactly(request.gpus[0].free_bytes - _H200_FREE_BYTES)

    monkeypatch.setattr("kvserve.backends.sglang.ask.nominal_bytes", lambda each: each.gpus[0].total_bytes)
    monkeypatch.setattr(overheads, "before_loading", context)
    monkeypatch.setattr(overheads, "leftovers", lambda _: Span.exactly(0))


def forget_families(monkeypatch):
    for name in list(families.BY_CONFIG):
        monkeypatch.delitem(families.BY_CONFIG, name)


def plan_of(config, parent, changes):
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "config.json").write_text(json.dumps(config))
    keys = {"backend": "sglang", "model": {"hf": str(folder)}, "context": 16384}
    return plan_with(load_profile(keys | {"kv_cache": {"precision": "auto"}}, changes), Gatherer("8xh200"))


def plan_of_kind(kind, parent, changes=None):
    row = ROWS[KINDS[kind]]
    recorded = {"parallel.tensor": row["tensor"], ARGS: row["args"]}
    return plan_of(row["config"], parent, recorded | (changes or {}))


def installed():
    return {"backends.sglang.command": str(tool("sglang-parser", "python"))}


def ask(plans):
    return put(plans, ASKER, print)


def with_answer(plan, answer, changes=None):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(answers, "recall_answer", lambda *_: answer)
        return make_plan(plan.profile.with_changes(changes or {}), plan.backend, plan.facts)


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        as_recorded(patch)
        forget_families(patch)
        said = ask([plan_of_kind(kind, scratch, installed()) for kind in KINDS])
    assert all(isinstance(each, Sizes) for each in said), said
    rows = [{"kind": kind, "answer": asdict(answer)} for kind, answer in zip(KINDS, said, strict=True)]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    (Path(corpus.__file__).parent / "sglang/asked.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))
