"""Servers that share a machine."""

from dataclasses import replace

import pytest

from kvserve.core.network import Address, overlap
from kvserve.core.units import GIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.planning.fleet.together import together
from tests.support import LLAMA_8B, codes, planned

SMALL = LLAMA_8B | {"layers": 16, "weights": "3GiB"}
FILLERS = [("vllm", "0.26.0"), ("vllm", "0.35.0"), ("sglang", None)]


def judged(*servers, gpu="h100", shape=LLAMA_8B):
    """Each server is an engine, its release and its keys."""
    return together(
        [
            planned(
                engine,
                {"name": f"s{at}", "server.port": 8000 + at, "context": "8k"} | keys,
                version=release,
                gpu=gpu,
                shape=shape,
            )
            for at, (engine, release, keys) in enumerate(servers)
        ]
    )


def verdicts(*servers, **machine):
    return [plan.verdict for plan in judged(*servers, **machine)]


def assert_fixable(*servers, **machine):
    plans = judged(*servers, **machine)
    assert not all(plan.ok for plan in plans)
    changes = [
        {key: value for error in plan.errors for key, value in (error.set or {}).items()} for plan in plans
    ]
    fixed = [
        (engine, release, keys | more) for (engine, release, keys), more in zip(servers, changes, strict=True)
    ]
    assert set(verdicts(*fixed, **machine)) == {"yes"}, changes
    return changes


def with_ram(gpus, ram):
    return replace(named_machine(gpus), ram_bytes=ram * GIB, free_ram_bytes=ram * GIB)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("second", FILLERS)
@pytest.mark.parametrize("first", FILLERS)
@pytest.mark.parametrize(("gpu", "shape"), [("h100", LLAMA_8B), ("rtx4090", SMALL)])
def test_shares_of_one_card(gpu, shape, first, second):
    def both(share):
        return [(*each, {"memory_fraction": share}) for each in (first, second)]

    assert verdicts(*both(0.45), gpu=gpu, shape=shape) == ["yes", "yes"]
    assert verdicts(*both(0.6), gpu=gpu, shape=shape)[1] == "no"
    assert_fixable(*both(0.6), gpu=gpu, shape=shape)


