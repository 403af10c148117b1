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
# The whole predicted range leaves less than 3% of the card free. Neither report gives the real margin.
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


_MTP = "--spec-type draft-mtp --spec-draft-n-max"


def changed(name, more="", without="", **facts):
    case = CASES[name]
    return plan_of(case | {"command": f"{case['command'].replace(without, '')} {more}"} | facts)


@pytest.mark.parametrize(
    ("name", "changes", "used_mib"),
    [
        ("5060ti-iq4xs", {}, 15_188),
        ("2x5060ti-tensor", {}, 9_808),
        ("3090-mtp", {}, 20_486),
        ("auto-fit-l4", {"more": f"-ngl 99 -ub 64 -b 512 {_MTP} 2", "version": "b9800"}, 21_918),
    ],
)
def test_a_process_with_all_its_weights_on_the_gpu_takes_what_was_reported(name, changes, used_mib):
    required = changed(name, **changes).memory.required
    assert required.likely / MIB == pytest.approx(used_mib, abs=40)
    assert required.low <= used_mib * MIB <= required.high


def test_the_steps_that_ran_out_of_memory_in_those_reports_do_not_pass():
    assert changed("5060ti-iq4xs", f"{_MTP} 4").verdict == "no"
    # 112k ran, so this was short by less than the cache of 16k tokens.
    memory = changed("systemd-4090", "-c 131072", without="-c 98304").memory
    assert not memory.fits
    assert 0 < memory.required.likely - memory.budget_bytes < 320 * MIB
