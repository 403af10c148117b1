"""Where a server of Hugging Face checkpoints looks for weights, and which it takes."""

from dataclasses import replace

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.records import Decision
from kvserve.model.loading import Loading

_READ_HUB_FILES = (
    *("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor"),
    *("bitsandbytes", "layered", "runai_streamer"),
)


def checkpoint_loading(
    plain: Loading, passed: Passed, *, modelscope_switch: str, takes_consolidated: bool
) -> Loading:
    """`takes_consolidated`: the engine prefers Mistral's own files where no format is asked for."""
    form = (passed.value("--load-format") or "auto").lower()
    uses_modelscope = plain.environment.get(modelscope_switch, "").lower() in ("1", "true", "on", "enabled")
    return replace(
        plain,
        download_dir=passed.value("--download-dir"),
        prefers_consolidated=form == "mistral" or (form == "auto" and takes_consolidated),
        takes_hub_files=form in _READ_HUB_FILES and not uses_modelscope,
    )


def write_revision(decision: Decision) -> str | None:
    source = decision.request.source
    return None if source.is_local or source.revision == "main" else source.revision
