"""How soon, and how often, a failed engine is started again."""

from collections import deque

from kvserve.supervise.job import Policy

_LONGEST_DELAY = 30.0


class RestartBudget:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._times: deque[float] = deque()
        self._never_ready = 0

    def next_delay(self, now: float, *, was_ready: bool) -> float | None:
        """Seconds to wait before the restart: 0, 1, 2, 4 and so on. None where the budget is spent."""
        while self._times and self._times[0] <= now - self._policy.window:
            self._times.popleft()
        # Starts that take longer to fail than the window lasts would else go on for ever.
        self._never_ready = 0 if was_ready else self._never_ready + 1
        spent = max(len(self._times), self._never_ready)
        if spent >= self._policy.max_restarts:
            return None
        self._times.append(now)
        return min(_LONGEST_DELAY, 2.0 ** min(spent - 1, 10)) if spent else 0.0
