"""The checks that planning makes for every engine: the build, the vendors, the ranks and the copies."""

from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from kvserve.core.units import GIB
from kvserve.hardware.catalogue import named_machine
from kvserve.planning.planner import make_plan
from tests.support import LLAMA_8B, codes, planned

WORKER_ENGINES = ("vllm", "sglang")


def with_ram(gpu, gib):
    return replace(named_machine(gpu), ram_bytes=gib * GIB, free_ram_bytes=gib * GIB)


def built_for(engine, accelerator):
    backend = get_backend(engine)
    return replace(backend.assume(backend.newest), is_installed=True, accelerator=accelerator)


def fixed(plan):
    for _ in range(4):
        if plan.errors:
            plan = make_plan(plan.profile.with_changes(plan.errors[0].set), plan.backend, plan.facts)
    return plan


@pytest.mark.parametrize("engine", BACKENDS)
@pytest.mark.parametrize(("accelerator", "gpu"), [("rocm", "h100"), ("cuda", "mi300x")])
def test_a_build_for_another_vendor_is_never_a_yes(engine, accelerator, gpu):
    plan = plan_on(engine, accelerator, gpu)
    assert plan.verdict == ("no" if engine in WORKER_ENGINES else "unknown")
    assert any("cannot use the" in finding.message for finding in plan.findings)


def plan_on(engine, accelerator, gpu, changes=None):
    return planned(engine, changes, gpu=with_ram(gpu, 128), engine=built_for(engine, accelerator))


@pytest.mark.parametrize(("engine", "code"), [("vllm", "vllm-wrong-build"), ("sglang", "wrong-build")])
def test_a_cpu_build_is_refused_on_a_gpu(engine, code):
    assert codes(plan_on(engine, "cpu", "h100"), "error") == [code]
    assert plan_on(engine, "cuda", "h100").verdict == "yes"


@pytest.mark.parametrize("engine", WORKER_ENGINES)
def test_workers_cannot_span_two_vendors(engine):
    plan = planned(engine, {"parallel.tensor": 2, "context": "8k"}, gpu="rtx4090+7900xtx")
    assert "mixed-vendors" in codes(plan, "error")
    assert [gpu.vendor for gpu in fixed(plan).decision.request.gpus] == ["nvidia"]
    assert fixed(plan).ok


def test_llama_cpp_takes_the_gpus_that_its_build_drives():
    def vendors(accelerator):
        return [
            gpu.vendor for gpu in plan_on("llamacpp", accelerator, "rtx4090+7900xtx").decision.request.gpus
        ]

    assert (vendors("cuda"), vendors("rocm"), vendors("vulkan")) == (["nvidia"], ["amd"], ["nvidia", "amd"])
    assert "mixed-vendors" in codes(planned("llamacpp", gpu="rtx4090+7900xtx"), "warning")


@pytest.mark.parametrize(
    ("engine", "args", "code"),
    [
        ("vllm", "--data-parallel-size 4", "vllm-data-parallel-gpus"),
        ("sglang", "--dp-size 4", "too-few-gpus"),
        ("sglang", "--dp-size 8", "too-few-gpus"),
        ("sglang", "--base-gpu-id 3", "too-few-gpus"),
        ("sglang", "--attn-dp-size 2", "ranks-uneven"),
        ("sglang", "--ep-size 2", "ranks-uneven"),
    ],
)
def test_one_gpu_holds_no_more_copies_or_ranks(engine, args, code):
    plan = planned(engine, {f"backends.{engine}.args": args})
    assert codes(plan, "error") == [code]
    assert fixed(plan).ok


@pytest.mark.parametrize(("engine", "args"), [("vllm", "--data-parallel-size 2"), ("sglang", "--dp-size 2")])
def test_every_copy_must_fit_its_own_gpu(engine, args):
    changes = {f"backends.{engine}.args": args, "context": "8k"}
    plan = planned(engine, changes, gpu="4xh100")
    assert (plan.verdict, plan.launch.env["CUDA_VISIBLE_DEVICES"]) == ("yes", "0,1")
    assert "does-not-fit" in codes(planned(engine, changes, gpu="h100+rtx3060"), "error")


def test_the_gpu_that_is_checked_is_the_one_that_a_base_id_picks():
    plan = planned("sglang", {"backends.sglang.args": "--base-gpu-id 1"}, gpu="rtx3060+h100")
    assert [gpu.name for gpu in plan.decision.request.gpus] == ["H100 80GB"]
    assert (plan.verdict, plan.launch.env["CUDA_VISIBLE_DEVICES"]) == ("yes", "0,1")


def test_experts_that_are_not_mapped_need_host_ram():
    shape = LLAMA_8B | {"weights": "200GiB", "experts": 128, "layers": 64}

    def errors(args):
        changes = {"gpu_layers": 4, "context": "8k", "backends.llamacpp.args": args}
        return codes(
            planned("llamacpp", changes, shape=shape, gpu=with_ram("rtx4090", 32), version="b9222"), "error"
        )

    assert (errors([]), errors(["--no-mmap", "--mlock"])) == ([], ["host-ram-short"])
