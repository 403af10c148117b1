"""The plan after a start of the real llama-server."""

import json
import os
import re
import shlex

import pytest

import kvserve
from kvserve.core.units import MIB
from tests import support
from tests.supervise.harness import llama_profile, write_profile
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def basis(profile, **where):
    return kvserve.plan(profile, **where).as_json()["memory"]["basis"]


def wrapper(folder, first=""):
    script = folder / "llama-server"
    script.write_text(f'#!/bin/sh\n{first}\nexec {shlex.quote(support.program("llama-server"))} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid"])
@pytest.mark.parametrize("device", ["CPU", "Vulkan0"])
def test_the_next_plan_equals_what_the_engine_reported(request, tmp_path, kind, device):
    keys = llama_profile(tiny_model(kind, tmp_path)) | {"kv_cache": {"precision": "16bit"}}
    if device != "CPU":
        request.getfixturevalue("vulkan")
        del keys["gpus"]
    profile = write_profile(tmp_path, keys)
    assert basis(profile) == "formula"
    with kvserve.serve(profile) as server:
        log = server.log_path.read_text().rpartition("loading model tensors")[2]
    lines = re.findall(rf"({device}\w*) +(\w+) buffer size = +([\d.]+) MiB", log)
    sizes = {name: sum(float(line[2]) for line in lines if line[1] == name) for name in ("model", "KV", "RS")}
    working = {name: float(size) for _, name, size in lines if name in ("compute", "output")}
    plan = kvserve.plan(profile).as_json()
    memory = plan["memory"]
    assert (plan["verdict"], memory["basis"]) == ("yes", "measured")
    assert memory["weights_bytes"] == round(sizes["model"] * MIB)
    assert memory["kv_bytes"] == round((sizes["KV"] + sizes["RS"]) * MIB)
    assert memory["overhead_bytes"] == round(sum(working.values()) * MIB)
    assert memory["capacity_tokens"] == server.observed.capacity_tokens


def test_llama_cpp_python_is_remembered_too(tmp_path):
    support.needs_module("llama_cpp")
    keys = {"backend": "llamacpp-python", "model": str(tiny_model("dense", tmp_path)), "gpus": "none"}
    profile = write_profile(tmp_path, keys, context=4096)
    with kvserve.serve(profile) as server:
        memory = kvserve.plan(profile).as_json()["memory"]
    assert (memory["basis"], memory["kv_bytes"]) == ("measured", server.observed.kv_bytes)


def test_a_measurement_holds_only_for_this_model_build_and_machine(tmp_path, monkeypatch):
    model, script = tiny_model("dense", tmp_path), wrapper(tmp_path)
    profile = write_profile(tmp_path, llama_profile(model, command=[str(script)]))
    assert support.kvserve("up", "-d", profile).returncode == 0
    support.kvserve("down", "test")
    assert basis(profile) == "measured"
    assert basis(profile, gpu="none") == "formula"
    for path in (model, script):
        status = path.stat()
        path.touch()
        assert basis(profile) == "formula"
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert basis(profile) == "measured"
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    assert basis(profile) == "formula"


def test_a_start_that_ran_out_of_memory_is_refused_until_a_forced_one_serves(tmp_path):
    limit = tmp_path / "limit"
    limit.write_text("ulimit -v 1000000")
    script = wrapper(tmp_path, f". {shlex.quote(str(limit))}")
    keys = llama_profile(tiny_model("dense", tmp_path), command=[str(script)])
    # Without flash attention, a chunk's scores take 1 GiB.
    large = {"context": 32768, "chunked_prefill": 4096, "flash_attention": "off"}
    profile = write_profile(tmp_path, keys | large | {"kv_cache": {"precision": "16bit"}})
    assert "insufficient memory" in support.kvserve("up", profile).stderr
    refusal = json.loads(support.kvserve("check", profile, "--json").stdout)["findings"][0]
    assert refusal["code"] == "ran-out-of-memory"
    assert "insufficient memory" in refusal["message"]
    limit.write_text("")
    with kvserve.serve(profile, force=True):
        assert "ran-out-of-memory" not in support.codes(kvserve.plan(profile))
