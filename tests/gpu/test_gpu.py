"""`pytest -m gpu`: kvserve on this machine's NVIDIA card, with whatever engines are installed."""

import shutil
import subprocess

import pytest

from kvserve.hardware.detect import local_machine
from kvserve.hardware.vendors import meters_of
from kvserve.supervise.gpus import GpuMemory
from tests.gpu.scenario import SECONDS, profile_for, serve_kill_and_stop
from tests.support import run_python

pytestmark = pytest.mark.gpu
MIB = 2**20
_ASK_CUDA = """
import ctypes, uuid
cuda, name, total = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16), ctypes.c_size_t()
assert cuda.cuInit(0) == 0
assert cuda.cuDeviceGetUuid_v2(name, 0) == 0
assert cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0) == 0
print(uuid.UUID(bytes=name.raw), total.value)
"""


@pytest.fixture
def gpus():
    machine = local_machine()
    found = [gpu for gpu in machine.gpus if gpu.vendor == "nvidia"]
    return found or pytest.skip(machine.gpu_fault or "there is no NVIDIA GPU")


@pytest.mark.timeout(10)
def test_nvml_agrees_with_nvidia_smi(gpus):
    program = shutil.which("nvidia-smi") or pytest.skip("nvidia-smi is not on PATH")
    cards = [gpu for gpu in gpus if not gpu.mig] or pytest.skip("nvidia-smi lists only whole cards")
    query = [program, "--query-gpu=uuid,index,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    listed = {uuid: rest for uuid, *rest in rows}
    for gpu in cards:
        index, capability, mib = listed[gpu.handle]
        assert gpu.index in (None, int(index))
        assert gpu.capability_text == capability
        assert gpu.unified or gpu.nominal_bytes == pytest.approx(int(mib) * MIB, abs=MIB)
        assert 0 <= gpu.free_bytes <= gpu.total_bytes <= gpu.nominal_bytes


@pytest.mark.timeout(30)
def test_cuda_takes_the_gpu_that_is_pinned_and_sees_its_total(gpus):
    for gpu in dict.fromkeys((gpus[0], gpus[-1])):
        pin = {"CUDA_VISIBLE_DEVICES": gpu.selector, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        asked = run_python("-c", _ASK_CUDA, env=pin)
        assert asked.returncode == 0, asked.stderr
        uuid, total = asked.stdout.split()
        assert gpu.handle.endswith(uuid)
        assert gpu.total_bytes == pytest.approx(int(total), rel=0.02)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.timeout(seconds)) for name, seconds in SECONDS.items()]
)
def test_serves_survives_a_kill_and_stops(gpus, name, tmp_path, capsys):
    keys, engine = profile_for(name, tmp_path)
    if engine.accelerator not in (None, "cuda"):
        pytest.skip(f"this {name} is built for {engine.accelerator}")
    memory = GpuMemory(meters_of(gpus[:1]))
    memory.mark()
    table = serve_kill_and_stop(keys, tmp_path, SECONDS[name], memory)
    with capsys.disabled():
        print(f"\n\n{name} {engine.release} on {gpus[0].name}\n{table}")
