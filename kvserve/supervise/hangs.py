"""Tell a hung engine from a busy one. Pure: readings and the time go in, a verdict comes out."""

from dataclasses import dataclass, replace

from kvserve.supervise.job import Policy

_BUSY_SHARE = 0.03
"""Of one core. Answering our probes stays well below it."""
_GPU_PATIENCE = 5
_CPU_PATIENCE = 30
"""Stall timeouts granted while the engine computes. It has an end, since a hung GPU makes its driver spin."""
_SLACK_SECONDS = 1


@dataclass(frozen=True)
class Reading:
    at: float
    fault: str | None = None
    """What was wrong with this round's probe."""
    overloaded: bool = False
    """The probe timed out, but the process that should answer it is working hard."""
    progressed: bool = False
    has_work: bool = False
    """Something has been asked of the engine that it has not finished."""
    cpu_seconds: float = 0
    """What the processes that compute have used since the last reading."""


class HangDetector:
    def __init__(self, policy: Policy, *, on_gpu: bool) -> None:
        self._policy = policy
        self._patience = _GPU_PATIENCE if on_gpu else _CPU_PATIENCE
        self.failures = 0
        self._stalled_since: float | None = None
        self._window_start = 0.0
        self._cpu_seconds = 0.0
        self._last_at: float | None = None
        self._paused_seconds = 0.0

    def judge(self, reading: Reading) -> str | None:
        """Why the engine must be restarted, if it must."""
        gap = 0 if self._last_at is None else reading.at - self._last_at
        self._last_at = reading.at
        # No round takes this long. We were paused ourselves, as by `docker pause`, and the engine with us.
        if gap > self._policy.interval + 2 * self._policy.timeout + _SLACK_SECONDS:
            self._paused_seconds += gap
            return None
        reading = replace(reading, at=reading.at - self._paused_seconds)
        if reading.fault is None or reading.overloaded:
            self.failures = 0
        else:
            self.failures += 1
            if self.failures >= self._policy.failures:
                return reading.fault
        if reading.progressed or not (reading.has_work or reading.overloaded):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = self._window_start = reading.at
            self._cpu_seconds = 0
        else:
            return self._judge_stall(reading, reading.at - self._stalled_since)
        return None

    def _judge_stall(self, reading: Reading, stalled: float) -> str | None:
        self._cpu_seconds += reading.cpu_seconds
        window = reading.at - self._window_start
        if window < self._policy.stall_timeout:
            return None
        if (
            self._cpu_seconds >= window * _BUSY_SHARE
            and stalled < self._policy.stall_timeout * self._patience
        ):
            self._window_start, self._cpu_seconds = reading.at, 0
            return None
        return f"it has work, but made no progress for {stalled:.0f} s"


def is_busy(cpu_seconds: float, seconds: float) -> bool:
    return cpu_seconds > seconds * _BUSY_SHARE
