import json

from tests.support import codes, planned

KEY = "backends.vllm.args"


def plan_with(count):
    return planned("vllm", {KEY: ["--seed", "1", *(f"--flag-{number}" for number in range(count))]})


def test_the_report_grows_in_step_with_the_number_of_bad_flags():
    small, large = (len(json.dumps(plan_with(count).as_json())) for count in (25, 100))
    assert large < 4 * small


def test_every_bad_flag_is_named_and_the_fixes_drop_only_those():
    plan = plan_with(25)
    said = " ".join(finding.message for finding in plan.findings)
    assert all(f"--flag-{number}" in said for number in range(25))
    for _ in range(3):
        fixes = [finding.set for finding in plan.findings if finding.code == "args-unknown-flag"]
        args = min((fix[KEY] for fix in fixes), key=len)
        plan = planned("vllm", {KEY: args})
    assert args[:2] == ["--seed", "1"]
    assert codes(plan).count("args-unknown-flag") == 8
