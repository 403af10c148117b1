"""Downloads with the real huggingface_hub, from a stand-in hub."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from kvserve import load_profile, plan
from kvserve.core.errors import ModelError
from kvserve.fetch.download import _bar_erased_by
from kvserve.fetch.weights import fetch_weights
from kvserve.model.loading import Loading
from tests.fetch.checkpoint import tiny_checkpoint
from tests.hub import serving
from tests.support import free_port, kvserve, program, run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_checkpoint(tmp_path / "made").iterdir()}
    with serving(files, monkeypatch, tmp_path) as hub:
        yield hub


def fetch(backend="vllm", **own):
    steps = []
    profile = load_profile({"model": "org/model", "backend": backend, "backends": {backend: own}})
    fetch_weights(plan(profile, gpu="h100"), steps.append)
    return steps


def weights_below(folder):
    return sorted(path.name for path in folder.glob("models--org--model/snapshots/*/*.safetensors"))


@pytest.mark.parametrize(
    "env",
    [
        {"HF_HOME": "/a"},
        {"HF_HOME": "/a", "HUGGINGFACE_HUB_CACHE": "/b"},
        {"HF_HUB_CACHE": "$DISK/c", "DISK": "/d", "HUGGINGFACE_HUB_CACHE": "/b"},
        {"XDG_CACHE_HOME": "~/x", "HOME": "/h"},
    ],
)
def test_the_cache_is_where_huggingface_hub_has_it(monkeypatch, env):
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    theirs = run_python("-c", "from huggingface_hub.constants import *; print(HF_HUB_CACHE)", env=env)
    assert str(Loading(tuple(env.items())).cache) == theirs.stdout.strip()


@pytest.mark.parametrize("way", ["env", "args"])
def test_weights_are_downloaded_once_to_where_the_engine_looks(hub, tmp_path, way):
    ways = {"env": {"HF_HOME": str(tmp_path / "disk")}, "args": ["--download_dir", f"{tmp_path}/disk/hub"]}
    assert fetch(**{way: ways[way]}) == ["Downloading org/model"]
    assert fetch(**{way: ways[way]}) == []
    assert weights_below(tmp_path / "disk/hub") == ["model.safetensors"]
    assert (hub.downloads.count("model.safetensors"), weights_below(tmp_path / "hf/hub")) == (1, [])


def test_the_profile_may_name_the_hub_and_its_token(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    fetch(env={"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_other"})
    assert "model.safetensors" in hub.downloads
    assert {token for path, token in hub.requests if "org/model" in path} == {"Bearer hf_other"}


@pytest.mark.parametrize(
    ("backend", "args", "fetched"),
    [
        ("vllm", [], ["consolidated.safetensors"]),
        ("vllm", ["--load-format", "hf"], ["model.safetensors"]),
        ("sglang", [], ["model.safetensors"]),
        ("sglang", ["--load-format", "mistral"], ["consolidated.safetensors"]),
        ("vllm", ["--load-format", "dummy"], []),
    ],
)
def test_only_the_form_that_the_engine_loads_is_downloaded(hub, tmp_path, backend, args, fetched):
    hub.files["consolidated.safetensors"] = hub.files["model.safetensors"]
    fetch(backend, args=args)
    assert weights_below(tmp_path / "hf/hub") == fetched


def test_a_bad_proxy_is_a_clear_error_without_its_password(hub):
    with pytest.raises(ModelError, match=r"(?s)Cannot download org/model.*proxy") as raised:
        fetch(env={"ALL_PROXY": f"socks9://me:hunter2@127.0.0.1:{free_port()}", "no_proxy": ""})
    assert "hunter2" not in str(raised.value)


def test_a_download_that_cannot_be_written_is_a_clear_error(hub, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, before[1]))
    hub.files["model.safetensors"] = bytes(2**24 + 1)
    try:
        with pytest.raises(ModelError, match=r"(?s)Cannot download org/model to .*too large.*disk space"):
            fetch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.rglob("*.????????.incomplete"))


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_download_leaves_no_litter(hub, tmp_path, number):
    program("llama-server")
    hub.trickled = "model.safetensors"
    keys = {"model": "org/model", "backend": "llamacpp", "context": 256, "gpus": "none"}
    (tmp_path / "a.yaml").write_text(json.dumps(keys | {"server": {"port": free_port()}}))
    with subprocess.Popen(
        [sys.executable, "-m", "kvserve", "up", tmp_path / "a.yaml"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as up:
        try:
            wait_until(lambda: "model.safetensors" in hub.downloads or up.poll() is not None)
            assert list(tmp_path.rglob("*.incomplete"))
        finally:
            os.killpg(up.pid, number)
        # The download's process holds the pipe too, so this also waits for its end.
        assert b"Traceback" not in up.communicate(timeout=60)[1]
    assert not list(tmp_path.rglob("*.????????.incomplete"))
    if number != signal.SIGKILL:
        assert (up.returncode, json.loads(kvserve("status", "a", "--json").stdout)["state"]) == (0, "stopped")


def test_a_bar_that_is_left_open_is_erased():
    screen = io.StringIO()
    with ExitStack() as bars:
        _bar_erased_by(bars)(desc="Downloading bytes", total=9, file=screen)
    drawn, erased = screen.getvalue().strip("\r").split("\r")
    assert drawn.startswith("Downloading bytes")
    assert erased.isspace()
