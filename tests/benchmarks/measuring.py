"""Clocks and probes that the benchmarks share."""

import http.client
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import free_port

KVSERVE = shutil.which("kvserve", path=Path(sys.executable).parent)
_GIVE_UP_SECONDS = 300
# A child's peak memory starts at its parent's, so a small Python does the measuring.
_MEASURE = """
import os, sys, time
start = time.monotonic()
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(used.ru_utime + used.ru_stime, time.monotonic() - start, used.ru_maxrss / 1024)
print(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    mib: float


def cost(command, expected_code=0, env=None):
    measurer = [sys.executable, "-I", "-S", "-c", _MEASURE, *map(str, command)]
    printed = subprocess.run(measurer, capture_output=True, check=True, env=os.environ | (env or {})).stdout
    *figures, code = map(float, printed.split())
    assert code == expected_code, f"{command} exited with {code}"
    return Cost(*figures)


def side_by_side(commands, rounds):
    """The median cost of each command, run in turns after one round that fills the caches."""
    runs = [[cost(command) for command in commands] for _ in range(rounds + 1)][1:]
    return [Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True)]


def write_profile(folder, model, **keys):
    port = free_port()
    profile = Path(folder, f"bench-{port}.yaml")
    profile.write_text(
        json.dumps({"model": model, "context": 4096, "server": {"port": port}} | keys, default=str)
    )
    return profile, port


def kvserve_json(*arguments):
    return json.loads(subprocess.run([KVSERVE, *map(str, arguments), "--json"], capture_output=True).stdout)


def wait_until(condition, pause=0.005):
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < _GIVE_UP_SECONDS, "gave up waiting"
        time.sleep(pause)
    return time.monotonic() - start


def answers(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


@contextmanager
def running(command, env=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(list(map(str, command)), env=os.environ | (env or {}), **quiet)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


def ready_status(profile):
    wait_until(lambda: kvserve_json("status", profile.stem).get("state") == "ready", pause=0.2)
    return kvserve_json("status", profile.stem)


def own_use(supervisor, engine_pid):
    """CPU seconds and resident MiB of kvserve's processes, without the engine's."""
    engine = psutil.Process(engine_pid)
    ours = {supervisor, *supervisor.children(recursive=True)} - {engine, *engine.children(recursive=True)}
    return sum(sum(each.cpu_times()[:2]) for each in ours), sum(
        each.memory_info().rss for each in ours
    ) / 2**20
