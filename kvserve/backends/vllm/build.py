"""Finding the installed vLLM, and what it can do on this machine."""

import platform
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvserve.backends.contract.records import Engine
from kvserve.backends.shared import hf_engine
from kvserve.backends.vllm import history
from kvserve.profile.schema import Options


def find(options: Options) -> Engine | None:
    module = ("-m", "vllm.entrypoints.cli.main", "serve")
    engine = hf_engine.find_engine(options, "vllm", module, history.NEWEST)
    return replace(engine, traits=_cpu_traits()) if engine and engine.accelerator == "cpu" else engine


def _cpu_traits() -> dict[str, object]:
    """Whether this CPU can run an FP8 cache. Left out where that cannot be told."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return {"avx512": False}
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
        return {"avx512": "avx512f" in flags}
    return {}
