"""The weights on the fullest GPU, against the model that vLLM 0.35 built on a described GPU."""

import pytest

from kvserve.core.units import MIB
from kvserve.model.config import describe_config
from tests import corpus
from tests.support import planned, recorded_model

STORED = {
    row["name"]: row["config"] for row in corpus.recorded_rows("answers/models.jsonl") if "config" in row
}
NANO, SCOUT = "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Llama-4-Scout-17B-16E-Instruct"


def weights_of(name, gpus, changes=None, version="0.35.0"):
    model = recorded_model(name) if name in corpus.model_figures() else describe_config(STORED[name])
    changes = {"context": 1024, "parallel.tensor": int(gpus.partition("x")[0])} | (changes or {})
    return planned("vllm", changes, gpu=gpus, version=version, model=model).memory.weights


@pytest.mark.parametrize(
    ("name", "gpus", "changes", "built"),
    [
        pytest.param(NANO, "4xh100", {}, 16_311_656_160, id="experts of two matrices, in some layers only"),
        pytest.param(
            NANO,
            "4xh100",
            {"parallel.tensor": 1, "parallel.pipeline": 4},
            16_786_005_520,
            id="the same by stage",
        ),
        pytest.param("Qwen3-30B-A3B", "4xb200", {}, 20_127_576_832, id="experts padded on Blackwell"),
        pytest.param("Qwen3-30B-A3B", "8xb200", {"parallel.expert": True}, 7_691_072_256, id="whole experts"),
        pytest.param("gemma-4-26B-A4B", "4xb200", {}, 14_203_711_306, id="no padding for GELU"),
        pytest.param("gemma-4-26B-A4B", "4xh100", {}, 15_241_801_546, id="a gated tower"),
        pytest.param("gpt-oss-20b", "1xrtx4090", {}, 14_712_782_336, id="MXFP4 padded for Marlin"),
        pytest.param(SCOUT, "4xh100", {}, 56_805_136_576, id="ten million positions"),
        pytest.param("falcon_h1", "4xh100", {}, 4_360_833_536, id="one group of Mamba"),
        pytest.param("gpt_bigcode", "2xh100", {}, 171_216_064, id="no tensor plan"),
        pytest.param("Qwen3-VL-8B-Instruct", "1xh100", {}, 17_601_946_656, id="several mergers"),
        pytest.param("Qwen3.6-35B-A3B-NVFP4", "1xb200", {}, 21_752_445_894, id="mixed precision"),
        pytest.param("MiMo-V2-Flash", "4xh200", {}, 77_778_601_056, id="listed dense layers"),
    ],
)
def test_they_are_within_a_hundredth_of_the_built_model(name, gpus, changes, built):
    weights = weights_of(name, gpus, changes)
    assert weights.low <= built <= weights.high
    # The estimate also holds the small buffers that loading allocates.
    assert built * 0.99 <= weights.likely <= built * 1.01 + 48 * MIB


def test_every_gpu_has_the_compressors_and_indexers_of_a_compressed_model():
    weights = weights_of("DeepSeek-V4-Flash", "4xh200", {"kv_cache.precision": "auto"})
    assert weights.likely == pytest.approx(40_519_127_388, rel=0.015)


@pytest.mark.parametrize(
    ("name", "gpus", "before", "since", "growth"),
    [
        ("Qwen3-30B-A3B", "4xb200", "0.23.0", "0.24.0", 48 * 128 * 3 * 2048 * (256 - 192) * 2),
        ("gemma-4-26B-A4B", "4xh100", "0.34.0", "0.35.0", 30 * 128 * 3 * 2816 * (192 - 176) * 2),
        ("gpt_bigcode", "2xh100", "0.24.0", "0.25.0", 12 * 768 * 3072 * 2),
    ],
)
def test_they_grow_with_the_release_that_pads_or_copies_them(name, gpus, before, since, growth):
    old, new = (weights_of(name, gpus, version=version).likely for version in (before, since))
    assert new - old == pytest.approx(growth, rel=0.02)
