"""`kv_cache.persist` on the real llama-server."""

import os
import random
from contextlib import contextmanager

import pytest

from kvserve import plan, serve
from kvserve.profile.loading import load_profile
from kvserve.supervise.client import Client
from kvserve.supervise.prepare import make_job
from kvserve.supervise.warm import folder_of
from tests.supervise.harness import llama_profile, running, write_profile
from tests.support import LLAMA_8B, free_port, run_python
from tests.tiny_models import tiny_model

PREFIX = random.Random(1).choices(range(3, 250), k=2000)
OTHER = PREFIX[::-1]
NAME = "kept"


def reused(url, prompt):
    reply = Client(url, 120)("/completion", {"prompt": prompt, "n_predict": 1, "temperature": 0})
    return len(prompt) - reply.at("timings", "prompt_n")


@contextmanager
def server(model, **changes):
    """Yields its address, and what kvserve has told so far."""
    told, changes = [], {f"kv_cache.{key}": value for key, value in {"persist": True, **changes}.items()}
    profile = load_profile(llama_profile(model) | {"concurrency": 2}, changes | {"server.port": free_port()})
    with serve(profile, name=NAME, report=told.append) as served:
        yield served.url, told


def saved():
    return sorted(folder_of(NAME).glob("*"))


@pytest.fixture
def model(tmp_path):
    """A dense one, whose server has saved PREFIX."""
    path = tiny_model("dense", tmp_path)
    with server(path) as (url, _):
        assert reused(url, PREFIX) == 0
    return path


@pytest.mark.slow
def test_the_first_request_after_down_and_up_reuses_its_prefix_unless_the_model_has_changed(tmp_path):
    model, port = tiny_model("dense", tmp_path), free_port()
    keys = llama_profile(model) | {"server": {"port": port}}
    profile = write_profile(tmp_path, keys, NAME, kv_cache={"persist": True})

    def first_request(prompt):
        up = run_python("-m", "kvserve", "up", profile, "--detach")
        try:
            assert up.returncode == 0, up.stderr
            return reused(f"http://127.0.0.1:{port}", prompt)
        finally:
            assert run_python("-m", "kvserve", "down", NAME).returncode == 0

    assert first_request(PREFIX) == 0
    (file,) = saved()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert first_request([*PREFIX, 5, 6]) == 2000
    # One weight differs; the path, the size, the inode and the time of modification do not.
    before = model.stat()
    with model.open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x00\x3c")
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_request([*PREFIX, 5, 6, 7]) == 0
    assert file not in saved()


@pytest.mark.slow
def test_every_slot_of_a_sliding_model_comes_back(tmp_path):
    model = tiny_model("swa", tmp_path)
    with server(model) as (url, _):
        assert (reused(url, PREFIX), reused(url, OTHER)) == (0, 0)
    with server(model) as (url, _):
        assert (reused(url, [*OTHER, 5]), reused(url, [*PREFIX, 5])) == (2000, 2000)


@pytest.mark.slow
def test_a_hybrid_model_goes_on_with_a_conversation_and_survives_a_repeated_prompt(tmp_path):
    model = tiny_model("hybrid", tmp_path)
    with server(model) as (url, _):
        request = {"prompt": PREFIX, "n_predict": 3, "ignore_eos": True, "return_tokens": True}
        answer = Client(url, 120)("/completion", request).at("tokens")
        reused(url, OTHER)
    with server(model) as (url, _):
        assert (reused(url, [*PREFIX, *answer, 5]), reused(url, OTHER)) == (2002, 0)


@pytest.mark.slow
def test_a_run_without_requests_keeps_the_cache_and_another_type_drops_it(model):
    with server(model):
        pass
    with server(model) as (url, _):
        assert reused(url, [*PREFIX, 5]) == 2000
    with server(model, precision="f16") as (url, told):
        assert (saved(), reused(url, [*PREFIX, 5])) == ([], 0)
    assert any("have changed" in line for line in told)


@pytest.mark.slow
def test_files_that_a_failed_engine_had_loaded_are_not_loaded_again(model):
    keys = llama_profile(model) | {"concurrency": 2}
    with running(write_profile(model.parent, keys, NAME, kv_cache={"persist": True})) as up:
        up.ready()
        assert "Restored 2,000" in up.log
        up.engine.kill()
        assert reused(up.ready(restarts=1).url, [*PREFIX, 5]) == 0
        assert up.stop() == 0


@pytest.mark.slow
def test_a_damaged_file_costs_only_the_warm_start(model):
    (file,) = saved()
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)
    with server(model) as (url, told):
        assert (saved(), reused(url, [*PREFIX, 5])) == ([], 0)
    assert any("cannot be used" in line for line in told)


@pytest.mark.slow
def test_the_latest_slots_are_kept_within_the_cap_and_none_once_persist_is_off(model):
    cap = f"{saved()[0].stat().st_size * 1.5 / 2**20:.2f}MiB"
    with server(model, persist_size=cap) as (url, told):
        reused(url, OTHER)
    assert len(saved()) == 1
    assert any("kv_cache.persist_size" in line for line in told)
    with server(model) as (url, _):
        assert reused(url, [*OTHER, 5]) == 2000
    with server(model, persist=False):
        assert not folder_of(NAME).exists()


@pytest.mark.parametrize(
    ("backend", "changes", "code"),
    [
        ("llamacpp", {}, None),
        ("llamacpp", {"kv_cache.prefix_caching": False}, "llamacpp-not-persisted"),
        ("llamacpp", {"backends.llamacpp.args": ["--slot-save-path", "."]}, "llamacpp-not-persisted"),
        ("llamacpp", {"backends.llamacpp.args": ["--lora-scaled", "a.gguf:2"]}, "llamacpp-not-persisted"),
        ("llamacpp-python", {}, "setting-unsupported"),
        ("vllm", {}, "setting-unsupported"),
        ("sglang", {}, "setting-unsupported"),
    ],
)
def test_the_check_says_where_nothing_will_be_kept(backend, changes, code):
    model = {"hf": "org/model", "gguf": "org/model:Q4_K_M", "shape": LLAMA_8B}
    keys = {"backend": backend, "model": model, "context": 4096, "kv_cache": {"persist": True}}
    checked = plan(load_profile(keys, changes), gpu="h100")
    assert [each.code for each in checked.findings if each.field == "kv_cache.persist"] == [code] * bool(code)
    assert bool(make_job(checked).persist_bytes) == (code is None)
