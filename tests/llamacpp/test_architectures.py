"""Every GGUF architecture's cache, against what libllama 1.0 allocated for a small model of it."""

from dataclasses import replace

import pytest

from kvserve.backends.llamacpp.layout import rotation_bytes
from kvserve.core.units import MIB
from kvserve.model.families import BY_GGUF
from kvserve.model.gguf import describe_gguf
from kvserve.model.shape import describe_shape, shape_of
from kvserve.profile.schema import Shape
from kvserve.profile.sections import read_section
from tests import corpus
from tests.support import codes, planned

ROWS = {row["name"]: row for row in corpus.recorded_rows("llamacpp/architectures.jsonl")}
SETTINGS = {
    "f16": {"context": 8192, "concurrency": 2, "kv_cache.precision": "f16"},
    "q8_0": {"context": 2000, "concurrency": 3, "kv_cache.precision": "q8_0"},
    "unfused": {"context": 6000, "max_requests": 3, "kv_cache.precision": "f16", "flash_attention": "off"},
}


def described(name, **changes):
    architecture = name.partition("@")[0]
    metadata = {f"{architecture}.{key}": value for key, value in (ROWS[name]["metadata"] | changes).items()}
    return describe_gguf([{"metadata": metadata | {"general.architecture": architecture}, "part_bytes": {}}])


def cache_bytes(model, settings, version="1.0.0"):
    changes = {"max_requests": settings.get("concurrency"), "flash_attention": "on"} | settings
    plan = planned("llamacpp", changes, gpu="none", version=version, model=model)
    return plan.memory.kv_bytes + rotation_bytes(plan.decision.resolved)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_cache_is_the_one_that_the_library_allocates(name):
    model = described(name)
    predicted = {kind: cache_bytes(model, SETTINGS[kind]) for kind in ROWS[name]["cache_bytes"]}
    # Not every indexer has the rotation matrix that is counted for it.
    assert predicted == pytest.approx(
        ROWS[name]["cache_bytes"], abs=(0.4 if model.has_indexer else 0.01) * MIB
    )


def test_no_architecture_is_sized_without_the_librarys_figure():
    assert {name for name, family in BY_GGUF.items() if family.cache} <= set(ROWS)


@pytest.mark.parametrize("name", ["deepseek4", "lfm3", "minimax-01", "minimax-m3", "mistral-large4", "zaya1"])
def test_a_shape_describes_the_same_layers(name):
    model = described(name)
    assert (
        describe_shape(
            read_section(Shape, shape_of(replace(model, weights=None)), complain=pytest.fail)
        ).layers
        == model.layers
    )


def test_an_encoder_is_not_sized():
    assert "encoder" in described("lfm2", **{"attention.causal": False}).unknown_reason


@pytest.mark.parametrize("name", ["minimax-m3", "qwen4exp", "deepseek4"])
def test_sparse_attention_has_no_fp8_cache(name):
    plan = planned("llamacpp", {"kv_cache.precision": "fp8_e4m3"}, model=described(name))
    assert "llamacpp-mla-fp8" in codes(plan)
