"""The cache types that this GPU, model or other setting rules out, and those that are only in doubt."""

from collections.abc import Iterator
from dataclasses import replace

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import cache_types, history, kernels, overheads, prefixes, rocm, rules, selection
from kvserve.backends.vllm.build import build_of
from kvserve.backends.vllm.kernels import BLACKWELL, E4M3, FLASH, FLASHINFER, HOPPER, TRITON, TRITON_MLA, Case
from kvserve.backends.vllm.resolve import ARGS, dropping, unforcing
from kvserve.backends.vllm.selection import Pick
from kvserve.core.findings import Finding, Severity
from kvserve.core.names import NOMINAL_BITS

_FIELD = "kv_cache.precision"
_OLD_BLOCK_SIZES = (1, 8, 16, 32, 64, 128, 256)
_USUAL_LAYERS = ((kernels.DENSE, 128), (kernels.DENSE, 96), (kernels.MLA, 576), (kernels.SPARSE, 576))


def refusal(request: Request, kind: str) -> Finding | None:
    error = _error(request, kind)
    if error is None:
        # A type that the profile names gets the benefit of the doubt. One that stands in for it does not.
        is_wanted = kind in request.options.wanted_types or kind == cache_types.automatic_type(request)
        doubt = None if is_wanted or NOMINAL_BITS[kind] >= 16 else next(doubts(request, kind), None)
        return doubt and replace(doubt, severity=Severity.ERROR)
    return error if error.set else _with_cure(request, kind, error)


def _with_cure(request: Request, kind: str, error: Finding) -> Finding:
    """Giving up a block size or a forced backend is milder than giving up the cache type."""
    has_block, is_forced = bool(selection.given_block(request)), bool(selection.forced_backend(request))
    cures = (
        [(False, True)] * has_block + [(True, False)] * is_forced + [(True, True)] * (has_block and is_forced)
    )
    cure = next(
        (
            pair
            for pair in cures
            if not _error(selection.without(request, backend=pair[0], block=pair[1]), kind)
        ),
        None,
    )
    if cure is None and cures and _error(request, cache_types.model_dtype(request)):
        cure = cures[-1]
    if cure is None:
        return error
    unforces, unblocks = cure
    what = " and ".join(["the attention backend"] * unforces + ["the block size"] * unblocks)
    changes = {
        **(unforcing(request) if unforces else {}),
        **({"kv_cache.block_size": "auto"} if unblocks else {}),
    }
    field = "attention_backend" if unforces else "kv_cache.block_size"
    if not unforces:
        error = rules.BLOCK_REFUSED.found(error.message)
    return replace(error, field=field, fix=f"Let vLLM choose {what}.", set=changes)


def _error(request: Request, kind: str) -> Finding | None:
    checks = (_name_errors, _block_errors, _checkpoint_errors, _gpu_errors if request.gpus else _cpu_errors)
    return next((error for check in checks for error in check(request, kind)), None)


def _name_errors(request: Request, kind: str) -> Iterator[Finding]:
    name, engine = cache_types.spelling(request, kind), f"vLLM {request.release}"
    is_old_gpu = any(gpu < 80 for gpu in cache_types.capabilities(request))
    if (
        is_old_gpu
        and cache_types.passed_dtype(request) == "bf16"
        and (flag := cache_types.dtype_flag(request))
    ):
        message = f"{request.gpus[0].name} cannot compute in bfloat16."
        yield rules.BFLOAT16_OLD_GPU.found(
            message, field=ARGS, fix="Drop --dtype.", set=dropping(request, flag)
        )
    if name not in ("bfloat16", "float16"):
        return
    is_passed = name != cache_types.own_spelling(request, kind)
    is_other = name != {"bf16": "bfloat16", "f16": "float16"}.get(cache_types.model_dtype(request))
    if not kernels.takes_name(request.release, name):
        error = rules.TYPE_NAME.found(f"{engine} does not start with a cache named {name}.")
    elif is_old_gpu and name == "bfloat16" and request.release in history.BFLOAT16_CACHE_NEEDS_AMPERE:
        error = rules.BFLOAT16_OLD_GPU.found(f"{request.gpus[0].name} cannot keep a cache of bfloat16.")
    elif is_other and request.release in history.CACHE_MATCHES_MODEL_TYPE:
        error = rules.TYPE_NAME.found(f"{engine} refuses a cache of {name} for a model in another type.")
    else:
        return
    respelled = replace(error, field=_FIELD, fix="Ask for 16bit in the profile.", set={_FIELD: "16bit"})
    yield respelled if is_passed else error


def _block_errors(request: Request, _kind: str) -> Iterator[Finding]:
    block, release = selection.given_block(request), request.release
    if not block:
        return
    if release not in history.ANY_BLOCK_SIZE:
        takes = None if block in _OLD_BLOCK_SIZES else "a power of two up to 256"
    elif not request.gpus:
        takes = (
            "a multiple of 32 on the CPU"
            if release in history.CPU_BLOCKS_OF_32 and block % 32 and not request.model.is_mla
            else None
        )
    else:
        is_sparse = request.model.is_sparse and cache_types.capabilities(request)
        takes = "a multiple of 64 for sparse MLA" if is_sparse and block % selection.SPARSE_BLOCK else None
    if takes:
        yield rules.BLOCK_REFUSED.found(
            f"vLLM {release} refuses a block size of {block}: it takes {takes}.",
            field="kv_cache.block_size",
            fix="Let vLLM choose the block size.",
            set={"kv_cache.block_size": "auto"},
        )


