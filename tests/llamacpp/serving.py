"""Plan a profile for the installed llama.cpp on the CPU, and see what the real server does with it."""

import os
import random
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx

from kvserve.backends import get_backend
from kvserve.hardware.machine import Machine
from kvserve.planning.facts import Gatherer
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests import support

_ONE_THREAD = {
    "llamacpp": ["--threads", "1"],
    "llamacpp-python": ["--n_threads", "1", "--n_threads_batch", "1"],
}
_READY_PATHS = {"llamacpp": "/health", "llamacpp-python": "/openapi.json"}
_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


@dataclass(frozen=True)
class Run:
    generated: bool
    log: str

    @property
    def cache_mib(self):
        """Cache and recurrent state, as the engine logs them after its trial loads."""
        lines = self.log.rpartition("loading model tensors")[2]
        return sum(map(float, re.findall(r" (?:KV|RS) buffer size = +([\d.]+) MiB", lines)))


@cache
def client():
    return httpx.Client(timeout=120, trust_env=False)


def plan_here(model, changes=None, backend="llamacpp"):
    support.program("llama-server") if backend == "llamacpp" else support.needs_module("llama_cpp")
    keys = {"backend": backend, "model": str(model), "backends": {backend: {"args": _ONE_THREAD[backend]}}}
    profile, chosen = load_profile(keys, changes), get_backend(backend)
    facts = Gatherer(Machine(is_local=True)).facts(chosen, profile)
    return make_plan(profile, chosen, facts, thorough=False)


@contextmanager
def started(plan):
    """Gives the URL, or None if the server ended, and a function that reads its log."""
    launch, port = plan.launch, str(support.free_port())
    argv = list(launch.argv)
    argv[argv.index("--port") + 1] = port
    env = {name: value for name, value in os.environ.items() if name not in launch.unset_env} | launch.env
    with tempfile.NamedTemporaryFile("r", errors="replace") as log, tempfile.TemporaryDirectory() as folder:
        with Path(log.name).open("a") as sink:
            server = subprocess.Popen(argv, env=env, cwd=folder, stdout=sink, stderr=sink)
        try:
            url = f"http://127.0.0.1:{port}"
            while server.poll() is None and not _answers(url + _READY_PATHS[plan.backend.name]):
                time.sleep(0.02)
            yield url if server.poll() is None else None, log.read
        finally:
            server.kill()
            server.wait()


def run(plan):
    """Start the plan's command, errors or not, and ask for a few tokens."""
    with started(plan) as (url, read_log):
        try:
            asked = {"prompt": "one two three", "max_tokens": 3, "temperature": 0}
            generated = bool(url) and client().post(f"{url}/v1/completions", json=asked).is_success
        except httpx.TransportError:
            generated = False
        log = read_log()
    # Another process took the port after it was chosen.
    return run(plan) if "couldn't bind" in log or "address already in use" in log else Run(generated, log)


def random_settings(seed):
    """Settings that the check passes for the tiny dense, sliding-window and hybrid models."""
    pick = random.Random(seed)
    concurrency, fused = pick.choice([1, 1, 2, 3, 5]), pick.choice(["on", "auto", "off"])
    return {
        "context": pick.choice([pick.randint(100, 3000), pick.randint(3000, 20000), 4096]),
        "concurrency": concurrency,
        "max_requests": pick.choice([None, None, concurrency + pick.randint(1, 6)]),
        "flash_attention": fused,
        "chunked_prefill": pick.choice(["auto", "auto", 100, 256, 1000, 2500]),
        "kv_cache.k": pick.choice(_TYPES),
        "kv_cache.v": pick.choice(_TYPES[:3] if fused == "off" else _TYPES),
        "kv_cache.full_window": pick.random() < 0.25,
    }


def _answers(url):
    try:
        return client().get(url).is_success
    except httpx.TransportError:
        return False
