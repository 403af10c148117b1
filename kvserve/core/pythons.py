"""Programs in Python environments, and where each environment keeps its packages."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from kvserve.core.storage import fingerprint, recall, remember

_ASK_SECONDS = 10


def own_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if entry]


def find_program(name: str) -> str | None:
    """PATH first, then beside this Python, whose environment may not be activated."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*(\.exe)?", Path(program).name))


def folders_of(program: str) -> list[Path]:
    """Where the Python behind this interpreter or script finds its packages."""
    python = interpreter_of(program)
    if python is None:
        return []
    if python == sys.executable:
        return own_folders()
    key, stamp = f"{python} {os.environ.get('PYTHONPATH', '')}", fingerprint([Path(python)])
    folders = recall("python", key, stamp)
    if folders is None:
        import subprocess

        code = "import sys; del sys.path[0]; import json; print(json.dumps(sys.path))"
        try:
            asked = subprocess.run(
                [python, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_SECONDS
            )
            folders = json.loads(asked.stdout.splitlines()[-1])
        except (OSError, ValueError, IndexError, subprocess.SubprocessError):
            return []
        remember("python", key, folders, stamp)
    return [Path(folder) for folder in folders]


def interpreter_of(program: str) -> str | None:
    """The program itself if it is a Python, or else the Python that runs it as a script."""
    if is_python(program):
        return program
    script = Path(program)
    try:
        with script.open("rb") as file:
            head = os.fsdecode(file.read(1024))
    except OSError:
        return None
    # Installers write a shell preamble where the path is long or has spaces.
    named = re.match(r"#!/bin/sh\n'''exec' (?:['\"](.+?)['\"]|(\S+)) |#! ?(?:/usr/bin/env +)?(\S+)", head)
    candidate = named and (named[1] or named[2] or named[3])
    if not candidate or not is_python(candidate):
        return None
    return shutil.which(candidate) or shutil.which("python", path=script.resolve().parent)
