"""Every family's cache, against vLLM's own planner with that model built on a described GPU."""

import random
from copy import deepcopy

import pytest

from kvserve.model.config import describe_config
from kvserve.model.families import BY_CONFIG
from kvserve.model.source import ModelFacts, Source
from kvserve.profile.schema import Shape
from tests import corpus, support
from tests.support import codes, planned
from tests.tools import architectures

ROWS = {row["name"]: row for row in corpus.recorded_rows("vllm/architectures.jsonl")}
AS_ASKED = {"context": 32768, "max_requests": 16, "chunked_prefill": 8192, "kv_cache.size": "40GiB"}
V4, M3 = "DeepseekV4ForCausalLM", "MiniMaxM3SparseForCausalLM"
DIFFUSION = "NemotronLabsDiffusionModel"
ODD_VALUES = (None, 0, 1, -1, 2.5, True, "many", [], [[]] * 200, [{}] * 200, [None] * 200, {"0": 1}, 2**40)


def plan_of(name, changes=None, backend="vllm", **facts):
    row = ROWS[name]
    changes = AS_ASKED | {"kv_cache.precision": "auto"} | row["set"] | (changes or {})
    facts = {"gpu": row["gpu"], "version": row["version"], "model": describe_config(row["config"])} | facts
    return planned(backend, changes, **facts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_capacity_and_the_weights_are_the_engines_own(name):
    memory, row = plan_of(name).memory, ROWS[name]
    assert memory.capacity_tokens == pytest.approx(row["tokens"], rel=0.001)
    if (weights := memory.weights) and "vision_config" not in row["config"]:
        assert 0.99 * weights.low <= row["weights_bytes"] <= weights.high


def test_no_family_is_sized_without_the_engines_figure():
    judged = [BY_CONFIG[describe_config(row["config"]).family] for row in ROWS.values()]
    assert {name for name, family in BY_CONFIG.items() if family.cache and family not in judged} == set()


def test_most_of_the_engines_text_models_are_sized():
    package = next(support.environment("vllm-parser").glob("lib/*/site-packages"))
    assert len(set(architectures.vllm_text_models(str(package))) & architectures.sized_on_vllm()) >= 125


@pytest.mark.parametrize(("name", "precision"), [(V4, "bf16"), (V4, "nvfp4"), (M3, "int8_per_token_head")])
def test_a_model_with_its_own_kernels_takes_only_their_types(name, precision):
    plan = plan_of(name, {"kv_cache.precision": precision})
    assert "vllm-no-attention-backend" in codes(plan)


@pytest.mark.parametrize(
    ("version", "stages", "tokens"),
    [
        *(("0.21.0", 1, 172_822), ("0.25.0", 1, 174_833), ("0.27.0", 1, 82_478), ("0.29.0", 1, 82_478)),
        *(("0.25.0", 2, 341_387), ("0.27.0", 2, 157_709), ("0.29.0", 2, 105_938)),
    ],
)
def test_a_compressed_cache_is_packed_as_the_release_does(version, stages, tokens):
    """The figures are from each release's own planner."""
    changes = {"kv_cache.size": "16GiB", "parallel": {"tensor": 4 // stages, "pipeline": stages}}
    assert plan_of(V4, changes, version=version).memory.capacity_tokens == tokens


@pytest.mark.parametrize(
    ("name", "gpu", "precision", "backend"),
    [
        ("HYV4ForCausalLM", "8xh200", "auto", "FLASHMLA_SPARSE"),
        ("HYV4ForCausalLM", "8xb200", "fp8", "FLASHMLA_SPARSE"),
        (DIFFUSION, "b200", "auto", "TRITON_ATTN"),
        ("NemotronLabsDiffusionForCausalLM", "h100", "auto", "FLASH_ATTN"),
    ],
)
def test_a_model_may_choose_its_own_backend(name, gpu, precision, backend):
    """The backends are those that vLLM 0.35 built the models with."""
    assert plan_of(name, {"kv_cache.precision": precision}, gpu=gpu).settings.attention_backend == backend


@pytest.mark.parametrize("name", ["MiMoV2FlashForCausalLM", M3])
def test_the_selectors_backend_is_not_named_for_a_model_that_bypasses_it(name):
    """vLLM 0.35 gives them FLASH_ATTN_DIFFKV and MINIMAX_M3_SPARSE."""
    assert plan_of(name).settings.attention_backend is None


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"backends.vllm.attention_backend": "FLASHINFER"}, "vllm-forced-backend"),
        ({"parallel.pipeline": 2}, "vllm-split"),
    ],
)
def test_a_diffusion_model_is_refused_as_vllm_does_and_the_fix_passes(changes, code):
    (error,) = plan_of(DIFFUSION, changes).errors
    assert error.code == code
    assert plan_of(DIFFUSION, changes | error.set).ok


def test_a_compressed_cache_is_not_sized_where_its_pages_were_not_examined():
    assert plan_of(V4, gpu="8xa100").memory.capacity_tokens is None


def test_a_family_that_sglang_lays_out_otherwise_is_unknown_there():
    assert "model-unknown" in codes(plan_of(M3, backend="sglang", version=None))


@pytest.mark.parametrize(
    ("backend", "name", "version", "own_code", "code"),
    [
        ("vllm", "Gemma4ForCausalLM", "0.18.0", False, "model-unsupported"),
        ("vllm", "Gemma4ForCausalLM", "0.18.0", True, "model-fallback"),
        ("vllm", "Gemma4ForCausalLM", "0.18.1", False, "model-fallback"),
        ("vllm", "Gemma4ForCausalLM", "0.19.0", False, None),
        ("vllm", "Lfm3ForCausalLM", "0.26.0", True, "model-unsupported"),
        ("vllm", "BeamForCausalLM", "0.26.0", False, "model-fallback"),
        ("vllm", "CwmForCausalLM", "0.13.0", False, None),
        ("vllm", "JambaForCausalLM@0.34.0", "0.34.1", False, None),
        ("vllm", "JambaForCausalLM@0.34.0", "0.35.0", False, "model-unsupported"),
        ("vllm", "LlamaForCausalLM", "0.40.0", False, None),
        ("sglang", "Gemma4ForCausalLM", "0.5.9", False, "model-unsupported"),
        ("sglang", "Olmo3ForCausalLM", "1.0.1", False, None),
        ("sglang", "DoryForCausalLM", "1.0.1", False, "model-fallback"),
    ],
)
def test_a_release_loads_only_what_it_has_code_for(backend, name, version, own_code, code):
    config = ROWS[name]["config"] | ({"auto_map": {"AutoModelForCausalLM": "own.Model"}} if own_code else {})
    plan = plan_of(name, backend=backend, version=version, model=describe_config(config))
    assert {"model-unsupported", "model-fallback"} & set(codes(plan)) == {code} - {None}


def test_a_shape_does_not_vouch_that_the_engine_loads_the_model():
    unknown = describe_config({"architectures": ["NewForCausalLM"], "model_type": "new"})
    shape = Shape(layers=4, attention_heads=4, head_dim=128)
    model = ModelFacts(Source("org/new", is_gguf=False), unknown).completed_by(shape).model
    assert model.layers
    assert "model-fallback" in codes(planned("vllm", model=model))


@pytest.mark.slow
def test_a_damaged_config_is_sized_or_unknown():
    chance = random.Random(0)
    for row in ROWS.values():
        for _ in range(4):
            config = deepcopy(row["config"])
            text = config.get("text_config") or config
            for key in chance.sample(sorted(text), 2):
                text[key] = chance.choice(ODD_VALUES)
            model = describe_config(config)
            assert model.layers or model.unknown_reason
