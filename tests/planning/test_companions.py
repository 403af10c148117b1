"""Drafts, projectors and adapters are found, read and mounted as the main model is."""

import json
import struct

import pytest

import kvserve
from kvserve.export.mounts import with_mounts
from tests.support import codes
from tests.vllm.real_parser import LLAMA_8B_CONFIG


def folder_of(folder, config_name, config, weights_name, size):
    folder.mkdir()
    (folder / config_name).write_text(json.dumps(config))
    table = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    (folder / weights_name).write_bytes(struct.pack("<Q", len(table)) + table + bytes(size))


@pytest.fixture
def plan_text(tmp_path):
    folder_of(tmp_path / "main", "config.json", LLAMA_8B_CONFIG, "model.safetensors", 100)
    folder_of(
        tmp_path / "draft",
        "config.json",
        LLAMA_8B_CONFIG | {"num_hidden_layers": 2},
        "model.safetensors",
        100,
    )
    folder_of(
        tmp_path / "sql",
        "adapter_config.json",
        {"peft_type": "LORA", "r": 32},
        "adapter_model.safetensors",
        5000,
    )

    def plan(text):
        (tmp_path / "p.yaml").write_text(f"backend: vllm\n{text}")
        return kvserve.plan(tmp_path / "p.yaml", gpu="h100")

    return plan


def test_each_is_read_from_beside_the_profile_and_mounted(plan_text, tmp_path):
    plan = plan_text("model: {hf: ./main, adapters: {My-SQL: ./sql}}\nspeculation: {model: ./draft}")
    request = plan.decision.request
    assert (request.options.speculation.chosen, len(request.draft.model.layers)) == ("draft", 2)
    adapter = request.adapters["My-SQL"].model
    assert (adapter.config["r"], adapter.weights.total_bytes > 5000) == (32, True)
    assert {mount.source for mount in with_mounts(plan)[1]} == {
        str(tmp_path / name) for name in ("main", "sql", "draft")
    }


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("model: ./main\nspeculation: eagle3", "speculation-needs-model"),
        ("model: ./main\nspeculation: {model: draft.gguf}", "companion-format"),
        ("model: ./sql", "model-unavailable"),
    ],
)
def test_one_that_cannot_be_loaded_is_refused(plan_text, text, code):
    assert code in codes(plan_text(text), "error")


def test_made_up_weights_need_no_files(plan_text, tmp_path):
    (tmp_path / "main/model.safetensors").unlink()
    assert "model-unavailable" in codes(plan_text("model: ./main"))
    assert "model-unavailable" not in codes(
        plan_text("model: ./main\nbackends: {vllm: {args: --load-format dummy}}")
    )
