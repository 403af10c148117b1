"""Finding the installed vLLM, and what it can do on this machine."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path

from kvserve.backends.contract.records import Engine
from kvserve.backends.shared.python_engine import find_engine
from kvserve.backends.vllm import history
from kvserve.core import pythons
from kvserve.core.records import record
from kvserve.profile.schema import Options

SAMPLER_SWITCH, COMPATIBILITY_SWITCH = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ENABLE_CUDA_COMPATIBILITY"


@record
class Build(Engine):
    has_avx512: bool | None = None
    """Whether this CPU can run an FP8 cache. None where that cannot be told."""
    flashinfer_sampler: bool | None = None
    """What a variable asks for. None leaves it to the release."""
    has_aiter: bool = True
    """AMD's kernel library, which the ROCm images hold."""
    aiter_switches: Mapping[str, bool] = field(default_factory=dict)


def is_true(value: str) -> bool:
    return value.strip().lower() in ("1", "true")


def build_of(engine: Engine) -> Build:
    return engine if isinstance(engine, Build) else Build(**vars(engine))


def find(options: Options) -> Engine | None:
    engine = find_engine(options, "vllm", ("-m", "vllm.entrypoints.cli.main", "serve"), history.NEWEST)
    if engine is None:
        return None
    variables = {**os.environ, **options.env}
    switches = {name: is_true(value) for name, value in variables.items()}
    return replace(
        build_of(engine),
        loads_cuda_compat=switches.get(COMPATIBILITY_SWITCH, False),
        has_avx512=_has_avx512() if engine.accelerator == "cpu" else None,
        flashinfer_sampler=switches.get(SAMPLER_SWITCH),
        has_aiter=engine.accelerator != "rocm" or _has_aiter(engine.command[0]),
        aiter_switches={name: is_on for name, is_on in switches.items() if "_USE_AITER" in name},
    )


def _has_aiter(program: str) -> bool:
    return any(
        any(folder.glob(name)) for folder in pythons.folders_of(program) for name in ("aiter*", "amd_aiter*")
    )


def _has_avx512() -> bool | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "avx512f" in next((line.split() for line in lines if line.startswith("flags")), [])
    return None
