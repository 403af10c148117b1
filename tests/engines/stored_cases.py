"""Whole profiles with their models, each with what its engine once answered."""

import json

from gguf import GGMLQuantizationType

import kvserve
from tests import corpus
from tests.tiny_models import write_gguf

CASES = {case["id"]: case for case in corpus.recorded_rows("answers/cases.jsonl")}


def write_config(folder, config):
    """Only a model's figures are stored, and an engine also wants these keys, which change no size."""
    folder.mkdir(exist_ok=True)
    if quantization := config.get("quantization_config"):
        usual = {"fp8": {"activation_scheme": "dynamic"}, "awq": {"zero_point": True}}
        config = config | {
            "quantization_config": usual.get(quantization.get("quant_method"), {}) | quantization
        }
    (folder / "config.json").write_text(json.dumps(config))


def write_models(folder):
    for model in corpus.recorded_rows("answers/models.jsonl"):
        path = folder / model["name"]
        if "config" in model:
            write_config(path, model["config"])
            continue
        tensors = {
            name if layer is None else f"blk.{layer}.{name}": (shape, GGMLQuantizationType[kind])
            for name, shape, kind, layers in model["tensors"]
            for layer in layers or [None]
        }
        # llama.cpp looks for certain tokens by a model's name, which is taken from the file's.
        unnamed = folder / "model.gguf"
        write_gguf(unnamed, model["architecture"], model["keys"], tensors, model["vocabulary"]).rename(path)
    return folder


def profile_of(case, models):
    keys = json.loads(json.dumps(case["profile"]).replace("{models}", str(models)))
    keys["model"] = {"gguf" if case["model"].endswith(".gguf") else "hf": str(models / case["model"])}
    return kvserve.load_profile(keys)
