"""The profile that a server was started with, kept beside its record."""

import json
from contextlib import suppress
from pathlib import Path

from kvserve.core.errors import KvserveError
from kvserve.core.storage import write_atomically
from kvserve.importing.secrets import savable_tree
from kvserve.planning.plan import Plan
from kvserve.profile.loading import Profile, load_profile
from kvserve.runstate.record import Folder

FORMAT_VERSION = 1


def _path(name: str) -> Path:
    return Folder(name).path / "profile.json"


def keep_profile(plan: Plan, name: str) -> None:
    """Only `tune` reads it, so a failure to write it must not stop the server."""
    with suppress(OSError, KvserveError):
        _path(name).unlink(missing_ok=True)
        tree = savable_tree(plan.profile, plan.backend)[0] | {"name": name}
        write_atomically(
            _path(name), json.dumps({"version": FORMAT_VERSION, "profile": tree}, default=str), 0o600
        )


def started_profile(name: str) -> Profile | None:
    with suppress(OSError, ValueError, KeyError, TypeError, KvserveError):
        stored = json.loads(_path(name).read_bytes())
        return load_profile(stored["profile"]) if stored["version"] == FORMAT_VERSION else None
    return None
