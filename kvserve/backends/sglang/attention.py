"""The attention backends and the page size that SGLang resolves to, in its own order of steps."""

from collections.abc import Callable
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.backends.contract.table import explicit
from kvserve.core.releases import ALL_RELEASES, Releases
from kvserve.model.description import Model

PLAIN = "torch_native"
DETERMINISTIC = "--enable-deterministic-inference"
PICKS_NVFP4_BACKENDS = "0.5.21"
SAVES_STATES_BY_DEFAULT = "0.5.14"

_DEEPSEEK_V3 = ("deepseek_v3", "kimi_k2")


class Wish(NamedTuple):
    """The backends that the command names."""

    main: str | None = None
    prefill: str | None = None
    decode: str | None = None


class Kernels(NamedTuple):
    """None is a choice that kvserve cannot foresee."""

    main: str | None
    prefill: str | None
    decode: str | None
    page: int | None
    prefix_caching: bool
    replaced_fa3: bool


def has_gated_delta(model: Model) -> bool:
    return model.is_recurrent and any(
        each.state and each.state.kind == "gated-delta" for each in model.layers
    )


def is_olmo(model: Model) -> bool:
    return model.family in ("olmo2", "olmo3")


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


_SINCE_1_0 = Releases(since="1.0.0")
_DEFAULTS = (
    Default("dsa", (), lambda m: m.is_sparse, Releases(since="0.5.13")),
    Default("nsa", (), lambda m: m.is_sparse),
    Default("trtllm_mla", (10,), lambda m: m.is_mla and m.family in _DEEPSEEK_V3),
    Default("flashinfer", (10,), lambda m: m.is_mla),
    Default("triton", (10,), lambda m: m.family == "gemma4", Releases(before="0.5.13")),
    Default("trtllm_mha", (10,), lambda m: m.family == "gemma4"),
    Default("triton", (), lambda m: m.family == "gemma4"),
    Default("fa3", (9,)),
    Default("flashinfer", (10,), lambda m: m.family == "nemotron_h", Releases(before="0.5.19")),
    Default("fa4", (10,), lambda m: not _heads(m, int.__eq__), Releases(since="0.5.17")),
    Default("trtllm_mha", (10,), _trtllm_has_heads),
    Default("fa4", (10,), _fa4_has_heads, _SINCE_1_0),
    Default("triton", (10,), releases=_SINCE_1_0),
    Default("trtllm_mha", (10,)),
    Default("fa3", (8,), is_olmo),
    Default("fa3", (11, 12), is_olmo, Releases(before="1.0.0")),
    Default("triton", (), lambda m: m.is_mla or m.has_sinks or is_olmo(m) or m.family == "llama4"),
    Default("triton", (), lambda m: not _flashinfer_has_heads(m), _SINCE_1_0),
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


def major(request: Request) -> int | None:
    """SGLang chooses for its first GPU."""
    capability = request.gpus[0].capability if request.gpus else None
    return capability[0] if capability else None


def wish_of(request: Request) -> Wish:
    options, model, passed = request.options, request.model, request.passed
    wish = Wish(
        passed.value("--attention-backend") or (options.attention_backend or "").lower() or None,
        passed.value("--prefill-attention-backend") or None,
        passed.value("--decode-attention-backend") or None,
    )
    if options.flash_attention != "off" or any(wish):
        return wish
    is_special = model.is_mla or model.has_sinks or model.is_recurrent or model.family in ("gemma4", "llama4")
    return wish if is_special else Wish(PLAIN)


def choose_kernels(request: Request, kind: str, wish: Wish | None = None) -> Kernels:
    wish = wish_of(request) if wish is None else wish
    model, radix = request.model, request.options.kv_cache.prefix_caching
    main, prefill, decode = wish
    page = explicit(request.options.kv_cache.block_size)
    if main is None and major(request) == 10 and has_gated_delta(model):
        main, page = _for_gated_delta(request, page)
    if model.is_sparse and major(request):
        page = 64
    named = main or (_default(request) if _has_own_default(request) else None)
    main = main or _default(request)
    if kind == "nvfp4" and major(request):
        is_native = major(request) == 10 and request.release.at_least(PICKS_NVFP4_BACKENDS)
        prefill = prefill or named or ("trtllm_mha" if is_native else "flashinfer")
        decode = decode or "trtllm_mha"
    if prefill and prefill == decode:
        main = prefill
    page = _page(request, page, main, prefill, decode)
    replaced_fa3 = main == "fa3" and kind == "fp8_e5m2"
    main = "triton" if replaced_fa3 else main
    if request.passed.is_on(DETERMINISTIC) and main == "flashinfer":
        radix = False
    if model.is_recurrent and main == "trtllm_mha" and not saves_states(request):
        radix = False
    is_foreseen = bool(main or page or not request.gpus)
    return Kernels(
        main, prefill or main, decode or main, (page or 1) if is_foreseen else None, radix, replaced_fa3
    )


def _state_strategy(request: Request) -> str:
    return request.passed.value("--mamba-radix-cache-strategy", "--mamba-scheduler-strategy") or "auto"


def saves_states(request: Request) -> bool:
    """Whether recurrent states are saved in slots of their own (`extra_buffer`), which allows pages."""
    strategy = _state_strategy(request)
    if strategy != "auto":
        return strategy != "no_buffer"
    is_paged = (explicit(request.options.kv_cache.block_size) or 1) > 1
    is_wanted = is_paged or not request.passed.is_on("--disable-overlap-schedule")
    return is_wanted and request.release.at_least(SAVES_STATES_BY_DEFAULT)


def _for_gated_delta(request: Request, page: int | None) -> tuple[str, int | None]:
    if not request.release.at_least("0.5.10"):
        return "triton", page
    is_saving = _state_strategy(request).startswith("extra_buffer")
    takes_pages = is_saving or not request.options.kv_cache.prefix_caching
    return ("trtllm_mha", 64) if takes_pages else ("triton", 1)


def _has_own_default(request: Request) -> bool:
    """SGLang sets these models' backends first, and its later steps take them for the user's."""
    model = request.model
    if model.is_sparse or model.has_sinks or is_olmo(model) or model.family in ("gemma4", "llama4"):
        return True
    return major(request) == 10 and model.family in (*_DEEPSEEK_V3, "nemotron_h")


def _default(request: Request) -> str | None:
    model, generation = request.model, major(request)
    if generation is None or not model.layers:
        return None
    backend = next(
        row.backend
        for row in _DEFAULTS
        if generation in (row.majors or (generation,))
        and request.release in row.releases
        and row.model(model)
    )
    if _has_own_default(request) or not request.passed.is_on(DETERMINISTIC):
        return backend
    if generation not in (10, 12):
        return "fa3"
    return "triton" if model.is_mla or not _flashinfer_has_heads(model) else "flashinfer"


def _page(
    request: Request, page: int | None, main: str | None, prefill: str | None, decode: str | None
) -> int | None:
    for backend, kept in _PAGES.items():
        if backend in (main, decode) or (backend == prefill and backend not in ("flashmla", "trtllm_mla")):
            also = (128,) if backend == "trtllm_mha" and request.release.at_least("0.5.17") else ()
            page = page if page in (*kept, *also) else kept[0]
    if request.release.at_least("0.5.15"):
        is_fa4 = "fa4" in (main, prefill, decode) and major(request) == 10
    else:
        is_fa4 = prefill == "fa4"
    return 128 if is_fa4 and not request.model.is_mla else page
