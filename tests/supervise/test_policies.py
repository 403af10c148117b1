"""The decisions of supervision, with no process and no clock."""

import os
import random
from dataclasses import replace

import pytest

from kvserve.core.memory import Memory
from kvserve.core.observation import Counters, Observed
from kvserve.core.secrets import Mask
from kvserve.core.settings import Settings
from kvserve.supervise.cache_health import advise, metrics_from
from kvserve.supervise.drain import Drain
from kvserve.supervise.hangs import HangDetector, Reading
from kvserve.supervise.job import Policy, Wanted
from kvserve.supervise.prepare import make_job
from kvserve.supervise.restarts import RestartBudget
from kvserve.supervise.verify import contradiction, verify
from tests.support import planned

POLICY = Policy(1200, 5, 5, 3, 120, 20, "on-failure", 5, 600)
WANTED = Wanted(Settings(8192, 2, "q8_0", "q8_0", True, True), Memory(), "all")
AS_ASKED = Observed(
    k="q8_0",
    v="q8_0",
    context=8192,
    capacity_tokens=16384,
    concurrency=2,
    flash_attention=True,
    attention_on_gpu=True,
    prefix_caching=True,
    gpu_layers="all",
)


def restart_time(*, on_gpu=True, **reading):
    detector = HangDetector(POLICY, on_gpu=on_gpu)
    return next((at for at in range(0, 10_000, 5) if detector.judge(Reading(at, **reading))), None)


def test_when_an_engine_counts_as_hung():
    assert restart_time() is None
    assert restart_time(has_work=True, progressed=True) is None
    assert restart_time(fault="no answer") == 10
    assert restart_time(has_work=True) == 120
    assert restart_time(has_work=True, cpu_seconds=5) == 600
    assert restart_time(has_work=True, cpu_seconds=5, on_gpu=False) == 3600
    assert restart_time(fault="no answer", overloaded=True, progressed=True) is None
    assert restart_time(fault="no answer", overloaded=True, cpu_seconds=5) == 600


def test_time_in_which_kvserve_was_paused_too_does_not_count():
    detector = HangDetector(replace(POLICY, failures=1), on_gpu=True)
    assert not any(detector.judge(Reading(at, has_work=True)) for at in range(0, 61, 5))
    assert not detector.judge(Reading(5000, has_work=True, fault="no answer"))
    assert next(at for at in range(5005, 9000, 5) if detector.judge(Reading(at, has_work=True))) == 5060


def test_the_default_deadline_outlasts_a_first_compilation():
    assert make_job(planned("sglang")).policy.startup_timeout > 2 * 7 * 60


def test_restarts_back_off_within_the_window_and_are_forgiven_after_it():
    budget = RestartBudget(POLICY)
    assert [budget.next_delay(at, was_ready=True) for at in range(6)] == [0, 1, 2, 4, 8, None]
    assert budget.next_delay(700, was_ready=True) == 0


def test_slow_failing_starts_use_up_the_budget_too():
    budget = RestartBudget(POLICY)
    assert [budget.next_delay(1000 * at, was_ready=not at) for at in range(6)][-2:] == [8, None]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"context": 8448, "concurrency": 1.97}, None),
        ({"prefix_caching": False}, None),
        ({"v": "q4_0"}, "v is q4_0"),
        ({"context": 8191}, "context is 8,191"),
        ({"concurrency": 1.5}, "concurrency is 1.5"),
        ({"context": 16384, "concurrency": 1, "max_requests": 1}, "concurrency is 1,"),
        ({"flash_attention": False}, "flash_attention is off"),
        ({"gpu_layers": 54}, "gpu_layers is 54"),
        ({"attention_on_gpu": False}, "attention_device is cpu"),
    ],
)
def test_contradictions(change, words):
    cause = contradiction(verify(WANTED, replace(AS_ASKED, **change)))
    assert words in cause if words else cause is None


def test_nothing_unread_is_ok_and_nothing_left_open_is_wrong():
    left_open = replace(WANTED, left_open=frozenset({"k", "v", "flash_attention"}))
    assert {row.ok for row in verify(left_open, Observed())} == {None}
    assert all(row.ok for row in verify(left_open, replace(AS_ASKED, k="f16", flash_attention=False)))


def test_prefix_caching_that_was_refused_is_a_contradiction():
    wanted = replace(WANTED, settings=replace(WANTED.settings, prefix_caching=False))
    assert "prefix_caching is on" in contradiction(verify(wanted, AS_ASKED))


def test_advice_comes_when_due():
    def subjects(**counters):
        return list(advise(metrics_from(Counters(**counters), None) | {"capacity_tokens": 100}, "chat"))

    assert subjects() == subjects(requests=100, preemptions=5) == subjects(requests=3, preemptions=1) == []
    assert subjects(requests=100, preemptions=6) == ["preemptions"]
    assert subjects(waiting=3, cache_usage=0.95) == ["full"]
    assert subjects(requests=50, evicted_tokens=500, prefix_queries=900, prefix_hits=9) == ["evictions"]
    assert subjects(requests=3, too_long=1) == ["too long"]
    assert (subjects(requests=100, refused=1), subjects(requests=100, refused=2)) == ([], ["refused"])


@pytest.mark.parametrize("seed", range(5))
def test_a_secret_is_masked_wherever_the_output_is_cut(seed):
    chance, stored = random.Random(seed), []
    data = b"".join(b"x" * chance.randrange(40) + b"top-secret" for _ in range(20_000))
    ours, theirs = os.pipe()
    drain = Drain(ours, Mask(["top-secret"]), stored.append, lambda data: None)
    with os.fdopen(theirs, "wb") as pipe:
        pipe.write(data)
    while not (stored and stored[-1].endswith(b"\n")):
        drain.finish()
    assert b"".join(stored) == data.replace(b"top-secret", b"***") + b"\n"
