"""SGLang's cache types and attention backends, and the ones that it picks, in its own order of steps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.contract.table import explicit
from kvserve.backends.sglang import history
from kvserve.backends.sglang.answer import sizes_for
from kvserve.core.releases import ALL_RELEASES, Change, Releases
from kvserve.hardware.amd import AMD
from kvserve.hardware.vendors import vendor_of
from kvserve.model.description import Model
from kvserve.model.quirks import Quirk

PLAIN = "torch_native"
CLASSES = {
    "16bit": ("bf16", "f16"),
    "8bit": ("fp8_e4m3", "fp8_e5m2"),
    "4bit": ("nvfp4", "fp4_mx_block16", "fp4_e2m1"),
}
FP8 = CLASSES["8bit"]
FP4 = (*CLASSES["4bit"], "fp4_e4m3_block16")

_listed = partial(Change, evidence="the choices of the parser")
_QUANTIZED = {
    **dict.fromkeys(FP8, ALL_RELEASES),
    "fp4_e2m1": _listed(before="0.5.16"),
    **dict.fromkeys(("nvfp4", "fp4_mx_block16", "mxfp8"), _listed("0.5.16")),
    **dict.fromkeys(("int8", "fp4_e4m3_block16"), _listed("1.0.0")),
}
BACKENDS = {
    **dict.fromkeys(("triton", PLAIN, "flex_attention", "fa3", "fa4", "flashinfer"), ALL_RELEASES),
    **dict.fromkeys(("flashmla", "trtllm_mla", "trtllm_mha", "aiter", "wave"), ALL_RELEASES),
    **dict.fromkeys(("intel_amx", "intel_xpu", "ascend"), ALL_RELEASES),
    **dict.fromkeys(("cutlass_mla", "dual_chunk_flash_attn"), _listed(before="0.5.20")),
    **dict.fromkeys(("dsa", "cutedsl_mla"), _listed("0.5.13")),
    **dict.fromkeys(("minicpm_flashattn", "minicpm_flashinfer"), _listed("0.5.19")),
    **dict.fromkeys(("qsa", "llada2_cfg_flashinfer"), _listed("0.5.20")),
    **dict.fromkeys(("tokenspeed_mla", "compressed"), _listed("0.5.12", "1.0.0")),
    **dict.fromkeys(("unlimited_ocr_v2", "ernie55", "mlu"), _listed("1.0.0")),
    "nsa": _listed(before="1.0.0"),
    "dsv4": _listed("0.5.12"),
    "hpc_ops": _listed("0.5.17"),
}


class Wish(NamedTuple):
    """The backends that the command names, and what else bears on the choice."""

    main: str | None
    prefill: str | None
    decode: str | None
    is_deterministic: bool
    state_strategy: str
    saves_states: bool
    """Recurrent states are saved in slots of their own (`extra_buffer`), which allows pages."""
    speculates: bool = False
    falls_back_on: tuple[int, ...] = ()
    """The major compute capabilities whose own default does not serve this speculation."""

    @property
    def names_backend(self) -> bool:
        return bool(self.main or self.prefill or self.decode)

    def only(self, backend: str | None) -> "Wish":
        return self._replace(main=backend, prefill=None, decode=None)


class Kernels(NamedTuple):
    """None is a choice that kvserve cannot foresee."""

    main: str | None
    prefill: str | None
    decode: str | None
    page: int | None
    prefix_caching: bool
    replaced_fa3: bool


def has_gated_delta(model: Model) -> bool:
    return model.is_recurrent and any(one.state and one.state.kind == "gated-delta" for one in model.layers)


def quantized_types(request: Request) -> list[str]:
    return [kind for kind, releases in _QUANTIZED.items() if request.release in releases]


def _heads(model: Model, holds: Callable[[int, int], bool]) -> bool:
    return all(holds(each.head_dim, each.v_head_dim) for each in model.attentions)


def _trtllm_has_heads(model: Model) -> bool:
    return _heads(model, lambda key, value: key == value and key in (64, 128, 256, 512))


def _fa4_has_heads(model: Model) -> bool:
    return _heads(model, lambda *sizes: all(size <= 128 and size % 8 == 0 for size in sizes))


def _flashinfer_has_heads(model: Model) -> bool:
    return _heads(model, lambda key, value: key % 64 == 0 and value % (256 if value > 256 else 64) == 0)


class Default(NamedTuple):
    backend: str
    majors: tuple[int, ...] = ()
    """Major compute capabilities; none is every one."""
    model: Callable[[Model], bool] = lambda _: True
    releases: Releases = ALL_RELEASES


_picked = partial(Change, evidence="arg_groups/overrides.py and arg_groups/model_override_base.py")
_OWN_DEFAULT = (Quirk.SGLANG_NO_FLASHINFER, Quirk.TWO_HEAD_SIZES, Quirk.SGLANG_NEEDS_CHUNK_KERNEL)
_OWN_DEFAULT_ON_SM100 = (*_OWN_DEFAULT, Quirk.SGLANG_PREFERS_TRTLLM_MLA, Quirk.SGLANG_TRITON_CAME_LATE)
_DEFAULTS = (
    Default("dsa", (), lambda m: m.is_sparse, BACKENDS["dsa"]),
    Default("nsa", (), lambda m: m.is_sparse),
    Default("trtllm_mla", (10,), lambda m: m.is_mla and m.has(Quirk.SGLANG_PREFERS_TRTLLM_MLA)),
    Default("flashinfer", (10,), lambda m: m.is_mla),
    Default("triton", (10,), lambda m: m.has(Quirk.TWO_HEAD_SIZES), _picked(before="0.5.13")),
    Default("trtllm_mha", (10,), lambda m: m.has(Quirk.TWO_HEAD_SIZES)),
    Default("triton", (), lambda m: m.has(Quirk.TWO_HEAD_SIZES)),
    Default("fa3", (9,)),
    Default("flashinfer", (10,), lambda m: m.has(Quirk.SGLANG_TRITON_CAME_LATE), history.NEMOTRON_NO_TRITON),
    Default("fa4", (10,), lambda m: not _heads(m, int.__eq__), _picked("0.5.17")),
    Default("trtllm_mha", (10,), _trtllm_has_heads),
    Default("fa4", (10,), _fa4_has_heads, history.DEFAULT_FOLLOWS_HEAD_SIZE),
    Default("triton", (10,), releases=history.DEFAULT_FOLLOWS_HEAD_SIZE),
    Default("trtllm_mha", (10,)),
    Default("fa3", (8,), lambda m: m.has(Quirk.SGLANG_NO_FLASHINFER)),
    Default("fa3", (11, 12), lambda m: m.has(Quirk.SGLANG_NO_FLASHINFER), _picked(before="1.0.0")),
    Default("triton", (), lambda m: m.is_mla or m.has_sinks or m.has(*_OWN_DEFAULT)),
    Default("triton", (), lambda m: not _flashinfer_has_heads(m), history.DEFAULT_FOLLOWS_HEAD_SIZE),
    Default("flashinfer"),
)
"""The first row that matches wins."""

_PAGES = {
    "flashmla": (64,),
    "cutlass_mla": (128,),
    "hpc_ops": (64,),
    **dict.fromkeys(("trtllm_mla", "cutedsl_mla", "tokenspeed_mla"), (64, 32)),
    "trtllm_mha": (64, 32, 16),
}
"""The page sizes that a backend keeps; any other becomes the first."""


def is_on_amd(request: Request) -> bool:
    return bool(request.gpus) and vendor_of(request.gpus[0]) is AMD


def stored_type(request: Request, kind: str) -> str:
    return "fp8_e4m3" if kind == "fp8_e5m2" and is_on_amd(request) else kind


def major(request: Request) -> int | None:
    """SGLang chooses for its first GPU."""
    capability = request.gpus[0].capability if request.gpus else None
    return capability[0] if capability else None


def choose_kernels(request: Request, kind: str, wish: Wish) -> Kernels:
    model, radix = request.model, request.options.kv_cache.prefix_caching
    main, prefill, decode = wish.main, wish.prefill, wish.decode
    if (said := sizes_for(request, kind)) and said.named == (main, prefill, decode):
        return Kernels(*said.backends, said.page, said.prefix_caching, main == "fa3" != said.backends[0])
    page = explicit(request.options.kv_cache.block_size)
    if main is None and major(request) == 10 and has_gated_delta(model):
        main = "triton"
        if request.release in history.GATED_DELTA_TAKES_PAGES:
            takes_pages = wish.state_strategy.startswith("extra_buffer") or not radix
            main, page = ("trtllm_mha", 64) if takes_pages else ("triton", 1)
    if model.is_compressed:
        main, page = "dsv4", 256
    elif model.is_sparse and major(request):
        page = 64
    named = main or (_default(request, wish) if _has_own_default(request) else None)
    main = main or _default(request, wish)
    if kind == "nvfp4" and major(request):
        is_native = major(request) == 10 and request.release in history.NATIVE_NVFP4
        prefill = prefill or named or ("trtllm_mha" if is_native else "flashinfer")
        decode = decode or "trtllm_mha"
    if prefill and prefill == decode:
        main = prefill
    page = _page(request, page, main, prefill, decode)
    replaced_fa3 = main == "fa3" and kind == "fp8_e5m2"
    main = "triton" if replaced_fa3 else main
    radix &= not (wish.is_deterministic and main == "flashinfer")
    radix &= not (model.is_recurrent and main == "trtllm_mha" and not wish.saves_states)
    if model.is_recurrent and wish.speculates and not wish.saves_states:
        radix &= request.release not in history.STATES_AND_DRAFTS_LOSE_PREFIXES
    # On AMD a variable decides between 1 and 64 for sparse MLA, whatever is asked.
    page = (
        None if model.is_sparse and is_on_amd(request) else page or (1 if main or not request.gpus else None)
    )
    return Kernels(main, prefill or main, decode or main, page, radix, replaced_fa3)


def _has_own_default(request: Request) -> bool:
    """SGLang sets these models' backends first, and its later steps take them for the user's."""
    model, quirks = request.model, _OWN_DEFAULT_ON_SM100 if major(request) == 10 else _OWN_DEFAULT
    return model.is_sparse or model.has_sinks or model.has(*quirks)


def _default(request: Request, wish: Wish) -> str | None:
    model, generation = request.model, major(request)
    if model.layers and is_on_amd(request):
        return _default_on_amd(request, wish)
    if generation is None or not model.layers:
        return None
    is_general = generation in wish.falls_back_on and not (model.is_mla or _has_own_default(request))
    backend = next(
        row.backend
        for row in _DEFAULTS
        if (not row.majors or (generation in row.majors and not is_general))
        and request.release in row.releases
        and row.model(model)
    )
    if _has_own_default(request) or not wish.is_deterministic:
        return backend
    if generation not in (10, 12):
        return "fa3"
    return "triton" if model.is_mla or not _flashinfer_has_heads(model) else "flashinfer"


def _default_on_amd(request: Request, wish: Wish) -> str:
    model = request.model
    if model.is_sparse:
        return "dsa" if request.release in BACKENDS["dsa"] else "nsa"
    if model.has_sinks or model.has(Quirk.SGLANG_NEEDS_CHUNK_KERNEL):
        return "aiter"
    heads = {each.heads // request.options.parallel.tensor for each in model.attentions if each.is_mla}
    return "triton" if wish.is_deterministic or model.has(*_OWN_DEFAULT) or heads - {16, 128} else "aiter"


def _page(request: Request, page: int | None, *backends: str | None) -> int | None:
    main, prefill, decode = backends
    for backend, kept in _PAGES.items():
        if backend in (main, decode) or (backend == prefill and backend not in ("flashmla", "trtllm_mla")):
            has_128 = backend == "trtllm_mha" and request.release in history.TRTLLM_PAGES_OF_128
            page = page if page in kept or (has_128 and page == 128) else kept[0]
    if request.release in history.FA4_PAGES_IN_BOTH_PHASES:
        is_fa4 = "fa4" in backends and major(request) == 10
    else:
        is_fa4 = prefill == "fa4"
    return 128 if is_fa4 and not request.model.is_mla else page
