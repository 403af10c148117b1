"""What this machine has learnt about one engine build, model and set of GPUs. It stays in the cache."""

from dataclasses import field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvserve.core.records import record
from kvserve.core.storage import fingerprint, recall, remember

_FORMAT = 1
_MOST_RECORDS = 64


class Kind(StrEnum):
    ANSWER = "answer"
    REFUSAL = "refusal"
    FAILURE = "failure"
    """Of the probe itself."""
    STARTS = "starts"


ASKED = (Kind.ANSWER, Kind.REFUSAL, Kind.FAILURE)


@record
class Evidence:
    """Each record has a kind, and the digest of the settings that it holds for."""

    setup: str = ""
    """Names the engine, the model and the GPUs. It is empty where nothing can be remembered."""
    stamp: str = ""
    """Changes with their files, and then every record is dropped."""
    records: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, setup: str, stamp: str) -> "Evidence":
        # Another kvserve may write another command for the same settings.
        stamp = f"{_FORMAT} {fingerprint([Path(__file__)])} {stamp}"
        return cls(setup, stamp, _stored(setup, stamp))

    def get(self, kind: Kind, settings: str) -> Any:
        return self.records.get(f"{kind} {settings}")

    def under(self, kind: Kind, settings: str) -> dict[str, Any]:
        """The records whose key goes on after these settings, by the rest of it."""
        head = f"{kind} {settings} "
        return {name.removeprefix(head): each for name, each in self.records.items() if name.startswith(head)}

    def without(self, kinds: tuple[Kind, ...]) -> "Evidence":
        kept = {name: value for name, value in self.records.items() if not name.startswith(kinds)}
        return replace(self, records=kept)

    def keep(self, kind: Kind, settings: str, value: object) -> None:
        """None forgets the record."""
        stored = _stored(self.setup, self.stamp)
        for records in (self.records, stored):
            records.pop(f"{kind} {settings}", None)
            if value is not None:
                records[f"{kind} {settings}"] = value
        remember("evidence", self.setup, dict(list(stored.items())[-_MOST_RECORDS:]), self.stamp)


def _stored(setup: str, stamp: str) -> dict[str, Any]:
    records = recall("evidence", setup, stamp)
    return records if isinstance(records, dict) else {}
