from collections import Counter

import pytest

from kvserve.model.families import FAMILIES
from kvserve.model.quirks import Quirk
from kvserve.model.shape import describe_shape
from kvserve.profile.schema import Shape


@pytest.mark.parametrize("column", ["config", "gguf"])
def test_a_name_stands_in_one_row(column):
    names = Counter(name for family in FAMILIES for name in getattr(family, column).split())
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("family", "quirk", "expected"),
    [
        ("gemma3", Quirk.VLLM_REFUSES_FLOAT16, True),
        ("gemma3n", Quirk.VLLM_REFUSES_FLOAT16, False),
        ("grok", Quirk.LLAMACPP_NO_FLASH_ATTENTION, True),
        ("grok-1", Quirk.LLAMACPP_NO_FLASH_ATTENTION, True),
        ("nemotron_h_moe", Quirk.VLLM_FLOAT32_STATE, False),
        ("qwen2_audio", Quirk.NEEDS_FP8_SCALES, True),
        ("qwen3_5_text", Quirk.LLAMACPP_CANNOT_SHIFT, True),
        ("qwen3", Quirk.LLAMACPP_CANNOT_SHIFT, False),
        (None, Quirk.SGLANG_LOADS_SCALE_FILE, False),
    ],
)
def test_a_shape_has_the_quirks_of_the_family_that_it_names(family, quirk, expected):
    shape = Shape(layers=2, attention_heads=8, head_dim=64, family=family)
    assert describe_shape(shape).has(quirk) is expected
