"""Whether this release of the engine has code for the model."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.releases import release

UNSUPPORTED = Rule(
    "model-unsupported",
    Severity.ERROR,
    "This release of the engine cannot load the model",
    "The engine has no code for the architecture, and cannot fall back on that of Transformers: the model "
    "has recurrent layers, or is newer than the Transformers that this release installs. If a plugin adds "
    "the architecture, start with --force.",
    evidence="vLLM's model registry and SGLang's entry classes, in each minor release",
)
FALLBACK = Rule(
    "model-fallback",
    Severity.WARNING,
    "The engine may have no code of its own for the model",
    "vLLM and SGLang then try the code of Transformers, or the repository's own if they may trust it. "
    "That works for most models with ordinary attention, and kvserve cannot tell for which.",
    evidence=UNSUPPORTED.evidence,
    unknown=True,
)
FILE = "architectures.json"


@cache
def _history(folder: Path) -> dict[str, Any]:
    """`architectures` has the first and the last of the examined `releases` that load each."""
    path = folder / FILE
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def review_architecture(backend: Backend, request: Request) -> Iterator[Finding]:
    model, history = request.model, _history(backend.folder)
    if not history or not model.architecture:
        return
    examined, engine = [release(text) for text in history["releases"]], f"{backend.title} {request.release}"
    if model.architecture not in history["architectures"]:
        if request.release <= examined[-1]:
            yield FALLBACK.found(
                f"{engine} has no code of its own for {model.architecture}.", field="model.hf"
            )
        return
    first, last = map(release, history["architectures"][model.architecture])
    if request.release < first and first != examined[0]:
        is_absent = request.release <= examined[examined.index(first) - 1]
        since, fix = f"{first} has", f"Install {backend.title} {first} or later."
    elif request.release > last and last != examined[-1] and request.release.series != last.series:
        is_absent = request.release >= examined[examined.index(last) + 1]
        since, fix = f"{last} still had", f"Install {backend.title} {last}, or use another engine."
    else:
        return
    is_too_new = (
        request.release <= release(history["transformers_4_until"])
        and model.architecture not in history["in_transformers_4"]
        and not model.has_own_code
    )
    rule = UNSUPPORTED if is_absent and (is_too_new or model.is_recurrent) else FALLBACK
    message = (
        f"{engine} {'has' if is_absent else 'may have'} no code for {model.architecture}, which {since}."
    )
    yield rule.found(message, field="model.hf", fix=fix)
