"""Data-parallel copies, and the groups into which flags divide the tensor-parallel GPUs."""

import pytest

from tests.sglang.real_parser import Case, validate
from tests.sglang.retelling import ARGS, model, plan_args, refusals

LEGACY = "--dp-size 8 --enable-dp-attention"
BY_THE_PARSER = {
    "--tp-size 8 --attn-dp-size 8": [],
    "--tp-size 4 --dp-size 2": [],
    "--attn-dp-size 2": ["ranks-uneven"],
    "--tp-size 4 --attn-dp-size 3": ["ranks-uneven"],
    "--tp-size 4 --attn-dp-size 2 --dp-size 2": ["sglang-copies"],
    "--tp-size 4 --nnodes 2 --dp-size 2": ["sglang-copies"],
    f"--tp-size 8 {LEGACY}": ["sglang-flag-removed"],
}


def deepseek(args, changes=None, **facts):
    return plan_args(args, changes, gpu="8xh200", model=model("deepseek-v3"), **facts)


def errors(args, version="1.0.1"):
    return [error.code for error in refusals(deepseek(args, version=version))]


def test_the_removed_switch_and_its_size_become_one_flag():
    (error,) = refusals(deepseek(LEGACY, {"parallel.tensor": 8}))
    assert error.set == {ARGS: ["--attn-dp-size", "8"]}
    fixed = deepseek(error.set[ARGS], {"parallel.tensor": 8})
    assert (refusals(fixed), fixed.decision.request.workers.copies) == ([], 1)


@pytest.mark.parametrize(("args", "expected"), BY_THE_PARSER.items())
def test_ranks(args, expected):
    assert errors(args) == expected


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.5.9", "0.5.16", "0.5.23"])
def test_the_old_spelling_divides_the_gpus_and_takes_no_more(version):
    assert errors(f"--tp-size 8 {LEGACY}", version) == []
    assert errors(f"--tp-size 8 --nnodes 2 {LEGACY}", version) == []
    assert errors(f"--tp-size 4 {LEGACY}", version) == ["ranks-uneven"]


@pytest.mark.slow
def test_an_all_to_all_backend_replaces_the_expert_parallel_size():
    assert errors("--tp-size 4 --ep-size 8") == ["ranks-uneven"]
    assert errors("--tp-size 4 --ep-size 8 --moe-a2a-backend deepep") == []


@pytest.mark.slow
def test_the_real_parser_refuses_the_same():
    results = validate([Case(["--model-path", "m", *args.split()]) for args in BY_THE_PARSER])
    assert [bool(result.error) for result in results] == [bool(codes) for codes in BY_THE_PARSER.values()]
