"""The evidence that the rules are tested against. README.md says where each part comes from."""

import atexit
import gzip
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
_MODELS = "models.jsonl"


@cache
def _scratch():
    folder = Path(tempfile.mkdtemp(prefix="kvserve-corpus-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def recorded(name):
    """A file or folder of the corpus, unpacked."""
    packed = list((FOLDER / name).rglob("*.gz")) or [FOLDER / f"{name}.gz"]
    for source in packed:
        target = _scratch() / source.relative_to(FOLDER).with_suffix("")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.decompress(source.read_bytes()))
    return _scratch() / name


def recorded_rows(name):
    return [json.loads(line) for line in recorded(name).read_text().splitlines() if line.strip()]


def store(name, data):
    """The same data gives the same file, so that git sees no change."""
    target = FOLDER / f"{name}.gz"
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(gzip.compress(data, mtime=0))
    recorded.cache_clear()


def store_rows(name, rows):
    store(name, "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode())


@cache
def model_figures():
    """By model name: `config` and `quant_config`, cut down to the keys that kvserve reads."""
    return {row["name"]: row for row in recorded_rows(_MODELS)}


def store_model_figures(rows):
    merged = (model_figures() if (FOLDER / f"{_MODELS}.gz").exists() else {}) | {
        row["name"]: row for row in rows
    }
    store_rows(_MODELS, [merged[name] for name in sorted(merged)])
    model_figures.cache_clear()
