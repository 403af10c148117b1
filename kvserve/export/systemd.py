"""A system unit that runs `kvserve up`, from this installation and as this user."""

import math
import os
import pwd
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from kvserve.core.errors import ExitCode, UsageError
from kvserve.core.findings import Finding
from kvserve.core.launch import SYSTEM_PATH
from kvserve.core.secrets import secrets_of
from kvserve.export import findings
from kvserve.export.secrets import HUB_TOKEN
from kvserve.export.shell import THROUGH_SHELL
from kvserve.hardware.nvidia import BUS_ORDER, ORDER
from kvserve.hardware.visibility import chooser_of
from kvserve.planning.plan import Plan
from kvserve.profile.loading import parse_assignments
from kvserve.profile.schema import ENGINE_KEYS
from kvserve.profile.writing import profile_text

_RETRY_CANNOT_HELP = (ExitCode.NO, ExitCode.USAGE, ExitCode.ENGINE_FAILED)
_STOP_MARGIN_SECONDS = 15
_EXPOSED = "A secret from --set or standard input would stand in the unit, which every user can read."
_KEEP_IT_OUT = "Put it into the unit's environment file, or into a profile's file."


def review_unit(plan: Plan, arguments: Sequence[str]) -> Iterator[Finding]:
    if _holds_secret(plan, arguments):
        yield findings.SECRET_EXPOSED.found(_EXPOSED, fix=_KEEP_IT_OUT)


def _holds_secret(plan: Plan, arguments: Sequence[str]) -> bool:
    tree = {} if plan.profile.path else plan.profile.as_tree(plan.backend.name)
    changes = (parse_assignments([word]) for flag, word in pairwise(arguments) if flag == "--set")
    return bool(secrets_of([tree, *changes]))


def systemd_unit(plan: Plan, arguments: Sequence[str] = ()) -> str:
    """`arguments` follow the profile in the command, as they were given to `render`."""
    if _holds_secret(plan, arguments):
        raise UsageError(f"{_EXPOSED} {_KEEP_IT_OUT}")
    options, name = plan.decision.options, plan.profile.name
    key, embedded = options.server.api_key_env, _embedded_profile(plan)
    stop_seconds = math.ceil(options.health.stop_timeout) * (2 if options.kv_cache.persist else 1)
    command = [*_kvserve(), "up", str(plan.profile.path or "-"), *arguments]
    lines = [
        "[Unit]",
        f"Description=kvserve {name} ({plan.backend.title})",
        "Wants=network-online.target",
        "After=network-online.target",
        "",
        "[Service]",
        "Type=notify",
        f"User={_user()}",
        f"WorkingDirectory=-{_working_directory()}",
        f"Environment={_quoted('PATH=' + _search_path(plan))}",
        *(f"Environment={_quoted(assignment)}" for assignment in _gpu_choice(plan)),
        f"# Holds {f'{key}=..., and ' if key else ''}{HUB_TOKEN}=... for a gated model. Give it mode 600.",
        f"EnvironmentFile={'' if key else '-'}/etc/kvserve/{name}.env",
        f"ExecStart={' '.join(_quoted(word.replace('$', '$$')) for word in command)}",
        *(["StandardInput=data"] if embedded else []),
        *(f"StandardInputText={_indented(_escaped(line))}" for line in embedded),
        "# A download may take hours; kvserve applies health.startup_timeout after it.",
        "TimeoutStartSec=infinity",
        "WatchdogSec=60",
        f"TimeoutStopSec={stop_seconds + _STOP_MARGIN_SECONDS}",
        "KillMode=mixed",
        f"Restart={'no' if options.restart.policy == 'never' else 'on-failure'}",
        "RestartSec=30",
        f"RestartPreventExitStatus={' '.join(str(code.value) for code in _RETRY_CANNOT_HELP)}",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def _embedded_profile(plan: Plan) -> list[str]:
    """The lines of a profile that came from standard input, and so has no file to name."""
    if plan.profile.path:
        return []
    tree = dict(plan.profile.as_tree(plan.backend.name))
    section = {key: tree.pop(key) for key in ENGINE_KEYS if key in tree}
    tree |= {"backend": plan.backend.name} | ({"backends": {plan.backend.name: section}} if section else {})
    return profile_text(tree).removesuffix("\n").split("\n")


def _kvserve() -> tuple[str, ...]:
    script = Path(sys.executable).with_name("kvserve")
    # -P: a folder named kvserve in the working directory must not stand in for the package.
    words = (str(script),) if script.is_file() else (sys.executable, "-P", "-m", "kvserve")
    # systemd refuses these characters in the program's path, but not in an argument.
    return (*THROUGH_SHELL, *words) if re.search(r"[\"'\\$\x00-\x1f\x7f]", words[0]) else words


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name.replace("%", "%%")
    except KeyError:
        return str(os.getuid())


def _working_directory() -> str:
    """Relative paths in --set and args start from it. This setting knows no quotes or escapes."""
    folder = str(Path.cwd())
    if not folder.isprintable():
        raise UsageError(f"a unit cannot name the folder {folder!r}; run render from another one")
    return folder.replace("%", "%%") + ("/" if folder.endswith((" ", "\\")) else "")


def _search_path(plan: Plan) -> str:
    """A service gets a bare PATH, on which neither the engine nor its build tools would be found."""
    folders = (plan.launch.engine_bin, str(Path(sys.executable).parent), *SYSTEM_PATH)
    return ":".join(dict.fromkeys(filter(None, folders)))


def _gpu_choice(plan: Plan) -> list[str]:
    """A service does not inherit the shell's choice of GPUs, under which the profile was checked."""
    machine = plan.facts.machine
    if machine.choice is None:
        return []
    order = [f"{ORDER}={BUS_ORDER}"] if machine.is_in_bus_order else []
    return [f"{chooser_of(machine)}={machine.choice}", *order]


def _escaped(text: str) -> str:
    plain = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return "".join(
        character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
        for character in plain
    )


def _quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w/.,:=+@-]+", word, re.ASCII) else f'"{_escaped(word)}"'


def _indented(line: str) -> str:
    """systemd strips the spaces that a value starts with."""
    return f"\\s{line[1:]}" if line.startswith(" ") else line
