"""Whether flash attention is used, and which caches a GPU build has a kernel for.

The facts are those of ggml-cuda/fattn.cu, which HIP shares, and of the other backends' supports_op.
"""

from dataclasses import replace
from typing import NamedTuple

from kvserve.backends.llamacpp import history
from kvserve.backends.llamacpp.layout import BLOCK, ggml_name, is_quantized
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.hardware.nvidia import NVIDIA
from kvserve.hardware.vendor import Accelerator
from kvserve.model.description import Attention
from kvserve.model.quirks import Quirk

_EQUAL_HEADS = (40, 64, 72, 80, 96, 112, 128, 256)
# K and V head size -> what the ratio of query heads to K/V heads must be a multiple of.
_GROUPED_HEADS = {(192, 128): 8, (320, 256): 32, (512, 512): 1, (576, 512): 1}
_ALWAYS_COMPILED = ("f16", "q8_0", "q4_0")
_CUDA_CODE = (Accelerator.CUDA, Accelerator.ROCM)
_METAL_HEADS = {*((size, size) for size in (64, 80, 96, 112, 128, 192, 256)), (192, 128), (576, 512)}
_LATER_METAL_HEADS = {
    *((size, size) for size in (32, 40, 48, 72, 320, 512, 576)),
    (96, 64),
    (128, 96),
    (320, 256),
}
_SYCL_HEADS = {*((size, size) for size in (*_EQUAL_HEADS, 512)), (576, 512)}


class Gap(NamedTuple):
    """A cache that has no kernel, or may have none."""

    subject: str
    is_certain: bool = True


def flash_attention(runtime: Runtime) -> bool | None:
    """`auto` is decided here where it can be, since the engine's own changes with the release."""
    wanted, model = runtime.request.options.flash_attention, runtime.model
    if wanted == "off" or model.has(Quirk.LLAMACPP_NO_FLASH_ATTENTION):
        return False
    if wanted == "on" or is_quantized(runtime.v) or runtime.split_mode == "tensor":
        return True
    gap = kernel_gap(runtime)
    if (gap and gap.is_certain) or odd_head(runtime):
        return False
    # Some Vulkan drivers lack what the kernels need, and only the engine can tell.
    is_alike = runtime.accelerator in (*_CUDA_CODE, Accelerator.METAL)
    is_sure = not runtime.gpus or (is_alike and bool(model.layers) and not gap)
    return True if is_sure else None if runtime.chooses_attention else False


def keeps_mixed_pair(runtime: Runtime) -> bool:
    needs_equal = not runtime.model.is_mla and (
        runtime.accelerator == Accelerator.METAL
        or (
            runtime.accelerator == Accelerator.VULKAN
            and runtime.release in history.VULKAN_FEW_PAIRS
            and {runtime.k, runtime.v} != {"f16", "f32"}
        )
        or (
            runtime.accelerator in _CUDA_CODE
            and _cuda_pairs(runtime) == "equal"
            and not _vulkan_may_do(runtime)
        )
    )
    return not (needs_equal and flash_attention(runtime))


def remark(runtime: Runtime) -> str:
    if not runtime.gpus:
        return "on the CPU"
    if flash_attention(runtime) is False:
        return "without flash attention"
    if kernel_gap(runtime):
        return "GPU kernel not confirmed"
    return "converted to f16 at each step" if is_converted(runtime) else "flash attention"


def odd_head(runtime: Runtime) -> tuple[str, int] | None:
    """A quantized type, and a head size that its blocks do not divide."""
    for each in runtime.model.attentions:
        for kind, size in ((runtime.k, each.head_dim), (runtime.v, each.latent_rank or each.v_head_dim)):
            if is_quantized(kind) and size % BLOCK:
                return kind, size
    return None


def kernel_gap(runtime: Runtime) -> Gap | None:
    if not runtime.gpus:
        return None
    model, k = runtime.model, runtime.k
    v = k if model.is_mla and runtime.release in history.MLA_STORES_ONLY_KEYS else runtime.v
    type_gap, head_gap = _GAPS[runtime.accelerator]
    gaps = [type_gap(runtime, k, v), *(head_gap(runtime, each) for each in model.attentions)]
    gap = max(filter(None, gaps), key=lambda gap: gap.is_certain, default=None)
    return Gap(f"{gap.subject} (Vulkan has it)", is_certain=False) if gap and _vulkan_may_do(runtime) else gap


def _vulkan_may_do(runtime: Runtime) -> bool:
    """An unknown build for a Radeon is as likely to be for Vulkan as for ROCm."""
    request = runtime.request
    if runtime.accelerator != Accelerator.ROCM or request.engine.accelerator:
        return False
    engine = replace(request.engine, accelerator=Accelerator.VULKAN)
    return not kernel_gap(replace(runtime, request=replace(request, engine=engine)))


def cannot_store(runtime: Runtime) -> bool:
    """Only the CPU and CUDA's code can write FP8."""
    lacks_fp8 = runtime.accelerator not in (Accelerator.CPU, *_CUDA_CODE)
    return lacks_fp8 and runtime.cache_on_gpu and "fp8_e4m3" in (runtime.k, runtime.v)


def is_converted(runtime: Runtime) -> bool:
    """It stays on the GPU, but decoding has to convert it to f16."""
    if runtime.accelerator not in _CUDA_CODE or _cuda_pairs(runtime) != "any" or runtime.model.is_mla:
        return False
    pair, native = ggml_name(f"{runtime.k}-{runtime.v}").replace("f32", "f16"), runtime.build.native_pairs
    return native is not None and pair != "f16-f16" and pair not in native


