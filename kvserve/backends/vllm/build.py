"""Finding the installed vLLM, and what it can do on this machine."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvserve.backends.contract.records import Engine
from kvserve.backends.shared.python_engine import find_engine
from kvserve.backends.vllm import history
from kvserve.profile.schema import Options

SAMPLER_SWITCH, COMPATIBILITY_SWITCH = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ENABLE_CUDA_COMPATIBILITY"


@dataclass(frozen=True)
class Build(Engine):
    has_avx512: bool | None = None
    """Whether this CPU can run an FP8 cache. None where that cannot be told."""
    flashinfer_sampler: bool | None = None
    """What a variable asks for. None leaves it to the release."""


def build_of(engine: Engine) -> Build:
    return engine if isinstance(engine, Build) else Build(**vars(engine))


def find(options: Options) -> Engine | None:
    engine = find_engine(options, "vllm", ("-m", "vllm.entrypoints.cli.main", "serve"), history.NEWEST)
    if engine is None:
        return None
    variables = {**os.environ, **options.env}
    switches = {name: value.strip().lower() in ("1", "true") for name, value in variables.items()}
    return Build(
        **vars(engine) | {"loads_cuda_compat": switches.get(COMPATIBILITY_SWITCH, False)},
        has_avx512=_has_avx512() if engine.accelerator == "cpu" else None,
        flashinfer_sampler=switches.get(SAMPLER_SWITCH),
    )


def _has_avx512() -> bool | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "avx512f" in next((line.split() for line in lines if line.startswith("flags")), [])
    return None
