"""Find llama-server, and learn what the build can do."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvserve.backends.arguments import Catalogue, Grammar, known_flag
from kvserve.backends.llamacpp.helptext import cache_types_in, flags_in
from kvserve.backends.python_engine import find_program
from kvserve.backends.records import Engine
from kvserve.core.releases import release
from kvserve.core.storage import fingerprint, recall, remember

_ASK_SECONDS = 30


def find_server(command: Sequence[str], catalogue: Catalogue) -> Engine | None:
    program = shutil.which(command[0]) if command else find_program("llama-server")
    if program is None:
        return None
    words = (program, *command[1:])
    stamp = fingerprint(map(Path, words))
    build = recall("llama-server", " ".join(words), stamp)
    if build is None:
        build = _examine(words, catalogue)
        if build is None:
            return Engine(catalogue.releases[-1], words, is_installed=True, release_is_known=False)
        remember("llama-server", " ".join(words), build, stamp)
    grammar = Grammar(tuple(map(known_flag, build["flags"])), is_argparse=False)
    return Engine(release(build["release"]), words, True, grammar=grammar, traits=build["traits"])


def _examine(command: Sequence[str], catalogue: Catalogue) -> dict[str, Any] | None:
    import subprocess

    try:
        asked = subprocess.run(
            [*command, "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    help_text = asked.stdout.decode(errors="replace")
    flags = flags_in(help_text)
    if not flags:
        return None
    names = {name for flag in flags for name in flag.names}
    nearest = min(catalogue.releases, key=lambda known: len(names ^ set(catalogue.grammar(known).by_name)))
    return {
        "release": _conda_release(Path(command[0])) or str(nearest),
        "flags": [[*flag.names, flag.arity] for flag in flags],
        "traits": {"cache_types": cache_types_in(help_text)},
    }


def _conda_release(program: Path) -> str | None:
    records = (program.resolve().parent.parent / "conda-meta").glob("llama.cpp-*.json")
    found = (re.match(r"llama\.cpp-(\d[\d.]*)-", record.name) for record in records)
    return next((match[1] for match in found if match), None)
