"""Which attention backend runs which cache type, on which GPU, for which model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history, rules
from kvserve.backends.sglang.answer import sizes_for
from kvserve.backends.sglang.kernels import (
    BACKENDS,
    FP4,
    FP8,
    PLAIN,
    Wish,
    choose_kernels,
    has_gated_delta,
    is_on_amd,
    major,
)
from kvserve.backends.sglang.resolve import dropping, model_type, plain_type, wish_of
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.releases import ALL_RELEASES, Change, Releases
from kvserve.hardware.amd import AMD
from kvserve.hardware.machine import Gpu
from kvserve.hardware.vendors import vendor_of
from kvserve.model.description import Model
from kvserve.model.quirks import Quirk

BACKEND_KEY = "backends.sglang.attention_backend"


class Use(NamedTuple):
    """One backend's part of the work, on one GPU or on the CPU."""

    request: Request
    gpu: Gpu | None
    kind: str
    phase: str
    backend: str | None
    is_split: bool
    is_deterministic: bool

    @property
    def model(self) -> Model:
        return self.request.model

    @property
    def widest_head(self) -> int:
        return max((each.head_dim for each in self.model.attentions if not each.is_mla), default=0)

    @property
    def is_engines_choice(self) -> bool:
        said = sizes_for(self.request, self.kind)
        return said is not None and not any(said.named) and self.backend in said.backends

    def on(self, *majors: int) -> bool:
        return bool(self.gpu and self.gpu.capability and self.gpu.capability[0] in majors)

    def off(self, *majors: int) -> bool:
        """It is known to be none of these generations."""
        return self.gpu is None or (self.gpu.capability is not None and not self.on(*majors))

    def below(self, *capability: int) -> bool:
        return bool(self.gpu and self.gpu.capability and self.gpu.capability < capability)

    def on_amd(self, but: tuple[str, ...] = ()) -> bool:
        """With `but`: it is not known to be one of these architectures."""
        return self.gpu is not None and vendor_of(self.gpu) is AMD and self.gpu.arch not in but

    def other_than(self, *backends: str) -> bool:
        """On the CPU and on AMD GPUs, the lists of backends are others."""
        return self.below(99, 0) and self.backend not in (None, *backends)


class Limit(NamedTuple):
    rule: Rule
    message: str
    holds: Callable[[Use], bool] = lambda _: True
    backends: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    """Empty is any."""
    releases: Releases = ALL_RELEASES


_checked = partial(Change, evidence="the checks in arg_groups/ and layers/attention/attention_registry.py")
_MLA_ONLY = ("trtllm_mla", "cutedsl_mla", "tokenspeed_mla", "flashmla", "cutlass_mla")
_CUDA_ONLY = ("fa3", "fa4", "flashinfer", "trtllm_mha", "hpc_ops", *_MLA_ONLY)
_WELL_KNOWN = (*_CUDA_ONLY, "triton", PLAIN, "dsa", "nsa")
_PLAIN_FP4 = ("fp4_mx_block16", "fp4_e2m1")
_BLACKWELL = (10, 11, 12)
_INSTINCT = ("gfx942", "gfx950")
_AMD_WITH_FP8 = (*_INSTINCT, "gfx1200", "gfx1201")

_NOT_ON_GPU = "The {backend} attention backend does not run on {gpu}."
_NOT_THIS_TYPE = "The {backend} attention backend cannot read a cache of {kind}."
_NO_KERNEL = "{backend} may have no kernel for {gpu}."
_GEMMA4 = "{backend} cannot run Gemma 4."
_GATED_DELTA = "On {gpu}, {backend} cannot run a model with gated-delta layers."


def _is_absent(use: Use) -> bool:
    if use.backend is None or (use.backend not in BACKENDS and use.request.release > history.NEWEST):
        return False
    return use.backend not in BACKENDS or use.request.release not in BACKENDS[use.backend]


def _misses_plain_fp4(use: Use) -> bool:
    if use.is_split or not use.model.layers:
        return False
    if not use.model.is_mla:
        return use.other_than("triton", PLAIN, "flex_attention", "trtllm_mha")
    older = ("flashmla",) if use.kind == "fp4_e2m1" else ()
    return use.other_than("flashinfer", "trtllm_mla", "cutlass_mla", *older)


