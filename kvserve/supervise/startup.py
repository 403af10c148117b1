"""Bring a started engine to the point where it has proved that it serves. This runs in a thread."""

import time
from dataclasses import dataclass

from kvserve.backends.contract.monitor import Reply
from kvserve.core.errors import EngineFailed
from kvserve.core.observation import Counters, Observed
from kvserve.supervise.engine import Engine

_HEALTH_SECONDS = 30
"""SGLang takes 20 s to answer that it is not ready."""
_READ_BACK_SECONDS = 60


@dataclass(frozen=True)
class Proof:
    observed: Observed
    counters: Counters | None


def await_health(engine: Engine) -> None:
    """Without the key, which a stranger on the port must not get."""
    began, ask = time.monotonic(), engine.client(_HEALTH_SECONDS, with_key=False)
    while not engine.tree.has_exited and ask(engine.monitor.ready_path).status not in (200, 401):
        # Each probe is a line in the engine's log, so a long start is asked less often.
        time.sleep(min(0.5, max(0.03, (time.monotonic() - began) / 40)))


def prove(engine: Engine) -> Proof:
    monitor, ask = engine.monitor, engine.client(_READ_BACK_SECONDS)
    engine.output.catch_up()
    monitor.keep_clear_of_clients(ask, engine.tree.has_clients(engine.job.port))
    _require_result(engine)
    engine.output.catch_up()
    observed = monitor.observe(ask, engine.job.model)
    metrics = ask(monitor.metrics_path) if monitor.metrics_path else Reply(None)
    return Proof(observed, monitor.counters(metrics.text) if metrics.status == 200 else None)


def _require_result(engine: Engine) -> None:
    for attempt in range(engine.job.policy.failures):
        time.sleep(0.5 if attempt else 0)
        if not (reply := engine.monitor.try_out(engine.client(None), engine.job.model)):
            return
    assert reply
    said = f"status {reply.status}: {' '.join(reply.text.split())[:300]}" if reply.status else "no answer"
    fix = "\nFix: The engine has a key that kvserve lacks; name it in server.api_key_env."
    raise EngineFailed(
        f"{engine.job.title} reports good health, but a request for one token got {said}"
        + (fix if reply.status in (401, 403) else "")
    )
