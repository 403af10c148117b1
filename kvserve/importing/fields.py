"""The fields of a chart's values or an operator's resource, so that none is dropped in silence."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvserve.backends.contract.commandline import truth
from kvserve.importing.documents import items, mapping, mappings, text_of, texts
from kvserve.importing.records import Note, info, warning

# What places, feeds or watches a pod. Any other field might be a setting of the engine.
_OF_THE_CLUSTER = re.compile(
    r"(request|limit)(CPU|Memory|GPU\w*)|resources|(pvc|node|pod|service|priority|rollout|imagePull)\w*"
    r"|\w*([Pp]robe|[Tt]oleration|[Ss]ecurityContext|[Aa]nnotations|[Ll]abels|ClassName|Constraints)\w*"
    r"|affinity|strategy|schedulerName|storageClass|shmSize|sidecar|keda|autoscaling|endpoint|modelCache"
    r"|maxUnavailablePodDisruptionBudget|skipModelInit|suspend|evictionProtection|revisionHistoryLimit|slo"
)


class Fields:
    """A field is named by its dotted path, and counts as read once it has given a usable value."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data = data
        self._read: set[str] = set()

    def peek(self, path: str) -> Any:
        *sections, key = path.split(".")
        return mapping(self._data, *sections).get(key)

    def mark(self, *paths: str) -> None:
        self._read.update(paths)

    def take(self, path: str) -> Any:
        self._read.add(path)
        return self.peek(path)

    def text(self, path: str) -> str:
        return self.take(path) if isinstance(self.peek(path), str) else ""

    def words(self, path: str) -> list[str]:
        value = items(self.peek(path))
        self._read |= {path} if texts(value) == value else set()
        return texts(value)

    def entries(self, path: str) -> list[dict[str, Any]]:
        value = self.peek(path)
        return self.take(path) if value == mappings(value) else []

    def switch(self, path: str) -> bool | None:
        is_on = truth(text_of(self.peek(path)))
        self._read |= set() if is_on is None else {path}
        return is_on

    def options(self, flags: Mapping[str, str], section: str = "") -> list[str]:
        """`flags` has the flag for each field. A list repeats its flag."""
        pairs = ((flag, value) for key, flag in flags.items() for value in self.words(section + key) if value)
        return [word for pair in pairs for word in pair]

    def switches(self, flags: Mapping[str, str], section: str = "") -> list[str]:
        return [flag for key, flag in flags.items() if self.switch(section + key)]

    def unread(self) -> list[str]:
        return list(self._unread(self._data, ""))

    def left_behind(self) -> list[Note]:
        unread = self.unread()
        harmless = [path for path in unread if _OF_THE_CLUSTER.fullmatch(path.partition(".")[0][:100])]
        doubtful = sorted(set(unread) - set(harmless))
        notes = [
            warning(f"These settings are not imported, and may change the engine: {', '.join(doubtful)}."),
            info(f"A profile has no place for these settings of the cluster: {', '.join(harmless)}."),
        ]
        return [note for note, paths in zip(notes, (doubtful, harmless), strict=True) if paths]

    def _unread(self, data: Mapping[str, Any], section: str) -> Iterator[str]:
        for key, value in data.items():
            path = section + key
            if path in self._read or not value:
                continue
            if isinstance(value, dict) and any(read.startswith(f"{path}.") for read in self._read):
                yield from self._unread(value, f"{path}.")
            else:
                yield path
