"""The cache types of each release, and what `auto` comes to."""

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang.attention import major
from kvserve.core.releases import ALL_RELEASES, Releases

CLASSES = {
    "16bit": ("bf16", "f16"),
    "8bit": ("fp8_e4m3", "fp8_e5m2"),
    "4bit": ("nvfp4", "fp4_mx_block16", "fp4_e2m1"),
}
FP8 = CLASSES["8bit"]
FP4 = (*CLASSES["4bit"], "fp4_e4m3_block16")

_QUANTIZED = {
    **dict.fromkeys(FP8, ALL_RELEASES),
    "fp4_e2m1": Releases(before="0.5.16"),
    **dict.fromkeys(("nvfp4", "fp4_mx_block16", "mxfp8"), Releases(since="0.5.16")),
    **dict.fromkeys(("int8", "fp4_e4m3_block16"), Releases(since="1.0.0")),
}
_DTYPES = {"half": "f16", "float16": "f16", "bfloat16": "bf16", "float": "f32", "float32": "f32"}


def quantized_types(request: Request) -> list[str]:
    return [kind for kind, releases in _QUANTIZED.items() if request.release in releases]


def model_type(request: Request) -> str:
    """What the model computes in, which may not be the checkpoint's type."""
    model = request.model
    if (major(request) or 8) < 8:
        return "f16"
    if model.has_sinks and model.weight_type == "mxfp4":
        return "bf16"
    narrowed = "bf16" if (model.family or "").startswith("gemma") else "f16"
    passed = _DTYPES.get(request.passed.value("--dtype") or "")
    return passed or (narrowed if model.dtype == "f32" else model.dtype)


def automatic_type(request: Request) -> str:
    model = request.model
    if model.is_sparse:
        return "fp8_e4m3" if (major(request) or 0) >= 10 else "bf16"
    is_read = model.quantization != "compressed-tensors" or request.release.at_least("0.5.19")
    return "fp8_e4m3" if model.checkpoint_kv == "fp8_e4m3" and is_read else model_type(request)


def plain_type(request: Request) -> str:
    """The flag has a word for bf16 only; f16 is had by `auto` alone."""
    automatic = automatic_type(request)
    is_named = request.passed.value("--kv-cache-dtype") in ("bf16", "bfloat16")
    return "bf16" if is_named or automatic in FP8 else automatic
