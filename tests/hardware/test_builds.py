"""Whether an installed engine can run on the GPU: its compiler, its CUDA release and its GPU code."""

from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.monitor import new_monitor
from kvserve.backends.vllm.build import COMPATIBILITY_SWITCH, SAMPLER_SWITCH
from kvserve.core import pythons
from kvserve.hardware import cuda_toolkit
from kvserve.hardware.catalogue import named_machine
from kvserve.profile.loading import load_profile
from tests.support import LLAMA_8B, codes, planned

SMALL = LLAMA_8B | {"weights": "2GiB", "max_context": 4096}
FP8 = {"kv_cache.precision": "fp8"}
NVCC, NINJA, BUILT, CUBINS = "bin/nvcc", "bin/ninja", "lib/flashinfer_jit_cache/a", "lib/flashinfer_cubin/a"
PACKAGED = "lib/nvidia/cu13/bin/nvcc"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Plan for an engine's environment that holds `files`, on a host with no toolkit of its own."""
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    for name in ("CUDA_HOME", "CUDA_PATH", SAMPLER_SWITCH, COMPATIBILITY_SWITCH):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda_toolkit, "_DEFAULT_TOOLKIT", tmp_path / "default")
    monkeypatch.setattr(pythons, "folders_of", lambda program: [tmp_path / "lib"])

    def plan(name, files=(), changes=None, env=None, gpu="rtx4090", cuda="13.0"):
        backend, version = name.split()
        metadata = f"lib/{backend}-{version}.dist-info/METADATA"
        for path in (
            tmp_path / each for each in (f"bin/{backend}", metadata, "lib/torch/version.py", *files)
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"cuda: Optional[str] = '{cuda}'\n")
            path.chmod(0o755)
        own = {
            "command": [str(tmp_path / "bin" / backend)],
            "env": {key: value.format(root=tmp_path) for key, value in (env or {}).items()},
        }
        changes = {f"backends.{backend}": own} | (changes or {})
        engine = get_backend(backend).find(load_profile({"model": "org/model"}, changes).options(backend))
        return planned(backend, changes, shape=SMALL, gpu=gpu, engine=engine)

    return plan


@pytest.mark.parametrize(
    ("engine", "files", "changes", "env", "expected"),
    [
        ("vllm 0.35.0", [NINJA], FP8, {}, "FLASHINFER nvcc"),
        ("vllm 0.35.0", [NVCC], FP8, {}, "FLASHINFER ninja"),
        ("vllm 0.35.0", [NINJA, CUBINS, PACKAGED], FP8, {}, "FLASHINFER nvcc"),
        ("vllm 0.35.0", [NINJA, NVCC], FP8, {"CUDA_HOME": "{root}/elsewhere"}, "FLASHINFER nvcc"),
        ("vllm 0.35.0", [NINJA, NVCC], FP8, {}, None),
        ("vllm 0.35.0", [NINJA, "default/bin/nvcc"], FP8, {}, None),
        ("vllm 0.35.0", [NINJA, "kit/bin/nvcc"], FP8, {"CUDA_PATH": "{root}/kit"}, None),
        ("vllm 0.35.0", [NINJA, "kit/bin/nvcc"], FP8, {"PATH": "{root}/kit/bin"}, None),
        ("vllm 0.35.0", [BUILT], FP8, {}, None),
        ("vllm 0.35.0", [], {}, {}, None),
        ("vllm 0.35.0", [NINJA, CUBINS], {}, {}, "FlashInfer's nvcc"),
        ("vllm 0.26.0", [NINJA], {}, {}, "FlashInfer's nvcc"),
        ("vllm 0.26.0", [NINJA], {}, {"VLLM_USE_FLASHINFER_SAMPLER": "0"}, None),
        ("vllm 0.20.2", [], {}, {}, None),
        ("sglang 0.5.23", [NINJA, BUILT, PACKAGED], {}, {}, "SGLang nvcc"),
        ("sglang 1.0.1", [NINJA, BUILT], {}, {}, "SGLang nvcc"),
        ("sglang 1.0.1", [NINJA, PACKAGED], {}, {}, "FlashInfer nvcc"),
        ("sglang 1.0.1", [NINJA, BUILT, PACKAGED], {}, {}, None),
        ("sglang 1.0.1", [NINJA, NVCC], {}, {}, None),
        ("sglang 1.0.1", [], {"gpus": "none"}, {}, None),
    ],
)
def test_a_missing_compiler_is_named_where_it_is_needed(installed, engine, files, changes, env, expected):
    plan = installed(engine, files, changes, env)
    found = [
        each.message.rstrip(".").split() for each in plan.findings if each.code == "cuda-compiler-missing"
    ]
    assert [f"{words[0]} {words[-1]}" for words in found] == ([expected] if expected else [])
    assert plan.ok
    assert not expected or plan.verdict == "unknown"


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (
            "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
            "CUDA_HOME",
        ),
        ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "CUDA_HOME"),
        ("/bin/sh: line 1: /usr/local/cuda/bin/nvcc: No such file or directory", "CUDA_HOME"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "ninja"),
        (
            "torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device",
            "build",
        ),
    ],
)
def test_a_failed_build_gets_its_fix(backend, line, advice):
    monitor = new_monitor(backend)
    monitor.read(line)
    assert advice in monitor.diagnosis().fix


@pytest.mark.parametrize(
    ("gpu", "env", "expected"),
    [
        ("h100", {}, "driver-too-old"),
        ("h100", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "0"}, "driver-too-old"),
        ("h100", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, "driver-forward-compatibility"),
        ("h100", {"LD_LIBRARY_PATH": "/usr/local/cuda-13.0/compat"}, "driver-forward-compatibility"),
        ("rtx4090", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "true"}, "driver-too-old"),
    ],
)
def test_compatibility_libraries_may_bridge_an_old_driver(installed, gpu, env, expected):
    plan = installed("vllm 0.35.0", env=env, gpu=replace(named_machine(gpu), driver="570", cuda=(12, 8)))
    assert [code for code in codes(plan) if code.startswith("driver")] == [expected]
    assert plan.ok == (expected != "driver-too-old")


@pytest.mark.parametrize(
    ("backend", "version", "cuda", "gpu", "expected"),
    [
        ("vllm", "0.19.1", None, "v100", []),
        ("vllm", "0.20.0", None, "v100", ["vllm-gpu-too-old"]),
        ("vllm", "0.35.0", (12, 9), "v100", ["vllm-gpu-too-old"]),
        ("vllm", "0.35.0", (12, 6), "v100", []),
        ("vllm", "0.35.0", None, "t4", []),
        ("vllm", "0.19.1", (12, 6), "5090", ["cuda-lacks-gpu"]),
        ("sglang", "0.5.9", (12, 6), "b200", ["cuda-lacks-gpu"]),
        ("sglang", "0.5.9", (12, 8), "b200", []),
        ("llamacpp", "1.0.0", (13, 0), "v100", ["cuda-lacks-gpu"]),
        ("llamacpp-python", "0.3.38", (13, 0), "sm61:11GiB", ["cuda-lacks-gpu"]),
        ("llamacpp", "1.0.0", (12, 0), "v100+5090", []),
    ],
)
def test_a_build_with_no_code_for_the_gpu_is_refused(backend, version, cuda, gpu, expected):
    engine = replace(planned(backend, version=version).facts.engine, cuda=cuda)
    assert codes(planned(backend, shape=SMALL, gpu=gpu, engine=engine), "error") == expected
