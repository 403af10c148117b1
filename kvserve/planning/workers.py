"""Which GPUs a server's workers take, and whether the ranks and copies go into them."""

from collections.abc import Iterator

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request, Workers
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.visibility import gpu_named, listed_gpus
from kvserve.profile.schema import Options

GPU_NOT_FOUND = Rule(
    "gpu-not-found",
    Severity.ERROR,
    "The profile names a GPU that is not there",
    "`gpus` counts from 0 among the GPUs that CUDA_VISIBLE_DEVICES leaves visible, or names them by UUID. "
    "The variable in the profile's `env` replaces that of the shell.",
)
TOO_FEW_GPUS = Rule(
    "too-few-gpus",
    Severity.ERROR,
    "The split needs more GPUs",
    "Each machine runs tensor x pipeline / nodes workers for each data-parallel copy, and each worker "
    "needs a GPU of its own.",
)
UNEVEN_NODES = Rule(
    "nodes-uneven",
    Severity.ERROR,
    "The workers do not divide over the nodes",
    "tensor x pipeline must be a multiple of `parallel.nodes`, since every machine runs as many workers.",
)
UNUSED_GPUS = Rule(
    "gpus-unused",
    Severity.WARNING,
    "Some listed GPUs stay idle",
    "vLLM and SGLang use tensor x pipeline GPUs for each copy, however many are listed.",
)
HEADS_DO_NOT_DIVIDE = Rule(
    "tensor-parallel-heads",
    Severity.ERROR,
    "The heads do not divide over the GPUs",
    "Tensor parallelism gives each GPU an equal share of the query heads. The K/V heads must divide by the "
    "size too, or the size by them, in which case they are copied. Pipeline parallelism has no such limit.",
    "vLLM 0.35 config/model.py and layers/linear.py; SGLang 1.0.1 models/llama.py",
)
MORE_STAGES_THAN_LAYERS = Rule(
    "pipeline-stages",
    Severity.ERROR,
    "More stages than layers",
    "Each pipeline stage needs a layer.",
)
MIXED_GPUS = Rule(
    "mixed-gpus",
    Severity.WARNING,
    "The GPUs differ",
    "Workers get equal shares, so the smallest GPU sets the cache of all, and the oldest one the kernels.",
)
RANKS_DO_NOT_DIVIDE = Rule(
    "ranks-uneven",
    Severity.ERROR,
    "A passed flag cannot divide the tensor-parallel GPUs",
    "Data-parallel attention and expert parallelism take no further GPUs. They form equal groups of the "
    "tensor-parallel ones, so their size must divide `parallel.tensor`.",
    "SGLang 0.5.9 server_args.py; 1.0.1 arg_groups/parallel_hook.py and distributed/parallel_state.py",
)


def select_gpus(backend: Backend, options: Options, workers: Workers, machine: Machine) -> tuple[Gpu, ...]:
    listed = listed_gpus(options, machine)
    if backend.splits_by_layer:
        return listed
    return (listed[workers.first :: workers.step] or listed)[: _count(options, workers)]


