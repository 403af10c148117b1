"""Findings about llama.cpp behind either server, and then about llama-server's own features."""

from collections.abc import Iterator, Sequence

from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.llamacpp import (
    build,
    flags,
    history,
    kernels,
    layout,
    refusals,
    rules,
    split,
)
from kvserve.backends.llamacpp.resolve import LATER_FLAGS, Runtime, Server, has_flag, unsized_move
from kvserve.backends.llamacpp.review_companions import review_files
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.settings import Settings
from kvserve.core.units import format_size
from kvserve.hardware.vendor import Accelerator
from kvserve.model.quirks import Quirk

_SLOT_KEYS = ("concurrency", "max_requests")


def review_engine(decision: Decision, name: str) -> Iterator[Finding]:
    """`name` is the backend's."""
    runtime: Runtime = decision.resolved
    if runtime.split_mode == "tensor" and runtime.gpus:
        yield from _review_tensor_split(runtime, decision.settings, f"backends.{name}.args")
    yield from _review_types(runtime, decision.settings)
    yield from _review_build(runtime)
    yield from _review_placement(runtime)
    yield from _review_sizes(runtime, decision)
    yield from _review_source(runtime)
    yield from review_files(runtime)


def review_server(decision: Decision[Server]) -> Iterator[Finding]:
    server, settings = decision.resolved, decision.settings
    cells = layout.count_cells(server, settings)
    is_trimmed = 0 < cells.window < cells.full
    yield from _review_absent_flags(server.request)
    yield from _review_moves(server)
    yield from _review_slots(server, settings, cells.total)
    yield from _review_shifting(server, is_trimmed)
    yield from _review_prefixes(server, is_trimmed)
    yield from _review_cap(decision)
    yield from _review_outside_settings(server)


def _review_tensor_split(runtime: Runtime, settings: Settings, field: str) -> Iterator[Finding]:
    dropped = {field: runtime.args_without_split_mode}
    if runtime.has(Quirk.LLAMACPP_NO_TENSOR_SPLIT):
        message = f"llama.cpp cannot split a {runtime.architecture} model by tensor."
        yield rules.TENSOR_SPLIT.found(message, field=field, fix="Drop the split mode.", set=dropped)
    elif settings.flash_attention is False:
        message = "The tensor split needs flash attention, which is off."
        fix = "Drop the split mode, or turn flash attention on."
        yield rules.TENSOR_SPLIT.found(message, field=field, fix=fix, set=dropped)


def _review_types(runtime: Runtime, settings: Settings) -> Iterator[Finding]:
    """What a pair that is not refused costs."""
    k, v, model = settings.k, settings.v, runtime.model
    if any(refusals.refusals(runtime)):
        return
    if odd := kernels.odd_head(runtime):
        yield rules.HEAD_MISREAD.found(
            f"Blocks of {odd[0]} do not divide the head size of {odd[1]}; expect noise for answers.",
            field="kv_cache.precision",
            fix="Use a 16-bit cache.",
            set={"kv_cache.precision": "16bit"},
        )
    if model.is_mla and k != v and runtime.release in history.MLA_STORES_ONLY_KEYS:
        message = f"An MLA model keeps only K, so its whole cache is {k}."
        yield refusals.one_type(rules.MLA_VALUE_TYPE_IDLE, message, k)
    if "fp8_e4m3" in (k, v):
        yield rules.FP8_SCALES.found(
            "The FP8 cache is scaled by 1.0, unless the GGUF carries scales.",
            field="kv_cache.precision",
            fix="Measure the cost with `kvserve compare`.",
        )
    yield from _review_kernel(runtime, settings)


def _review_kernel(runtime: Runtime, settings: Settings) -> Iterator[Finding]:
    wanted, gap = runtime.request.options.flash_attention, kernels.kernel_gap(runtime)
    if settings.flash_attention is False:
        if wanted != "off":
            message = f"Flash attention is off: {_why_unfused(runtime, settings, gap)}."
            yield rules.FLASH_ATTENTION_OFF.found(message, field="flash_attention")
    elif gap and gap.is_certain:
        yield rules.ATTENTION_ON_CPU.found(
            refusals.on_cpu(runtime, gap),
            field="flash_attention",
            fix="Leave flash attention to kvserve.",
            set={"flash_attention": "auto"},
            severity=Severity.WARNING,
        )
    elif gap:
        yield rules.KERNEL_UNKNOWN.found(
            f"This {runtime.accelerator.label} build may be slow with {gap.subject}, or leave it to the CPU.",
            field="kv_cache.precision",
            fix="Measure it with `kvserve compare`, or use f16 for both.",
        )
    elif kernels.is_converted(runtime):
        message = f"K {settings.k} and V {settings.v} stay on the GPU, but decode a little more slowly."
        yield rules.CONVERTED_EACH_STEP.found(message, field="kv_cache.precision")


