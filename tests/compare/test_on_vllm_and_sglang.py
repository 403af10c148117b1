import pytest

from kvserve.compare.results import Verdict
from kvserve.profile.loading import load_profile
from kvserve.supervise.api import serve
from tests.compare.running import assert_sampler_contract, compared
from tests.engines.cpu import cpu_changes
from tests.support import program

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]


def profile_for(backend, folder, smollm2, **model):
    keys = {
        "model": {"hf": str(smollm2), **model},
        "context": 1024,
        "gpus": "none",
        "kv_cache": {"size": "128MiB"},
    }
    return load_profile(keys, cpu_changes(backend, folder))


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_the_sampler_keeps_its_contract(backend, tmp_path, smollm2):
    with serve(profile_for(backend, tmp_path, smollm2)) as server:
        assert_sampler_contract(server, backend)


def assert_fully_measured(variant):
    assert (variant.finished, variant.cause, variant.unavailable) == (True, None, {})
    assert variant.setup.types_verified
    assert variant.latency[0].reuse_confirmed
    assert variant.capacity_tokens >= 1024
    assert variant.peak_memory_bytes > variant.kv_bytes


def test_vllm_against_llama_server(tmp_path, smollm2, smollm2_gguf):
    program("llama-server")
    profile = profile_for("vllm", tmp_path, smollm2, gguf=str(smollm2_gguf))
    # vLLM reuses whole blocks, of 128 tokens on a CPU.
    comparison = compared(tmp_path, [profile], "backend=vllm,llamacpp", input_lengths=(160,))
    vllm, llamacpp = comparison.variants
    assert_fully_measured(vllm)
    assert_fully_measured(llamacpp)
    assert 0 < comparison.noise_floor.kl < 0.01
    # The same model, but with 8-bit weights.
    assert 0 < llamacpp.kl < 0.05
    assert llamacpp.top1_agreement > 0.8


def test_sglang_with_an_fp8_cache(tmp_path, smollm2):
    comparison = compared(tmp_path, [profile_for("sglang", tmp_path, smollm2)], "precision=16bit,fp8_e5m2")
    wide, narrow = comparison.variants
    assert_fully_measured(wide)
    assert_fully_measured(narrow)
    assert narrow.setup.k == "fp8_e5m2"
    assert narrow.cache_share == pytest.approx(0.5, abs=0.02)
    assert narrow.kl > 2 * comparison.noise_floor.kl > 0
    assert narrow.verdict in (Verdict.DRIFT, Verdict.DEGRADED)
