"""Note down how a start went, for the next plan."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace

from kvserve.backends.contract.monitor import Monitor
from kvserve.core.evidence import Evidence, Kind
from kvserve.core.observation import Observed, Verified
from kvserve.core.starts import History, Room, Start
from kvserve.supervise.verify import contradiction


@dataclass(frozen=True)
class Notebook:
    evidence: Evidence
    key: str
    history: History
    context: int
    room: Room
    """As the plan saw it."""
    in_use: tuple[int, ...] | None
    """What the GPUs' meters then read, where that follows from it."""
    sees_other_programs: bool
    """False where a GPU's memory is called free whoever holds it."""

    def verified(self, observed: Observed, rows: Collection[Verified], process_bytes: int | None) -> None:
        if contradiction(rows):
            self.failed()
        elif observed.capacity_tokens:
            sizes = (observed.weights_bytes, observed.kv_bytes, observed.working_bytes, process_bytes)
            start = Start(self.context, self.room, observed.capacity_tokens, *sizes)
            self._keep(self.history.with_start(start))

    def died(self, monitor: Monitor) -> None:
        """The engine exited before it was ready."""
        shortage = monitor.shortage(self.context, self.room)
        if not (shortage and self.sees_other_programs):
            self.failed()
        elif not self.history.has_started(self.context, self.room):
            self._keep(replace(self.history, shortage=shortage))

    def failed(self) -> None:
        """That proves nothing. But a context that earlier starts led to must not fail at every start."""
        if self.history.starts and all(each.context < self.context for each in self.history.starts):
            self._keep(replace(self.history, reaches_further=False))

    def _keep(self, history: History) -> None:
        self.evidence.keep(Kind.STARTS, self.key, asdict(history))
