"""Bring a plan's weights onto this machine before the engine starts, so its deadline excludes them."""

from collections.abc import Callable
from glob import escape
from pathlib import Path

from kvserve.core.errors import ModelError
from kvserve.fetch.download import download
from kvserve.fetch.hollow import hollow_copy
from kvserve.model.local import read_gguf
from kvserve.model.source import ModelFacts
from kvserve.planning.plan import Plan

Report = Callable[[str], None]
"""Told each step as it begins. huggingface_hub draws its own progress bars on a terminal."""

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "tokenizer.model.v*")


def fetch_weights(plan: Plan, report: Report) -> Plan:
    """The plan, with a GGUF engine pointed at the local files."""
    for key, known in plan.decision.request.companions.items():
        source = known.source
        if source.files and not source.is_local and known.loading.takes_hub_files:
            snapshot = _downloaded(known, report)
            plan = plan.with_companion_at(key, str(snapshot / source.files[0])) if source.is_gguf else plan
    return _fetch_model(plan, report)


def fetch_metadata(plan: Plan, scratch: Path, report: Report) -> Plan:
    """The plan, with each model at a path that has all that an engine reads before the weights."""
    request = plan.decision.request
    trusts_code = "--trust-remote-code" in (word.replace("_", "-") for word in plan.launch.argv)
    patterns = (*_SMALL_FILES, "*.py") if trusts_code else _SMALL_FILES

    def path_of(known: ModelFacts) -> str:
        source = known.source
        if source.is_local:
            return source.files[0] if source.is_gguf and source.files else source.text
        if snapshot := _whole_snapshot(known):
            return str(snapshot / source.files[0] if source.is_gguf else snapshot)
        if source.is_gguf:
            return str(hollow_copy(known, scratch))
        return str(download(source, patterns, known.loading))

    for key, known in request.companions.items():
        plan = plan.with_companion_at(key, path_of(known))
    return plan if plan.facts.conversion else plan.with_weights_at(path_of(plan.facts.model))


def _fetch_model(plan: Plan, report: Report) -> Plan:
    known, conversion = plan.facts.model, plan.facts.conversion
    source = known.source
    if conversion:
        if not _is_whole(conversion.target):
            folder = Path(source.text) if source.is_local else _downloaded(known, report)
            _convert(folder, conversion.target, report)
        return plan
    if not source.files or not known.loading.takes_hub_files:
        # The engine may still find its weights, and says why if not.
        return plan
    if source.is_local:
        return plan.with_weights_at(source.files[0]) if source.is_gguf else plan
    snapshot = _downloaded(known, report)
    return plan.with_weights_at(str(snapshot / source.files[0])) if source.is_gguf else plan


def _files(known: ModelFacts) -> list[str]:
    return [*known.source.files, *filter(None, [known.source.projector])]


def _whole_snapshot(known: ModelFacts) -> Path | None:
    source, files = known.source, _files(known)
    snapshot = known.loading.snapshot(source.repo, source.commit or source.revision)
    is_there = snapshot and files and all((snapshot / name).exists() for name in files)
    if snapshot and is_there and (source.is_gguf or known.loading.offline_variable or _has_text(snapshot)):
        return snapshot.absolute()
    return None


def _downloaded(known: ModelFacts, report: Report) -> Path:
    if snapshot := _whole_snapshot(known):
        return snapshot
    source = known.source
    report(f"Downloading {source.text}")
    weights = [escape(name) for name in _files(known)] or ["*.safetensors"]
    return download(source, weights if source.is_gguf else [*weights, *_SMALL_FILES], known.loading)


def _has_text(snapshot: Path) -> bool:
    """Whether the config and the tokenizer came with the weights, in either format."""
    pairs = (("config.json", "tokenizer_config.json"), ("params.json", "tekken.json"))
    return any(all((snapshot / name).exists() for name in pair) for pair in pairs)


def _is_whole(converted: Path) -> bool:
    try:
        read_gguf(converted)
    except (ModelError, OSError):
        return False
    return True


def _convert(folder: Path, target: Path, report: Report) -> None:
    from filelock import FileLock

    try:
        from kvserve.fetch.convert import convert
    except ImportError as error:
        raise ModelError("Converting needs the gguf package; install kvserve's convert extra.") from error

    def on_progress(done: int, total: int) -> None:
        if done * 4 // total > (done - 1) * 4 // total:
            report(f"Converting to GGUF: {done * 100 // total}%")

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(".lock")):
            if not _is_whole(target):
                report("Converting to GGUF (Q8_0), once")
                convert(folder, target, on_progress)
    except OSError as error:
        raise ModelError(
            f"Cannot write to {target.parent} ({error.strerror}); make room, or set KVSERVE_CACHE_DIR."
        ) from error
