"""Findings that hold for llama.cpp behind either server."""

from collections.abc import Iterator, Sequence

from kvserve.backends.contract.records import Decision
from kvserve.backends.llamacpp import attention, cache, rules
from kvserve.backends.llamacpp.memory import layers_on_gpu
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.findings import Finding, Severity
from kvserve.core.units import format_size


def review_engine(runtime: Runtime, decision: Decision, name: str) -> Iterator[Finding]:
    """`name` is the backend's."""
    if runtime.split_mode == "tensor" and decision.settings.flash_attention is False:
        passed = runtime.request.passed
        modes = passed.called("--split-mode", "--split_mode")
        yield rules.TENSOR_SPLIT.found(
            "The tensor split needs flash attention, which is off.",
            field=f"backends.{name}.args",
            fix="Drop the split mode, or turn flash attention on.",
            set={f"backends.{name}.args": passed.words_without(*modes)},
        )
    yield from attention.review(runtime, decision.settings)
    yield from _review_build(runtime)
    yield from _review_placement(runtime)
    yield from _review_sizes(runtime, decision)
    yield from _review_source(runtime)


def _review_build(runtime: Runtime) -> Iterator[Finding]:
    request = runtime.request
    engine, present = request.engine, request.machine.gpus
    if (
        runtime.accelerator == "vulkan"
        and len(request.gpus) < len(present)
        and not request.passed.last("-dev")
    ):
        message = "A Vulkan build uses every GPU that it sees, whatever gpus says."
        yield rules.GPUS_NOT_PINNED.found(message, field="gpus", fix="Set GGML_VK_VISIBLE_DEVICES in env.")
    absent = engine.traits.get("absent_architectures")
    if isinstance(absent, list) and request.model.config and request.model.family in absent:
        message = f"This build does not know the architecture {request.model.family}."
        yield rules.ARCHITECTURE_ABSENT.found(message, field="model.gguf", fix="Upgrade the engine.")


def _review_placement(runtime: Runtime) -> Iterator[Finding]:
    options, count = runtime.request.options, len(runtime.request.model.layers)
    left = count - sum(at < count for at in layers_on_gpu(runtime))
    if runtime.gpus and left:
        yield rules.PARTIAL_OFFLOAD.found(
            f"{left} of {count} layers stay on the CPU, with their cache, which is several times slower.",
            field="gpu_layers",
            fix="Put all layers on the GPU, if they fit.",
            set={"gpu_layers": "all"},
        )
    elif runtime.gpus and not runtime.cache_on_gpu:
        message = "The passed flags keep the whole cache in host RAM, which is several times slower."
        yield rules.PARTIAL_OFFLOAD.found(message, fix="Drop that flag, if the cache fits on the GPU.")
    split, used = options.parallel, len(runtime.gpus)
    as_run = (used, 1) if runtime.split_mode in ("row", "tensor") else (1, used)
    if (split.tensor, split.pipeline) not in ((1, 1), as_run):
        place = f"is split by {runtime.split_mode} over {used} GPUs" if used > 1 else "runs on one device"
        yield rules.SPLIT_BY_LAYER.found(
            f"The model {place}, not as tensor {split.tensor} x pipeline {split.pipeline}.",
            field="parallel",
            fix="Remove parallel; gpus chooses the GPUs.",
            set={"parallel": None},
        )


def _review_sizes(runtime: Runtime, decision: Decision) -> Iterator[Finding]:
    options, settings, memory = decision.options, decision.settings, decision.memory
    if options.chunked_prefill not in ("auto", runtime.chunk):
        yield rules.CHUNK_CHANGED.found(
            f"Prompts are processed in chunks of {runtime.chunk:,} tokens.",
            field="chunked_prefill",
            fix="Ask for that size.",
            set={"chunked_prefill": runtime.chunk},
        )
    each = cache.count_cells(runtime, settings).total // runtime.slots
    if not runtime.shares_pool and settings.context < each <= (runtime.request.context_limit or each):
        message = f"A request gets {each:,} tokens, not {settings.context:,}."
        yield rules.CONTEXT_ROUNDED.found(message, field="context")
    size = options.kv_cache.size
    if isinstance(size, int) and memory.kv_bytes is not None and memory.kv_bytes < size:
        message = f"The cache takes {format_size(memory.kv_bytes)} of the {format_size(size)} allowed."
        yield rules.CACHE_BY_CONTEXT.found(message, field="kv_cache.size")
    if options.memory_fraction and memory.budget_bytes:
        message = f"The check allows {format_size(memory.budget_bytes)}; the engine is given no limit."
        yield rules.FRACTION_IS_BUDGET.found(message, field="memory_fraction")
    model = runtime.request.model
    if options.kv_cache.full_window and model.layers and not cache.window_of(model):
        yield idle("kv_cache.full_window", "llama.cpp keeps every layer of this model at full length")
    if options.gpu_layers not in ("all", 0) and not runtime.request.gpus:
        yield idle("gpu_layers", "no GPU is used")


def _review_source(runtime: Runtime) -> Iterator[Finding]:
    source = runtime.request.source
    if source.is_gguf and not source.is_local and source.revision != "main":
        yield rules.WEIGHTS_NOT_PINNED.found(
            f"`up` fetches revision {source.revision}, but a rendered command fetches main.",
            field="model.revision",
            fix="Use `up`, or download the file and name it as model.gguf.",
        )


def withheld(names: Sequence[str], key_variable: str) -> Finding:
    message = f"The engine will not see {', '.join(names)}."
    if key_variable not in names:
        return rules.SETTINGS_IGNORED.found(message)
    return rules.SETTINGS_IGNORED.found(
        f"{message} It will ask clients for no key.",
        field="server.api_key_env",
        fix="To require that key, name its variable.",
        set={"server.api_key_env": key_variable},
        severity=Severity.WARNING,
    )


def idle(key: str, reason: str) -> Finding:
    message = f"{key} changes nothing: {reason}."
    return rules.SETTING_IDLE.found(message, field=key, fix="Remove the key.", set={key: None})
