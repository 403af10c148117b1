"""Which caches a GPU build has a flash-attention kernel for (ggml-cuda/fattn.cu)."""

from typing import NamedTuple

from kvserve.backends.llamacpp.cache import is_quantized
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.releases import release
from kvserve.model.description import Attention

_EQUAL_HEADS = (40, 64, 72, 80, 96, 112, 128, 256)
# K and V head size -> what the ratio of query heads to K/V heads must be a multiple of.
_GROUPED_HEADS = {(192, 128): 8, (320, 256): 32, (512, 512): 1, (576, 512): 1}
_ALWAYS_COMPILED = ("f16", "q8_0", "q4_0")
_USUAL_NATIVE_PAIRS = [f"{kind}-{kind}" for kind in (*_ALWAYS_COMPILED, "bf16", "f8_e4m3")]


class Gap(NamedTuple):
    """A cache that has no kernel, or may have none."""

    subject: str
    is_certain: bool = True


def cuda_pairs(runtime: Runtime) -> object:
    """any, all-quants or equal: from the library's bytes, else as in a default build. None is unknown."""
    by_release = "any" if runtime.since("0.5.0") else None if runtime.since("0.4.0") else "equal"
    return runtime.request.engine.traits.get("cuda_pairs", by_release)


def kernel_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
    if not runtime.gpus:
        return None
    model = runtime.request.model
    v = k if model.is_mla and runtime.since("b7880") else v
    if runtime.accelerator != "cuda":
        is_usual = k == v and k in _ALWAYS_COMPILED
        return None if is_usual else Gap(_pair(k, v), is_certain=False)
    gaps = [_type_gap(runtime, k, v), *(_head_gap(runtime, each, k, v) for each in model.attentions)]
    return max(filter(None, gaps), key=lambda gap: gap.is_certain, default=None)


def is_converted(runtime: Runtime, k: str, v: str) -> bool:
    """It stays on the GPU, but decoding has to convert it to f16."""
    if runtime.accelerator != "cuda" or cuda_pairs(runtime) != "any" or runtime.request.model.is_mla:
        return False
    native = runtime.request.engine.traits.get("native_pairs", _USUAL_NATIVE_PAIRS)
    pair = f"{k}-{v}".replace("fp8", "f8").replace("f32", "f16")
    return isinstance(native, list) and pair != "f16-f16" and pair not in native


def _pair(k: str, v: str) -> str:
    return f"a cache of {k}" if k == v else f"K {k} with V {v}"


def _type_gap(runtime: Runtime, k: str, v: str) -> Gap | None:
    pairs = cuda_pairs(runtime)
    if "iq4_nl" in (k, v):
        return Gap("a cache of iq4_nl")
    if pairs == "any":
        return None
    needs_all_quants = k != v or (is_quantized(k) and k not in _ALWAYS_COMPILED)
    if needs_all_quants and pairs != "all-quants":
        return Gap(_pair(k, v), is_certain=pairs is not None)
    if {k, v} & {"bf16", "f32"} and not runtime.since("b9222"):
        return Gap(_pair(k, v), is_certain="bf16" in (k, v) and runtime.release <= release("b7700"))
    return None


def _head_gap(runtime: Runtime, attention: Attention, k: str, v: str) -> Gap | None:
    sizes = (attention.head_dim, attention.latent_rank or attention.v_head_dim)
    subject = f"heads of size {sizes[0]}" + (f"/{sizes[1]}" if sizes[0] != sizes[1] else "")
    if sizes in _GROUPED_HEADS:
        ratio = attention.heads // attention.kv_heads
        if ratio < 2 or ratio % _GROUPED_HEADS[sizes]:
            return Gap(f"{subject} with {ratio} query heads for each K/V head")
        is_old = sizes == (576, 512) and ratio % 16 == 0 and not is_quantized(k)
        return None if is_old or runtime.since("b9222") else Gap(subject, is_certain=False)
    if sizes[0] != sizes[1] or sizes[0] not in _EQUAL_HEADS:
        return Gap(subject)
    # The first kernels for quantized caches took heads of 128 only (supports_op in August 2025).
    if is_quantized(k) and sizes[0] != 128 and not runtime.since("b7700"):
        return Gap(f"a quantized cache with {subject}", is_certain=runtime.release <= release("b6191"))
    return None
