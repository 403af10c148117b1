"""A GGUF repository under `up` and in exports, against what the real llama-server does with it."""

import json

import gguf
import httpx
import numpy as np
import pytest

from kvserve import load_profile, plan
from kvserve.backends.llamacpp.overheads import PROJECTOR_BUFFER
from kvserve.fetch.weights import fetch_weights
from tests.hub import serving
from tests.llamacpp.serving import plan_here, started
from tests.support import codes, flag_value
from tests.tiny_models import tiny_model

PROJECTOR = "mmproj-M-F16.gguf"


def tiny_projector(path, model_width):
    """Gemma 3's kind, with one layer of zeros."""
    writer, width = gguf.GGUFWriter(path, "clip"), 32
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    sizes = {"image_size": 32, "patch_size": 4, "block_count": 1, "attention.head_count": 1}
    widths = {"embedding_length": width, "feed_forward_length": width, "projection_dim": model_width}
    for key, value in (sizes | widths).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    shapes = {f"v.blk.0.{name}": (width, width) for name in matrices}
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"), (width,))
    shapes |= {"v.patch_embd": (width, 3, 4, 4), "v.position_embd": (64, width)}
    for name, shape in (shapes | {"mm.input_projection": (width, model_width)}).items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    model = tiny_model("dense", folder)
    width = int(gguf.GGUFReader(model).fields["llama.embedding_length"].parts[-1][0])
    models = ("M-BF16.gguf", "M-F16.gguf", "M-Q4_K_M-imat.gguf", "Z/M-Q8_0.gguf", "MTP/mtp-M-Q8_0.gguf")
    return dict.fromkeys(models, model.read_bytes()) | {PROJECTOR: tiny_projector(folder / PROJECTOR, width)}


@pytest.fixture
def hub(files, monkeypatch, tmp_path):
    with serving(files, monkeypatch, tmp_path) as hub:
        yield hub


def planned(quant="Q4_K_M", backend="llamacpp", args=(), **keys):
    keys |= {"model": f"org/model:{quant}", "context": 256, "backends": {backend: {"args": list(args)}}}
    return plan(load_profile(keys), backend=backend, gpu="rtx4090")


def served(plan):
    with started(plan) as (url, log):
        assert url, log()
        properties = json.loads(httpx.get(f"{url}/props", trust_env=False).content)
    return properties["model_path"].partition("/snapshots/")[2][41:], properties["modalities"]["vision"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quant", "file"),
    [
        ("Q4_K_M", "M-Q4_K_M-imat.gguf"),
        ("F16", "M-F16.gguf"),
        ("Q8_0", "Z/M-Q8_0.gguf"),
        ("M-BF16.gguf", "M-BF16.gguf"),
    ],
)
def test_up_and_an_export_serve_the_same_files_from_one_download(hub, quant, file):
    exported = plan_here(f"org/model:{quant}", {"context": 256})
    assert flag_value(exported, "--hf-repo")
    assert served(fetch_weights(exported, lambda _: None)) == (file, True)
    assert served(exported) == (file, True)
    assert sorted(hub.downloads) == [file, PROJECTOR]


def test_the_projector_is_counted_where_it_is_loaded(hub, files):
    text_only, size = planned(args=["--no-mmproj"]).memory, len(files[PROJECTOR])
    assert planned().memory.weights == text_only.weights + size
    assert planned().memory.overhead.likely > text_only.overhead.likely
    on_host = planned(args=["--no-mmproj-offload"]).memory
    assert on_host.weights == text_only.weights
    assert on_host.host_bytes == text_only.host_bytes + size + PROJECTOR_BUFFER.likely
    assert planned(backend="llamacpp-python").memory.weights == text_only.weights


@pytest.mark.slow
@pytest.mark.parametrize("args", [["--no-mmproj"], ["--mmproj", "own.gguf"]])
def test_a_projector_that_is_not_loaded_is_not_downloaded(hub, args):
    argv = fetch_weights(planned(args=args), lambda _: None).launch.argv
    assert hub.downloads == ["M-Q4_K_M-imat.gguf"]
    assert not any(PROJECTOR in word for word in argv)


def test_a_projector_rules_out_shifting(hub):
    shifts = {"kv_cache": {"overflow": "shift"}}
    assert "model.vision: off" in planned(**shifts).errors[0].fix
    assert codes(planned(args=["--no-mmproj"], **shifts), "error") == []


def test_a_file_is_named_to_the_engine_even_without_the_hub():
    offline = planned("M.gguf")
    assert (flag_value(offline, "--hf-repo"), flag_value(offline, "--hf-file")) == ("org/model", "M.gguf")
    assert flag_value(planned("M.gguf", "llamacpp-python"), "--model") == "M.gguf"
