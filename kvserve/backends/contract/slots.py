"""How an engine writes its cached prompts to files and reads them back: `<engine>/slots.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from kvserve.backends import load_part
from kvserve.backends.contract.monitor import Ask


class SlotFiles(Protocol):
    def arguments(self, folder: Path) -> Sequence[str]:
        """What makes the engine keep its files in this folder."""

    def origin(self, argv: Sequence[str], environment: Mapping[str, str]) -> tuple[list[str], list[Path]]:
        """The settings and the files on which the cache's contents may depend."""

    def loaded(self, ask: Ask) -> tuple[list[str], list[Path]]:
        """The same, as far as only the running engine tells."""

    def worth_saving(self, ask: Ask, *, is_recurrent: bool) -> list[int] | None:
        """The slots, best first. None where the engine holds no cache now."""

    def save(self, ask: Ask, slot: int, name: str) -> int | None:
        """The tokens written. None is a failure."""

    def restore(self, ask: Ask, slot: int, name: str) -> int | None:
        """The tokens read: 0 where a client has the slot. None is a failure."""


def slot_files_of(backend: str) -> SlotFiles:
    files: SlotFiles = load_part(backend, "slots", "SLOT_FILES")
    return files
