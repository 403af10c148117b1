"""Finding an installed SGLang. One wheel serves all hardware, so its torch tells what it can use."""

import re
from contextlib import suppress
from dataclasses import replace

from kvserve.backends.contract.records import Engine
from kvserve.backends.sglang import history
from kvserve.backends.shared import python_engine
from kvserve.core import pythons
from kvserve.hardware.vendor import Accelerator
from kvserve.profile.schema import Options


def find_build(options: Options) -> Engine | None:
    engine = python_engine.find_engine(options, "sglang", ("-m", "sglang.launch_server"), history.NEWEST)
    for folder in pythons.folders_of(engine.command[0]) if engine and not engine.accelerator else ():
        with suppress(OSError):
            # A Mac's torch has neither mark, and SGLang can use the GPU there.
            mark = re.search(rb"(?m)(\+cpu)|^hip\b.*= '", (folder / "torch/version.py").read_bytes())
            return (
                replace(engine, accelerator=Accelerator.CPU if mark[1] else Accelerator.ROCM)
                if engine and mark
                else engine
            )
    return engine
