"""The files that a comparison leaves: its results, its page, and the best profile."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from kvserve.backends.contract.backend import Backend
from kvserve.compare.page import render_page
from kvserve.compare.results import Comparison
from kvserve.compare.variants import Variant
from kvserve.core.errors import UsageError
from kvserve.core.storage import state_dir, write_atomically
from kvserve.importing.secrets import savable_tree
from kvserve.profile.loading import Profile
from kvserve.profile.writing import as_typed, profile_text

RESULTS = "results.json"
PAGE = "report.html"
_SIGNATURE = "Written by kvserve compare."


class NotSaved(UsageError):
    """It ends the comparison, since nothing more could be kept."""


def prepare_folder(chosen: str | None, name: str) -> Path:
    """Fail now, not after an hour of measuring. An earlier run's files get `.previous` in their names."""
    folder = _path(chosen) if chosen else state_dir() / "compare" / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        _try_writing_in(folder)
        for path in (folder / RESULTS, folder / PAGE):
            if path.exists():
                path.replace(path.with_suffix(f".previous{path.suffix}"))
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder} ({error.strerror}); name another folder with --out"
        ) from error
    return folder


def save(comparison: Comparison, folder: Path) -> None:
    _write(folder / RESULTS, json.dumps(comparison.as_json(), indent=1) + "\n")
    _write(folder / PAGE, render_page(comparison))


def log_path(folder: Path, number: int, label: str) -> Path:
    words = re.sub(r"[^\w.]+", "-", label, flags=re.ASCII).strip("-")[:60]
    return folder / "logs" / f"{number}-{words}.log"


def prepare_best(chosen: str) -> Path:
    return prepare_profile(chosen, "--write-best", _SIGNATURE)


def prepare_profile(chosen: str, option: str, signature: str) -> Path:
    """A file is replaced only if it starts with the command's signature."""
    path = _path(chosen)
    try:
        if path.exists():
            with path.open("rb") as file:
                if (start := file.read(200)) and signature.encode() not in start:
                    raise UsageError(
                        f"{option} would replace {path}, which it did not write; name another file"
                    )
        _try_writing_in(path.parent)
    except OSError as error:
        raise UsageError(f"{option}: cannot write {path} ({error.strerror}); name another file") from error
    return path


def write_best(comparison: Comparison, best: Variant, path: Path) -> list[str]:
    header = (_SIGNATURE, comparison.recommendation, f"Measured at {comparison.environment.started_at}.")
    return write_profile(best.profile, best.plan.backend, path, header)


def write_profile(profile: Profile, backend: Backend, path: Path, header: Sequence[str]) -> list[str]:
    """Returns what the user must do about the secrets that are left out."""
    tree, left_out = savable_tree(profile, backend)
    _write(path, profile_text(as_typed(tree), header=(*header, *left_out)))
    return left_out


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path.expanduser raises on an unknown ~user)


def _try_writing_in(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def _write(path: Path, text: str) -> None:
    try:
        # A model may write half a surrogate pair.
        write_atomically(path, text.encode(errors="replace").decode())
    except OSError as error:
        raise NotSaved(
            f"cannot write {path} ({error.strerror}); free some space, or name another place"
        ) from error
