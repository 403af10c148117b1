"""Plan a profile for an engine's image on another machine, where nothing of this one applies."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvserve.backends import get_backend
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.container import images_of
from kvserve.backends.contract.records import Engine
from kvserve.core.engines import BACKENDS
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding, Severity
from kvserve.core.releases import Release
from kvserve.export import findings
from kvserve.export.images import is_official, official_image, release_of
from kvserve.hardware.amd import AMD
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import CHOOSER, NVIDIA
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import vendor_of
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Facts, Gatherer
from kvserve.planning.plan import Plan
from kvserve.planning.targets import gpu_for
from kvserve.profile.loading import Profile
from kvserve.profile.schema import Options

_IMAGE_NAME = re.compile(r"[A-Za-z\d\[][\w.:/@\[\]-]*", re.ASCII)
_NO_IMAGE = "name-an-image"
_UNKNOWN_GPU = Gpu("an unknown GPU", NVIDIA.name, None, None, None)
_UNKNOWN_MACHINE = Machine((_UNKNOWN_GPU,))
_PLENTY = 64


@dataclass(frozen=True)
class Target:
    plan: Plan
    image: str


class _ImageGatherer(Gatherer):
    def __init__(
        self,
        machine: Machine,
        engine_version: str | None,
        tagged: Release | None,
        *,
        image: str | None,
        is_own_image: bool,
    ) -> None:
        super().__init__(machine, engine_version)
        self._tagged, self._is_own_image = tagged, is_own_image
        self._is_for_vulkan = "vulkan" in (image or "")

    def engine(self, backend: Backend, options: Options) -> Engine:
        command = images_of(backend).command
        if self._is_own_image and options.command:
            command = options.command + (command[1:] if len(options.command) == 1 else ())
        engine = replace(
            backend.assume(self.release or options.release or self._tagged or backend.newest),
            command=command,
            is_own_build=self._is_own_image,
        )
        # Without a GPU, the image is that of the CPU build.
        if not self.machine.gpus or options.gpus == ():
            return replace(engine, accelerator=Accelerator.CPU)
        if self._is_for_vulkan and backend.loads_gguf:
            return replace(engine, accelerator=Accelerator.VULKAN)
        is_rocm = not self._is_own_image and all(gpu.vendor == AMD.name for gpu in self.machine.gpus)
        return replace(engine, accelerator=Accelerator.ROCM) if is_rocm else engine

    def facts(self, backend: Backend, profile: Profile) -> Facts:
        facts = replace(super().facts(backend, profile), environment=images_of(backend).variables)
        is_unknown = self.machine is _UNKNOWN_MACHINE
        return (
            replace(facts, machine=_unknown_gpus(backend, profile.options(backend.name)))
            if is_unknown
            else facts
        )


def plan_target(profile: Profile, gpu: str | None, engine_version: str | None, image: str | None) -> Target:
    if image is not None and not _IMAGE_NAME.fullmatch(image):
        raise UsageError(f"--image {image!r}: write an image's name, as in vllm/vllm-openai:v0.26.0")
    owner = next(
        (each for each in map(get_backend, BACKENDS) if is_official(images_of(each), image or "")), None
    )
    if owner and profile.options().backend == "auto":
        profile = profile.with_changes({"backend": owner.name})
    elif owner and profile.options().backend != owner.name:
        raise UsageError(f"--image {image} holds {owner.title}; add --backend {owner.name}, or name another")
    tagged = release_of(images_of(owner), image) if owner and image else None
    machine = _machine(profile, gpu)
    is_own_image = bool(image and not owner)
    gatherer = _ImageGatherer(machine, engine_version, tagged, image=image, is_own_image=is_own_image)
    plan = plan_with(profile, gatherer)
    planned, found = plan.facts.engine.release, []
    if machine is _UNKNOWN_MACHINE and plan.decision.request.gpus:
        found.append(
            findings.GPU_ASSUMED.found(
                "This machine has no GPU for a container, so the export assumes an NVIDIA GPU, unchecked.",
                fix="Name the target's GPUs, as in --gpu h100, or pass --gpu none for the CPU.",
            )
        )
    if image and (tagged != planned if tagged else not (engine_version or plan.decision.options.release)):
        found.append(
            findings.IMAGE_RELEASE.found(
                f"The command is for {plan.backend.title} {planned}, and {image} "
                + (f"holds {tagged}." if tagged else "does not tell its release."),
                fix="Name the image's release with --engine-version.",
            )
        )
    if not is_own_image:
        found += _review_official(plan, is_chosen=image is None)
    official = official_image(images_of(plan.backend), _hardware(plan), planned)
    return Target(plan.with_findings(found), image or official or _NO_IMAGE)


def node_count(plan: Plan) -> int:
    """An engine with no multi-node mode leaves `parallel.nodes` out, with a finding."""
    return 1 if "parallel.nodes" in plan.backend.unsupported else plan.decision.options.parallel.nodes


def _machine(profile: Profile, gpu: str | None) -> Machine:
    """With no --gpu: one like this machine, but idle, or else the profile's target."""
    gpu = gpu_for(profile, gpu)
    seen = Gatherer(gpu).machine
    usable = tuple(each for each in seen.gpus if vendor_of(each).containers)
    if gpu is not None:
        if other := next((vendor_of(each).title for each in seen.gpus if each not in usable), None):
            raise UsageError(
                f"--gpu {gpu}: no image has Metal, so a container cannot use {other}'s GPU; "
                "pass --gpu none for the CPU, or use --format shell"
            )
        return seen
    if usable:
        cards = tuple(tuple(map(_idle, card)) for card in seen.cards)
        return Machine(
            tuple(map(_idle, usable)),
            cards=cards,
            choice=seen.choice,
            is_in_bus_order=seen.is_in_bus_order,
        )
    if target := profile.options().target:
        return _machine(profile, target)
    return Machine() if profile.options().gpus == () else _UNKNOWN_MACHINE


