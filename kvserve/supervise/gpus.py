"""The memory of the GPUs that a server uses."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from kvserve.core.units import MIB

if TYPE_CHECKING:
    from kvserve.hardware.vendor import Meter

_SLACK_BYTES = 64 * MIB
_OTHERS_BYTES = 128 * MIB


class GpuMemory:
    """Every answer is None or False where the meters have none."""

    def __init__(self, meters: Sequence["Meter"]) -> None:
        self._meters = meters
        self._before: list[int] | None = None

    def mark(self) -> None:
        """Note what is in use before the engine starts."""
        self._before = self.in_use()

    def in_use(self) -> list[int] | None:
        known = [used for meter in self._meters if (used := meter.in_use()) is not None]
        return known if known and len(known) == len(self._meters) else None

    def taken_by(self, pids: Collection[int]) -> int | None:
        """On the fullest GPU. In a container the driver names other pids, and the growth stands in."""
        return self.held_by(pids) or self._growth()

    def held_by(self, pids: Collection[int]) -> int | None:
        """On the fullest GPU, where the driver counts by process."""
        return max((meter.held_by(pids) for meter in self._meters), default=0) or None

    def others_changed(self, planned: Sequence[int] | None, pids: Collection[int]) -> bool:
        """Whether other programs have taken or freed memory since the plan. `pids` are the engine's."""
        if (now := self.in_use()) is None or (before := self._before) is None:
            return False
        held = [meter.held_by(pids) for meter in self._meters]
        after = [used - own for used, own in zip(now, held, strict=True)] if all(held) or not pids else before
        pairs = (*zip(planned or before, before, strict=False), *zip(before, after, strict=True))
        return any(abs(one - other) > _OTHERS_BYTES for one, other in pairs)

    def is_held_by(self, pids: Collection[int]) -> bool:
        return any(meter.held_by(pids) for meter in self._meters)

    def is_as_before(self) -> bool:
        return (self._growth() or 0) <= _SLACK_BYTES

    def _growth(self) -> int | None:
        now = self.in_use()
        if now is None or self._before is None:
            return None
        return max(0, *(after - before for after, before in zip(now, self._before, strict=True)))
