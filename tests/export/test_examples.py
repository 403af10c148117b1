"""The examples, as far as they run without a container engine."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.container import images_of
from kvserve.export.images import official_image
from tests import support
from tests.export.readers import write_profile

EXAMPLES = support.ROOT / "examples"
DOCKERFILE = (EXAMPLES / "Dockerfile").read_text()


@pytest.fixture(autouse=True)
def kvserve_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def small_profile(tmp_path, smollm2_gguf):
    support.program("llama-server")
    return write_profile(tmp_path, "llamacpp", {"model": str(smollm2_gguf), "context": 512, "gpus": "none"})


def example(name, *arguments, **variables):
    command = [EXAMPLES / name, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def is_closed(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
def test_gate_passes_a_profile_that_fits_and_checks_every_profile(tmp_path):
    good = write_profile(tmp_path, "vllm", name="good one")
    warned = write_profile(tmp_path, "vllm", {"server": {"host": "0.0.0.0"}}, name="open")
    passed = example("ci-gate.sh", "l40s", good, ENGINE_VERSION="0.26.0")
    assert (passed.returncode, "0.26.0" in passed.stdout) == (0, True), passed.stdout
    assert example("ci-gate.sh", "sm86:8GiB", good).returncode == 1
    failed = example("ci-gate.sh", "l40s", warned, good)
    assert (failed.returncode, "open-without-key" in failed.stdout, "good one" in failed.stdout) == (
        1,
        True,
        True,
    )
    assert example("ci-gate.sh", "l40s").returncode == 2


def test_script_starts_asks_and_stops(small_profile):
    port = support.free_port()
    result = example("ask-once.sh", small_profile, PORT=str(port))
    assert result.returncode == 0, result.stderr
    assert "Paris" in json.loads(result.stdout)["choices"][0]["message"]["content"]
    assert is_closed(port)


def test_script_fails_when_the_server_is_refused(small_profile):
    result = example("ask-once.sh", small_profile, "--set", "context=1000000", PORT=str(support.free_port()))
    assert (result.returncode, result.stdout) == (1, "")
    assert "context-above-model" in result.stderr


def test_dockerfile_starts_from_the_newest_image_and_copies_what_exists():
    vllm = get_backend("vllm")
    assert f"ARG ENGINE_IMAGE={official_image(images_of(vllm), 'nvidia', vllm.newest)}\n" in DOCKERFILE
    sources = " ".join(re.findall(r"(?m)^COPY (.+) \S+$", DOCKERFILE)).split()
    assert "kvserve" in sources
    assert all((support.ROOT / source).exists() for source in sources)


def test_dockerfiles_entry_point_serves_and_its_health_check_tells(small_profile, tmp_path):
    entry, check = (
        json.loads(re.search(rf"(?m)^{word} .*?(\[.*\])$", DOCKERFILE)[1])
        for word in ("ENTRYPOINT", "HEALTHCHECK")
    )
    port, log = support.free_port(), tmp_path / "log"
    command = [*entry, small_profile, "--set", "server.host=127.0.0.1", "--set", f"server.port={port}"]

    def health():
        return subprocess.run(check, capture_output=True).returncode

    assert health() == 1
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while health() != 0:
                assert server.poll() is None, log.read_text()
                time.sleep(0.3)
            assert not is_closed(port)
        finally:
            server.terminate()
    assert (server.returncode, health(), is_closed(port)) == (0, 1, True)
