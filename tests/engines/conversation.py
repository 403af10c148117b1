"""A conversation with side requests, and a bare engine to hold kvserve's reuse against."""

import os
import random
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.supervise.harness import PATIENCE, wait_for

TURNS = 4
# Longer than the tiny model's sliding window, and than several of vLLM's blocks.
USUAL_LENGTH = 600


def prompts(length):
    """Token ids. After each turn comes a short request, as for a title, and once another user's long one."""
    pick = random.Random(0)

    def words(count):
        return pick.choices(range(300, 500), k=count)

    history = words(length)
    yield history
    for turn in range(1, TURNS):
        yield words(length // 30)
        if turn == 2:
            yield history[: length // 15] + words(length // 2)
        history = history + words(length // 10)
        yield history


def reused_tokens(url, model, length=USUAL_LENGTH, seconds=PATIENCE):
    """For each request, the engine's own count."""
    counts = []
    with httpx.Client(base_url=url, timeout=seconds, trust_env=False) as client:
        for prompt in prompts(length):
            asked = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
            usage = client.post("/v1/completions", json=asked).raise_for_status().json()["usage"]
            counts.append((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))
    return counts


def assert_no_less_reuse(ours, bare):
    print(f"reused tokens: {sum(ours)} through kvserve {ours}, and {sum(bare)} bare {bare}")
    assert bare[-1], "the bare engine lost the conversation, so it sets no bar"
    assert sum(ours) >= sum(bare)


@contextmanager
def bare_server(argv, port, env=None, seconds=PATIENCE):
    """Gives the URL."""
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*map(str, argv), "--host", "127.0.0.1", "--port", str(port)]
        server = psutil.Popen(
            command, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

        def is_ready():
            assert server.poll() is None, (log.seek(0), log.read()[-4000:])[1]
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", timeout=60, trust_env=False, verify=False).is_success
            return False

        try:
            wait_for(is_ready, seconds)
            yield url
        finally:
            with suppress(psutil.Error):
                for process in (*server.children(recursive=True), server):
                    with suppress(psutil.Error):
                        process.kill()
            server.wait()
