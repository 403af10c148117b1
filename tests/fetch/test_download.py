import io

import pytest

from kvserve.core.errors import ModelError
from kvserve.fetch.weights import _download
from kvserve.model.source import Source


def test_a_broken_download_gives_its_cause_and_leaves_no_bar_on_the_screen(monkeypatch):
    screen, left_open = io.StringIO(), []

    def breaking(*_, tqdm_class, **__):
        left_open.append(tqdm_class(desc="Downloading bytes", total=9, file=screen))
        raise OSError("No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", breaking)
    with pytest.raises(ModelError, match="Cannot download org/model: No space left"):
        _download(Source("org/model", is_gguf=False), print)
    drawn, erased = screen.getvalue().strip("\r").split("\r")
    assert drawn.startswith("Downloading bytes")
    assert erased.isspace()