def _why_unfused(runtime: Runtime, settings: Settings, gap: kernels.Gap | None) -> str:
    if runtime.model.has(Quirk.LLAMACPP_NO_FLASH_ATTENTION):
        return "llama.cpp turns it off for Grok"
    if kernels.odd_head(runtime):
        return f"it would refuse {settings.k} keys with this head size"
    if gap and gap.is_certain:
        return f"this {runtime.accelerator.label} build has no kernel for {gap.subject}"
    return "this engine has no automatic mode, and the GPU's kernel is not confirmed"


def _review_build(runtime: Runtime) -> Iterator[Finding]:
    request, model = runtime.request, runtime.model
    if (
        runtime.accelerator == Accelerator.VULKAN
        and len(request.gpus) < len(request.machine.gpus)
        and not (runtime.names_devices or request.gpus[0].device)
    ):
        message = "A Vulkan build uses every GPU that it sees, whatever gpus says."
        yield rules.GPUS_NOT_PINNED.found(message, field="gpus", fix="Set GGML_VK_VISIBLE_DEVICES in env.")
    if runtime.accelerator not in (Accelerator.CUDA, Accelerator.CPU):
        message = (
            f"Working memory was not measured on {runtime.accelerator.label} hardware, so it is a wide range."
        )
        yield rules.OVERHEADS_UNMEASURED.found(message)
    if model.config and model.family in runtime.build.absent_architectures:
        message = f"This build does not know the architecture {model.family}."
        yield rules.ARCHITECTURE_ABSENT.found(message, field="model.gguf", fix="Upgrade the engine.")


def _review_placement(runtime: Runtime) -> Iterator[Finding]:
    options, count = runtime.request.options, len(runtime.model.layers)
    left = count - sum(at < count for at in split.layers_on_gpu(runtime))
    if runtime.gpus and left:
        is_chosen = options.gpu_layers == "auto"
        yield rules.PARTIAL_OFFLOAD.found(
            f"{left} of {count} layers stay on the CPU, with their cache, which is several times slower.",
            field="gpu_layers",
            fix=None if is_chosen else "Put all layers on the GPU, if they fit.",
            set=None if is_chosen else {"gpu_layers": "all"},
        )
    elif runtime.gpus and not runtime.cache_on_gpu:
        message = "The passed flags keep the whole cache in host RAM, which is several times slower."
        yield rules.PARTIAL_OFFLOAD.found(message, fix="Drop that flag, if the cache fits on the GPU.")
    asked, used = options.parallel, len(runtime.gpus)
    as_run = (used, 1) if runtime.split_mode in ("row", "tensor") else (1, used)
    if (asked.tensor, asked.pipeline) not in ((1, 1), as_run):
        place = f"is split by {runtime.split_mode} over {used} GPUs" if used > 1 else "runs on one device"
        yield rules.SPLIT_BY_LAYER.found(
            f"The model {place}, not as tensor {asked.tensor} x pipeline {asked.pipeline}.",
            field="parallel",
            fix="Remove parallel; gpus chooses the GPUs.",
            set={"parallel": None},
        )