def test_two_halves_leave_no_room_for_the_contexts_unless_the_cache_can_shrink():
    assert verdicts(*[("vllm", "0.26.0", {"memory_fraction": 0.5})] * 2) == ["yes", "no"]
    assert verdicts(*[("vllm", "0.35.0", {"memory_fraction": 0.5})] * 2) == ["yes", "yes"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("filler", FILLERS)
def test_a_default_share_leaves_nothing_so_the_fix_changes_the_first(filler):
    first, second = assert_fixable((*filler, {}), ("llamacpp", None, {}))
    assert (list(first), second) == (["memory_fraction"], {})


def test_what_follows_a_fixed_need_depends_on_the_engine():
    llama = ("llamacpp", None, {})
    assert verdicts(llama, ("vllm", "0.26.0", {})) == ["yes", "no"]
    for filler in FILLERS[1:]:
        (alone,), (_, second) = judged((*filler, {})), judged(llama, (*filler, {}))
        lost = alone.memory.kv_bytes - second.memory.kv_bytes
        assert (second.verdict, 13 * GIB < lost < 18 * GIB) == ("yes", True)


def test_vllm_with_a_sized_cache_still_wants_its_fraction_at_a_restart():
    def first(**keys):
        return judged(("vllm", None, {"kv_cache.size": "needed", **keys}), ("llamacpp", None, {}))[0]

    (warning,) = (each for each in first().findings if each.severity == "warning")
    assert (warning.code, codes(first(**warning.set), "warning")) == ("together-restart", [])


@pytest.mark.slow
def test_llama_cpp_takes_its_need_whatever_its_fraction():
    server = ("llamacpp", None, {"memory_fraction": 0.6})
    assert verdicts(*[server] * 6) == ["yes"] * 4 + ["unknown", "no"]


@pytest.mark.slow
def test_where_only_shorter_contexts_help():
    changes = assert_fixable(*[("llamacpp", None, {"context": "128k"})] * 2, gpu="l40s")
    assert all("context" in each for each in changes)


@pytest.mark.slow
def test_cards_are_told_apart():
    def on(*gpus, **keys):
        return ("vllm", None, {"gpus": list(gpus), "parallel.tensor": len(gpus), **keys})

    assert verdicts(on(0), on(1), gpu="2xh100") == ["yes", "yes"]
    assert verdicts(on(0, 1), on(2), on(1), gpu="4xh100") == ["yes", "yes", "no"]
    by_variable = ("vllm", None, {"backends.vllm.env": {"CUDA_VISIBLE_DEVICES": "1"}})
    assert verdicts(on(0), by_variable, gpu="2xh100") == ["yes", "yes"]
    assert verdicts(on(1), by_variable, gpu="2xh100")[1] == "no"
    assert assert_fixable(*[("vllm", None, {})] * 2, gpu="2xh100") == [{}, {"gpus": [1]}]


@pytest.mark.slow
def test_a_fix_may_both_move_servers_and_divide_a_card():
    changes = assert_fixable(*[("sglang", None, {})] * 3, gpu="2xl40s")
    assert (changes[1]["gpus"], "memory_fraction" in changes[2]) == ([1], True)


@pytest.mark.slow
def test_a_layer_split_holds_its_own_part_of_each_card():
    split = ("llamacpp", None, {"backends.llamacpp.args": ["--tensor-split", "7,1"]})
    found = [verdicts(split, ("llamacpp", None, {"gpus": [at]}), gpu="2xrtx4090")[1] for at in (0, 1)]
    assert found == ["no", "yes"]


@pytest.mark.slow
def test_different_targets_are_different_machines():
    plans = together([planned("vllm", gpu=gpu) for gpu in ("h100", "l40s", "H100")])
    assert plans[1].verdict == "yes"
    assert {"together-port", "together-name", "together-does-not-fit"} == set(codes(plans[2], "error"))


def test_a_server_of_unknown_size_leaves_the_next_in_doubt():
    unsized = ("llamacpp", None, {"model.shape.weights": None})
    assert "together-tight" in codes(judged(unsized, ("llamacpp", None, {}))[1])


def test_a_profile_that_fails_alone_takes_nothing():
    assert verdicts(("vllm", None, {"context": "1024k"}), ("vllm", None, {})) == ["no", "yes"]


def test_host_caches_share_the_ram():
    servers = [("llamacpp", None, {"gpus": [at], "kv_cache.offload": "40GiB"}) for at in (0, 1)]
    assert verdicts(*servers, gpu=with_ram("2xh100", 128)) == ["yes", "yes"]
    assert verdicts(*servers, gpu=with_ram("2xh100", 64)) == ["yes", "no"]
    assert_fixable(*servers, gpu=with_ram("2xh100", 64))


def test_automatic_prefix_caches_do_not_count_on_the_same_ram():
    servers = [("llamacpp", None, {"gpus": [at]}) for at in (0, 1)]
    for ram, is_short in ((14, True), (32, False)):
        assert ("together-offload" in codes(judged(*servers, gpu=with_ram("2xh100", ram))[0])) == is_short


def test_servers_on_the_cpu_share_the_ram_and_may_share_a_file():
    one, other = (("llamacpp", None, {"model.gguf": f"/models/{name}.gguf"}) for name in "ab")
    machine = Machine(ram_bytes=24 * GIB, free_ram_bytes=24 * GIB)
    assert verdicts(one, other, gpu=machine) == ["yes", "no"]
    assert verdicts(one, one, gpu=machine) == ["yes", "unknown"]


@pytest.mark.parametrize(
    ("one", "other", "meet"),
    [
        ("127.0.0.1", "127.0.0.2", False),
        ("127.0.0.1", "localhost", True),
        ("0.0.0.0", "10.0.0.5", True),
        ("0.0.0.0", "::1", False),
        ("::", "127.0.0.1", True),
        ("localhost", "10.0.0.5", False),
    ],
)
def test_addresses_that_overlap(one, other, meet):
    assert overlap(Address(one, 80), Address(other, 80)) == meet
    assert not overlap(Address(one, 80), Address(other, 81))


def test_each_clash_of_ports_or_names_gets_its_own_fix():
    same = ("llamacpp", None, {"name": "x", "server.port": 8000})
    passed = ("llamacpp", None, {"name": "x", "server.port": None, "backends.llamacpp.args": "--port 8000"})
    changes = assert_fixable(same, same, passed, ("llamacpp", None, {"server.port": 8001}))
    assert [each.get("server.port") for each in changes] == [None, 8002, 8003, None]
    assert verdicts(*[("llamacpp", None, {"server.port": "auto"})] * 2) == ["yes", "yes"]


def test_sglang_derives_ports_for_data_parallel_attention():
    def server(first, *args):
        keys = {"gpus": [first, first + 1], "parallel.tensor": 2, "backends.sglang.args": list(args)}
        return ("sglang", "0.5.16", keys)

    flags = ("--enable-dp-attention", "--dp-size", "2")
    plain, split = (
        judged(server(0), server(2), gpu="4xh100"),
        judged(server(0, *flags), server(2, *flags), gpu="4xh100"),
    )
    assert ("together-port" in codes(plain[1]), "together-port" in codes(split[1])) == (False, True)
    (fix,) = (error.set for error in split[1].errors if error.code == "together-port")
    assert fix == {"server.port": 8007}
