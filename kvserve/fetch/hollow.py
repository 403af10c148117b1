"""A copy of a hub GGUF with its header and its length, and no weights. It takes the header's disk space."""

import tempfile
from functools import partial
from pathlib import Path, PurePosixPath

from kvserve.model.gguf_header import ReadRange, read_header
from kvserve.model.hub import HubRepo
from kvserve.model.source import ModelFacts


def hollow_copy(known: ModelFacts, scratch: Path) -> Path:
    """The first shard, with the others beside it."""
    source, folder = known.source, Path(tempfile.mkdtemp(dir=scratch))
    paths = [folder / PurePosixPath(name).name for name in source.files]
    with HubRepo(source.repo, source.commit or source.revision, known.loading) as repo:
        sizes, _ = repo.listing()
        for name, path in zip(source.files, paths, strict=True):
            _write_hollow(partial(repo.read_range, name), sizes.get(name, 0), path)
    return paths[0]


def _write_hollow(read: ReadRange, size: int, path: Path) -> None:
    """llama.cpp refuses a file that is shorter than its tensors, so a hole follows the header."""
    start = bytearray()

    def read_through(offset: int, length: int) -> bytes:
        """The header's reader steps over the vocabulary, which llama.cpp needs."""
        if (missing := min(offset + length, size) - len(start)) > 0:
            start.extend(read(len(start), missing))
        return bytes(start[offset : offset + length])

    if not read_header(read_through, size, path.name)["part_bytes"]:
        read_through(size, 0)  # A first shard may be all metadata.
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