def _count(options: Options, workers: Workers) -> int:
    """On this machine. Where the copies may be elsewhere, only one is sure to be here."""
    split, copies = options.parallel, 1 if workers.may_be_elsewhere else workers.copies
    return max(1, split.tensor * split.pipeline * copies // split.nodes)


def gpus_spanned(options: Options, workers: Workers) -> int:
    """How many must be visible on this machine, with those that the workers pass over."""
    return workers.first + (_count(options, workers) - 1) * workers.step + 1


def review_workers(backend: Backend, request: Request) -> Iterator[Finding]:
    options, machine = request.options, request.machine
    listed = listed_gpus(options, machine)
    if absent := [str(entry) for entry in options.gpus or () if gpu_named(entry, machine) is None]:
        message = f"GPU {', '.join(absent)} is not among the {len(listed)} visible here."
        fix = "Leave gpus out to take the visible ones."
        yield GPU_NOT_FOUND.found(message, field="gpus", fix=fix, set={"gpus": None})
    if not backend.splits_by_layer:
        yield from _review_count(backend, request, listed)
        yield from _review_groups(backend, request)
        yield from _review_split(request)


def _without(backend: Backend, passed: Passed, *names: str) -> Changes:
    return {f"backends.{backend.name}.args": passed.words_without(*passed.called(*names))}


def _review_count(backend: Backend, request: Request, listed: tuple[Gpu, ...]) -> Iterator[Finding]:
    options, workers = request.options, request.workers
    split, one_copy = options.parallel, _count(options, Workers())
    needed = gpus_spanned(options, workers)
    has_more = len({gpu.vendor for gpu in request.machine.gpus}) == 1 and len(request.machine.gpus) >= needed
    if split.tensor * split.pipeline * workers.copies % split.nodes:
        yield UNEVEN_NODES.found(
            f"{split.tensor} x {split.pipeline} workers do not divide over {split.nodes} nodes.",
            field="parallel.nodes",
            fix="Give each node one pipeline stage.",
            set={"parallel.pipeline": split.nodes},
        )
    elif listed and len(listed) < one_copy:
        smaller = {"parallel.tensor": len(listed), "parallel.pipeline": split.nodes}
        yield TOO_FEW_GPUS.found(
            f"The split needs {one_copy} GPUs on this machine, and has {len(listed)}.",
            field="parallel",
            fix="Leave gpus out." if has_more else "Split it over the GPUs that are there.",
            set={"gpus": None} if has_more else smaller,
        )
    elif listed and len(listed) < needed:
        written = " ".join(word for flag in request.passed.called(*workers.flags) for word in flag.words)
        fewer = _without(backend, request.passed, *workers.flags) if written else {"parallel.data": None}
        field = f"backends.{backend.name}.args" if written else "parallel.data"
        advice = "Drop that from args, or use more GPUs." if written else "Run one copy, or use more GPUs."
        cause = written or f"{workers.copies} copies"
        yield (backend.copies_rule or TOO_FEW_GPUS).found(
            f"With {cause}, the server needs {needed} GPUs on this machine, and has {len(listed)}.",
            field="gpus" if has_more else field,
            fix="Leave gpus out." if has_more else advice,
            set={"gpus": None} if has_more else fewer,
        )
    elif options.gpus and len(listed) > needed and not workers.may_be_elsewhere:
        yield UNUSED_GPUS.found(
            f"{len(listed)} GPUs are listed, and the split uses {needed}.",
            field="gpus",
            fix="Raise parallel.tensor, or list fewer.",
            set={"gpus": list(options.gpus[:needed])},
        )


def _review_groups(backend: Backend, request: Request) -> Iterator[Finding]:
    tensor = request.options.parallel.tensor
    for name, size in request.workers.groups.items():
        if tensor % size:
            yield RANKS_DO_NOT_DIVIDE.found(
                f"{name} {size} does not divide a tensor-parallel size of {tensor}.",
                field=f"backends.{backend.name}.args",
                fix=f"Drop the flag, or make parallel.tensor a multiple of {size}.",
                set=_without(backend, request.passed, name),
            )


def divides_heads(request: Request, size: int) -> bool:
    return all(
        attention.heads % size == 0 and max(attention.kv_heads, size) % min(attention.kv_heads, size) == 0
        for attention in request.model.attentions
    )


def _review_split(request: Request) -> Iterator[Finding]:
    split, model = request.options.parallel, request.model
    if not divides_heads(request, split.tensor):
        size = next(size for size in range(split.tensor, 0, -1) if divides_heads(request, size))
        whole = next(n for n in range(size, 0, -1) if split.tensor % n == 0 and divides_heads(request, n))
        attention = model.attentions[0]
        yield HEADS_DO_NOT_DIVIDE.found(
            f"{attention.heads} query heads and {attention.kv_heads} K/V heads do not divide over "
            f"{split.tensor} GPUs.",
            field="parallel.tensor",
            fix=f"Use tensor {size}; or, to keep every GPU in use, tensor {whole} with pipeline "
            f"{split.pipeline * split.tensor // whole}.",
            set={"parallel.tensor": size},
        )
    if 0 < len(model.layers) < split.pipeline:
        yield MORE_STAGES_THAN_LAYERS.found(
            f"{len(model.layers)} layers cannot fill {split.pipeline} stages.",
            field="parallel.pipeline",
            fix="Use one stage.",
            set={"parallel.pipeline": 1, "parallel.nodes": 1},
        )
    if len({(gpu.name, gpu.arch) for gpu in request.gpus}) > 1:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in request.gpus))
        yield MIXED_GPUS.found(
            f"The model is split over {names}.", field="gpus", fix="List equal GPUs in gpus."
        )
