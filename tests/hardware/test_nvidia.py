"""The real pynvml and the real commands, over a stand-in driver."""

import json
import os
import subprocess
import sys

import psutil
import pynvml
import pytest

from kvserve.hardware.visibility import seen_under
from tests.hardware.driver import H100, RTX_3060, RTX_4090, Process
from tests.supervise.harness import running, standin_profile, write_profile
from tests.support import LLAMA_8B, codes, kvserve, planned

GIB = 2**30
VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
# What NVML gives for a name under WSL2.
GARBAGE = b"\xf8\x95\xa0\x81\x8e"
LLAMA = {"backend": "vllm", "model": {"hf": "org/model", "shape": LLAMA_8B}, "context": 4096}


def mig(*names):
    return H100.but(instances=tuple(H100.but(uuid=f"MIG-{name}", total=40 * GIB) for name in names))


def pin(plan):
    return {name: plan.launch.env[name] for name in (VISIBLE, ORDER) if name in plan.launch.env}


def test_one_gpu_with_another_process(driver):
    others = (Process(os.getpid(), GIB, "/usr/bin/python3 -m train"), Process(os.getppid(), 2 * GIB, "Xorg"))
    machine = driver.show(H100.but(processes=others), cuda=12).machine()
    (gpu,) = machine.gpus
    assert (gpu.total_bytes, gpu.nominal_bytes >> 20, gpu.capability) == (85017493504, 81559, (9, 0))
    assert (machine.cuda, gpu.total_bytes - gpu.free_bytes) == ((12, 8), 3 * GIB)
    assert [(each.pid, each.name, each.used_bytes) for each in gpu.holders] == [
        (os.getpid(), "python3", GIB),
        (os.getppid(), "Xorg", 2 * GIB),
    ]
    assert pin(planned("vllm", gpu=machine)) == {}


def test_unified_memory_is_the_hosts(driver):
    machine = driver.show(H100.but(total=0)).machine()
    (gpu,) = machine.gpus
    assert (gpu.unified, gpu.total_bytes, gpu.free_bytes) == (True, machine.ram_bytes, machine.free_ram_bytes)


@pytest.mark.slow
def test_a_broken_driver_is_told_from_none(driver):
    assert "mismatch" in driver.show(init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH).machine().gpu_fault
    assert driver.show(init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED).machine().gpu_fault is None


@pytest.mark.slow
def test_names_that_are_not_utf8(driver, tmp_path):
    driver.show(RTX_4090.but(name=GARBAGE, processes=(Process(os.getpid(), None, GARBAGE),)))
    result = kvserve("check", write_profile(tmp_path, LLAMA), "--json")
    held = [
        each["message"] for each in json.loads(result.stdout)["findings"] if "holds an" in each["message"]
    ]
    assert result.returncode == 0
    assert held == [f"NVIDIA GPU: {psutil.Process().name()} (pid {os.getpid()}) holds an unknown amount."]
    assert "NVIDIA GPU, compute capability 8.9" in kvserve("check").stdout