def _checkpoint_errors(request: Request, kind: str) -> Iterator[Finding]:
    model, release = request.model, request.release
    method = model.quantization or ("fp8" if model.weight_type == "fp8" else "")
    is_compressed = method == "compressed-tensors"
    if (
        is_compressed
        and model.checkpoint_kv
        and release in history.CHECKPOINT_FORCES_FP8
        and kind != "fp8_e4m3"
    ):
        yield rules.CHECKPOINT_FORCES.found(
            f"vLLM {release} gives this checkpoint an FP8 cache, whatever is asked."
        )
    carries_scales = method.startswith(("fp8", "modelopt", "quark")) or (
        is_compressed and (model.checkpoint_kv or release not in history.E5M2_WITH_UNSCALED_CHECKPOINT)
    )
    if kind == "fp8_e5m2" and carries_scales:
        yield rules.E5M2_CHECKPOINT.found(
            f"vLLM refuses an fp8_e5m2 cache with a checkpoint in {method} format."
        )


def _cpu_errors(request: Request, kind: str) -> Iterator[Finding]:
    model, release, is_quantized = request.model, request.release, NOMINAL_BITS[kind] < 16
    if model.is_sparse or (model.is_mla and release not in history.CPU_MLA):
        lack = "sparse MLA" if model.is_sparse else "MLA"
    elif not is_quantized:
        return
    elif kind not in kernels.FP8 or release not in history.CPU_FP8:
        lack = f"{kind} cache"
    elif build_of(request.engine).has_avx512 is False:
        lack = "FP8 cache without AVX-512"
    elif any(attention.head_dim % 32 for attention in model.attentions):
        lack = "FP8 cache for this head size"
    else:
        return
    yield rules.CPU_CACHE.found(f"On the CPU, vLLM {release} has no {lack}.")


def _quantizes_windows(request: Request, kind: str) -> bool:
    skipped, layers = cache_types.skipped_layers(request, kind), enumerate(request.model.layers)
    return any(
        (own := layer.attention) and own.window and not own.chunked and at not in skipped
        for at, layer in layers
    )


def _against_turboquant(request: Request, kind: str) -> str | None:
    release = request.release
    if release in history.TURBOQUANT_REFUSES_WINDOWS and _quantizes_windows(request, kind):
        return "on sliding-window layers"
    if cache_types.keeps_refused_name(request, kind):
        return "with skipped layers that are named, not numbered"
    if request.model.is_recurrent and release not in history.TURBOQUANT_ON_HYBRIDS:
        return "beside recurrent layers"
    is_broken = release in history.TURBOQUANT_CRASHES and not overheads.uses_second_runner(request)
    return "for this kind of model" if is_broken and request.model.layers else None


def _gpu_errors(request: Request, kind: str) -> Iterator[Finding]:
    model = request.model
    if (
        model.is_compressed
        and not selection.forced_backend(request)
        and kind not in ("fp8_e4m3", "fp8_ds_mla")
    ):
        yield rules.NO_BACKEND.found(f"The kernels of a compressed cache take FP8, and no {kind}.")
    if model.has_indexer and not model.is_mla and NOMINAL_BITS[kind] < 16 and kind not in kernels.FP8:
        yield rules.NO_BACKEND.found(f"The sparse attention of this model takes no cache of {kind}.")
    if kind in kernels.TURBOQUANT and (reason := _against_turboquant(request, kind)):
        yield rules.TURBOQUANT_REFUSED.found(f"vLLM {request.release} cannot run {kind} {reason}.")
    if model.layers:
        yield from filter(None, (_pick_error(request, pick) for pick in selection.picks(request, kind)))
        return
    # Of an unknown model, only what holds for every usual kind of layer is known.
    forced, cache, dtype = (
        selection.forced_backend(request),
        cache_types.spelling(request, kind),
        cache_types.model_dtype(request),
    )
    for gpu, target in selection.devices(request, forced):
        cases = (
            Case(request.release, gpu, *layer, cache, dtype, block=selection.given_block(request))
            for layer in _USUAL_LAYERS
        )
        errors = [_pick_error(request, Pick(case, forced, target)) for case in cases]
        if all(errors) and errors[0]:
            yield errors[0]


def _gpu_name(request: Request, case: Case) -> str:
    name = next(gpu.name for gpu in request.gpus if gpu.capability == divmod(case.gpu, 10))
    return f"{name} (compute capability {case.gpu / 10})"