def _misses_nvfp4(use: Use) -> bool:
    if use.phase == "decode":
        return use.other_than("trtllm_mha")
    is_native = use.on(10) and use.request.release in history.NATIVE_NVFP4
    return use.other_than("flashinfer", *(("trtllm_mha",) if is_native else ()))


# fmt: off
LIMITS = (
    Limit(rules.GPU_TOO_OLD, "SGLang does not run on {gpu}.", lambda u: u.below(7, 5)),
    Limit(rules.BACKEND_ABSENT, "SGLang {release} has no attention backend {backend}.", _is_absent),

    Limit(rules.TYPE_GPU, "A cache of {kind} needs an Ascend NPU.", kinds=("int8",)),
    Limit(rules.TYPE_GPU, "A cache of {kind} needs an NVIDIA GPU.", lambda u: not u.below(99, 0), kinds=FP4),
    Limit(rules.TYPE_GPU, "A cache of {kind} needs Blackwell, which {gpu} is not.",
          lambda u: u.off(10, 12), kinds=("nvfp4",)),
    Limit(rules.TYPE_GPU, "A cache of {kind} needs Blackwell, which {gpu} is not.",
          lambda u: u.off(*_BLACKWELL) and bool(u.model.layers or not u.on(9)), kinds=("mxfp8",)),
    Limit(rules.TYPE_GPU, "A cache of {kind} needs an NVIDIA GPU.", Use.on_amd, kinds=("mxfp8",)),
    Limit(rules.TYPE_MODEL, "A cache of {kind} is only for Qwen4-Exp.",
          lambda u: bool(u.model.layers), kinds=("fp4_e4m3_block16",)),
    Limit(rules.TYPE_MODEL, "Sparse MLA cannot use a cache of {kind}.",
          lambda u: u.model.is_sparse, kinds=("fp8_e5m2", "mxfp8", *FP4)),
    Limit(rules.TYPE_MODEL, "A compressed cache is FP8, and cannot be {kind}.",
          lambda u: u.model.is_compressed, kinds=("bf16", "f16")),
    Limit(rules.TYPE_MODEL, "MLA cannot use a cache of {kind}.", lambda u: u.model.is_mla, kinds=("nvfp4",)),

    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.gpu is None or u.on_amd(), _CUDA_ONLY),
    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.below(99, 0), ("aiter", "wave", "ascend", "mlu")),
    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.off(8, 9), ("fa3",)),
    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.off(*_BLACKWELL), ("trtllm_mla", "tokenspeed_mla")),
    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.off(10), ("cutedsl_mla",)),
    Limit(rules.BACKEND_GPU, _NOT_ON_GPU, lambda u: u.off(9, 10, 12), ("trtllm_mha",)),
    Limit(rules.BACKEND_GPU, "In SGLang {release}, {backend} needs compute capability 10, and has {gpu}.",
          lambda u: u.off(10), ("trtllm_mha",), releases=_checked(before="0.5.10")),
    Limit(rules.BACKEND_GPU, "In SGLang {release}, {backend} prefills only on 10.x, and has {gpu}.",
          lambda u: u.off(10) and u.phase == "prefill", ("trtllm_mha",), releases=_checked(before="0.5.19")),

    Limit(rules.BACKEND_MODEL, "{backend} cannot run MLA on {gpu}.",
          lambda u: u.on(8) and u.model.is_mla, ("fa3",)),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run heads above 256 on {gpu}.",
          lambda u: u.on(8) and u.widest_head > 256, ("fa3",)),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run MLA.",
          lambda u: u.model.is_mla, ("trtllm_mha", "hpc_ops")),
    Limit(rules.BACKEND_MODEL, "{backend} runs only MLA.", lambda u: bool(u.widest_head), _MLA_ONLY),
    Limit(rules.BACKEND_MODEL, "{backend} runs only sparse MLA.",
          lambda u: bool(u.model.layers) and not u.model.is_sparse, ("dsa", "nsa")),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run attention sinks.",
          lambda u: u.model.has_sinks, ("flashinfer", PLAIN, "flex_attention", "hpc_ops")),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run Llama 4.",
          lambda u: u.model.has(Quirk.SGLANG_NEEDS_CHUNK_KERNEL) and not u.is_split
          and u.other_than("fa3", "triton", "trtllm_mha")),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run OLMo.",
          lambda u: u.model.has(Quirk.SGLANG_NO_FLASHINFER) and not u.is_split, ("flashinfer",)),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run Nemotron-H in SGLang {release}.",
          lambda u: u.model.has(Quirk.SGLANG_TRITON_CAME_LATE), ("triton",),
          releases=history.NEMOTRON_NO_TRITON),
    Limit(rules.BACKEND_MODEL, _GEMMA4, lambda u: u.model.has(Quirk.TWO_HEAD_SIZES),
          ("flashinfer", PLAIN, "flex_attention", "hpc_ops"), releases=_checked("0.5.13")),
    Limit(rules.BACKEND_MODEL, _GEMMA4, lambda u: u.model.has(Quirk.TWO_HEAD_SIZES),
          ("fa3",), releases=_checked("0.5.13", "1.0.0")),
    Limit(rules.BACKEND_MODEL, _GEMMA4, lambda u: u.model.has(Quirk.TWO_HEAD_SIZES),
          ("fa4",), releases=_checked("0.5.13", "0.5.22")),
    Limit(rules.BACKEND_MODEL, _GATED_DELTA, lambda u: u.on(*_BLACKWELL) and has_gated_delta(u.model),
          (PLAIN, "flex_attention", "hpc_ops")),
    Limit(rules.BACKEND_MODEL, _GATED_DELTA, lambda u: u.on(*_BLACKWELL) and has_gated_delta(u.model),
          ("flashinfer", "fa4"), releases=_checked(before="0.5.10")),
    Limit(rules.BACKEND_MODEL, _GATED_DELTA, lambda u: u.on(10, 11) and has_gated_delta(u.model),
          ("flashinfer",), releases=_checked("0.5.16", "0.5.21")),
    Limit(rules.BACKEND_MODEL, _GATED_DELTA, lambda u: u.on(12) and has_gated_delta(u.model),
          ("fa4",), releases=_checked("0.5.16")),
    Limit(rules.BACKEND_MODEL, _GEMMA4, lambda u: u.model.has(Quirk.TWO_HEAD_SIZES),
          ("wave",), releases=_checked("0.5.13")),
    Limit(rules.BACKEND_MODEL, "{backend} cannot run this model with deterministic inference.",
          lambda u: u.is_deterministic
          and u.other_than("fa3", "fa4", "triton", *(() if u.model.is_mla else ("flashinfer",)))),
    Limit(rules.BACKEND_MODEL, "On {gpu}, {backend} cannot run MLA with deterministic inference.",
          lambda u: u.is_deterministic and u.model.is_mla and u.off(10, 11), ("fa4",)),

    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, _misses_nvfp4, kinds=("nvfp4",)),
    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, _misses_plain_fp4, kinds=_PLAIN_FP4),
    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, lambda u: u.phase == "decode", ("fa3", "fa4"), _PLAIN_FP4),
    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, lambda u: u.phase == "decode",
          ("trtllm_mla", "cutedsl_mla"), ("fp8_e5m2", "mxfp8", "fp4_mx_block16")),
    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, lambda u: u.kind != "fp8_e4m3", ("tokenspeed_mla",)),
    Limit(rules.BACKEND_TYPE, _NOT_THIS_TYPE, lambda u: u.model.is_sparse, ("trtllm_mla",), ("bf16",)),
    Limit(rules.BACKEND_TYPE, "On {gpu}, {backend} cannot prefill from a cache of {kind}.",
          lambda u: u.on(12) and u.phase == "prefill", ("trtllm_mha",), ("fp8_e4m3",)),
    Limit(rules.BACKEND_TYPE, "On {gpu}, {backend} reads {kind} only with heads of 256 or 512.",
          lambda u: u.on(9) and u.widest_head not in (0, 256, 512), ("fa4",), ("fp8_e4m3",),
          _checked("1.0.0")),
    Limit(rules.TRITON_E4M3, "The triton attention backend cannot compile {kind} for {gpu}.",
          lambda u: u.below(8, 9), ("triton",), ("fp8_e4m3",)),

    Limit(rules.TURING, "SGLang's packages may have no kernels for {gpu}.", lambda u: u.below(8, 0)),
    Limit(rules.KERNEL_UNKNOWN, _NO_KERNEL, lambda u: u.off(9, 10), ("fa4", "dsa", "nsa")),
    Limit(rules.KERNEL_UNKNOWN, _NO_KERNEL, lambda u: u.on_amd(but=_INSTINCT), ("aiter", "dsa", "nsa")),
    Limit(rules.KERNEL_UNKNOWN, "kvserve has no rules for {backend}.",
          lambda u: u.on_amd() and u.backend not in (None, "aiter", *_WELL_KNOWN)),
    Limit(rules.KERNEL_UNKNOWN, "{gpu} has no hardware for {kind}.",
          lambda u: u.on_amd(but=_AMD_WITH_FP8) and u.backend != PLAIN, kinds=FP8),
    Limit(rules.KERNEL_UNKNOWN, _NO_KERNEL, lambda u: u.off(9), ("flashmla",)),
    Limit(rules.KERNEL_UNKNOWN, _NO_KERNEL, lambda u: u.off(10), ("cutlass_mla",)),
    Limit(rules.KERNEL_UNKNOWN, "kvserve has no rules for {backend}.",
          lambda u: u.other_than(*_WELL_KNOWN) and not u.model.is_compressed and not u.is_engines_choice),
    Limit(rules.KERNEL_UNKNOWN, "{backend} may not run MLA.", lambda u: u.model.is_mla, (PLAIN,)),
    Limit(rules.KERNEL_UNKNOWN, "{backend} may not run sparse MLA.",
          lambda u: u.model.is_sparse and u.other_than("dsa", "nsa", "dsv4")),
    Limit(rules.KERNEL_UNKNOWN, "{backend} may have no kernel for this head size.",
          lambda u: u.widest_head % 64 != 0, ("flashinfer", "trtllm_mha")),
    Limit(rules.KERNEL_UNKNOWN, "{backend} casts the queries to FP8, for which {gpu} has no hardware.",
          lambda u: u.on(8), ("fa3",), FP8),
    Limit(rules.KERNEL_UNKNOWN, "With {kind}, {backend} may answer in bf16, and this model is f16.",
          lambda u: model_type(u.request) == "f16", ("fa3",), FP8),
    Limit(rules.KERNEL_UNKNOWN, "SGLang has no word for an f16 cache, and bf16 may not suit this f16 model.",
          lambda u: model_type(u.request) == "f16" and not u.model.is_sparse, kinds=("bf16",)),
    Limit(rules.KERNEL_UNKNOWN, "{backend} may have no kernel for {kind}.",
          backends=("fa3", "fa4", "trtllm_mha", "flashmla"), kinds=("fp8_e5m2",)),
    Limit(rules.KERNEL_UNKNOWN, "{backend} may have no kernel for {kind}.",
          lambda u: u.other_than("fa4"), kinds=("mxfp8",)),
    Limit(rules.KERNEL_UNKNOWN, "SGLang's CPU engine refuses {kind}; its plain PyTorch path ran it.",
          lambda u: u.gpu is None, kinds=("fp8_e5m2",), releases=_checked("0.5.20")),
    Limit(rules.FA3_FP8_QUALITY, "{backend} with an unscaled {kind} cache gave nonsense on some models.",
          lambda u: not u.model.checkpoint_kv and u.request.options.kv_cache.scales == "checkpoint",
          ("fa3",), ("fp8_e4m3",)),
    Limit(rules.SPARSE_FP8_QUALITY, "A cache of {kind} cost a sparse-MLA model much accuracy in one report.",
          lambda u: u.model.is_sparse and not u.model.is_compressed, kinds=("fp8_e4m3",)),
)
# fmt: on

