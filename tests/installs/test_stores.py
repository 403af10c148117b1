"""Models that other programs downloaded."""

import json
import subprocess

import pytest

from kvserve.cli.options import planner_for
from tests import tiny_models
from tests.support import codes, flag_value, free_port, kvserve, program


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


def pull(home, name, tag, file):
    blob = home / f"ollama/blobs/sha256-{name.encode().hex()}"
    manifest = home / "ollama/manifests/ollama.example/library" / name / tag
    for path in (blob, manifest):
        path.parent.mkdir(parents=True, exist_ok=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": blob.name.replace("-", ":")}
    manifest.write_text(json.dumps({"layers": [layer]}))
    return file.rename(blob)


def test_a_model_is_known_by_name_content_or_folder(home):
    blob = pull(home, "tiny", "latest", tiny_models.tiny_model("dense", home))
    folder = tiny_models.tiny_model("swa", home / ".lmstudio/models/org/tiny").parent
    (folder / "config.json").write_text("{}")
    for subject in (blob, folder, "ollama:Tiny"):
        plan = planner_for(str(subject), {}, "rtx4090")()
        assert (plan.backend.loads_gguf, plan.verdict) == (True, "yes")
    assert (plan.profile.name, flag_value(plan, "--model")) == ("Tiny", str(blob))
    assert "did you mean tiny:latest" in planner_for("ollama:tini", {})().errors[0].message


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shell", "compose"])
def test_an_export_names_the_file_or_is_refused(home, form):
    arguments = ("render", "-", "--gpu", "rtx4090", "--format", form)
    refused = kvserve(*arguments, input="model: ollama:tiny")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "export-model-not-in-store" in refused.stderr
    blob = pull(home, "tiny", "latest", tiny_models.tiny_model("dense", home))
    assert str(blob) in kvserve(*arguments, input="model: ollama:tiny").stdout


@pytest.mark.slow
def test_models_lists_each_store(home):
    pull(home, "tiny", "1b", tiny_models.tiny_model("dense", home))
    (home / "ollama/manifests/ollama.example/library/tiny/damaged").write_text("{")
    studio = tiny_models.tiny_model("head80", home / ".lmstudio/models/org/tiny")
    tiny_models.tiny_model("swa", home / "hub/models--org--tiny/snapshots/abc")
    (home / "hub/models--org--tiny/refs").mkdir()
    (home / "hub/models--org--tiny/refs/main").write_text("abc")
    listed = json.loads(kvserve("models", "--json", "--gpu", "rtx4090").stdout)["models"]
    longest = {each["model"]: each["max_context"]["16bit"] for each in listed}
    assert longest == {"ollama:tiny:1b": 32768, str(studio): 4096, "org/tiny:tiny-swa.gguf": 32768}


@pytest.mark.slow
@pytest.mark.parametrize("oddity", ["encoder", "name", "keys", "sections"])
def test_what_only_ollama_loads_is_refused_as_by_the_engine(home, oddity):
    family, keys, tensors = tiny_models._qwen35() if oddity == "sections" else tiny_models._gemma3()
    if oddity == "encoder":
        tensors["v.patch_embedding.weight"] = tensors["output_norm.weight"]
    elif oddity == "keys":
        keys["rope.local.freq_base"] = keys.pop("attention.layer_norm_rms_epsilon")
    elif oddity == "sections":
        keys["rope.dimension_sections"] = keys["rope.dimension_sections"][:3]
    file = tiny_models.write_gguf(home / "odd.gguf", "gptoss" if oddity == "name" else family, keys, tensors)
    blob = pull(home, "odd", "latest", file)
    assert "model-needs-ollama" in codes(planner_for("ollama:odd", {}, "none")(), "error")
    command = [program("llama-server"), "--model", blob, "--port", str(free_port())]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == 1