def _pick_error(request: Request, pick: Pick) -> Finding | None:
    case, backend = pick.case, pick.backend
    if pick.target:
        return rocm.error(pick.target, case, pick.forced)
    if backend is None:
        return _unselected(request, pick)
    if backend in (TRITON, TRITON_MLA) and case.cache.startswith("fp8") and case.gpu < 89:
        others = [] if pick.forced or backend == TRITON_MLA else list(kernels.objections(FLASHINFER, case))
        why = f", as FLASHINFER does not take {others[0]}" if others else ""
        origin = (
            "The checkpoint asks for an FP8 cache. "
            if cache_types.checkpoint_type(request) and case.cache in E4M3
            else ""
        )
        return rules.TRITON_FP8.found(
            f"{origin}On {_gpu_name(request, case)} this model runs on {backend}{why}, "
            "and Triton has FP8 only from 8.9."
        )
    if case.cache == "fp8_e5m2" and _quantizes_queries(request, case, backend):
        return rules.E5M2_CRASH.found(
            f"On {_gpu_name(request, case)}, {backend} accepts an fp8_e5m2 cache and then crashes."
        )
    if backend == FLASH and case.cache in ("fp8_inc", "fp8_ds_mla"):
        rule = rules.DOUBTFUL_KERNEL if request.answer else rules.NO_BACKEND  # no answer settles this
        message = f"FLASH_ATTN accepts a cache of {case.cache}, and has no kernel for it."
        return rule.found(message, severity=Severity.ERROR)
    if (
        backend == FLASH
        and case.gpu in HOPPER
        and case.cache in E4M3
        and case.dtype == "f16"
        and case.head <= 256
    ):
        return rules.FP8_FLOAT16.found(
            f"On {_gpu_name(request, case)}, FLASH_ATTN crashes with an FP8 cache and a float16 model."
        )
    return None


def _quantizes_queries(request: Request, case: Case, backend: str) -> bool:
    if backend != FLASHINFER:
        return True
    switch = selection.attention_config(request, "disable_flashinfer_q_quantization")
    if switch and str(switch[1]).lower() not in ("false", "0"):
        return False
    return case.gpu in BLACKWELL or (case.gpu in HOPPER and case.release in history.FLASHINFER_FP8_ON_HOPPER)


def _unselected(request: Request, pick: Pick) -> Finding:
    case, where = pick.case, f"vLLM {request.release} on {_gpu_name(request, pick.case)}"
    if pick.forced:
        reasons = " or ".join(kernels.objections(pick.forced, case))
        if selection.forced_backend(request):
            return rules.FORCED_BACKEND.found(f"In {where}, {pick.forced} does not take {reasons}.")
        return rules.NO_BACKEND.found(
            f"{where} runs this model on {pick.forced}, which does not take {reasons}."
        )
    by_reason: dict[str, list[str]] = {}
    for name, objections in kernels.nearest_misses(case):
        by_reason.setdefault(" or ".join(objections), []).append(name)
    causes = "; ".join(f"{', '.join(names)} cannot take {reason}" for reason, names in by_reason.items())
    return rules.NO_BACKEND.found(
        f"{where} has no backend for {f'this: {causes}' if causes else case.attention}."
    )


def doubts(request: Request, kind: str) -> Iterator[Finding]:
    """What passes vLLM's own checks, and may fail all the same."""
    messages = [_pick_doubt(pick) for pick in selection.picks(request, kind) if not pick.target]
    if not request.gpus and kind in kernels.FP8 and build_of(request.engine).has_avx512 is None:
        messages.append("On the CPU an FP8 cache needs AVX-512, and that machine's CPU is not known.")
    if kind in kernels.TURBOQUANT and _quantizes_windows(request, kind):
        messages.append("TURBOQUANT has no code for a sliding window, so its answers may be wrong.")
    # Triton's types run on any make of GPU.
    is_portable = NOMINAL_BITS[kind] >= 16 or kind in (*kernels.FP8, *kernels.PER_TOKEN)
    if rocm.archs(request):
        cache, forced = cache_types.spelling(request, kind), selection.forced_backend(request)
        messages += rocm.doubts(request, cache, forced, has_connector=prefixes.has_connector(request))
    elif request.gpus and not cache_types.capabilities(request) and not is_portable:
        messages.append(f"It is not known whether {request.gpus[0].name} runs a cache of {kind}.")
    for message in dict.fromkeys(filter(None, messages)):
        yield rules.DOUBTFUL_KERNEL.found(
            message, field=_FIELD, fix="Try it, or ask for a class such as 8bit."
        )


def _pick_doubt(pick: Pick) -> str | None:
    case, backend = pick.case, pick.backend
    if backend == FLASH and case.cache in (*kernels.PER_TOKEN, "nvfp4"):
        return f"In vLLM {case.release}, FLASH_ATTN accepts a cache of {case.cache} and has no code for it."
    is_native = (backend == FLASH and case.gpu in BLACKWELL) or backend == "FLASHMLA"
    if is_native and case.cache in E4M3 and case.dtype == "f16":
        return f"{backend} may need a bfloat16 model for an FP8 cache, as FlashAttention 3 does."
    if backend and case.cache == "bfloat16" and case.gpu < 80:
        return "A cache of bfloat16 may not run before compute capability 8.0."
    return None
