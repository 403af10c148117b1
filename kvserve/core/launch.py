"""How to start an engine. A launch names where the API key comes from, and never holds it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    unset_env: tuple[str, ...] = ()
    env_from: Mapping[str, str] = field(default_factory=dict)
    """The engine's variable -> the user's variable whose secret value it gets."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Private files to write first, by the name that stands in argv. `${NAME}` is a variable's value."""
    local_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that only `up` sets. `{scratch}` is a private folder that is empty at each start."""

    def __repr__(self) -> str:
        """`argv` and `env` hold whatever secrets the profile spells out."""
        return f"<Launch {self.argv[0]}>"

    @property
    def engine_bin(self) -> str | None:
        """Goes first on PATH: engines build kernels with a bare `ninja`, which pip installs beside them."""
        # Behind a wrapper, such as numactl, the engine is a later word.
        later = (path for path in map(Path, self.argv[1:]) if path.parent.name == "bin")
        for program in filter(Path.is_absolute, (Path(self.argv[0]), *later)):
            # A script's link leads into its environment, but that of a Python leads out of it.
            is_script_link = os.path.islink(program) and not re.fullmatch(r"python[\d.]*", program.name)  # noqa: PTH114 (never raises)
            folder = str((Path(os.path.realpath(program)) if is_script_link else program).parent)
            # Moving a system folder up would hide the tools that the user put before it.
            if folder not in SYSTEM_PATH:
                return folder
        return None

    def as_json(self) -> dict[str, object]:
        return {
            "argv": list(self.argv),
            "env": dict(self.env),
            "unset_env": list(self.unset_env),
            "env_from": dict(self.env_from),
            "files": dict(self.files),
        }
