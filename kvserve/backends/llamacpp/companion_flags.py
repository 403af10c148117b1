"""Speculative decoding, the projector and adapters as flags of llama-server."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import Flag, as_int, as_text
from kvserve.backends.llamacpp import history
from kvserve.backends.llamacpp.resolve import Server, has_flag
from kvserve.backends.llamacpp.spellings import SPECULATION_TYPES
from kvserve.model.source import Source


def as_path(file: str) -> str:
    """A profile would take `models/name` for a hub id."""
    return f"./{file}" if re.fullmatch(r"\w[\w.-]*/\w[\w.:-]*(?<!\.gguf)", file) else file


def read_adapters(paths: Iterable[str]) -> dict[str, str]:
    """llama.cpp has no names for them, so each goes by its file's."""
    named: dict[str, str] = {}
    for path in paths:
        name = re.sub(r"[^\w-]+", "-", PurePath(path).stem) or "adapter"
        named[f"{name}-{len(named)}" if name in named else name] = as_path(path)
    return named


def scaled_adapters(passed: Passed) -> list[str]:
    """Older builds take FILE SCALE, and newer ones FILE:SCALE,..."""
    paths = []
    for flag in passed.called("--lora-scaled"):
        is_list = len(flag.values) == 1
        paths += [item.partition(":")[0] for item in flag.value.split(",")] if is_list else [flag.value]
    return [as_path(path) for path in paths if path]


def _draft(decision: Decision[Server]) -> Source | None:
    server, draft = decision.resolved, decision.request.draft
    return draft.source if draft and server.draft and not server.names_draft else None


def _write_type(decision: Decision[Server]) -> str | None:
    method = decision.options.speculation.chosen
    is_implied = method == "draft" and decision.resolved.release not in history.DRAFT_TYPES
    return SPECULATION_TYPES[method] if method and not is_implied else None


def _read_type(flag: PassedFlag) -> str | None:
    return next((method for method, name in SPECULATION_TYPES.items() if name == flag.value), None)


def _tokens(name: str, *, for_ngrams: bool, successor: str | None = None) -> Flag:
    def write(decision: Decision[Server]) -> int | None:
        is_ngrams = decision.options.speculation.method == "ngram"
        is_replaced = successor and has_flag(decision.request, successor)
        return decision.resolved.draft_tokens if is_ngrams == for_ngrams and not is_replaced else None

    def read(flag: PassedFlag) -> int | None:
        return as_int(flag) if 0 < as_int(flag) <= 1024 else None

    releases = history.OLD_DRAFT_FLAGS if successor else history.DRAFT_TYPES
    return Flag(name, "speculation.tokens", write, None if for_ngrams else read, releases=releases)


def _projector(decision: Decision) -> Source | None:
    named = decision.request.companions.get("model.vision")
    return named.source if named else None


def _write_projector(decision: Decision) -> str | None:
    named = _projector(decision)
    return named.text if named and named.is_local else decision.request.source.projector_path


def _url(source: Source | None) -> str | None:
    if not source or source.is_local:
        return None
    file = source.files[0] if source.files else source.quant
    return f"https://huggingface.co/{source.repo}/resolve/{source.revision}/{file}"


def _write_adapters(decision: Decision) -> list[str]:
    """One flag for each, since older builds take no list."""
    return [word for each in decision.request.adapters.values() for word in ("--lora", each.source.text)][1:]


TABLE = (
    Flag("--spec-type", "speculation.method", _write_type, _read_type, releases=history.NGRAM_DRAFTS),
    Flag(
        "--model-draft",
        "speculation.model.gguf",
        lambda d: source.text if (source := _draft(d)) and source.is_local else None,
        lambda flag: as_path(flag.value),
    ),
    Flag(
        "--hf-repo-draft",
        "speculation.model.gguf",
        lambda d: source.text if (source := _draft(d)) and not source.is_local else None,
        as_text,
        "`up` downloads the file itself, and passes --model-draft.",
    ),
    Flag(
        "--n-gpu-layers-draft",
        None,
        lambda d: d.resolved.draft.gpu_layers if d.resolved.draft and d.request.draft else None,
        note="All of a draft model, where a GPU is used.",
    ),
    _tokens("--spec-draft-n-max", for_ngrams=False),
    _tokens("--draft-max", for_ngrams=False, successor="--spec-draft-n-max"),
    _tokens("--spec-ngram-simple-size-m", for_ngrams=True),
    _tokens("--spec-ngram-size-m", for_ngrams=True, successor="--spec-ngram-simple-size-m"),
    Flag(
        "--mmproj",
        "model.vision",
        _write_projector,
        lambda flag: as_path(flag.value),
        "With `up`, also the repository's own projector, which --hf-repo loads unasked.",
    ),
    Flag("--mmproj-url", None, lambda d: _url(_projector(d)), note="For a projector on the hub."),
    Flag(
        "--no-mmproj",
        "model.vision",
        lambda d: d.options.model.vision == "off",
        lambda flag: None if flag.name == "--mmproj-auto" else "off",
    ),
    Flag("--lora", "model.adapters", _write_adapters, lambda flag: read_adapters(flag.value.split(","))),
)
