"""Whether flash attention is used, and which caches a GPU build has a kernel for (ggml-cuda/fattn.cu)."""

from typing import NamedTuple

from kvserve.backends.llamacpp import history
from kvserve.backends.llamacpp.layout import BLOCK, ggml_name, is_quantized
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.hardware.vendor import Accelerator
from kvserve.model.description import Attention
from kvserve.model.quirks import Quirk

_EQUAL_HEADS = (40, 64, 72, 80, 96, 112, 128, 256)
# K and V head size -> what the ratio of query heads to K/V heads must be a multiple of.
_GROUPED_HEADS = {(192, 128): 8, (320, 256): 32, (512, 512): 1, (576, 512): 1}
_ALWAYS_COMPILED = ("f16", "q8_0", "q4_0")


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
    is_sure = not runtime.gpus or (runtime.accelerator == Accelerator.CUDA and bool(model.layers) and not gap)
    return True if is_sure else None if runtime.chooses_attention else False


def keeps_mixed_pair(runtime: Runtime) -> bool:
    needs_equal = (
        runtime.accelerator == Accelerator.CUDA
        and not runtime.model.is_mla
        and _cuda_pairs(runtime) == "equal"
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
    if runtime.accelerator != Accelerator.CUDA:
        return None if k == v and k in _ALWAYS_COMPILED else Gap(_pair(k, v), is_certain=False)
    gaps = [_type_gap(runtime, k, v), *(_head_gap(runtime, each) for each in model.attentions)]
    return max(filter(None, gaps), key=lambda gap: gap.is_certain, default=None)


def is_converted(runtime: Runtime) -> bool:
    """It stays on the GPU, but decoding has to convert it to f16."""
    if runtime.accelerator != Accelerator.CUDA or _cuda_pairs(runtime) != "any" or runtime.model.is_mla:
        return False
    pair, native = ggml_name(f"{runtime.k}-{runtime.v}").replace("f32", "f16"), runtime.build.native_pairs
    return native is not None and pair != "f16-f16" and pair not in native


def _cuda_pairs(runtime: Runtime) -> str | None:
    """From the library's bytes, else as in a default build. None is unknown."""
    earlier = "equal" if runtime.release in history.ONLY_EQUAL_PAIRS else None
    return runtime.build.cuda_pairs or ("any" if runtime.release in history.ANY_PAIR else earlier)


def _pair(k: str, v: str) -> str:
    return f"a cache of {k}" if k == v else f"K {k} with V {v}"


def _type_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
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


def _head_gap(runtime: Runtime, attention: Attention) -> Gap | None:
    sizes = (attention.head_dim, attention.latent_rank or attention.v_head_dim)
    subject = f"heads of size {sizes[0]}" + (f"/{sizes[1]}" if sizes[0] != sizes[1] else "")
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
