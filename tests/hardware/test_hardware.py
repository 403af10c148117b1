import json

import pytest

from kvserve import KvserveError
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.detect import local_machine
from kvserve.hardware.host import host_memory
from tests.corpus import recorded

MIB, GIB = 2**20, 2**30


def test_this_machine():
    machine = local_machine()
    assert 0 < machine.free_ram_bytes <= machine.ram_bytes


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize(
    "cgroup",
    [
        {"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/app/memory.max": "max"}
        | {"sys/fs/cgroup/pod/memory.max": 8 * GIB, "sys/fs/cgroup/pod/memory.current": 5 * GIB}
        | {"sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}\n"},
        {"proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/1\n"}
        | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB, "sys/fs/cgroup/memory/memory.stat": ""}
        | {"sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB},
    ],
)
def test_ram_is_bounded_by_the_cgroup(tmp_path, cgroup):
    lay_out(tmp_path, {"proc/meminfo": f"MemTotal: {64 * MIB} kB\nMemAvailable: {60 * MIB} kB\n"})
    assert host_memory(tmp_path) == (64 * GIB, 60 * GIB)
    lay_out(tmp_path, cgroup)
    assert host_memory(tmp_path) == (8 * GIB, 5 * GIB)


@pytest.mark.parametrize(
    ("spellings", "count", "capability", "nominal_gib"),
    [
        (["rtx4090", "RTX 4090", "4090", "NVIDIA GeForce RTX 4090", "rtx-4090", "4090 24GB"], 1, (8, 9), 24),
        (["2xh100", "2 x H100", "h100x2", "2\u00d7H100 SXM", "h100+h100"], 2, (9, 0), 80),
        (["sm86:24GiB", "SM_86:24G", "cc8.6:24GB"], 1, (8, 6), 24),
        (["a100-40gb", "A100 40GB", "NVIDIA A100-SXM4-40GB", "a100:40G"], 1, (8, 0), 40),
        (["4090:48G", "NVIDIA GeForce RTX 4090 D (48 GB)"], 1, (8, 9), 48),
        (["dgx-spark", "DGX Spark", "gb10"], 1, (12, 1), 122),
        (["7900 XTX", "rx7900xtx"], 1, None, 24),
    ],
)
def test_names_are_forgiving(spellings, count, capability, nominal_gib):
    for spelling in spellings:
        gpus = named_machine(spelling).gpus
        assert (len(gpus), gpus[0].capability) == (count, capability), spelling
        assert round(gpus[0].nominal_bytes / GIB) == nominal_gib, spelling


@pytest.mark.parametrize("name", ["", "rtx9999", "sm86", "0xh100", "h100:lots", "999xh100+999xh100"])
def test_a_bad_name_says_what_to_write(name):
    with pytest.raises(KvserveError, match=r"write|add the memory"):
        named_machine(name)


def test_the_catalogue_agrees_with_reported_cards():
    for card in json.loads(recorded("field/gpus.json").read_text())["gpus"]:
        (gpu,) = named_machine(card["name"]).gpus
        if gpu.vendor == "nvidia" and card["compute_capability"]:
            assert gpu.capability_text == card["compute_capability"], card["name"]
        seen = [total["value"] * (MIB if total["unit"] == "MiB" else GIB) for total in card["engine_totals"]]
        if seen and gpu.vendor != "apple":
            assert gpu.total_bytes == pytest.approx(seen[0], rel=0.001), card["name"]
