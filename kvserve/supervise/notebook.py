"""Note down how a start went, for the next plan."""

from collections.abc import Collection
from dataclasses import asdict, replace

from kvserve.backends.contract.monitor import Monitor
from kvserve.core.evidence import Evidence, Kind
from kvserve.core.observation import Observed, Verified
from kvserve.core.records import record
from kvserve.core.secrets import Mask
from kvserve.core.starts import History, Room, Start
from kvserve.supervise.verify import contradiction


@record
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

    def verified(
        self,
        observed: Observed,
        rows: Collection[Verified],
        process_bytes: int | None,
        *,
        is_alone: bool = True,
    ) -> None:
        """`is_alone`: no other program took or freed memory meanwhile."""
        if contradiction(rows):
            self._reach_no_further()
            return
        history = self.history.without_shortage_up_to(self.context)
        if is_alone and observed.capacity_tokens:
            sizes = (*self._sizes(observed), observed.working_bytes, process_bytes)
            history = history.with_start(Start(self.context, self.room, observed.capacity_tokens, *sizes))
        self._keep(history)

    def _sizes(self, observed: Observed) -> tuple[int | None, int | None]:
        """Weights or a cache that lie wholly in host RAM are reported too, and take nothing of a GPU."""
        if self.room.gpus and observed.gpu_layers == 0:
            return None, None
        return max(observed.buffers) if observed.buffers else (observed.weights_bytes, observed.kv_bytes)

    def failed_to_start(self, monitor: Monitor, mask: Mask) -> None:
        shortage = monitor.shortage(self.context, self.room)
        if not (shortage and self.sees_other_programs):
            self._reach_no_further()
        elif not self.history.has_started(self.context, self.room):
            self._keep(replace(self.history, shortage=replace(shortage, words=mask.text(shortage.words))))

    def failed_while_serving(self, monitor: Monitor) -> None:
        """If it ran out of memory, its start has promised too much."""
        if monitor.shortage(self.context, self.room):
            self._keep(History(reaches_further=False))

    def _reach_no_further(self) -> None:
        """The failure proves nothing. But a context that earlier starts led to must not fail each time."""
        if self.history.starts and all(each.context < self.context for each in self.history.starts):
            self._keep(replace(self.history, reaches_further=False))

    def _keep(self, history: History) -> None:
        self.evidence.keep(Kind.STARTS, self.key, asdict(history))
