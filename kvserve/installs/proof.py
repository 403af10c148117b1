"""Show that an engine which was just installed runs, and sees the GPU."""

import os
import re
import subprocess

from kvserve.backends.llamacpp.helptext import accelerator_in
from kvserve.core.engines import ENGINES
from kvserve.core.errors import EngineFailed
from kvserve.hardware.machine import Machine
from kvserve.hardware.vendor import Accelerator
from kvserve.installs.choice import INSTALLABLE, gpu_variants
from kvserve.installs.store import Install
from kvserve.installs.tools import started

_SECONDS = 600
_LAST_LINES = 6
_COUNT_GPUS = "import {}, torch; print('GPUs:', torch.cuda.device_count() * torch.cuda.is_available())"


def prove(install: Install, machine: Machine) -> str:
    """What was seen, in a sentence. A build for a GPU that is not here, as in an image, need not run."""
    runs, sees_gpu, said = _try(install)
    variants = gpu_variants(machine)
    if install.variant not in (Accelerator.CPU, *variants):
        seen = "It runs" if runs else f"It does not start here ({said[-1]})"
        return f"{seen}. This machine has no GPU for {install.variant}, so that part is not proved."
    if runs and install.variant == Accelerator.CPU:
        return "It runs on the CPU."
    if runs and sees_gpu:
        return f"It runs, and sees the {machine.gpus[0].name}."
    fault = f"does not see the {machine.gpus[0].name}" if runs else "does not start"
    offered = INSTALLABLE[install.engine].variants
    others = [f"--variant {each}" for each in variants if each in offered and each != install.variant]
    advice = f"Check the driver and system libraries{''.join(f', or try {each}' for each in others)}."
    headline = (
        f"The {install.variant} build of {install.engine} {install.release} {fault}, so it was removed."
    )
    raise EngineFailed("\n".join([f"{headline} {advice}", *said]))


def _try(install: Install) -> tuple[bool, bool, list[str]]:
    is_llama = ENGINES[install.engine].loads_gguf
    arguments = ["--list-devices"] if is_llama else ["-I", "-c", _COUNT_GPUS.format(install.engine)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    try:
        with started([install.program, *arguments], env) as tried:
            said, _ = tried.communicate(timeout=_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        return False, False, [str(error)]
    sees_gpu = accelerator_in(said) == install.variant if is_llama else re.search(r"(?m)^GPUs: [1-9]", said)
    last = said.strip().splitlines()[-_LAST_LINES:] or [f"status {tried.returncode}"]
    return tried.returncode == 0, bool(sees_gpu), last
