"""A profile's `target`: the GPUs that it is meant for."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.hardware.machine import Machine
from kvserve.profile.loading import Profile

ELSEWHERE = Rule(
    "target-differs",
    Severity.INFO,
    "This machine is not the profile's target",
    "`target` stands in for `--gpu` only where this machine has no GPU, and `up` always judges the real "
    "machine. Pass `--gpu` to ask about the target from here.",
)


def target_machine(profile: Profile) -> Machine | None:
    if not (target := profile.options().target):
        return None
    from kvserve.hardware.catalogue import named_machine

    try:
        return named_machine(target)
    except UsageError as error:
        raise profile.fault("target", str(error).removeprefix("--gpu ")) from None


def gpu_for(profile: Profile, gpu: str | None) -> str | None:
    """What a question about the profile takes as `--gpu`. A GPU whose driver fails still counts as one."""
    if not target_machine(profile) or gpu is not None:
        return gpu
    from kvserve.hardware.detect import local_machine

    here = local_machine()
    return None if here.gpus or here.gpu_fault else profile.options().target


def review_target(profile: Profile, request: Request) -> Iterator[Finding]:
    target = request.options.target
    if not (target and request.machine.is_local and (meant := target_machine(profile))):
        return
    kinds = [{(gpu.vendor, gpu.capability) for gpu in each.gpus} for each in (meant, request.machine)]
    if kinds[0] != kinds[1]:
        message = f"The profile is meant for {target}, and this answer is for the machine that you are on."
        yield ELSEWHERE.found(message, field="target")
