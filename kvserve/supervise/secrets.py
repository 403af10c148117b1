"""The engine's environment and private files, which hand it secrets outside its arguments."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kvserve.core.errors import EngineFailed
from kvserve.core.launch import Launch
from kvserve.core.storage import write_atomically

# The service manager's line belongs to the supervisor.
_NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


def secret(variable: str) -> str:
    """A key that comes from a file often ends in a line break, which no client can send."""
    return os.environ.get(variable, "").strip()


def environment_for(launch: Launch, scratch: Path | None = None) -> dict[str, str]:
    dropped = {*launch.unset_env, *_NOT_INHERITED}
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    local = {name: value.replace("{scratch}", str(scratch)) for name, value in launch.local_env.items()}
    keys = {name: secret(source) for name, source in launch.env_from.items()}
    environment = inherited | local | dict(launch.env) | keys
    if folder := launch.engine_bin:
        environment["PATH"] = f"{folder}:{environment.get('PATH') or os.defpath}"
    return environment


def write_files(launch: Launch, folder: Path) -> dict[str, Path]:
    """Empty the folder and write the launch's private files. Returns them by their names in its arguments."""
    paths = {name: folder / name for name in launch.files}
    try:
        shutil.rmtree(folder, ignore_errors=True)
        if launch.local_env:
            folder.mkdir(mode=0o700, exist_ok=True)
        for name, text in launch.files.items():
            write_atomically(paths[name], re.sub(r"\$\{(\w+)\}", lambda match: secret(match[1]), text), 0o600)
    except OSError as error:
        raise EngineFailed(f"Cannot write to {folder} ({error.strerror}); set KVSERVE_STATE_DIR.") from None
    return paths


def remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