def _review_sizes(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    options, settings, sizes = decision.options, decision.settings, decision.memory
    if options.chunked_prefill not in ("auto", runtime.chunk):
        yield rules.CHUNK_CHANGED.found(
            f"Prompts are processed in chunks of {runtime.chunk:,} tokens.",
            field="chunked_prefill",
            fix="Ask for that size.",
            set={"chunked_prefill": runtime.chunk},
        )
    each = layout.count_cells(runtime, settings).total // runtime.slots
    if not runtime.shares_pool and settings.context < each <= (runtime.request.context_limit or each):
        message = f"A request gets {each:,} tokens, not {settings.context:,}."
        yield rules.CONTEXT_ROUNDED.found(message, field="context")
    size = options.kv_cache.size
    if isinstance(size, int) and sizes.kv_bytes is not None and sizes.kv_bytes < size:
        message = f"The cache takes {format_size(sizes.kv_bytes)} of the {format_size(size)} allowed."
        yield rules.CACHE_BY_CONTEXT.found(message, field="kv_cache.size")
    if options.memory_fraction and sizes.budget_bytes:
        message = f"The check allows {format_size(sizes.budget_bytes)}; the engine is given no limit."
        yield rules.FRACTION_IS_BUDGET.found(message, field="memory_fraction")
    if options.kv_cache.full_window and runtime.model.layers and not layout.window_of(runtime.model):
        yield _idle("kv_cache.full_window", "llama.cpp keeps every layer of this model at full length")
    if options.gpu_layers not in ("all", "auto", 0) and not runtime.request.gpus:
        yield _idle("gpu_layers", "no GPU is used")


def _review_source(runtime: Runtime) -> Iterator[Finding]:
    source = runtime.request.source
    if source.is_gguf and not source.is_local and source.revision != "main":
        yield rules.WEIGHTS_NOT_PINNED.found(
            f"`up` fetches revision {source.revision}, but a rendered command fetches main.",
            field="model.revision",
            fix="Use `up`, or download the file and name it as model.gguf.",
        )
    for name, adapter in runtime.request.adapters.items():
        if not adapter.source.is_local:
            message = f"`up` fetches {adapter.source.text}, but a rendered command cannot."
            fix = "Use `up`, or download the file and name that."
            yield rules.WEIGHTS_NOT_PINNED.found(message, field=f"model.adapters.{name}", fix=fix)


def _review_absent_flags(request: Request) -> Iterator[Finding]:
    options = request.options
    wishes = (
        ("kv_cache.prefix_caching", "--no-cache-prompt", not options.kv_cache.prefix_caching),
        ("kv_cache.offload", "--cache-ram", options.kv_cache.given_offload),
        ("cpu_experts", "--n-cpu-moe", options.cpu_experts not in (0, "auto")),
        ("max_requests", "--kv-unified", (options.max_requests or 0) > options.concurrency),
    )
    for key, flag, is_wished in wishes:
        if is_wished and not has_flag(request, flag):
            yield rules.NEEDS_NEWER.found(
                f"llama-server {request.release} has no {flag}, which {key} needs.",
                field=key,
                fix=f"Upgrade to {LATER_FLAGS[flag].since} or later, or remove the key.",
                set={key: None},
                severity=Severity.ERROR if key == "kv_cache.prefix_caching" else None,
            )


def _review_moves(server: Server) -> Iterator[Finding]:
    request, field = server.request, "backends.llamacpp.args"
    if request.options.cpu_experts not in (0, "auto") and request.options.sets("cpu_experts"):
        if server.model.layers and not server.model.experts:
            yield _idle("cpu_experts", "the model has no experts")
        elif not server.gpus:
            yield _idle("cpu_experts", "no GPU is used")
    if move := unsized_move(request):
        fix = "Set cpu_experts or gpu_layers to auto instead, or let a launch tell whether it fits."
        yield rules.MEMORY_UNCOUNTED.found(f"{move}.", field=field, fix=fix)


def _review_slots(server: Server, settings: Settings, pool: int) -> Iterator[Finding]:
    request, most = server.request, 64 if server.release in history.FEW_SLOTS else 256
    if server.slots > most:
        key = "concurrency" if settings.concurrency > most else "max_requests"
        message = f"{server.slots} slots are more than the {most} that this build has."
        yield rules.TOO_MANY_SLOTS.found(message, field=key, fix=f"Use {most} or fewer.", set={key: most})
    elif server.is_overbooked:
        is_limited = settings.concurrency == 1 or has_flag(request, "--kv-unified-per-slot")
        yield rules.SHARED_POOL.found(
            f"{server.slots} slots share {pool:,} tokens; if they overfill it, every running request fails."
            + ("" if is_limited else f" This build lets one request take more than {settings.context:,}."),
            field="max_requests",
            fix="Remove max_requests, and further requests wait for a slot.",
            set={"max_requests": None},
        )
    elif server.release in history.FOUR_SLOTS_BY_DEFAULT and not any(map(request.options.sets, _SLOT_KEYS)):
        yield rules.ONE_SLOT.found("One request runs at a time, and others wait.", field="concurrency")


def _review_shifting(server: Server, is_trimmed: bool) -> Iterator[Finding]:
    options, projector = server.request.options, server.request.source.projector
    shifts = options.kv_cache.overflow == "shift"
    if not shifts and options.departs_from_default("kv_cache.keep_tokens"):
        yield _idle("kv_cache.keep_tokens", "overflow is not shift")
    if not shifts and not server.reuses_chunks:
        return
    subject, field = ("Context shift", "kv_cache.overflow") if shifts else ("--cache-reuse", None)

    def turned_off(why: str, fix: str, to_reuse: Changes | None = None) -> Finding:
        # A shift is given up: full length may not fit, and the fix for that would lead back here.
        changes, severity = ({"kv_cache.overflow": "error"}, None) if shifts else (to_reuse, Severity.WARNING)
        message = f"{subject} is turned off {why}."
        return rules.CANNOT_SHIFT.found(message, field=field, fix=fix, set=changes, severity=severity)

    if server.model.has(Quirk.LLAMACPP_CANNOT_SHIFT) or server.names_projector:
        yield turned_off("for this model, whose positions cannot be moved", "Do without it.")
    elif projector:
        fix = "Do without it, or set model.vision: off to serve text only."
        yield turned_off(f"while the projector {projector} is loaded", fix)
    elif is_trimmed:
        fix = "Keep them at full length, which takes more memory, or do without it."
        yield turned_off(
            "while sliding-window layers keep only their window", fix, {"kv_cache.full_window": True}
        )
    elif server.model.is_recurrent:
        message = f"{subject} may fail or mislead on a model with recurrent layers."
        yield rules.STATE_NOT_SHIFTED.found(message, field=field, fix="Do without it.")


def _review_prefixes(server: Server, is_trimmed: bool) -> Iterator[Finding]:
    wanted, is_recurrent = server.request.options.kv_cache, server.model.is_recurrent
    if not wanted.prefix_caching:
        if wanted.given_offload:
            yield _idle("kv_cache.offload", "prefix_caching is off")
    elif is_recurrent or is_trimmed:
        kind = "recurrent" if is_recurrent else "sliding-window"
        yield rules.PREFIX_REUSE_LIMITED.found(
            f"With {kind} layers, a prompt that leaves the previous one early is processed again.",
            field="kv_cache.prefix_caching",
            fix=None if is_recurrent else "Keep them at full length, which takes more memory.",
            set=None if is_recurrent else {"kv_cache.full_window": True},
            severity=None if server.release in history.MANY_CHECKPOINTS else Severity.WARNING,
        )


def _review_cap(decision: Decision[Server]) -> Iterator[Finding]:
    server, cap = decision.resolved, flags.context_cap(decision)
    # kvserve lifts the cap itself, unless it lacks the architecture or args replace its flag.
    if cap and (server.overrides_metadata or not server.architecture):
        lifted = f"{server.architecture or 'ARCH'}.context_length=int:{server.request.context_limit}"
        yield rules.CONTEXT_CAPPED.found(
            f"llama-server would cap each request at {cap:,} tokens.",
            field="context",
            fix=f"Pass --override-kv {lifted}, or stay within it.",
            set={"context": cap},
        )


def _review_outside_settings(server: Server) -> Iterator[Finding]:
    reads_files = server.release in history.CONFIG_FILES
    files = ["your llama.cpp/config.ini"] if reads_files and server.build.user_config else []
    yield from withheld(server, "LLAMA_API_KEY", files)
    if reads_files and server.build.system_config:
        message = f"{build.SYSTEM_CONFIG} sets {', '.join(server.build.system_config)}."
        yield rules.SETTINGS_UNCHECKED.found(message, fix="Move those settings into the profile.")
    if names := [name for name in server.request.options.env if name.startswith("LLAMA_ARG_")]:
        yield unchecked(names, "llamacpp")


def unchecked(names: Sequence[str], backend: str) -> Finding:
    return rules.SETTINGS_UNCHECKED.found(
        f"env sets {', '.join(names)}, which kvserve's flags override or the check does not see.",
        field=f"backends.{backend}.env",
        fix="Write them as profile keys, or as flags in args.",
    )


def withheld(runtime: Runtime, key_variable: str, files: Sequence[str] = ()) -> Iterator[Finding]:
    """The variables and files whose settings the launch keeps from the engine."""
    request = runtime.request
    inherited = runtime.inherited if request.machine.is_local else ()
    names = [name for name in inherited if name != key_variable or not request.options.server.api_key_env]
    message = f"The engine will not see {', '.join([*names, *files])}."
    if key_variable in names:
        yield rules.SETTINGS_IGNORED.found(
            f"{message} It will ask clients for no key.",
            field="server.api_key_env",
            fix="To require that key, name its variable.",
            set={"server.api_key_env": key_variable},
            severity=Severity.WARNING,
        )
    elif names or files:
        yield rules.SETTINGS_IGNORED.found(message)


def _idle(key: str, reason: str) -> Finding:
    message = f"{key} changes nothing: {reason}."
    return rules.SETTING_IDLE.found(message, field=key, fix="Remove the key.", set={key: None})
