"""A stand-in NVIDIA driver: child processes run the real pynvml over nvml.c, with a test's cards."""

import os
import pickle
import struct
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support import program, unavailable

MIB = 2**20
_MOST = 16
_HOST, _DEVICE, _PROCESS = struct.Struct("4q80s"), struct.Struct("6q80s80s"), struct.Struct("3q80s")
_VERSIONS = {12: ("570.172.08", 12080), 13: ("580.178.04", 13000)}


@dataclass(frozen=True)
class Process:
    """NVML lists it for as long as the pid lives."""

    pid: int
    used: int | None
    name: str | bytes = "python3"


@dataclass(frozen=True)
class Card:
    name: str | bytes
    capability: tuple[int, int]
    total: int
    """0 for a GPU that shares the host's memory."""
    reserved: int = 480 * MIB
    processes: tuple[Process, ...] = ()
    instances: tuple["Card", ...] = ()
    is_forbidden: bool = False
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")

    def but(self, **changes):
        """Another card of this kind."""
        return replace(self, **{"uuid": f"GPU-{uuid4()}"} | changes)


# The H100's figures are those that NVML gave with driver 580.
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 85520809984, 503316480)
RTX_3060 = Card("NVIDIA GeForce RTX 3060", (8, 6), 12288 * MIB)
RTX_4090 = Card("NVIDIA GeForce RTX 4090", (8, 9), 24564 * MIB)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if sys.platform != "linux":
        unavailable("the stand-in for NVML needs Linux")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def driver(nvml_library, tmp_path, monkeypatch):
    """For tests in another folder, import this and `nvml_library` in its conftest.py."""
    return Driver(nvml_library, tmp_path, monkeypatch)


class Driver:
    """Every process that the test starts from now on finds it."""

    def __init__(self, library, folder, monkeypatch):
        self._file = folder / "nvml"
        monkeypatch.setenv("NVML_STANDIN", str(self._file))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    def show(self, *cards, cuda=13, init_error=0):
        """The cards in the order of the bus. A process that is running sees the change too."""
        parts = [(at, part) for at, card in enumerate(cards) for part in card.instances]
        devices, processes = [], []
        for at, (parent, card) in enumerate([*((-1, card) for card in cards), *parts]):
            figures = (parent, card.is_forbidden, *card.capability, card.total, card.reserved)
            devices.append(_DEVICE.pack(*figures, os.fsencode(card.name), card.uuid.encode()))
            processes += [
                _PROCESS.pack(at, each.pid, each.used or -1, os.fsencode(each.name))
                for each in card.processes
            ]
        version, release = _VERSIONS[cuda]
        draft = self._file.with_suffix(".new")
        draft.write_bytes(
            _HOST.pack(init_error, release, len(devices), len(processes), version.encode())
            + b"".join(devices).ljust(_MOST * _DEVICE.size, b"\0")
            + b"".join(processes).ljust(_MOST * _PROCESS.size, b"\0")
        )
        draft.replace(self._file)
        return self

    def machine(self):
        """What kvserve detects."""
        code = "import pickle, sys, kvserve.hardware.detect as detect\n"
        code += "pickle.dump(detect.local_machine(), sys.stdout.buffer)"
        return pickle.loads(subprocess.check_output([sys.executable, "-c", code]))
