"""What is wrong with a server's GPUs or their driver, whatever the engine."""

from collections.abc import Iterator
from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.units import format_size
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import BUS_ORDER, NVIDIA, ORDER
from kvserve.hardware.vendors import vendor_of
from kvserve.hardware.visibility import choosers_of, seen_under
from kvserve.profile.schema import Options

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
    "Where NVIDIA's forward-compatibility libraries are on the library path, the driver reports the newer "
    "release and this passes.",
)
FORWARD_COMPATIBILITY = Rule(
    "driver-forward-compatibility",
    Severity.WARNING,
    "The engine depends on forward-compatibility libraries",
    "The driver is older than the engine's CUDA, but a variable has the engine load NVIDIA's cuda-compat "
    "libraries. They must be installed, and work only with certain drivers. GeForce cards refuse them.",
    "vLLM 0.35 env_override.py",
    unknown=True,
)
CUDA_LACKS_GPU = Rule(
    "cuda-lacks-gpu",
    Severity.ERROR,
    "The engine's CUDA has no code for this GPU",
    "CUDA 13 compiles for compute capability 7.5 and later. PyTorch runs on 10.0 and later only when it "
    "was built for CUDA 12.8 or later. The engine would stop with `no kernel image is available`.",
    "The release notes of CUDA 12.8 and 13.0; llama.cpp 1.0 ggml/src/ggml-cuda/CMakeLists.txt",
)
GPU_NUMBERING = Rule(
    "gpu-numbering",
    Severity.WARNING,
    "By hand, the engine may take another GPU",
    "kvserve numbers the GPUs as nvidia-smi does, and starts the engine on the ones that it checked. Left "
    "alone, CUDA gives number 0 to the card that it takes for the fastest, which matters where they differ.",
    "CUDA Programming Guide, CUDA_DEVICE_ORDER",
)
DRIVER_FAULT = Rule(
    "gpu-hidden",
    Severity.WARNING,
    "A driver is installed, but shows no GPU",
    "NVML failed, or a variable hides every GPU. After a driver upgrade, a reboot often helps.",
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
    "kvserve's rules for vLLM and SGLang cover CPUs, NVIDIA GPUs and AMD GPUs whose gfx target is known. "
    "Elsewhere it applies only those that hold everywhere, and `up` verifies the rest once the engine runs.",
    unknown=True,
)


def apply_variables(options: Options, machine: Machine) -> tuple[Options, Machine]:
    """The profile's variables choose GPUs as in a shell. The launch's own pin then replaces them."""
    choosers = choosers_of(machine)
    if not choosers:
        return options, machine
    kept = {
        name: value
        for name, value in options.env.items()
        if name not in choosers and (name != ORDER or value == BUS_ORDER)
    }
    return replace(options, env=kept), seen_under(machine, options.env)


def review_devices(backend: Backend, request: Request) -> Iterator[Finding]:
    machine, gpus = request.machine, request.gpus
    if machine.gpu_fault and request.options.gpus != ():
        fix = "See what nvidia-smi says." if "NVML" in machine.gpu_fault else "Correct or unset the variable."
        yield DRIVER_FAULT.found(f"{machine.gpu_fault}.", fix=fix)
    if not gpus:
        return
    if other := next((gpu for gpu in gpus if not _has_rules(backend, gpu)), None):
        yield OTHER_VENDOR.found(f"kvserve has no kernel or overhead rules for {other.name}.")
    elif all(gpu.vendor == NVIDIA.name and not gpu.device for gpu in gpus):
        yield from _review_driver(backend, request)
        yield from _review_generations(backend, request)
        yield from _review_numbering(request)
    if len(gpus) > 1 and any(gpu.mig for gpu in gpus):
        yield MIG_SPLIT.found(
            f"The server would span {len(gpus)} devices, with a MIG instance among them.",
            field="gpus",
            fix="Use one instance, or turn MIG off.",
            set={"gpus": [machine.gpus.index(gpus[0])], "parallel": None},
        )
    if gpus[0].unified and backend.fills_share:
        fix = "Keep memory_fraction well below what is free, or set kv_cache.size."
        yield UNIFIED_MEMORY.found(
            f"{gpus[0].name} shares its memory with the host.", field="memory_fraction", fix=fix
        )
    for gpu in gpus:
        if gpu.holders:
            yield MEMORY_HELD.found(f"{gpu.name}: {describe_holders(gpu)}.")


