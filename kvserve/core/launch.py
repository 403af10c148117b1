"""How to start an engine. A launch names where the API key comes from, and never holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    unset_env: tuple[str, ...] = ()
    env_from: Mapping[str, str] = field(default_factory=dict)
    """The engine's variable -> the user's variable whose secret value it gets."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Private files to write first, by the name that stands in argv. `${NAME}` is a variable's value."""
    local_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that only `up` sets. `{scratch}` is a private folder that is empty at each start."""

    def as_json(self) -> dict[str, object]:
        return {
            "argv": list(self.argv),
            "env": dict(self.env),
            "unset_env": list(self.unset_env),
            "env_from": dict(self.env_from),
            "files": dict(self.files),
        }
