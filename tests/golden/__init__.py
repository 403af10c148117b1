"""Golden plans: stored cases, and a digest of what kvserve answers to each. See docs/testing.md."""

import hashlib
import json
from functools import cache
from pathlib import Path

from tests import corpus

ENGINES = ("vllm", "sglang", "llamacpp", "llamacpp-python")
GROUPS = (*ENGINES, "commands")
_DIGESTS = Path(__file__).with_name("digests")


@cache
def stored_cases(group):
    """By name. They are stored, so that they stay the same when the generator learns something new."""
    return {case["name"]: case for case in corpus.recorded_rows(f"golden/{group}.jsonl")}


def store_cases(group, cases):
    corpus.store_rows(f"golden/{group}.jsonl", cases)
    stored_cases.cache_clear()


def complete(case):
    """The case, with a named model's figures in place of the name."""
    name = case.get("model", {}).get("name")
    return case | {"model": corpus.model_figures()[name]} if name else case


def digest(answer):
    return hashlib.sha256(json.dumps(answer, allow_nan=False).encode()).hexdigest()[:12]


def stored_digests(group):
    return dict(map(str.split, (_DIGESTS / f"{group}.txt").read_text().splitlines()))


def store_digests(group, digests):
    (_DIGESTS / f"{group}.txt").write_text("".join(f"{name} {value}\n" for name, value in digests.items()))
