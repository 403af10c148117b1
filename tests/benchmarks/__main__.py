"""Print the table of docs/performance.md. Run it on an idle Linux machine, with llama-server on PATH.

usage: python -m tests.benchmarks
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gguf
import pytest

from tests.benchmarks import measuring as m
from tests.benchmarks.asking import asking
from tests.benchmarks.logs import log_speed
from tests.benchmarks.measuring import KVSERVE
from tests.benchmarks.tuning import tuning
from tests.cli.test_commands import QWEN
from tests.engines.cpu import cpu_changes
from tests.support import SMOLLM2, environment, program
from tests.tiny_models import sparse_32b, tiny_model, write_gguf
from tests.tools.make_docs import table

IDLE_SECONDS = 60


def checks(folder):
    model = sparse_32b(folder)
    (folder / "config.json").write_text(json.dumps(QWEN))
    (folder / "pytorch_model.bin").touch()
    os.truncate(folder / "pytorch_model.bin", 2**33)
    peer = [environment("ramalama") / "bin/ramalama", "--dryrun", "--nocontainer", "serve", f"file://{model}"]
    ours = {
        "a 32B GGUF": [KVSERVE, "check", m.write_profile(folder, model, context="auto")[0]],
        "a config folder": [
            KVSERVE,
            "check",
            m.write_profile(folder, folder, context="auto")[0],
            "--gpu",
            "h100",
        ],
    }
    ramalama, *costs = m.side_by_side([peer, *ours.values()], 21)
    for name, cost in zip(ours, costs, strict=True):
        to_peer = cost.cpu / ramalama.cpu
        yield (
            f"`check` of {name}",
            "1.0x ramalama, 60 MiB",
            f"{cost.cpu:.3f} CPU s: {to_peer:.2f}x ramalama ({ramalama.cpu:.3f}); {cost.mib:.0f} MiB",
            to_peer <= 1 and cost.mib < 60,
        )


def starts(folder):
    profile, port = m.write_profile(folder, tiny_model("dense", folder), backend="llamacpp")
    bare_command = m.kvserve_json("render", profile)["argv"]
    bare, supervised, restarts = [], [], []
    for _ in range(7):
        with m.running(bare_command):
            bare.append(m.wait_until(lambda: m.answers(port)))
        with m.running([KVSERVE, "up", profile]):
            supervised.append(m.wait_until(lambda: m.answers(port)))
            os.kill(m.ready_status(profile)["engine_pid"], signal.SIGKILL)
            restarts.append(m.wait_until(lambda: not m.answers(port)) + m.wait_until(lambda: m.answers(port)))
    own = statistics.median(bare)
    for name, times, bar in (
        ("`up` until the port answers", supervised, 0.5),
        ("Killed until it serves again", restarts, 1.5),
    ):
        more = statistics.median(times) - own
        yield (
            name,
            f"{bar} s more than the bare engine",
            f"{more:.2f} s more than its {own:.2f} s",
            more <= bar,
        )


def idling(folder):
    profile, _ = m.write_profile(folder, tiny_model("dense", folder), backend="llamacpp")
    with m.running([KVSERVE, "up", profile]) as supervisor:
        engine = m.ready_status(profile)["engine_pid"]
        cpu_before, mib_before = m.own_use(supervisor, engine)
        time.sleep(IDLE_SECONDS)
        cpu, mib = m.own_use(supervisor, engine)
    share = (cpu - cpu_before) / IDLE_SECONDS
    result = f"{share:.2%} of a core; {mib_before:.1f} MiB, and {mib:.1f} after {IDLE_SECONDS} s"
    yield "Idle supervision", "0.5% of a core, 60 MiB", result, share < 0.005 and mib < 60


def refusal(folder):
    changes = cpu_changes("vllm", folder) | {"context": 8192, "kv_cache.size": "16MiB"}
    question = ["quickstart", *(f"--set={key}={json.dumps(value)}" for key, value in changes.items())]
    assert [error["code"] for error in m.kvserve_json("check", *question)["findings"][:1]] == [
        "cache-size-too-small"
    ]
    ours = statistics.median(m.cost([KVSERVE, "check", *question], 1).wall for _ in range(5))
    launch = m.kvserve_json("render", *question, "--force")
    theirs = m.cost(launch["argv"], 1, launch["env"]).wall
    result = f"{ours:.2f} s against {theirs:.0f} s: {theirs / ours:.0f}x"
    yield (
        f"A cache too small for {SMOLLM2.split('/')[1]}: `check`, and vLLM on the CPU",
        "aim: 100x",
        result,
        None,
    )


def _model_of(folder, vocabulary=1000, tensors=10, shards=1):
    keys = {"block_count": 2, "embedding_length": 128, "attention.head_count": 2, "context_length": 8192}
    table = {f"blk.0.t{number}.weight": ((32,), gguf.GGMLQuantizationType.F32) for number in range(tensors)}
    stem = f"v{vocabulary}-t{tensors}"
    paths = [folder / f"{stem}-{number + 1:05}-of-{shards:05}.gguf" for number in range(shards)]
    return [write_gguf(path, "llama", keys, table, vocabulary) for path in paths][0]  # noqa: RUF015 (writes all)


def _growth(name, small, large, is_flat=True):
    result = f"{small.cpu:.2f} to {large.cpu:.2f} CPU s; {small.mib:.0f} to {large.mib:.0f} MiB"
    memory, most = ("memory flat", small.mib * 1.1) if is_flat else ("60 MiB", 60)
    return name, f"time at most 10x, {memory}", result, large.cpu <= 10 * small.cpu and large.mib <= most


def scaling(folder):
    for name, size in (("vocabulary", 150_000), ("tensors", 5_000), ("shards", 20)):
        profiles = [
            m.write_profile(folder, _model_of(folder, **{name: size * times}))[0] for times in (1, 10)
        ]
        costs = []
        for profile in profiles:
            os.utime(json.loads(profile.read_text())["model"])  # so that the header is read, not recalled
            costs.append(m.cost([KVSERVE, "check", profile]))
        # Each tensor's name and size are kept, since --override-tensor places them one by one.
        yield _growth(f"First `check`, {name} {size:,} to {size * 10:,}", *costs, is_flat=name != "tensors")


def log_volume(folder):
    costs = []
    for mib in (20, 200):
        wrapper = folder / f"chatty-{mib}"
        flood = f"yes 'a line of about the length that an engine writes to its log' | head -c {mib}M"
        wrapper.write_text(f'#!/bin/sh\n[ $# -lt 3 ] || {flood}\necho\nexec {program("llama-server")} "$@"\n')
        wrapper.chmod(0o755)
        engine = {"backend": "llamacpp", "backends": {"llamacpp": {"command": [str(wrapper)]}}}
        profile, _ = m.write_profile(folder, tiny_model("dense", folder), **engine)
        with m.running([KVSERVE, "up", profile]) as supervisor:
            cpu, resident = m.own_use(supervisor, m.ready_status(profile)["engine_pid"])
        costs.append(m.Cost(cpu, 0, resident))
    yield _growth("`up`, engine log 20 to 200 MiB", *costs)


def main(folder):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(KVSERVE_STATE_DIR=f"{folder}/state", KVSERVE_CACHE_DIR=f"{folder}/cache")
    rows = []
    for benchmark in (checks, asking, starts, idling, refusal, scaling, log_speed, log_volume, tuning):
        if sys.argv[1:] and benchmark.__name__ not in sys.argv[1:]:
            continue
        try:
            rows += benchmark(Path(tempfile.mkdtemp(dir=folder)))
        except pytest.skip.Exception as missing:
            rows.append((benchmark.__name__, "", f"not measured: {missing}", False))
    words = {True: "yes", False: "NO", None: ""}
    print(table(("What", "Bar", "Measured", "Holds"), [(*row[:3], words[row[3]]) for row in rows]))
    sys.exit(any(row[3] is False for row in rows))


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