def test_cuda_visible_devices(driver):
    machine = driver.show(*(H100.but(uuid=f"GPU-{letter * 4}") for letter in "abc")).machine()
    cases = {"2,0": "ca", "GPU-b": "b", "1,7,0": "b", "-1": "", "": "", "0,0": "", "GPU-": "", "1, 2": "bc"}
    for visible, expected in cases.items():
        seen = seen_under(machine, {VISIBLE: visible})
        assert "".join(gpu.handle[-1] for gpu in seen.gpus) == expected
        assert bool(seen.gpu_fault) == (not expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", ["vllm", "sglang", "llamacpp", "llamacpp-python"])
def test_the_gpu_that_is_checked_is_the_one_that_is_pinned(driver, backend):
    host = driver.show(RTX_3060, RTX_4090, H100).machine()
    cases = [
        ({VISIBLE: "1"}, {}, None, RTX_4090),
        ({VISIBLE: H100.uuid[:12], ORDER: "FASTEST_FIRST"}, {}, None, H100),
        ({VISIBLE: "2,0"}, {}, [1], RTX_3060),
        ({}, {}, [H100.uuid], H100),
        ({}, {VISIBLE: "1", ORDER: "FASTEST_FIRST"}, None, RTX_4090),
        ({VISIBLE: "2"}, {VISIBLE: RTX_3060.uuid}, None, RTX_3060),
        ({VISIBLE: ""}, {VISIBLE: "1,2"}, [1], H100),
    ]
    for shell, env, gpus, card in cases:
        changes = {"gpus": gpus, f"backends.{backend}.env": env}
        plan = planned(backend, changes, gpu=seen_under(host, shell))
        assert [gpu.handle for gpu in plan.decision.request.gpus] == [card.uuid]
        assert pin(plan) == {VISIBLE: str([RTX_3060, RTX_4090, H100].index(card)), ORDER: "PCI_BUS_ID"}
    hidden = planned(backend, {f"backends.{backend}.env": {VISIBLE: "7"}}, gpu=host)
    assert (pin(hidden), "gpu-hidden" in codes(hidden)) == ({VISIBLE: ""}, True)


def test_a_described_machine_keeps_the_profiles_variable():
    for gpu, value in (("h100", "3"), ("h100", "GPU-abc"), ("rtx3060+h100", "1")):
        plan = planned("vllm", {"backends.vllm.env": {VISIBLE: value}}, gpu=gpu)
        assert (plan.ok, pin(plan)[VISIBLE]) == (True, value)


@pytest.mark.slow
def test_a_number_that_cuda_may_read_otherwise_is_named(driver):
    def numbering(host, **shell):
        findings = planned("vllm", gpu=seen_under(host, shell)).findings
        return [each.severity for each in findings if each.code == "gpu-numbering"]

    unlike, alike = driver.show(RTX_3060, RTX_4090).machine(), driver.show(H100, H100.but()).machine()
    assert numbering(unlike, CUDA_VISIBLE_DEVICES="1") == ["warning"]
    assert numbering(unlike) == ["info"]
    assert not numbering(unlike, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert not numbering(unlike, CUDA_VISIBLE_DEVICES=RTX_4090.uuid)
    assert not numbering(alike, CUDA_VISIBLE_DEVICES="1")


@pytest.mark.slow
def test_a_gpu_with_no_sure_number_is_pinned_by_uuid(driver):
    split = driver.show(mig("one", "two")).machine()
    assert [(gpu.selector, gpu.mig) for gpu in split.gpus] == [("0", True), ("MIG-two", True)]
    assert "vllm-gpu-uuid" in codes(planned("vllm", {"gpus": [1]}, gpu=split, version="0.23.0"), "error")
    assert planned("vllm", {"gpus": [1], "context": "4k"}, gpu=split, version="0.24.0").ok
    assert planned("vllm", {"context": "4k"}, gpu=split, version="0.23.0").ok
    partly = driver.show(RTX_3060, H100.but(is_forbidden=True), RTX_4090).machine()
    assert [gpu.selector for gpu in partly.gpus] == ["0", RTX_4090.uuid]


@pytest.mark.slow
def test_check_and_exports_follow_the_shells_variable(driver, tmp_path, monkeypatch):
    driver.show(RTX_3060, RTX_4090)
    profile = write_profile(tmp_path, LLAMA)
    monkeypatch.setenv(VISIBLE, "0")
    assert kvserve("check", profile).returncode == 1
    monkeypatch.setenv(VISIBLE, "1")
    assert kvserve("check", profile).returncode == 0
    assert f"{VISIBLE}=1 {ORDER}=PCI_BUS_ID" in kvserve("render", profile).stdout
    assert f"Environment={VISIBLE}=1\n" in kvserve("render", profile, "--format", "systemd").stdout
    for more in ([], ["--set", "gpus=[0]"], ["--set", f"backends.vllm.env.{VISIBLE}={RTX_4090.uuid}"]):
        text = kvserve("render", profile, "--format", "docker", *more).stdout
        assert "device=1" in text
        assert "CUDA_" not in text


@pytest.mark.slow
def test_up_starts_the_engine_on_the_gpu_that_it_checked(driver, tmp_path):
    driver.show(RTX_3060.but(name=GARBAGE), H100)
    keys = standin_profile() | {"gpus": None}
    keys["backends"]["vllm"]["env"] |= {VISIBLE: H100.uuid, ORDER: "FASTEST_FIRST"}
    with running(write_profile(tmp_path, keys), "--no-verify", env={VISIBLE: "0"}) as up:
        up.ready()
        given = up.engine.environ()
        assert (given[VISIBLE], given[ORDER]) == ("1", "PCI_BUS_ID")
        assert up.stop() == 0


def test_gpu_memory_by_pid_and_where_a_container_hides_pids(driver):
    code = f"""
from kvserve.hardware.machine import Gpu
from kvserve.hardware.nvidia import NVIDIA
from kvserve.supervise.gpus import GpuMemory
gpus = GpuMemory([NVIDIA.meter(Gpu("H100", "nvidia", None, None, None, handle="GPU-1"))])
gpus.mark()
while pid := int(input("\\n")):
    print(gpus.taken_by({{pid}}) / {GIB}, gpus.is_held_by({{pid}}), gpus.is_as_before(), end="")
"""
    ours, other = Process(os.getpid(), 7 * GIB), Process(os.getppid(), GIB)
    driver.show(H100.but(uuid="GPU-1"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:

        def ask(pid, *processes):
            driver.show(H100.but(uuid="GPU-1", processes=processes))
            print(pid, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        child.stdout.readline()
        assert ask(ours.pid, ours, other) == "7.0 True False"
        assert ask(1, ours, other) == "8.0 False False"
        assert ask(ours.pid) == "0.0 False True"
        ask(0)
