"""AMD's files, Apple's sysctl and the engine's list, with the values that real machines reported."""

import pickle

import pytest

from kvserve import load_profile
from kvserve.core.units import GIB, MIB
from kvserve.hardware.amd import detect_amd
from kvserve.hardware.apple import detect_mac
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.listed import as_listed
from kvserve.hardware.machine import Machine
from kvserve.hardware.vendors import meters_of
from kvserve.hardware.visibility import pin, seen_under
from kvserve.supervise.gpus import GpuMemory

HOST = Machine(is_local=True, ram_bytes=124 * GIB, free_ram_bytes=110 * GIB)
OPTIONS = load_profile({"model": "org/model"}).options()
CPU = {"cpu_cores_count": 64, "simd_count": 0, "gfx_target_version": 0}
MI210 = {"simd_count": 416, "gfx_target_version": 90010, "device_id": 29711, "vram_total": 65520 * MIB}
MI308X = {"simd_count": 80, "gfx_target_version": 90402, "device_id": 29858, "unique_id": 1, "bank": 48 * GIB}
MI300X = {"simd_count": 1216, "gfx_target_version": 90402, "pci": "0x74b5", "vram_total": 205822885888}
HALO = {"simd_count": 80, "gfx_target_version": 110501, "device_id": 5510}
RAPHAEL = {"simd_count": 4, "gfx_target_version": 100306, "vram_total": 512 * MIB, "gtt_total": 62 * GIB}
RADEON = {"simd_count": 192, "gfx_target_version": 110000, "vram_total": 24560 * MIB, "gtt_total": 62 * GIB}


def amd_machine(root, *nodes):
    """None is a node that cannot be read. Render nodes are numbered against KFD's order."""
    for number, node in enumerate(nodes):
        folder, minor = root / f"kfd/kfd/topology/nodes/{number}", 200 - number
        device = root / f"drm/renderD{minor}/device"
        (folder / "mem_banks/0").mkdir(parents=True)
        device.mkdir(parents=True)
        properties = {"drm_render_minor": minor}
        for name, value in (node or {}).items():
            if name.startswith(("vram", "gtt")):
                (device / f"mem_info_{name}").write_text(f"{value}\n")
                (device / "vendor").write_text("0x1002\n")
            elif name == "pci":
                (device / "device").write_text(f"{value}\n")
            elif name == "bank":
                (folder / "mem_banks/0/properties").write_text(f"heap_type 1\nsize_in_bytes {value}\n")
            else:
                properties[name] = value
        if node:
            (folder / "properties").write_text(
                "".join(f"{key} {value}\n" for key, value in properties.items())
            )
    return detect_amd(HOST, root)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([CPU, CPU, MI210, None, MI210], [("Instinct MI210", "gfx90a", 65520, False)] * 2),
        (
            [CPU, MI308X | {"vram_total": 192 * GIB}, MI308X],
            [("Instinct MI308X partition", "gfx942", 49152, False)] * 2,
        ),
        ([CPU, MI300X], [("Instinct MI300X", "gfx942", 196288, False)]),
        ([HALO | {"vram_total": 4 * GIB, "gtt_total": 96 * GIB}], [("Strix Halo", "gfx1151", 98304, True)]),
        ([HALO | {"vram_total": 96 * GIB, "gtt_total": 15 * GIB}], [("Strix Halo", "gfx1151", 98304, True)]),
        ([{"vram_total": 512 * MIB, "gtt_total": 124 * GIB}], [("AMD GPU", None, 126976, True)]),
        ([CPU, RAPHAEL, RADEON], [("AMD gfx1100", "gfx1100", 24560, False)]),
        ([CPU, RAPHAEL], []),
    ],
)
def test_amd_gpus_have_the_size_that_engines_see(tmp_path, nodes, expected):
    gpus = amd_machine(tmp_path, *nodes).gpus
    assert [(gpu.name, gpu.arch, gpu.total_bytes // MIB, gpu.unified) for gpu in gpus] == expected


def test_an_apu_has_no_more_free_than_the_host(tmp_path):
    (gpu,) = amd_machine(tmp_path, HALO | {"vram_total": 512 * MIB, "gtt_total": 124 * GIB}).gpus
    assert gpu.free_bytes == HOST.free_ram_bytes


def test_the_supervisor_reads_an_amd_cards_memory(tmp_path):
    (gpu,) = amd_machine(tmp_path, RADEON | {"vram_used": GIB}).gpus
    memory = GpuMemory(pickle.loads(pickle.dumps(meters_of([gpu]))))
    memory.mark()
    gpu.counter.write_text(str(9 * GIB))
    assert (gpu.free_bytes, memory.taken_by({1})) == (24560 * MIB - GIB, 8 * GIB)


def test_integrated_graphics_are_pinned_away(tmp_path):
    machine = amd_machine(tmp_path, CPU, RAPHAEL, RADEON)
    assert pin(machine.gpus, OPTIONS, machine) == {"HIP_VISIBLE_DEVICES": "1"}


@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ({"HIP": "10,2"}, [10, 2]),
        ({"CUDA": "3"}, [3]),
        ({"HIP": "1", "CUDA": "3"}, [1]),
        ({"ROCR": "4,7", "HIP": "1"}, [7]),
        ({"ROCR": "GPU-00000000000000a5"}, [5]),
        ({"ROCR": "4", "HIP": "4"}, []),
    ],
)
def test_amds_variables_choose_and_the_pin_overrules_them(tmp_path, variables, numbers):
    every = amd_machine(tmp_path, *(MI210 | {"unique_id": 0xA0 + at, "vram_used": at} for at in range(12)))
    shell = {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}
    machine = seen_under(every, shell)
    assert [gpu.total_bytes - gpu.free_bytes for gpu in machine.gpus] == numbers
    assert bool(machine.gpu_fault) == (not numbers)
    pinned = shell | pin(machine.gpus[:1], OPTIONS, machine)
    assert seen_under(every, pinned).gpus == machine.gpus[:1]
    assert not numbers or pinned.get("CUDA_VISIBLE_DEVICES") in (None, pinned["HIP_VISIBLE_DEVICES"])