Limits = tuple[Limit, ...]
_ERRORS = tuple(limit for limit in LIMITS if limit.rule.severity is Severity.ERROR)
_DOUBTS = tuple(limit for limit in LIMITS if limit not in _ERRORS)
_BACKEND_FLAGS = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
_FALLBACKS = (None, "flashinfer", "triton")


def _met(limits: Limits, request: Request, kind: str, wish: Wish) -> Iterator[Finding]:
    kernels = choose_kernels(request, kind, wish)
    gpus = {(gpu.capability, gpu.arch): gpu for gpu in reversed(request.gpus)}.values() or (None,)
    uses = [
        Use(request, gpu, kind, phase, backend, kernels.prefill != kernels.decode, wish.is_deterministic)
        for gpu in gpus
        for phase, backend in (("prefill", kernels.prefill), ("decode", kernels.decode))
    ]
    for limit in limits:
        if kind not in (limit.kinds or (kind,)):
            continue
        matching = (use for use in uses if use.backend in (limit.backends or (use.backend,)))
        if (use := next(filter(limit.holds, matching), None)) and request.release in limit.releases:
            words = {"backend": use.backend, "kind": kind, "gpu": _name(use.gpu), "release": request.release}
            yield limit.rule.found(limit.message.format(**words))


def _name(gpu: Gpu | None) -> str:
    if gpu is None:
        return "the CPU"
    return f"{gpu.name} ({gpu.capability_text})" if gpu.capability else gpu.name


