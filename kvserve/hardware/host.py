"""Host RAM, within the limits of this process's cgroup."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes."""
    try:
        figures = _figures(root / "proc/meminfo")
        total, free = figures["MemTotal:"] * 1024, figures["MemAvailable:"] * 1024
    except (OSError, KeyError, ValueError):
        import psutil

        memory = psutil.virtual_memory()
        total, free = memory.total, memory.available
    for limit, used in _cgroup_limits(root):
        total, free = min(total, limit), min(free, max(0, limit - used))
    return total, free


def in_container() -> bool:
    marked = any(Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines()) if words[1:]}


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit from our cgroup up to the top, with the use that the kernel cannot reclaim."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, file_cache = _V1 if controllers else _V2
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / ("memory" if controllers else "") / str(level).lstrip("/")
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                statistics = _figures(folder / "memory.stat")
                reclaimable = sum(statistics.get(key, 0) for key in file_cache)
                yield limit, int((folder / usage_file).read_text()) - reclaimable
