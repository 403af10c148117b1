"""A launch as POSIX shell. Secrets appear only as references to their variables."""

import re
import shlex
from collections.abc import Mapping, Sequence

from kvserve.core.launch import Launch

VARIABLE = re.compile(r"\$\{(\w+)\}")
"""A reference in the text of a launch's private file."""

THROUGH_SHELL = ("/bin/sh", "-c", 'exec "$@"', "sh")
"""Starts a program whose path the caller would misread."""


def shell_script(launch: Launch, first_on_path: str | None = None) -> str:
    prefix = [f"-u {shlex.quote(name)}" for name in launch.unset_env if name not in launch.env_from]
    env = dict(launch.env)
    if first_on_path:
        rest = shlex.quote(env.pop("PATH")) if "PATH" in env else '"$PATH"'
        prefix.append(f"PATH={shlex.quote(first_on_path)}:{rest}")
    prefix += [shlex.quote(f"{name}={value}") for name, value in env.items()]
    lines = [f"env {' '.join(prefix)}"] if prefix else []
    # env takes any word with = for one more variable.
    lines += flag_lines((*THROUGH_SHELL, *launch.argv) if "=" in launch.argv[0] else launch.argv)
    writes = "".join(f"{write_private_file(name, text)} &&\n" for name, text in launch.files.items())
    return writes + secret_assignments(launch.env_from) + continued(lines)


def secret_assignments(sources: Mapping[str, str]) -> str:
    """As assignments, and not arguments, the values never show in the process list."""
    return "".join(f'{name}="${{{source}:?}}" ' for name, source in sources.items())


def continued(lines: Sequence[str]) -> str:
    return " \\\n  ".join(lines) + "\n"


def flag_lines(argv: Sequence[str]) -> list[str]:
    """The quoted words, with each flag on a line of its own."""
    lines: list[str] = []
    for word in argv:
        if not lines or re.match(r"--[A-Za-z]|-[A-Za-z]{2}", word):
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return lines


def write_private_file(name: str, template: str) -> str:
    escaped = template.replace("\\", "\\\\").replace("%", "%%").replace("\n", "\\n")
    layout = re.sub(r"^-", r"\\055", VARIABLE.sub("%s", escaped))
    values = "".join(f' "${{{variable}:?}}"' for variable in VARIABLE.findall(template))
    path = shlex.quote(name)
    # A file that is already there would keep its mode.
    return f"(umask 077; rm -f {path}; printf {shlex.quote(layout)}{values} > {path})"
