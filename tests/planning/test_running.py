"""A check while the profile's own server runs."""

import json
import subprocess
import sys

import pytest

from kvserve.core.units import GIB
from kvserve.hardware.machine import Gpu, Holder, Machine
from kvserve.planning.running import as_if_stopped
from kvserve.runstate.record import Folder
from tests.hardware.driver import H100, Process, driver, nvml_library
from tests.supervise.harness import llama_profile, running, standin_profile, write_profile
from tests.support import LLAMA_8B, kvserve
from tests.tiny_models import tiny_model
from tests.tune.made_up import conversations, write_lines

__all__ = ["driver", "nvml_library"]
pytestmark = pytest.mark.slow

ON_GPU = {"backend": "vllm", "context": "8k", "model": {"hf": "org/model", "shape": LLAMA_8B}}
PLAN_AND_SERVE = """
import json, sys, kvserve
plan = kvserve.plan(sys.argv[1])
print(json.dumps(plan.as_json()))
with kvserve.serve(plan, name="b"):
    pass
"""


def checked(*arguments):
    return json.loads(kvserve("check", *arguments, "--json").stdout)


def codes(document):
    return {finding["code"] for finding in document["findings"]}


def test_only_the_gpu_memory_of_a_server_with_that_name_counts_as_free(driver, tmp_path):
    (tmp_path / "edited").mkdir()
    same, other = (
        write_profile(tmp_path / "edited", ON_GPU | {"memory_fraction": 0.45}, name) for name in ("a", "b")
    )
    driver.show(H100)
    idle, idle_pair = checked(same), checked(other, same, "--together")
    assert idle["verdict"] == idle_pair["verdict"] == "yes"
    with running(write_profile(tmp_path, standin_profile(), "a")) as up:
        up.ready()
        driver.show(H100.but(processes=(Process(up.worker.pid, 70 * GIB),)))
        assert checked(other)["verdict"] == "no"
        assert checked(same)["memory"] == idle["memory"]
        assert codes(checked(same)) == codes(idle) | {"server-running"}
        pair = checked(other, same, "--together")
        assert [each["memory"] for each in pair["profiles"]] == [
            each["memory"] for each in idle_pair["profiles"]
        ]
        # In a container the driver names the host's pids.
        driver.show(H100.but(processes=(Process(1, 70 * GIB),)))
        assert {"server-running", "gpu-memory-held"} <= codes(hidden := checked(same))
        assert hidden["verdict"] == "no"


def test_the_library_agrees_with_check_but_starts_no_second_server_in_that_memory(driver, tmp_path):
    (tmp_path / "edited").mkdir()
    same = write_profile(tmp_path / "edited", ON_GPU | {"memory_fraction": 0.45}, "a")
    with running(write_profile(tmp_path, standin_profile(), "a")) as up:
        up.ready()
        driver.show(H100.but(processes=(Process(up.worker.pid, 70 * GIB),)))
        ended = subprocess.run([sys.executable, "-c", PLAN_AND_SERVE, same], capture_output=True, text=True)
        planned = json.loads(ended.stdout)
        assert (planned["verdict"], planned["memory"]) == ("yes", checked(same)["memory"])
        assert "CheckFailed" in ended.stderr


def test_tune_advises_the_same_while_the_server_runs_but_replays_in_no_memory_of_its(driver, tmp_path):
    (tmp_path / "edited").mkdir()
    same = write_profile(tmp_path / "edited", ON_GPU | {"memory_fraction": 0.45}, "a")
    trace = write_lines(tmp_path / "trace.jsonl", conversations(3, 60, 512, longest=12000))
    question = ("tune", same, "--trace", trace, "--json")
    driver.show(H100)
    idle = json.loads(kvserve(*question).stdout)
    assert idle["recommended"]
    with running(write_profile(tmp_path, standin_profile(), "a")) as up:
        up.ready()
        driver.show(H100.but(processes=(Process(up.worker.pid, 70 * GIB),)))
        assert json.loads(kvserve(*question).stdout) == idle
        assert "holds 70" in kvserve(*question, "--replay").stderr


def test_an_estimate_stands_in_only_where_the_driver_names_no_process_of_the_server(tmp_path):
    def free_gib(name, *holders):
        gpus = tuple(Gpu("card", "nvidia", (8, 9), 24 * GIB, 2 * GIB, holders=each) for each in holders)
        freed = as_if_stopped(Machine(is_local=True, gpus=gpus), [name], estimate_bytes=10 * GIB)
        return [gpu.free_bytes / GIB for gpu in freed.gpus]

    other = (Holder(1, "training", 22 * GIB),)
    with running(write_profile(tmp_path, standin_profile(), "a")) as up:
        up.ready()
        assert free_gib("a", (Holder(up.worker.pid, "engine", 20 * GIB),), other) == [22, 2]
        assert free_gib("a", (Holder(up.worker.pid, "engine", None),)) == free_gib("a", ()) == [12]
        up.stop()
    assert free_gib("a", ()) == [2]


def test_the_ram_of_a_real_server_counts_as_free_until_it_stops(tmp_path):
    model = tiny_model("dense", tmp_path)
    here = Machine(is_local=True, ram_bytes=64 * GIB, free_ram_bytes=GIB)
    profile = write_profile(tmp_path, llama_profile(model))
    with running(profile) as up:
        up.ready()
        freed = as_if_stopped(here, ["test", "absent"])
        memory = up.engine.memory_info()
        assert freed.stopped == ("test",)
        assert freed.free_ram_bytes - GIB == pytest.approx(memory.rss - memory.shared, rel=0.1)
        assert as_if_stopped(Machine(), ["test"]) == Machine()
        assert "already running" in kvserve("up", profile).stderr
        up.stop()
    assert Folder("test").read().state.is_final
    assert as_if_stopped(here, ["test"]) == here
