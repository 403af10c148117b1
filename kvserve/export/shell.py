"""A launch as POSIX shell. Secrets appear only as references to their variables."""

import re
import shlex
from collections.abc import Sequence

from kvserve.core.launch import Launch


def shell_script(launch: Launch) -> str:
    prefix = [f"-u {shlex.quote(name)}" for name in launch.unset_env]
    prefix += [shlex.quote(f"{name}={value}") for name, value in launch.env.items()]
    lines = [f"env {' '.join(prefix)}"] if prefix else []
    lines += flag_lines(launch.argv)
    # As an assignment, and not an argument of env, the key never shows in the process list.
    secrets = "".join(f'{name}="${{{source}:?}}" ' for name, source in launch.env_from.items())
    writes = "".join(f"{write_private_file(name, text)} &&\n" for name, text in launch.files.items())
    return writes + secrets + " \\\n  ".join(lines) + "\n"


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
    variables = re.findall(r"\$\{(\w+)\}", template)
    layout = re.sub(r"\$\{\w+\}", "%s", template.replace("\\", "\\\\").replace("%", "%%")).replace(
        "\n", "\\n"
    )
    values = "".join(f' "${{{variable}:?}}"' for variable in variables)
    return f"(umask 077; printf {shlex.quote(layout)}{values} > {shlex.quote(name)})"
