"""The names of cache types, and the other spellings that people use for them."""

import re
from collections.abc import Iterable

PRECISION_CLASSES = ("4bit", "8bit", "16bit")
"""Narrowest first: a class that cannot run gives way to the next."""

NOMINAL_BITS = {
    "f32": 32,
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "q8_0", "int8", "mxfp8", "fp8_inc", "fp8_ds_mla"), 8),
    **dict.fromkeys(("int8_per_token_head", "fp8_per_token_head"), 8),
    "turboquant_k8v4": 6,
    **dict.fromkeys(("q5_1", "q5_0"), 5),
    **dict.fromkeys(("q4_1", "q4_0", "iq4_nl", "nvfp4", "nvfp4_4over6", "nvfp4_ds_mla", "mxfp4_mla"), 4),
    **dict.fromkeys(("int4_per_token_head", "turboquant_4bit_nc", "ultraquant_4bit"), 4),
    **dict.fromkeys(("fp4_e2m1", "fp4_mx_block16", "fp4_e4m3_block16"), 4),
    **dict.fromkeys(("turboquant_k3v4_nc", "turboquant_3bit_nc"), 3),
    **dict.fromkeys(("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"), 3),
}
"""Every exact cache type, under kvserve's one name for it."""

_PRECISION_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32"), "f32"),
    **dict.fromkeys(("float16", "fp16", "half"), "f16"),
    "bfloat16": "bf16",
    **dict.fromkeys(("fp8", "f8_e4m3", "e4m3", "fp8_e4m3fn", "float8_e4m3fn"), "fp8_e4m3"),
    **dict.fromkeys(("e5m2", "float8_e5m2"), "fp8_e5m2"),
}


def closest(word: str, candidates: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:100], list(candidates), n=1, cutoff=0.7)), None)


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    match = closest(word, candidates)
    return f" (did you mean {match}?)" if match else ""


def parse_precision(value: object) -> str:
    """A class, `auto`, or an exact type."""
    name = re.sub(r"[\s-]+", "_", str(value).strip().lower())
    name = re.sub(r"^(\d+)_?bits?$", r"\1bit", _PRECISION_SPELLINGS.get(name, name))
    known = ("auto", *PRECISION_CLASSES, *NOMINAL_BITS)
    if name not in known:
        hint = did_you_mean(name, (*known, "fp8"))
        raise ValueError(
            f"unknown cache type {value!r}{hint}; write 16bit, 8bit, 4bit, auto, "
            "or an exact type such as f16, fp8, q8_0 or q4_0"
        )
    return name