@pytest.mark.parametrize(
    ("macos", "ram", "wired", "mib"),
    [
        *(("15.5", ram, 0, mib) for ram, mib in {16: 10922, 32: 21845, 36: 27648, 64: 49152}.items()),
        *(("26.1", ram, 0, mib) for ram, mib in {18: 13639, 48: 38338, 96: 79626, 128: 110100}.items()),
        ("26.1", 512, 0, 475136),
        ("26.1", 64, 30000, 30000),
    ],
)
def test_a_macs_budget_follows_its_release_and_its_limit(tmp_path, macos, ram, wired, mib):
    sysctl = tmp_path / "sysctl"
    lines = (
        f"machdep.cpu.brand_string: Apple M4\nkern.osproductversion: {macos}\niogpu.wired_limit_mb: {wired}"
    )
    sysctl.write_text(f"#!/bin/sh\necho '{lines}'\n")
    sysctl.chmod(0o755)
    (gpu,) = detect_mac(Machine(ram_bytes=ram * GIB), str(sysctl)).gpus
    assert (gpu.name, gpu.total_bytes // MIB) == ("Apple M4", mib)


def test_the_engines_list_gives_the_gpus_that_it_would_use():
    listing = """Available devices:
  Vulkan0: AMD Radeon 8060S Graphics (RADV STRIX_HALO) (86016 MiB, 83660 MiB free)
  Vulkan1: Intel(R) Arc(TM) Pro B70 Graphics (32656 MiB, 31665 MiB free)
  BLAS: MKL (0 MiB, 0 MiB free)
"""
    shell = {"GGML_VK_VISIBLE_DEVICES": "2,0"}
    machine = as_listed(HOST, listing, shell)
    assert [(gpu.vendor, gpu.free_bytes) for gpu in machine.gpus] == [("intel", 31665 * MIB)]
    assert pin(machine.gpus, OPTIONS, machine) == shell | {"LLAMA_ARG_DEVICE": "Vulkan1"}
    assert "=2,0 leaves the engine no GPU" in as_listed(HOST, "Available devices:", shell).gpu_fault


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        ("rtx 4070 ti super", ["GeForce RTX 4070 Ti SUPER"]),
        ("h100,l40s", ["H100 80GB", "L40S"]),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", ["GeForce RTX 5090 Laptop"]),
        ("4060ti:8GiB", ["GeForce RTX 4060 Ti 8GB"]),
        ("AMD Radeon AI PRO R9700, 2x9070xt", ["Radeon AI PRO R9700", *["Radeon RX 9070 XT"] * 2]),
        ("strix-halo:96GiB", ["Strix Halo"]),
        ("Ryzen AI Max+ 395:96GiB", ["Strix Halo"]),
        ("arc-b580+Intel(R) Arc(TM) Pro B70 Graphics", ["Arc B580", "Arc Pro B70"]),
        ("m3-max:64GiB", ["Apple M3 Max"]),
        ("Apple M4 Pro (48 GiB)", ["Apple M4 Pro"]),
    ],
)
def test_a_card_is_shown_under_the_name_that_was_asked_for(asked, shown):
    gpus = named_machine(asked).gpus
    assert [gpu.name for gpu in gpus] == shown
    assert all(gpu.total_bytes for gpu in gpus)
