"""Ask a serving engine how it is, without disturbing anyone who uses it."""

import time
from collections.abc import Callable
from dataclasses import replace

from kvserve.backends.contract.monitor import Reply
from kvserve.core.observation import Counters
from kvserve.supervise.calls import Call
from kvserve.supervise.client import is_alive
from kvserve.supervise.engine import Engine
from kvserve.supervise.hangs import Reading, is_busy


class Prober:
    """A scrape or a token may wait behind users for any time, so at most one of each is under way."""

    def __init__(self, engine: Engine, at_start: Counters | None, on_done: Callable[[], None]) -> None:
        self.counters = at_start
        self.own_traffic = at_start or Counters()
        self._engine, self._on_done = engine, on_done
        self._scrape: Call[Reply] | None = None
        self._token: Call[Reply] | None = None
        self._pause: Call[bool] | None = None
        self._token_is_owed = False
        self._last_progress = self._last_reading = time.monotonic()
        self._cpu = engine.tree.cpu_seconds()

    def begin_round(self) -> list[Call[Reply]]:
        """The first call is the liveness probe, which `reading` needs; the others may stay open."""
        engine, policy = self._engine, self._engine.job.policy
        monitor, patient = engine.monitor, engine.client(None)
        calls = [Call(lambda: engine.client(policy.timeout)(monitor.alive_path), self._on_done)]
        if self._scrape is None and (path := monitor.metrics_path):
            self._scrape = Call(lambda: patient(path), self._on_done)
            calls.append(self._scrape)
        return calls

    def reading(self, alive: Reply) -> Reading:
        engine, now = self._engine, time.monotonic()
        is_scrape_open = self._scrape is not None and not self._scrape.is_done
        progressed = self._take_scrape() | self._take_token() | self._take_pause()
        counters = self.counters or Counters()
        if progressed or counters.asleep:
            self._last_progress, self._token_is_owed = now, False
        queued = bool(counters.running or counters.waiting)
        has_work = not counters.asleep and (queued or is_scrape_open or self._token_is_owed)
        if has_work and not progressed:
            engine.tree.refresh()  # a kernel compiler may have started
        before, self._cpu = self._cpu, engine.tree.cpu_seconds()
        listener, others = (max(0, new - old) for new, old in zip(self._cpu, before, strict=True))
        frozen = engine.tree.frozen()
        is_working = progressed or is_busy(listener, now - self._last_reading)
        self._last_reading = now
        if not (frozen or is_scrape_open):
            self._send_token_if_due(now, queued=queued)
        return Reading(
            at=now,
            fault=f"its process {frozen} is frozen" if frozen else self._fault(alive),
            overloaded=alive.timed_out and is_working and not frozen,
            progressed=progressed,
            has_work=has_work,
            cpu_seconds=others + (listener if alive.timed_out or not engine.monitor.has_workers else 0),
        )

    def _fault(self, reply: Reply) -> str | None:
        path = self._engine.monitor.alive_path
        if is_alive(reply):
            return None
        if reply.timed_out:
            return f"{path} did not answer within {self._engine.job.policy.timeout:g} s"
        return f"{path} gave status {reply.status}" if reply.status else "its port is closed"

    def _take_scrape(self) -> bool:
        if self._scrape is None or not self._scrape.is_done:
            return False
        reply, self._scrape = self._scrape.result(), None
        before = self.counters
        self.counters = self._engine.monitor.counters(reply.text) if reply.status == 200 else None
        return bool(before and self.counters and before.progress != self.counters.progress)

    def _take_token(self) -> bool:
        if self._token is None or not self._token.is_done:
            return False
        reply, self._token = self._token.result(), None
        if used := reply.number_at("usage", "prompt_tokens"):
            own = self.own_traffic
            queries, requests = (own.prefix_queries or 0) + used, (own.requests or 0) + 1
            self.own_traffic = replace(own, prefix_queries=queries, requests=requests)
        return is_alive(reply)

    def _take_pause(self) -> bool:
        if self._pause is None or not self._pause.is_done:
            return False
        is_paused, self._pause = self._pause.result(), None
        return is_paused

    def _send_token_if_due(self, now: float, *, queued: bool) -> None:
        """Also where requests seem queued: the gauges can stay up after the last one was aborted."""
        engine, job = self._engine, self._engine.job
        if now - self._last_progress < job.policy.stall_timeout / 2:
            return
        monitor, ask = engine.monitor, engine.client(None)

        def clients_wait() -> bool:
            return queued or engine.tree.has_clients(job.port)

        if self._token is None and (self._token_is_owed or monitor.may_probe(clients_wait)):
            self._token_is_owed, waiting = True, clients_wait()
            # A request can crash an engine that sleeps.
            self._token = Call(
                lambda: (
                    Reply(200)
                    if monitor.is_paused(ask)
                    else monitor.probe(ask, job.model, clients_wait=waiting)
                ),
                self._on_done,
            )
        elif self._pause is None and (queued or self._token):
            # A pause also holds up the requests that came before it, ours among them.
            self._pause = Call(lambda: monitor.is_paused(ask), self._on_done)
