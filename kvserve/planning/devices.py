"""Which GPUs a server uses, and what is wrong with them whatever the engine."""

from collections.abc import Iterator

from kvserve.backends.base import Backend
from kvserve.backends.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.units import format_size
from kvserve.hardware.machine import Gpu, Machine
from kvserve.profile.schema import Options

GPU_NOT_FOUND = Rule(
    "gpu-not-found",
    Severity.ERROR,
    "The profile names a GPU that is not there",
    "`gpus` counts from 0 among the GPUs that CUDA_VISIBLE_DEVICES leaves visible, or names them by UUID.",
)
TOO_FEW_GPUS = Rule(
    "too-few-gpus",
    Severity.ERROR,
    "The split needs more GPUs",
    "Each machine runs tensor x pipeline / nodes workers, and each worker needs a GPU of its own.",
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
    "vLLM and SGLang use tensor x pipeline GPUs, however many are listed.",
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
MIG_SPLIT = Rule(
    "mig-split",
    Severity.ERROR,
    "A model cannot be split over MIG instances",
    "MIG instances cannot exchange memory, so NCCL does not run between them.",
)
DRIVER_TOO_OLD = Rule(
    "driver-too-old",
    Severity.ERROR,
    "The driver is older than the engine's CUDA",
    "A program built for one major CUDA release needs a driver of that major release or a later one. "
    "With NVIDIA's forward-compatibility libraries, the driver reports the newer release and this passes.",
)
DRIVER_FAULT = Rule(
    "gpu-hidden",
    Severity.WARNING,
    "A driver is installed, but shows no GPU",
    "NVML failed, or CUDA_VISIBLE_DEVICES hides every GPU. After a driver upgrade, a reboot often helps.",
)
MEMORY_HELD = Rule(
    "gpu-memory-held",
    Severity.INFO,
    "Other processes hold GPU memory",
    "The fit check counts only free memory. An engine's orphaned worker is a common holder.",
)
UNIFIED_MEMORY = Rule(
    "unified-memory",
    Severity.WARNING,
    "The GPU shares its memory with the host",
    "On a DGX Spark the fraction is a share of all RAM, and does not cap the peak at start-up. "
    "Running out can freeze the whole machine.",
    "vllm-project/vllm issue 46307",
)
OTHER_VENDOR = Rule(
    "gpu-not-covered",
    Severity.WARNING,
    "No rules for this GPU",
    "kvserve's kernel and overhead rules are for NVIDIA GPUs and CPUs. On AMD and Apple GPUs it applies only "
    "the rules that hold everywhere, and `up` verifies the rest once the engine runs.",
    unknown=True,
)


def select_gpus(
    backend: Backend, options: Options, machine: Machine
) -> tuple[tuple[Gpu, ...], list[Finding]]:
    findings = []
    listed = machine.gpus
    if options.gpus is not None:
        matches = {entry: _match(entry, machine) for entry in options.gpus}
        if absent := [str(entry) for entry, gpu in matches.items() if gpu is None]:
            message = f"GPU {', '.join(absent)} is not among the {len(listed)} visible here."
            fix = "Leave gpus out to take the visible ones."
            findings.append(GPU_NOT_FOUND.found(message, field="gpus", fix=fix, set={"gpus": None}))
        else:
            listed = tuple(dict.fromkeys(gpu for gpu in matches.values() if gpu))
    if backend.reads_gguf:
        return listed, findings
    return listed[: _workers_here(options)], findings + list(_count_findings(options, listed, machine))


def _match(entry: int | str, machine: Machine) -> Gpu | None:
    if isinstance(entry, int):
        return machine.gpus[entry] if entry < len(machine.gpus) else None
    return next((gpu for gpu in machine.gpus if gpu.handle.lower().startswith(entry.lower())), None)


def _workers_here(options: Options) -> int:
    return max(1, options.parallel.tensor * options.parallel.pipeline // options.parallel.nodes)


def _count_findings(options: Options, listed: tuple[Gpu, ...], machine: Machine) -> Iterator[Finding]:
    split, needed = options.parallel, _workers_here(options)
    if split.tensor * split.pipeline % split.nodes:
        yield UNEVEN_NODES.found(
            f"{split.tensor} x {split.pipeline} workers do not divide over {split.nodes} nodes.",
            field="parallel.nodes",
            fix="Give each node one pipeline stage.",
            set={"parallel.pipeline": split.nodes},
        )
    elif listed and len(listed) < needed:
        smaller = {"parallel.tensor": len(listed), "parallel.pipeline": split.nodes}
        has_more = len(machine.gpus) >= needed
        yield TOO_FEW_GPUS.found(
            f"The split needs {needed} GPUs on this machine, and has {len(listed)}.",
            field="parallel",
            fix="Leave gpus out." if has_more else "Split it over the GPUs that are there.",
            set={"gpus": None} if has_more else smaller,
        )
    elif options.gpus and len(listed) > needed:
        yield UNUSED_GPUS.found(
            f"{len(listed)} GPUs are listed, and the split uses {needed}.",
            field="gpus",
            fix="Raise parallel.tensor, or list fewer.",
            set={"gpus": list(options.gpus[:needed])},
        )


def divides_heads(request: Request, size: int) -> bool:
    return all(
        attention.heads % size == 0 and max(attention.kv_heads, size) % min(attention.kv_heads, size) == 0
        for attention in request.model.attentions
    )


def review_devices(backend: Backend, request: Request) -> Iterator[Finding]:
    machine, gpus, engine = request.machine, request.gpus, request.engine
    if not backend.reads_gguf:
        yield from _review_split(request)
    if machine.gpu_fault and request.options.gpus != ():
        yield DRIVER_FAULT.found(f"{machine.gpu_fault}.", fix="See what nvidia-smi says.")
    if not gpus:
        return
    if gpus[0].vendor != "nvidia":
        yield OTHER_VENDOR.found(f"kvserve has no kernel or overhead rules for {gpus[0].name}.")
    elif engine.cuda and machine.cuda and machine.cuda[0] < engine.cuda[0]:
        yield DRIVER_TOO_OLD.found(
            f"Driver {machine.driver} runs CUDA {machine.cuda[0]}, and this {backend.title} was built for "
            f"CUDA {engine.cuda[0]}.",
            fix=f"Upgrade the driver, or install a build for CUDA {machine.cuda[0]}.",
        )
    if len(gpus) > 1 and any(gpu.mig for gpu in gpus):
        yield MIG_SPLIT.found(
            f"The server would span {len(gpus)} devices, with a MIG instance among them.",
            field="gpus",
            fix="Use one instance, or turn MIG off.",
            set={"gpus": [machine.gpus.index(gpus[0])], "parallel": None},
        )
    if gpus[0].unified and not backend.reads_gguf:
        fix = "Keep memory_fraction well below what is free, or set kv_cache.size."
        yield UNIFIED_MEMORY.found(
            f"{gpus[0].name} shares its memory with the host.", field="memory_fraction", fix=fix
        )
    for gpu in gpus:
        if gpu.holders:
            yield MEMORY_HELD.found(f"{gpu.name}: {describe_holders(gpu)}.")


def describe_holders(gpu: Gpu) -> str:
    largest = sorted(gpu.holders, key=lambda holder: -(holder.used_bytes or 0))[:5]
    return ", ".join(
        f"{holder.name} (pid {holder.pid}) holds "
        + (format_size(holder.used_bytes) if holder.used_bytes else "an unknown amount")
        for holder in largest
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
    if len({(gpu.name, gpu.capability) for gpu in request.gpus}) > 1:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in request.gpus))
        yield MIXED_GPUS.found(
            f"The model is split over {names}.", field="gpus", fix="List equal GPUs in gpus."
        )
