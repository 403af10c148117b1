"""SGLang's real parser and argument resolution, on a simulated GPU. One call starts one process."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.sglang.configs import write_model
from tests.support import environment


class Case(NamedTuple):
    """A command line with a GPU of its own. `model` is a key of CONFIGS; no capability is the CPU."""

    argv: list[str]
    capability: str | None = "9.0"
    mib: int = 81559
    model: str = "llama-8b"
    files: dict[str, str] | None = None
    """What `--config` may name."""
    env: dict[str, str] | None = None


class Result(NamedTuple):
    error: str | None
    resolved: dict | None
    """SGLang's arguments after resolution, by the names of its ServerArgs."""


def validate(command_lines, capability="9.0", mib=81559, model="llama-8b", files=None):
    """One Result for each Case, or for each list of the words after `sglang serve`.

    The value of --model-path is replaced by a folder with the config of `model`, and a draft likewise.
    """
    python = environment("sglang-parser") / "bin/python"
    cases = [
        each if isinstance(each, Case) else Case(each, capability, mib, model, files)
        for each in command_lines
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        asked = [
            (_local(case, folder, at), case.capability, case.mib, case.env or {})
            for at, case in enumerate(cases)
        ]
        (folder / "cases.json").write_text(json.dumps(asked))
        run = subprocess.run(
            [python, "-P", Path(__file__).with_name("resolve.py"), "cases.json", "results.json"],
            cwd=folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stderr[-3000:]
        return [Result(**answer) for answer in json.loads((folder / "results.json").read_text())]


def _local(case, folder, number):
    argv = list(case.argv)
    argv[argv.index("--model-path") + 1] = str(write_model(folder, case.model))
    if (draft := "--speculative-draft-model-path") in argv:
        argv[argv.index(draft) + 1] = str(write_model(folder, "smollm2"))
    for name, text in (case.files or {}).items():
        (folder / f"{number}-{name}").write_text(text)
        argv = [f"{number}-{name}" if word == name else word for word in argv]
    return argv
