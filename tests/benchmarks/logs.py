"""How fast `up` reads, masks and stores what an engine writes before it is ready."""

import os
import re
import time

from tests.benchmarks import measuring as m
from tests.benchmarks.measuring import KVSERVE
from tests.supervise.harness import standin_profile
from tests.supervise.test_monitors import all_logs, is_failure
from tests.tiny_models import tiny_model

FLOOD_BYTES = 200_000_000
_FIRST_REQUEST = re.compile(rb"(?m)^.*(?:slot get_availabl|slot launch_slot_|POST /v1/)")
SECRETS = {"HF_TOKEN": "hf_" + "a1B2" * 9, "BENCHMARK_KEY": "k3y-0f-the-benchmark"}


def _speeds(folder, backend, output):
    """MB/s by the clock, and by the supervisor's CPU time. The engine only repeats what a pipe gives it."""
    pipe, engine = folder / "output", folder / "engine"
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    engine.write_text(f'#!/bin/sh\ncase "$*" in *--port*) cat {pipe}; exec sleep 60;; esac\n')
    engine.chmod(0o755)
    model = standin_profile()["model"] if backend in ("vllm", "sglang") else tiny_model("dense", folder)
    keys = {"backend": backend, "gpus": "none", "backends": {backend: {"command": [engine]}}}
    profile, _ = m.write_profile(folder, model, **keys)
    settings = ["--set=server.api_key_env=BENCHMARK_KEY", "--force"]
    rounds = FLOOD_BYTES // len(output)
    with m.running([KVSERVE, "up", profile, *settings], SECRETS) as supervisor, pipe.open("wb") as flood:
        wall, cpu = time.monotonic(), sum(supervisor.cpu_times()[:2])
        for _ in range(rounds):
            flood.write(output)
        spent = time.monotonic() - wall, sum(supervisor.cpu_times()[:2]) - cpu
    return [rounds * len(output) / 1e6 / seconds for seconds in spent]


def _start_of(recording):
    """Some recordings go on with requests."""
    return _FIRST_REQUEST.split(recording.read_bytes(), maxsplit=1)[0]


def log_speed(folder):
    logs = all_logs()
    for backend in ("vllm", "sglang", "llamacpp", "llamacpp-python"):
        good, failed = (
            b"".join(
                _start_of(path) for of, path, name in logs if of == backend and is_failure(name) == fails
            )
            for fails in (False, True)
        )
        (wall, cpu), (wall_failed, cpu_failed) = (_speeds(folder, backend, each) for each in (good, failed))
        yield (
            f"`up` reads a start-up log of {backend}",
            "50 MB/s",
            f"{wall:.0f} MB/s; failed starts {wall_failed:.0f} ({cpu:.0f} and {cpu_failed:.0f} per CPU s)",
            min(wall, wall_failed) >= 50,
        )
