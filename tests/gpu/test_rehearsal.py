"""Keep the GPU tests' scenario working where there is no GPU."""

import pytest

import kvserve
from kvserve.profile.loading import load_profile
from tests.engines.cpu import cpu_changes
from tests.gpu.scenario import SECONDS, profile_for, serve_kill_and_stop
from tests.support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llamacpp", "llamacpp-python"])
def test_llamacpp_on_the_cpu(name, tmp_path):
    keys, _ = profile_for(name, tmp_path)
    assert "kv_bytes" in serve_kill_and_stop(keys | {"gpus": "none"}, tmp_path, 120)


@pytest.mark.engines
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_vllm_and_sglang_on_the_cpu(name, tmp_path, monkeypatch):
    prefix = f"backends.{name}."
    cpu = {key.removeprefix(prefix): value for key, value in cpu_changes(name, tmp_path).items()}
    monkeypatch.setenv(f"KVSERVE_TEST_{name.upper()}", cpu["command"][0])
    keys, _ = profile_for(name, tmp_path)
    own = keys["backends"][name]
    own |= {"env": own.get("env", {}) | cpu["env"], "attention_backend": cpu.get("attention_backend")}
    print(table := serve_kill_and_stop(keys | {"gpus": "none"}, tmp_path, 2300))
    assert "capacity_tokens" in table


@pytest.mark.slow
@pytest.mark.parametrize("name", SECONDS)
def test_the_profiles_pass_on_small_and_large_gpus(name, tmp_path, monkeypatch):
    monkeypatch.setenv(f"KVSERVE_TEST_{name.upper().replace('-', '_')}", "true")
    keys, _ = profile_for(name, tmp_path)
    for gpu in ("t4", "rtx3070", "rtx4090", "h100", "rtx5090"):
        assert not kvserve.plan(load_profile(keys), gpu=gpu).errors


@pytest.mark.slow
def test_everything_is_skipped_with_no_gpu():
    result = run_python("-m", "pytest", "-m", "gpu", "tests/gpu", cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, "passed" in result.stdout, " skipped" in result.stdout) == (0, False, True)
