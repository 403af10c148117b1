"""Whether this build of an engine can use these GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine, Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.hardware.machine import Gpu
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import vendor_of
from kvserve.hardware.visibility import listed_gpus

WRONG_BUILD = Rule(
    "wrong-build",
    Severity.ERROR,
    "The build is for other hardware",
    "An engine is built for one of CUDA, ROCm and the CPU, and cannot use a GPU of another kind.",
)
MIXED_VENDORS = Rule(
    "mixed-vendors",
    Severity.ERROR,
    "The GPUs are of different vendors",
    "A build drives the GPUs of one vendor. Only llama.cpp's Vulkan build can spread a model over several, "
    "so this is a warning where llama.cpp's build is not known.",
    unknown=True,
)
PLAIN_CPU_KERNELS = Rule(
    "cpu-kernels-plain",
    Severity.INFO,
    "This build is slow on the CPU",
    "conda-forge builds llama.cpp for the oldest x86-64 processors, without AVX. llama.cpp's own archives, "
    "and a build from source, use what the processor has.",
    "SmolLM2-135M on one thread with b9222: 0.86 CPU s for 32 tokens, against 0.37 with AVX2",
)


def _drives(engine: Engine, gpu: Gpu) -> bool:
    return engine.accelerator is None or engine.accelerator in vendor_of(gpu).accelerators


def usable_gpus(backend: Backend, engine: Engine, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """An engine that takes whatever GPUs it finds does not find those of another vendor."""
    return tuple(gpu for gpu in gpus if _drives(engine, gpu)) if backend.splits_by_layer else gpus


def review_build(backend: Backend, request: Request) -> Iterator[Finding]:
    is_all_on_gpu = request.gpus and request.options.gpu_layers == "all" and not request.options.cpu_experts
    if request.engine.has_plain_cpu_kernels and not is_all_on_gpu:
        yield PLAIN_CPU_KERNELS.found(
            "On the CPU, conda-forge's build generates about 2.3 times slower than a native one, such as "
            "that of `kvserve engines install llamacpp --source upstream`."
        )
    if len({gpu.vendor for gpu in request.gpus}) > 1:
        yield from _review_mixed(backend, request)
        return
    options, engine = request.options, request.engine
    wanted = request.gpus or listed_gpus(options, request.machine)
    if not wanted or _drives(engine, wanted[0]) or (backend.splits_by_layer and options.gpu_layers == 0):
        return
    is_for_cpu, rule = engine.accelerator == Accelerator.CPU, backend.wrong_build_rule or WRONG_BUILD
    cause = "finds no CUDA device" if is_for_cpu and engine.cuda else f"is built for {_kind(engine)}"
    instead = ", so the model is planned for the CPU" if backend.splits_by_layer else ""
    can_use_cpu = is_for_cpu or backend.splits_by_layer
    finding = rule.found(
        f"This {backend.title} {cause}, and cannot use the {wanted[0].name}{instead}.",
        field="gpus",
        fix=f"{backend.gpu_build_advice}{', or ask for the CPU' if can_use_cpu else ''}.",
        set={"gpus": "none"} if can_use_cpu else None,
    )
    # It may take a GPU of its own kind that kvserve does not see.
    yield finding if is_for_cpu else replace(finding, unknown=True)


def _kind(engine: Engine) -> str:
    kind = Accelerator(engine.accelerator or Accelerator.CPU)
    return "the CPU" if kind is Accelerator.CPU else kind.label


def _review_mixed(backend: Backend, request: Request) -> Iterator[Finding]:
    if request.engine.accelerator == Accelerator.VULKAN:
        return
    first = next((gpu for gpu in request.gpus if _drives(request.engine, gpu)), request.gpus[0])
    alike = [at for at, gpu in enumerate(request.machine.gpus) if gpu.vendor == first.vendor]
    names = " and ".join(dict.fromkeys(gpu.name for gpu in request.gpus))
    yield MIXED_VENDORS.found(
        f"One build of {backend.title} cannot span {names}"
        f"{', unless it is for Vulkan' if backend.splits_by_layer else ''}.",
        field="gpus",
        fix="List the GPUs of one vendor in gpus.",
        set={"gpus": alike},
        severity=Severity.WARNING if backend.splits_by_layer else None,
    )
