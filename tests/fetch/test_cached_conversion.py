"""When a conversion is made again, and what odd inputs do to it."""

import json
import os

import pytest

from kvserve import load_profile, plan
from kvserve.core.errors import ModelError
from kvserve.fetch.convert import convert
from kvserve.fetch.weights import fetch_weights
from kvserve.model.local import _header
from tests.fetch.checkpoint import tiny_checkpoint


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def converted(folder):
    profile = load_profile({"model": str(folder), "backend": "llamacpp"})
    return fetch_weights(plan(profile, gpu="h100"), lambda _: None).facts.conversion.target


def edit(file, change):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def metadata(folder, key):
    return _header(converted(folder))["metadata"][key]


def test_an_edit_to_any_input_is_served(folder):
    first = converted(folder).stat()
    assert converted(folder).stat().st_mtime_ns == first.st_mtime_ns
    edit(folder / "config.json", {"rope_theta": 500_000})
    assert metadata(folder, "llama.rope.freq_base") == 500_000
    edit(folder / "tokenizer_config.json", {"chat_template": [{"name": "default", "template": "second"}]})
    assert metadata(folder, "tokenizer.chat_template") == "second"
    (folder / "chat_template.jinja").write_bytes("Le modèle a répondu très vite".encode("cp1252"))
    assert metadata(folder, "tokenizer.chat_template") == "Le modèle a répondu très vite"


@pytest.mark.parametrize("length", [0, 100, 30_000])
def test_a_damaged_conversion_is_made_again(folder, length):
    whole = converted(folder).read_bytes()
    os.truncate(converted(folder), length)
    assert converted(folder).read_bytes() == whole


def test_a_null_in_the_config_is_the_default(folder):
    edit(folder / "config.json", dict.fromkeys(("rope_theta", "rms_norm_eps", "intermediate_size")))
    assert metadata(folder, "llama.rope.freq_base") == 10_000


@pytest.mark.parametrize("change", [{"rope_theta": "high"}, {"rms_norm_eps": [1]}, {"rope_theta": 1e300}])
def test_an_unusable_value_is_a_clear_error(folder, change):
    edit(folder / "config.json", change)
    with pytest.raises(ModelError, match="unusable value"):
        converted(folder)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
def test_a_full_disk_is_a_clear_error_and_leaves_nothing(folder, tmp_path):
    (tmp_path / "out.partial").symlink_to("/dev/full")
    with pytest.raises(ModelError, match=r"No space left.*make room"):
        convert(folder, tmp_path / "out.gguf", lambda done, total: None)
    assert not list(tmp_path.glob("out*"))
