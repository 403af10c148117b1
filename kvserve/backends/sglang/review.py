"""SGLang's findings that are no refusal of a cache type."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.contract.table import explicit
from kvserve.backends.sglang import environment, limits, passed, rules
from kvserve.backends.sglang.attention import (
    PLAIN,
    Kernels,
    choose_kernels,
    has_gated_delta,
    major,
    saves_states,
    wish_of,
)
from kvserve.backends.sglang.cache_types import quantized_types
from kvserve.backends.sglang.memory import Sizing, local_workers, offload_gb, size_up
from kvserve.backends.sglang.pools import has_sliding_pool
from kvserve.backends.sglang.scheduler import asked_schedule
from kvserve.backends.shared.cuda_tools import review_missing, tools_of
from kvserve.core.findings import Finding, Severity
from kvserve.core.units import format_size, round_up

_BLOCK_SIZE, _OFFLOAD, _SCALES = "kv_cache.block_size", "kv_cache.offload", "kv_cache.scales"
_STATE_INTERVAL = 256
_LOAD_SCALES = "llama llama4 mistral ministral ministral3 phi3 internlm3 qwen2 qwen3 mimo glm4 opt apertus"
_BALANCE_CHECK = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"
_COUNTS = ("--context-length", "--max-total-tokens", "--chunked-prefill-size")
_SUCCESSORS = {
    "--disable-cuda-graph": ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    "--enable-dp-attention": (),
}
"""Removed flags that look like abbreviations of others."""


def review(decision: Decision) -> Iterator[Finding]:
    request, kind = decision.request, decision.settings.k
    kernels, sizing = choose_kernels(request, kind), size_up(request, decision.settings)
    yield from limits.doubts(request, kind)
    yield from _build(request)
    yield from _compiler(request, kernels)
    yield from _attention(request, kernels)
    yield from _pages(request, kernels)
    yield from _scales(request, kind)
    yield from _offload(decision)
    yield from _fraction(decision, sizing)
    yield from _pool(decision, sizing, kernels)
    yield from _server(request)
    yield from _passed_flags(request, kernels)
    yield from _variables(request)


def _build(request: Request) -> Iterator[Finding]:
    if not request.gpus and "SGLANG_USE_CPU_ENGINE" not in {*request.environment, *request.options.env}:
        yield rules.CPU_BUILD.found(
            "On a CPU, SGLang starts only in its CPU build, or with vLLM installed beside it.",
            field="backend",
            fix="Use llama.cpp, which is made for CPUs.",
        )


def _compiler(request: Request, kernels: Kernels) -> Iterator[Finding]:
    """SGLang compiles its rotary kernel for any model. FlashInfer is also its sampler, by default."""
    tools = tools_of(request)
    has_own_nvcc = tools.has_packaged_nvcc and request.release.at_least("1.0")
    if missing := tuple(tool for tool in tools.missing if tool != "nvcc" or not has_own_nvcc):
        yield from review_missing(missing, "SGLang")
    elif "flashinfer" in (
        kernels.main,
        kernels.decode,
        request.passed.value("--sampling-backend") or "flashinfer",
    ):
        fix = "Or install flashinfer-jit-cache beside SGLang."
        yield from review_missing(tools.missing_for_flashinfer, "FlashInfer", fix)


def _attention(request: Request, kernels: Kernels) -> Iterator[Finding]:
    options = request.options
    if kernels.replaced_fa3:
        yield rules.BACKEND_REPLACED.found(
            "fa3 cannot read fp8_e5m2, so SGLang takes the slower triton backend.",
            field="kv_cache.precision",
            fix="Use fp8_e4m3.",
            set={"kv_cache.precision": "fp8_e4m3"},
        )
    wanted, is_plain = options.flash_attention, kernels.main == PLAIN
    may_be_plain = is_plain or (not request.gpus and kernels.main is None)
    if (wanted == "off" and not is_plain) or (wanted == "on" and may_be_plain):
        cause = (
            f"the backend is {kernels.main}" if any(wish_of(request)) else "this model needs a fused kernel"
        )
        yield rules.FLASH_ATTENTION.found(
            f"flash_attention: {wanted} is not honoured: "
            f"{'only a CPU with AMX has a fused kernel' if may_be_plain and not is_plain else cause}.",
            field="flash_attention",
            fix="Leave it at auto.",
            set={"flash_attention": None},
        )
    if options.kv_cache.prefix_caching and not kernels.prefix_caching:
        yield rules.PREFIX_CACHE_OFF.found(
            f"SGLang turns prefix caching off here, with the {kernels.main} backend.",
            field="kv_cache.prefix_caching",
            fix="Use the triton backend, or accept it with prefix_caching: false.",
            set={"kv_cache.prefix_caching": False},
        )


def _pages(request: Request, kernels: Kernels) -> Iterator[Finding]:
    asked, page = explicit(request.options.kv_cache.block_size), kernels.page or 1
    chunk = asked_schedule(request).chunk
    if asked and asked != page:
        message = f"With this model on {kernels.main}, SGLang uses blocks of {page} in place of {asked}."
        yield rules.PAGE_OVERRIDDEN.found(
            message, field=_BLOCK_SIZE, fix=f"Ask for {page}.", set={_BLOCK_SIZE: page}
        )
    if asked and request.model.is_recurrent and kernels.prefix_caching:
        interval = passed.count(request, "--mamba-track-interval") or _STATE_INTERVAL
        # This check precedes the backend's override, but follows the model's own.
        is_reset = major(request) == 10 and has_gated_delta(request.model) and not wish_of(request).main
        if (interval if saves_states(request) else 1) % (page if is_reset else asked):
            message = f"Prefix caching of recurrent layers cannot use blocks of {asked}."
            fix = "Leave the block size to SGLang."
            yield rules.PAGE_REFUSED.found(message, field=_BLOCK_SIZE, fix=fix, set={_BLOCK_SIZE: None})
            return
    if not chunk or chunk % page == 0:
        return
    message = f"A prefill chunk of {chunk:,} tokens is not whole blocks of {page}."
    if asked == page and (request.options.chunked_prefill == "auto" or page > chunk):
        fix = "Use a power of two, or leave the block size to SGLang."
        yield rules.PAGE_REFUSED.found(message, field=_BLOCK_SIZE, fix=fix, set={_BLOCK_SIZE: None})
    else:
        whole, field = round_up(chunk, page), "chunked_prefill"
        yield rules.PAGE_REFUSED.found(message, field=field, fix=f"Use {whole:,}.", set={field: whole})


def _scales(request: Request, kind: str) -> Iterator[Finding]:
    model, scales = request.model, request.options.kv_cache.scales
    is_file = scales not in ("checkpoint", "calculate")
    if scales == "calculate" or (is_file and kind != "fp8_e4m3"):
        message = f"SGLang reads no scales for {kind}." if is_file else "SGLang cannot calculate scales."
        yield rules.IGNORED.found(message, field=_SCALES, fix="Remove the key.", set={_SCALES: None})
    elif is_file and model.layers and model.family not in (None, *_LOAD_SCALES.split()):
        message = f"SGLang cannot load a file of scales for {model.family}."
        fix = "Use a checkpoint that holds its scales."
        yield rules.SCALES_REFUSED.found(message, field=_SCALES, fix=fix, set={_SCALES: None})
    if kind == "fp8_e4m3" and not (is_file or model.checkpoint_kv or model.is_sparse):
        yield rules.SCALES_DEFAULT.found("No FP8 scales are declared, so they are 1.0.", field=_SCALES)


def _offload(decision: Decision) -> Iterator[Finding]:
    request, settings = decision.request, decision.settings
    asked, size = request.options.kv_cache.given_offload, offload_gb(request) * 10**9
    without = {_OFFLOAD: None, **passed.dropping(request, "--enable-hierarchical-cache", "--hicache-size")}
    if not asked and not request.passed.is_on("--enable-hierarchical-cache"):
        return
    if not settings.prefix_caching:
        message = "SGLang cannot offload prefixes with prefix caching off."
        yield rules.OFFLOAD_REFUSED.found(message, field=_OFFLOAD, fix="Remove the offload.", set=without)
    elif settings.k == "nvfp4" and major(request) == 10 and request.release.at_least("0.5.21"):
        message = "SGLang cannot offload an nvfp4 cache from this GPU."
        yield rules.OFFLOAD_REFUSED.found(message, field=_OFFLOAD, fix="Remove the offload.", set=without)
    elif not request.gpus:
        message = "On the CPU the cache is in host RAM already, so nothing is offloaded."
        yield rules.IGNORED.found(message, field=_OFFLOAD, fix="Remove the key.", set=without)
    elif size and size <= (pool := decision.memory.kv_bytes or 0):
        yield rules.OFFLOAD_SMALL.found(
            f"Each GPU offloads {format_size(size)}, which is less than its cache of {format_size(pool)}.",
            field=_OFFLOAD,
            fix="Offload more than the cache, set a smaller kv_cache.size, or remove the offload.",
            set=without,
            severity=None if request.release.at_least("0.5.15") else Severity.ERROR,
        )
    if size and size * local_workers(request) != asked and not request.passed.last("--hicache-size"):
        message = f"The offload is rounded up to {offload_gb(request)} GB for each GPU."
        yield rules.CONVERTED.found(message, field=_OFFLOAD)


def _fraction(decision: Decision, sizing: Sizing) -> Iterator[Finding]:
    request, memory, field = decision.request, decision.memory, "memory_fraction"
    share, is_passed = request.options.memory_fraction, request.passed.last("--mem-fraction-static")
    if share and memory.budget_bytes is None:
        message = f"The size of the memory is unknown, so {share} goes to SGLang unconverted."
        yield rules.FRACTION_UNCONVERTED.found(message, field=field, fix="Ask about a GPU of known size.")
    elif share and not is_passed:
        message = f"{share} for the whole server is {sizing.fraction} for SGLang's weights and cache."
        yield rules.CONVERTED.found(message, field=field)
    elif not is_passed and sizing.fraction and (memory.fits is False or memory.is_tight):
        message = f"SGLang gives weights and cache {sizing.fraction:.3f} of the free memory."
        yield rules.AUTOMATIC_FRACTION.found(message, field=field, fix="Set memory_fraction to give more.")
    if sizing.lacks_headroom:
        lower = round(min(0.9, (share or 1) - 0.05), 4)
        yield rules.NO_HEADROOM.found(
            f"At a static fraction of {sizing.fraction:.3f}, graphs and activations may find no room.",
            field=field,
            fix="Set a lower memory_fraction, or smaller prefill chunks.",
            set={field: lower} if lower > 0 else None,
        )
    free = [gpu.free_bytes for gpu in request.gpus if gpu.free_bytes]
    is_checked = _BALANCE_CHECK not in {*request.options.env, *request.environment}
    if request.options.parallel.tensor > 1 and is_checked and free and min(free) < 0.9 * max(free):
        yield rules.UNBALANCED.found(
            f"The GPUs have {format_size(min(free))} to {format_size(max(free))} free.",
            field="gpus",
            fix="Use GPUs with equal free memory, or turn SGLang's check off.",
            set={f"backends.sglang.env.{_BALANCE_CHECK}": "0"},
        )


def _pool(decision: Decision, sizing: Sizing, kernels: Kernels) -> Iterator[Finding]:
    request, cache, field = decision.request, decision.options.kv_cache, "kv_cache.size"
    if cache.size and sizing.cap:
        states = f" and {sizing.cap.slots:,} recurrent states" if sizing.cap.slots else ""
        yield rules.CONVERTED.found(f"The cache holds {sizing.cap.tokens:,} tokens{states}.", field=field)
    elif cache.size:
        message = "The size cannot be turned into tokens without the model's layers."
        yield rules.IGNORED.found(message, field=field, fix="Give model.shape.", set={field: "needed"})
    elif not (request.gpus or sizing.cap or decision.options.memory_fraction):
        message = "With no size, SGLang's cache takes most of the free RAM."
        yield rules.HOST_RAM_FILLED.found(message, field=field, fix="Set a size.", set={field: "needed"})
    if request.model.has_window and not cache.full_window and not has_sliding_pool(request, kernels):
        message = "SGLang stores this model's sliding layers at full length."
        yield rules.FULL_WINDOW.found(message, field="kv_cache.full_window")


def _server(request: Request) -> Iterator[Finding]:
    options, name = request.options, request.served_name
    if ":" in name:
        plain, field = name.replace(":", "-"), "model.served_name"
        message = f"SGLang refuses the served name {name}."
        yield rules.NAME_REFUSED.found(message, field=field, fix=f"Name it {plain}.", set={field: plain})
    is_nested = request.model.multimodal and "vision_config" not in request.model.config
    if options.model.rope_scaling and is_nested and request.release in rules.ROPE_REFUSED.releases:
        yield rules.ROPE_REFUSED.found(
            f"SGLang {request.release} cannot override the RoPE of a multimodal model.",
            field="model.rope_scaling",
            fix="Upgrade SGLang, or put the scaling in the model's config.json.",
            set={"model.rope_scaling": None},
        )
    if not options.server.api_key_env:
        return
    if request.release in rules.KEY_IN_LOG.releases:
        message = f"SGLang {request.release} prints the API key in its log."
        yield rules.KEY_IN_LOG.found(message, field="server.api_key_env", fix="Upgrade to 1.0.")
    if request.passed.last("--api-key"):
        yield rules.KEY_REPLACED.found(
            f"--api-key would replace the key in {options.server.api_key_env}.",
            field=passed.ARGS_KEY,
            fix="Drop the flag.",
            set=passed.dropping(request, "--api-key"),
        )


def _passed_flags(request: Request, kernels: Kernels) -> Iterator[Finding]:
    word = request.passed.value("--kv-cache-dtype")
    plain = ("auto", "bf16") if kernels.decode == "trtllm_mla" else ("auto", "bf16", "bfloat16")
    if word and word not in (*plain, *quantized_types(request)):
        yield rules.TYPE_SPELLING.found(
            f"SGLang {request.release} refuses --kv-cache-dtype {word} here.",
            field=passed.ARGS_KEY,
            fix="Set kv_cache.precision in place of the flag.",
            set={
                "kv_cache.precision": request.options.wanted_types[0],
                **passed.dropping(request, "--kv-cache-dtype"),
            },
        )
    for old in request.passed if request.release in rules.FLAG_REMOVED.releases else ():
        if (successors := _SUCCESSORS.get(old.words[0])) is not None:
            yield rules.FLAG_REMOVED.found(
                f"SGLang 1.0 removed {old.words[0]}.",
                field=passed.ARGS_KEY,
                fix=f"Use {' '.join(successors) or '--attn-dp-size in place of it and --dp-size'}.",
                set={passed.ARGS_KEY: [*request.passed.words_without(old), *successors]},
            )
    for name in _COUNTS if request.release in rules.COUNT_SUFFIX.releases else ():
        if (
            (given := request.passed.last(name))
            and given.value[-1:].isalpha()
            and (number := passed.count(request, name))
        ):
            yield rules.COUNT_SUFFIX.found(
                f"SGLang {request.release} cannot read {name} {given.value}.",
                field=passed.ARGS_KEY,
                fix=f"Write {number}.",
                set={passed.ARGS_KEY: [*request.passed.words_without(given), name, str(number)]},
            )
    if (flag := request.passed.last("--config")) and flag.words[0] != flag.name:
        fix = "Move its settings into the profile."
        yield rules.NOT_MODELLED.found(f"SGLang ignores {flag.words[0]}.", field=passed.ARGS_KEY, fix=fix)


def _variables(request: Request) -> Iterator[Finding]:
    if names := environment.cleared(request):
        yield rules.VARIABLE_CLEARED.found(f"SGLang is started without {', '.join(names)}.")
    for name in request.options.env:
        field = f"backends.sglang.env.{name}"
        if name in environment.removed(request):
            message = f"SGLang {request.release} stops when {name} is set."
            yield rules.VARIABLE_REMOVED.found(message, field=field, fix="Remove it.", set={field: None})
        elif name in environment.OVERRIDING:
            message = f"{name} changes what the check assumes."
            yield rules.NOT_MODELLED.found(message, field=field, fix="Remove it.", set={field: None})