def _cuda_pairs(runtime: Runtime) -> str | None:
    """From the library's bytes, else as in a default build. None is unknown."""
    earlier = "equal" if runtime.release in history.ONLY_EQUAL_PAIRS else None
    return runtime.build.cuda_pairs or ("any" if runtime.release in history.ANY_PAIR else earlier)


def _pair(k: str, v: str) -> str:
    return f"a cache of {k}" if k == v else f"K {k} with V {v}"


def _cuda_type_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
    pairs = _cuda_pairs(runtime)
    if "iq4_nl" in (k, v):
        return Gap("a cache of iq4_nl")
    if pairs == "any":
        return None
    needs_all_quants = k != v or (is_quantized(k) and k not in _ALWAYS_COMPILED)
    if needs_all_quants and pairs != "all-quants":
        return Gap(_pair(k, v), is_certain=pairs is not None)
    if {k, v} & {"bf16", "f32"} and runtime.release not in history.BF16_AND_F32_KERNELS:
        return Gap(_pair(k, v), is_certain="bf16" in (k, v) and runtime.release in history.LACKS_BF16_KERNEL)
    return None


def _heads(attention: Attention) -> tuple[tuple[int, int], str]:
    """The K and V head sizes, and how to speak of them."""
    sizes = (attention.head_dim, attention.latent_rank or attention.v_head_dim)
    return sizes, f"heads of size {sizes[0]}" + (f"/{sizes[1]}" if sizes[0] != sizes[1] else "")


def _cuda_head_gap(runtime: Runtime, attention: Attention) -> Gap | None:
    sizes, subject = _heads(attention)
    if sizes in _GROUPED_HEADS:
        ratio = attention.heads // attention.kv_heads
        if ratio < 2 or ratio % _GROUPED_HEADS[sizes]:
            return Gap(f"{subject} with {ratio} query heads for each K/V head")
        is_old = sizes == (576, 512) and ratio % 16 == 0 and not is_quantized(runtime.k)
        return (
            None
            if is_old or runtime.release in history.GROUPED_HEAD_KERNELS
            else Gap(subject, is_certain=False)
        )
    if sizes[0] != sizes[1] or sizes[0] not in _EQUAL_HEADS:
        return Gap(subject)
    if (
        is_quantized(runtime.k)
        and sizes[0] != 128
        and runtime.release not in history.QUANTIZED_TAKES_ANY_HEAD
    ):
        is_certain = runtime.release in history.QUANTIZED_NEEDS_HEADS_OF_128
        return Gap(f"a quantized cache with {subject}", is_certain)
    return None


def _metal_type_gap(_runtime: Runtime, k: str, v: str) -> Gap | None:
    return Gap(_pair(k, v)) if k != v or k in ("iq4_nl", "fp8_e4m3") else None


def _metal_head_gap(runtime: Runtime, attention: Attention) -> Gap | None:
    sizes, subject = _heads(attention)
    if sizes in _LATER_METAL_HEADS:
        return None if runtime.release in history.OTHER_GPUS_EXAMINED else Gap(subject, is_certain=False)
    return None if sizes in _METAL_HEADS else Gap(subject)


def _vulkan_type_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
    kinds, release, subject = {k, v}, runtime.release, _pair(k, v)
    if "fp8_e4m3" in kinds or ("bf16" in kinds and k != v):
        return Gap(subject)
    if (
        kinds <= {"f16", "f32"}
        or (k == v and k in _ALWAYS_COMPILED)
        or release in history.OTHER_GPUS_EXAMINED
    ):
        return None
    if kinds & {"bf16", "iq4_nl"}:
        is_lacking = release in history.VULKAN_LACKS_TWO_TYPES
    elif release in history.VULKAN_MIXES_TYPES:
        return None
    else:
        is_lacking = release in history.VULKAN_FEW_PAIRS
    # With NVIDIA's cooperative matrices, Vulkan had more kernels than on the device that was run.
    has_more = k == v and any(gpu.vendor == NVIDIA.name for gpu in runtime.gpus)
    return Gap(subject, is_certain=is_lacking and not has_more)


def _vulkan_head_gap(_runtime: Runtime, attention: Attention) -> Gap | None:
    sizes, subject = _heads(attention)
    return Gap(subject) if any(size % 8 for size in sizes) else None


def _sycl_type_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
    """Other pairs pass its check, but may have no kernel behind it."""
    if k in ("iq4_nl", "fp8_e4m3"):
        return Gap(_pair(k, v))
    is_known = k == v == "f16" or (
        {k, v} <= {*_ALWAYS_COMPILED} and runtime.release in history.OTHER_GPUS_EXAMINED
    )
    return None if is_known else Gap(_pair(k, v), is_certain=False)


def _sycl_head_gap(_runtime: Runtime, attention: Attention) -> Gap | None:
    sizes, subject = _heads(attention)
    return None if sizes in _SYCL_HEADS else Gap(subject)


_GAPS = {
    **dict.fromkeys(_CUDA_CODE, (_cuda_type_gap, _cuda_head_gap)),
    Accelerator.METAL: (_metal_type_gap, _metal_head_gap),
    Accelerator.VULKAN: (_vulkan_type_gap, _vulkan_head_gap),
    Accelerator.SYCL: (_sycl_type_gap, _sycl_head_gap),
}
