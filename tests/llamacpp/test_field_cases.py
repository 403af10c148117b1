"""Commands from public reports, imported and checked, against what became of them."""

from dataclasses import replace
from pathlib import PurePath

import pytest

from kvserve.backends import get_backend
from kvserve.core.units import MIB
from kvserve.model.gguf import describe_gguf
from kvserve.model.source import ModelFacts, source_for
from kvserve.planning.planner import make_plan
from tests.corpus import recorded_rows
from tests.importing.support import imported, profile_of
from tests.support import facts_for

CASES = {case["id"]: case for case in recorded_rows("field/llamacpp-starts.jsonl")}
# The likely total is within 1% of the card for both. Neither report gives the real margin.
TIGHT = ("mtp-oom-4090", "ncmoe-4060ti")


def plan_of(case):
    profile = profile_of(imported(case["command"], version=case["version"]))
    models = {name: describe_gguf([header]) for name, header in case["files"].items()}
    companions = {
        files: ModelFacts(source_for(files, prefers_gguf=True), models[PurePath(files.gguf).name])
        for files in profile.options("llamacpp").companions.values()
    }
    facts = facts_for(profile, "llamacpp", case["gpu"], case["version"], models["model.gguf"])
    return make_plan(profile, get_backend("llamacpp"), replace(facts, companions=companions), thorough=False)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_and_the_memory_are_the_reported_ones(name):
    case = CASES[name]
    plan = plan_of(case)
    assert plan.verdict == ("unknown" if name in TIGHT else "yes" if case["runs"] else "no")
    if case["used_mib"]:
        assert plan.memory.required.likely / MIB == pytest.approx(case["used_mib"], rel=0.05)