def _idle(gpu: Gpu) -> Gpu:
    return replace(gpu, holders=(), free_bytes=gpu.free_bytes if gpu.unified else gpu.total_bytes)


def _unknown_gpus(backend: Backend, options: Options) -> Machine:
    """Enough for whatever the profile names. Only an engine that takes every GPU must see no spare one."""
    listed = options.gpus or ()
    chosen = len(options.env.get(CHOOSER, "").split(","))
    spare = (
        chosen
        if backend.splits_by_layer
        else max(_PLENTY, options.parallel.tensor * options.parallel.pipeline)
    )
    count = max([spare, *(entry + 1 for entry in listed if isinstance(entry, int))])
    handles = [*map(str, range(count)), *(entry for entry in listed if isinstance(entry, str))]
    return Machine(tuple(replace(_UNKNOWN_GPU, handle=handle) for handle in handles))


def _hardware(plan: Plan) -> str:
    gpus = plan.decision.request.gpus
    if not gpus:
        return "cpu"
    return (
        gpus[0].arch if gpus[0].arch and gpus[0].arch in images_of(plan.backend).variants else gpus[0].vendor
    )


def _review_official(plan: Plan, *, is_chosen: bool) -> Iterator[Finding]:
    backend, request, hardware = plan.backend, plan.decision.request, _hardware(plan)
    images, name = images_of(backend), f"{backend.title} {request.release}"
    image = official_image(images, hardware, request.release)
    if is_chosen and image is None:
        where = "the CPU" if hardware == "cpu" else f"{vendor_of(request.gpus[0]).title} GPUs"
        fix = "Name an image with --image, or choose another engine, release or --gpu."
        yield findings.NO_IMAGE.found(f"kvserve knows no official image of {name} for {where}.", fix=fix)
    elif is_chosen:
        caveat = images.build_caveat if request.release.is_build else images.variants[hardware].caveat
        if caveat:
            yield findings.IMAGE_CAVEAT.found(f"{image}: {caveat}", fix="--image names another image.")
    if not (images.can_download or request.source.is_local):
        yield findings.IMAGE_CANNOT_DOWNLOAD.found(
            f"The image of {backend.title} cannot download {request.source.text}.",
            field="model.gguf",
            fix="Name a local file, or use llama-server.",
            set={"backend": "llamacpp"},
        )
    if request.options.command:
        yield findings.SETTING_DROPPED.found(
            f"The image's own {images.command[0]} runs, not {request.options.command[0]}.",
            field=f"backends.{backend.name}.command",
            fix="With an --image of your own, the command is kept.",
            severity=Severity.INFO,
        )