def _runs(request: Request, kind: str, wish: Wish, limits: Limits = _ERRORS) -> bool:
    return not any(found.code != rules.TURING.code for found in _met(limits, request, kind, wish))


def refusal(request: Request, kind: str) -> Finding | None:
    """Its fix is another backend where one runs this type; else planning names another type."""
    wish = wish_of(request)
    found = next(_met(_ERRORS, request, kind, wish), None)
    if found is None:
        return None
    if found.code == rules.GPU_TOO_OLD.code:
        return replace(found, fix="Use llama.cpp, or a newer GPU.")
    if moved := _moved(found, request, kind, wish, _ERRORS):
        return moved
    plain = plain_type(request)
    if _runs(request, plain, wish) or not (moved := _moved(found, request, plain, wish, _ERRORS)):
        return found
    changes = {**(moved.set or {}), "kv_cache.precision": plain}
    changes |= dropping(request, *_BACKEND_FLAGS, "--kv-cache-dtype")
    return replace(moved, fix=f"{moved.fix} Use a cache of {plain} too.", set=changes)


def doubts(request: Request, kind: str) -> Iterator[Finding]:
    wish = wish_of(request)
    if not _runs(request, kind, wish):
        return
    for found in _met(_DOUBTS, request, kind, wish):
        if found.code == rules.TURING.code:
            yield replace(found, fix="If it fails, use vLLM or llama.cpp.")
        elif moved := _moved(found, request, kind, wish, LIMITS):
            yield moved
        elif kind != plain_type(request) and _runs(request, plain_type(request), wish, LIMITS):
            key = "kv_cache.precision"
            yield replace(found, field=key, fix="A 16-bit cache is safe.", set={key: "16bit"})
        else:
            yield replace(found, fix="Try it, or use another engine.")


def _moved(found: Finding, request: Request, kind: str, wish: Wish, limits: Limits) -> Finding | None:
    """The finding with another backend as its fix."""
    fallbacks = _FALLBACKS if major(request) or is_on_amd(request) else _FALLBACKS[:1]
    better = next((each for each in map(wish.only, fallbacks) if _runs(request, kind, each, limits)), None)
    if better is None:
        return None
    fix = f"Use the {better.main} backend." if better.main else "Leave the attention backend to SGLang."
    changes = {BACKEND_KEY: better.main, **dropping(request, *_BACKEND_FLAGS)}
    changes |= {"flash_attention": None} if request.options.flash_attention == "off" else {}
    return replace(found, field=BACKEND_KEY, fix=fix, set=changes)


def remark(request: Request, kind: str) -> str:
    backend = choose_kernels(request, kind, wish_of(request)).decode
    if backend is None or kind not in (*FP8, *FP4, "mxfp8"):
        return backend or ""
    is_native = backend not in ("flashinfer", "triton", "aiter", PLAIN) and kind not in _PLAIN_FP4
    return f"{'native' if is_native else 'storage only'}, {backend}"