def _has_rules(backend: Backend, gpu: Gpu) -> bool:
    """An export for an unknown NVIDIA GPU has a finding of its own."""
    return backend.loads_gguf or (vendor_of(gpu).has_rules and bool(gpu.arch or gpu.vendor == NVIDIA.name))


def _review_driver(backend: Backend, request: Request) -> Iterator[Finding]:
    machine, built_for = request.machine, request.engine.cuda
    if not (built_for and machine.cuda and machine.cuda[0] < built_for[0]):
        return
    message = (
        f"Driver {machine.driver} runs CUDA {machine.cuda[0]}, and this {backend.title} was built for "
        f"CUDA {built_for[0]}."
    )
    fix = f"Upgrade the driver, or install a build for CUDA {machine.cuda[0]}."
    has_geforce = any("GeForce" in gpu.name for gpu in request.gpus)
    is_on_path = "compat" in request.options.env.get("LD_LIBRARY_PATH", "")
    if (request.engine.loads_cuda_compat or is_on_path) and not has_geforce:
        yield FORWARD_COMPATIBILITY.found(f"{message} It starts only if cuda-compat bridges that.", fix=fix)
    else:
        yield DRIVER_TOO_OLD.found(message, fix=fix)


def _review_generations(backend: Backend, request: Request) -> Iterator[Finding]:
    """vLLM and SGLang have rules of their own for old GPUs, and llama.cpp's PTX runs on any newer one."""
    built_for = request.engine.cuda
    for gpu in request.gpus:
        if not (built_for and gpu.capability):
            continue
        if backend.splits_by_layer and built_for[0] >= 13 and gpu.capability < (7, 5):
            needed = "12"
        elif not backend.splits_by_layer and built_for < (12, 8) and gpu.capability >= (10, 0):
            needed = "12.8 or later"
        else:
            continue
        yield CUDA_LACKS_GPU.found(
            f"This {backend.title} has no code for {gpu.name}, of compute capability {gpu.capability_text}.",
            fix=f"Install a build for CUDA {needed}.",
        )
        return


def _review_numbering(request: Request) -> Iterator[Finding]:
    machine, names = request.machine, " and ".join(dict.fromkeys(gpu.name for gpu in request.gpus))
    kinds = {(card[0].name, card[0].arch) for card in machine.cards}
    if machine.is_in_bus_order or len(kinds) < 2 or len(request.gpus) >= len(machine.cards):
        return
    if any(entry.strip().isdecimal() for entry in (machine.choice or "").split(",")):
        yield GPU_NUMBERING.found(
            f"CUDA_VISIBLE_DEVICES={machine.choice} is read in nvidia-smi's order, so {names} is used.",
            fix=f"Name the GPU by its UUID, or set {ORDER}={BUS_ORDER} to confirm that order.",
        )
    elif machine.choice is None and request.options.gpus is None:
        message = f"The GPUs differ, and {names} is used because nvidia-smi lists it first."
        yield GPU_NUMBERING.found(message, field="gpus", fix="Choose in gpus.", severity=Severity.INFO)


def describe_holders(gpu: Gpu) -> str:
    largest = sorted(gpu.holders, key=lambda holder: -(holder.used_bytes or 0))[:5]
    return ", ".join(
        f"{holder.name} (pid {holder.pid}) holds "
        + (format_size(holder.used_bytes) if holder.used_bytes else "an unknown amount")
        for holder in largest
    )
