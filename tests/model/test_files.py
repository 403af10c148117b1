"""Which of a repository's files are loaded."""

import pytest

from kvserve.core.errors import ModelError
from kvserve.model.config import describe_config
from kvserve.model.files import gguf_files, is_found_by_quant, projector_file, weight_files
from kvserve.model.params import read_config

SPLIT = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
SIDECARS = [f"{kind}-M-Q8_0.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "mmproj", "imatrix")]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("names", "quant", "chosen", "by_quant"),
    [
        (["M-Q4_K_M.gguf", "M-Q8_0.gguf", "mmproj-M-Q8_0.gguf"], "q8_0", ["M-Q8_0.gguf"], True),
        ([*SIDECARS, *SPLIT], "Q8_0", SPLIT, False),
        (["M-Q4_K_M-imat.gguf"], "Q4_K_M", ["M-Q4_K_M-imat.gguf"], True),
        (["M-UD-Q4_K_XL.gguf"], "Q4_K_XL", ["M-UD-Q4_K_XL.gguf"], True),
        (["M-BF16.gguf", "M-F16.gguf"], "F16", ["M-F16.gguf"], False),
        (["M-Q2_K.gguf", "M-Q4_K_M.gguf", "M-Q8_0.gguf"], None, ["M-Q4_K_M.gguf"], True),
        (["M-Q2_K.gguf", "M-Q8_0.gguf"], None, ["M-Q8_0.gguf"], False),
        (["M-Q6_K.gguf", "M-Q2_K.gguf", "A.imatrix.gguf"], None, ["M-Q2_K.gguf"], False),
        (["M_Q4_0.gguf"], "Q4_0", ["M_Q4_0.gguf"], False),
        (["M-Q8_0.gguf", "mtp-M-Q8_0.gguf"], "mtp-M-Q8_0.gguf", ["mtp-M-Q8_0.gguf"], False),
        (SPLIT, SPLIT[1], SPLIT, False),
        (SPLIT, SPLIT[0].partition("/")[2], SPLIT, False),
    ],
)
def test_a_quant_picks_the_file_that_llamacpp_would(names, quant, chosen, by_quant):
    assert gguf_files(names, quant, "repo") == chosen
    assert is_found_by_quant(names, quant, chosen[0]) == by_quant


@pytest.mark.parametrize(("names", "quant"), [(SIDECARS, "Q8_0"), (["M-BF16.gguf"], "F16"), (SPLIT, "Q8")])
def test_a_near_miss_is_refused_with_the_files_to_choose_from(names, quant):
    with pytest.raises(ModelError, match=rf"no {quant} GGUF; write one of .*{min(names)}"):
        gguf_files(names, quant, "repo")


@pytest.mark.parametrize(
    ("model", "names", "projector"),
    [
        ("M-Q4_0.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"], "mmproj-BF16.gguf"),
        ("M-Q4_0.gguf", ["mmproj-M-F16.gguf", "mmproj-M-Q8_0.gguf"], "mmproj-M-Q8_0.gguf"),
        (SPLIT[0], ["mmproj-Q8_0.gguf", "Q8_0/mmproj-F32.gguf"], "Q8_0/mmproj-F32.gguf"),
        (SPLIT[0], ["mmproj-F32.gguf", "Q4_0/mmproj-Q8_0.gguf"], "mmproj-F32.gguf"),
        ("M-Q4_0.gguf", ["old/mmproj-F16.gguf", "mmproj.txt"], None),
    ],
)
def test_the_projector_is_the_nearest_in_folder_and_bits(model, names, projector):
    assert projector_file([model, *names], model) == projector


@pytest.mark.parametrize(
    ("others", "listed", "consolidated", "loaded"),
    [
        (["consolidated.safetensors"], None, False, SHARDS),
        (["consolidated.safetensors"], None, True, ["consolidated.safetensors"]),
        (["original/model.safetensors", "adapter_model.safetensors"], None, True, SHARDS),
        (["model.fp32-00001-of-00001.safetensors"], SHARDS, False, SHARDS),
        (["copy.safetensors", "mtp/a.safetensors"], ["mtp/a.safetensors"], False, ["mtp/a.safetensors"]),
    ],
)
def test_only_one_copy_of_the_weights_counts(others, listed, consolidated, loaded):
    def read(name):
        assert listed, "the index is read only where the names leave a doubt"
        return {"weight_map": dict(enumerate(listed))}

    names = [*SHARDS, "model.safetensors.index.json", *others]
    assert weight_files(names, read, prefers_consolidated=consolidated) == loaded


def from_params(**more):
    params = {"dim": 5120, "n_layers": 40, "head_dim": 128, "n_heads": 32, "n_kv_heads": 8} | more
    return describe_config(read_config(["params.json", "consolidated.safetensors"], lambda _: params, "m"))


def test_params_json_describes_a_model():
    model = from_params(vision_encoder={"hidden_size": 1024})
    (attention,) = model.attentions
    assert (len(model.layers), attention.kv_heads, attention.head_dim, attention.window) == (40, 8, 128, None)
    assert (model.max_context, model.multimodal) == (128_000, True)
    assert from_params(sliding_window=4096).attentions[0].window == 4096
    assert from_params(moe={"num_experts": 8, "num_experts_per_tok": 2}).experts == 8
    assert from_params(qk_nope_head_dim=128, qk_rope_head_dim=64, kv_lora_rank=512).is_mla
    assert from_params(sliding_window=[None, 4096]).unknown_reason


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["params.json", "consolidated.00.pth"], "Transformers format"),
        (["m.gguf"], "name it as model.gguf"),
        (["README.md"], "that holds the model's config.json"),
    ],
)
def test_the_advice_for_a_missing_config_follows_the_files(names, advice):
    with pytest.raises(ModelError, match=advice):
        read_config(names, None, "m")
