import json
import random

import pytest

from kvserve.model.config import describe_config
from kvserve.model.description import Weights
from kvserve.model.shape import describe_shape, shape_of
from kvserve.profile.schema import Shape
from kvserve.profile.sections import read_section
from tests.support import reference

DENSE = {"num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 1024}
DENSE |= {"vocab_size": 1000, "intermediate_size": 2048, "max_position_embeddings": 32768}
GATED_DELTA = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
GATED_DELTA |= {"linear_num_value_heads": 48, "linear_value_head_dim": 128, "full_attention_interval": 4}
MAMBA = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
FAMILIES = {
    "llama": ({}, "FFFFFFFFFFFF"),
    "mistral": ({"sliding_window": 4096}, "SSSSSSSSSSSS"),
    "qwen2": ({"sliding_window": 4096, "use_sliding_window": False}, "FFFFFFFFFFFF"),
    "gemma3_text": ({"sliding_window": 1024}, "SSSSSFSSSSSF"),
    "gemma4_text": (
        {"sliding_window": 512, "num_kv_shared_layers": 3, "global_head_dim": 512},
        "SSSSSFSSS===",
    ),
    "gpt_oss": ({"sliding_window": 128}, "SFSFSFSFSFSF"),
    "llama4_text": ({"attention_chunk_size": 8192}, "CCCFCCCFCCCF"),
    "qwen3_5_text": (GATED_DELTA, "RRRFRRRFRRRF"),
    "nemotron_h": (MAMBA | {"hybrid_override_pattern": "M-M*-M-M*-M-"}, "R.RF.R.RF.R."),
    "deepseek_v3": (LATENT, "LLLLLLLLLLLL"),
    "deepseek_v32": (LATENT | {"index_topk": 2048, "index_head_dim": 128}, "LLLLLLLLLLLL"),
}


def letter(layer):
    attention = layer.attention
    if attention is None:
        return "R" if layer.state else "."
    kinds = {"=": attention.shares_kv, "L": attention.is_mla, "C": attention.chunked, "S": attention.window}
    return next((kind for kind, holds in kinds.items() if holds), "F")


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_and_their_shape(family):
    keys, pattern = FAMILIES[family]
    model = describe_config(
        {"text_config": DENSE | keys | {"model_type": family}, "vision_config": {"depth": 1}}
    )
    assert "".join(map(letter, model.layers)) == pattern
    shaped = describe_shape(read_section(Shape, shape_of(model), complain=pytest.fail))
    assert (shaped.layers, shaped.multimodal, shaped.max_context) == (model.layers, True, 32768)


def test_weights_come_from_files_unless_those_hold_draft_layers():
    config = DENSE | {"model_type": "llama"}
    estimate = describe_config(config).weights
    per_layer = 1024 * (2 * 1024 + 2 * 256 + 3 * 2048)
    assert (estimate.total_bytes, estimate.error > 0) == (2 * (12 * per_layer + 2 * 1000 * 1024), True)
    files = int(estimate.total_bytes * 1.03)
    assert describe_config(config, None, files).weights == Weights(files)
    assert describe_config(config | {"num_nextn_predict_layers": 1}, None, files).weights == estimate


def test_an_unknown_architecture_is_not_guessed():
    model = describe_config(DENSE | {"model_type": "novel"})
    assert (model.layers, model.weights, model.max_context) == ((), None, 32768)
    assert "novel" in model.unknown_reason


@pytest.mark.slow
def test_a_mangled_config_is_described_or_unknown():
    chance, outcomes = random.Random(1), set()
    junk = [None, 0, -1, 1, 1.5, 1e300, float("nan"), "x", [], [1], ["x"] * 12, {}, {"a": 1}, True]
    more = [
        "layer_types",
        "rope_scaling",
        "quantization_config",
        "layers_block_type",
        "num_experts",
        "head_dim",
    ]
    for _ in range(3000):
        family = chance.choice(list(FAMILIES))
        config = DENSE | FAMILIES[family][0] | {"model_type": family}
        config |= {key: chance.choice(junk) for key in chance.sample([*config, *more], 2)}
        model = describe_config(config)
        assert bool(model.layers) != bool(model.unknown_reason)
        outcomes.add(bool(model.layers))
    assert outcomes == {True, False}


@pytest.mark.slow
def test_public_configs_round_trip_through_a_shape():
    paths = [path for path in reference("models/configs").iterdir() if "hf_quant" not in path.name]
    models = [describe_config(json.loads(path.read_text())) for path in paths]
    sized = [model for model in models if model.layers]
    assert len(sized) >= 70
    for model in sized:
        assert (
            describe_shape(read_section(Shape, shape_of(model), complain=pytest.fail)).layers == model.layers
        )
