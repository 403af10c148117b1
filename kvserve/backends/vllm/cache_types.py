"""The types that vLLM computes and caches in, their spellings, and the layers that keep 16 bits."""

from contextlib import suppress

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history, kernels
from kvserve.backends.vllm.kernels import BLACKWELL, BLACKWELL_12
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.releases import ALL_RELEASES
from kvserve.model.quirks import Quirk

TYPES = {
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), ALL_RELEASES),
    **dict.fromkeys(
        ("int8_per_token_head", "fp8_per_token_head", "nvfp4", *kernels.TURBOQUANT), history.PER_TOKEN_TYPES
    ),
    "int4_per_token_head": history.INT4_TYPE,
    "nvfp4_4over6": history.NVFP4_4OVER6_TYPE,
    "nvfp4_ds_mla": history.NVFP4_MLA_TYPE,
    "ultraquant_4bit": history.ULTRAQUANT_TYPE,
    **dict.fromkeys(("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"), history.OCTAVE_TYPES),
    "mxfp4_mla": history.MXFP4_MLA_TYPE,
}
"""The quantized types of config/cache.py, each with the release that brought it."""

# FLASHMLA_SPARSE takes `fp8` and refuses `fp8_e4m3`; every other backend takes both.
_SPELLINGS = {"f16": "float16", "bf16": "bfloat16", "f32": "auto", "fp8_e4m3": "fp8"}
_DTYPES = {"half": "f16", "float16": "f16", "bfloat16": "bf16", "float": "f32", "float32": "f32"}


def capabilities(request: Request) -> list[int]:
    """Each kind of NVIDIA GPU once, oldest first, as its compute capability times ten."""
    return sorted({gpu.capability[0] * 10 + gpu.capability[1] for gpu in request.gpus if gpu.capability})


def dtype_flag(request: Request) -> PassedFlag | None:
    return request.passed.last("--dtype")


def passed_dtype(request: Request) -> str | None:
    return _DTYPES.get(request.passed.value("--dtype") or "")


def model_dtype(request: Request) -> str:
    """What the model computes in: vLLM narrows float32, and has no bfloat16 before Ampere."""
    lacks_bf16 = any(gpu < 80 for gpu in capabilities(request))
    if lacks_bf16 and request.model.has(Quirk.VLLM_REFUSES_FLOAT16):
        return passed_dtype(request) or "f32"
    return passed_dtype(request) or ("f16" if lacks_bf16 or request.model.dtype == "f16" else "bf16")


def checkpoint_type(request: Request) -> str | None:
    """The cache type that the checkpoint turns `auto` into."""
    model, method = request.model, request.model.quantization or ""
    # A config that names no method stays at 16 bits. A shape that names none has only left it out.
    is_read = method.startswith("modelopt") or not (method or model.config)
    if method == "compressed-tensors":
        return model.checkpoint_kv if request.release in history.COMPRESSED_TENSORS_CACHE else None
    return model.checkpoint_kv if is_read and request.release in history.CHECKPOINT_CACHE_TYPE else None


def automatic_type(request: Request) -> str:
    model, gpus = request.model, capabilities(request)
    if declared := checkpoint_type(request):
        return declared
    if model.is_compressed:
        return "fp8_e4m3"
    if model.is_sparse and any(gpu in BLACKWELL_12 for gpu in gpus):
        return "fp8_ds_mla"
    if (
        model.has(Quirk.VLLM_FP8_CACHE_ON_BLACKWELL)
        and request.release in history.GLM_FP8_BY_DEFAULT
        and any(g in BLACKWELL for g in gpus)
    ):
        return "fp8_e4m3"
    return model_dtype(request)


def quantized_types(request: Request) -> list[str]:
    return [kind for kind, releases in TYPES.items() if request.release in releases]


def type_names(request: Request) -> list[str]:
    """Every value of --kv-cache-dtype in this release."""
    return [
        "auto",
        "bfloat16",
        "fp8",
        *["float16"] * (request.release in history.FLOAT16_NAME),
        *quantized_types(request),
    ]


def own_spelling(request: Request, kind: str) -> str:
    """The value of --kv-cache-dtype that kvserve writes for this type."""
    name, automatic = _SPELLINGS.get(kind, kind), automatic_type(request)
    # Older releases want to be told that a compressed cache is FP8.
    if kind != automatic or request.model.is_compressed:
        return name
    if NOMINAL_BITS[kind] < 16:
        return "auto" if request.options.wanted_types == ("auto", "auto") else name
    # Some checkpoints set the cache type layer by layer, and only a name overrules that.
    is_named = request.model.checkpoint_kv and request.gpus and kernels.takes_name(request.release, name)
    return name if is_named else "auto"


def spelling(request: Request, kind: str) -> str:
    """The name that the attention backends get to see for this type."""
    name, passed = own_spelling(request, kind), request.passed.value("--kv-cache-dtype")
    with suppress(ValueError):
        meant = parse_precision(passed) if passed and passed != "auto" else None
        if passed and meant and (meant == kind or NOMINAL_BITS.get(meant) == NOMINAL_BITS[kind] == 16):
            return passed
    is_resolved = name == "auto" and NOMINAL_BITS[kind] < 16 and kind != "fp8_ds_mla"
    return kind if is_resolved else name


def skipped_layers(request: Request, kind: str) -> frozenset[int]:
    """The layers that stay at 16 bits under a quantized cache."""
    layers, listed = request.model.layers, request.options.kv_cache.skip_layers
    if NOMINAL_BITS[kind] >= 16 or request.release not in history.SKIP_LAYERS or request.model.is_mla:
        return frozenset()
    numbers = {number for number in listed if isinstance(number, int) and number < len(layers)}
    if "sliding_window" in listed:
        windows = enumerate(layer.attention for layer in layers)
        numbers |= {at for at, each in windows if each and each.window and not each.chunked}
    if kind in kernels.TURBOQUANT and not request.model.is_recurrent:
        numbers |= {*range(len(layers))[:2], *range(len(layers))[-2:]}
    return frozenset(numbers)


def needs_layer_numbers(request: Request, kind: str) -> bool:
    """Beside TurboQuant, earlier releases stop at a name among the skipped layers."""
    is_early = kind in kernels.TURBOQUANT and request.release not in history.TURBOQUANT_SKIPS_BY_NAME
    return is_early and "sliding_window" in request.options.kv_cache.skip_layers


def keeps_refused_name(request: Request, kind: str) -> bool:
    """kvserve cannot write the numbers where the layers are unknown, or the name is in `args`."""
    is_written = skipped_layers(request, kind) and not request.passed.last("--kv-cache-dtype-skip-layers")
    return needs_layer_numbers(request, kind) and not is_written
