"""Bring a plan's weights onto this machine before the engine starts, so its deadline excludes them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvserve.core.errors import ModelError
from kvserve.model import hub
from kvserve.model.source import Source
from kvserve.planning.plan import Plan

Report = Callable[[str], None]
"""Told each step as it begins. huggingface_hub draws its own progress bars on a terminal."""

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")


def fetch_weights(plan: Plan, report: Report) -> Plan:
    """The plan, with a GGUF engine pointed at the local file."""
    source, conversion = plan.facts.model.source, plan.facts.conversion
    if conversion:
        if not conversion.target.exists():
            folder = Path(source.text) if source.is_local else _download(source, report)
            _convert(folder, conversion.target, report)
        return plan
    if not source.files:
        # Nothing is known of it; the engine may still find it, and says why if not.
        return plan
    if source.is_local:
        return plan.with_weights_at(source.files[0]) if source.is_gguf else plan
    snapshot = _download(source, report)
    return plan.with_weights_at(str(snapshot / source.files[0])) if source.is_gguf else plan


def _download(source: Source, report: Report) -> Path:
    marker = () if source.is_gguf else ("config.json", "tokenizer_config.json")
    snapshot = hub.downloaded_snapshot(source.repo, source.commit or source.revision)
    if snapshot and source.files and all((snapshot / name).exists() for name in (*source.files, *marker)):
        return snapshot
    report(f"Downloading {source.text}")
    from glob import escape

    from huggingface_hub import snapshot_download

    weights = [escape(name) for name in source.files] or ["*.safetensors"]
    try:
        with ExitStack() as bars:
            folder = snapshot_download(
                source.repo,
                revision=source.revision,
                allow_patterns=weights if source.is_gguf else [*weights, *_SMALL_FILES],
                endpoint=hub.endpoint(),
                cache_dir=hub.downloads_dir(),
                local_files_only=hub.is_offline(),
                tqdm_class=_bar_erased_by(bars),
            )
    except Exception as error:  # The hub client raises the errors of whichever HTTP library it uses.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"Cannot download {source.text}: {cause}\n"
            "Check the connection, HF_TOKEN and the free disk space; complete files are kept."
        ) from error
    return Path(str(folder))


def _bar_erased_by(bars: ExitStack) -> Any:
    """The hub client leaves some bars open, and the next line would run into them."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]
            bars.callback(self.close)

    return Bar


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
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                report("Converting to GGUF (Q8_0), once")
                convert(folder, target, on_progress)
    except OSError as error:
        raise ModelError(
            f"Cannot write to {target.parent} ({error.strerror}); set KVSERVE_CACHE_DIR."
        ) from error
