"""What it takes to repeat a comparison: the machine, the engine, the model and the commands."""

import platform
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

from kvserve import __version__
from kvserve.compare.results import Environment, Setup
from kvserve.core.secrets import Mask
from kvserve.export.secrets import by_reference
from kvserve.export.shell import shell_script
from kvserve.hardware.machine import Machine
from kvserve.planning.plan import Plan, gpu_json


def describe_environment(machine: Machine, command: str) -> Environment:
    return Environment(
        kvserve_version=__version__,
        command=command,
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        system=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        cpu_cores=psutil.cpu_count(),
        gpus=[gpu_json(gpu) for gpu in machine.gpus],
        driver=machine.driver,
        cuda="{}.{}".format(*machine.cuda) if machine.cuda else None,
    )


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"(?m)^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def describe_setup(plan: Plan) -> Setup:
    """As planned. What the running engine reports replaces it."""
    engine, source, settings = plan.facts.engine, plan.facts.model.source, plan.settings
    return Setup(
        backend=plan.backend.name,
        engine_version=str(engine.release) if engine.release_is_known else None,
        attention_backend=settings.attention_backend,
        flash_attention=settings.flash_attention,
        k=settings.k,
        v=settings.v,
        types_verified=False,
        context=settings.context,
        model=source.text,
        model_revision=None if source.is_local else source.commit or source.revision,
        gpus=[gpu.name for gpu in plan.decision.request.gpus],
        command=command_of(plan),
    )


def command_of(plan: Plan) -> str:
    launch = by_reference(plan.launch)
    argv = tuple(Mask(plan.profile.secrets).words(launch.argv))
    return shell_script(replace(launch, argv=argv), launch.engine_bin).strip()
