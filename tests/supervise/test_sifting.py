"""Sifting an engine's output in chunks finds all that reading each line with each pattern finds."""

import json
import os
import random
from types import SimpleNamespace

import pytest

from kvserve.backends.contract.monitor import Reply, new_monitor
from kvserve.backends.contract.sieve import Sieve
from kvserve.core.secrets import Mask
from kvserve.supervise.drain import Drain, lines_of
from kvserve.supervise.engine import Engine
from kvserve.supervise.tally import Tally
from tests.supervise.test_monitors import all_logs

BACKENDS = ("llamacpp", "llamacpp-python", "vllm", "sglang")


def conclusions(monitor, tally):
    return (
        {name: [match[0] for match in found] for name, found in monitor._found.items() if found},
        monitor.phase,
        monitor.diagnosis(),
        monitor.last_line,
        tally.added_to(None),
        monitor.observe(lambda path, body=None: Reply(404), "model"),
    )


def line_by_line(backend, data):
    monitor = new_monitor(backend)
    tally, every_pattern = Tally(monitor), tuple(range(len(monitor._sought)))
    monitor._sieve = SimpleNamespace(matching=lambda line: every_pattern)
    for line in lines_of(data):
        tally.read(line)
        monitor.read(line)
        begun = [(line.rfind(text), phase) for text, phase in monitor.phases.items() if text in line]
        monitor.phase = max(begun)[1] if begun else monitor.phase
        monitor.last_line = monitor._last_words(line) or monitor.last_line
    return conclusions(monitor, tally)


def in_chunks(backend, data, chance, monkeypatch):
    engine = Engine.__new__(Engine)
    engine.monitor, engine.was_ready, stored = new_monitor(backend), False, []
    engine.tally = Tally(engine.monitor)
    with monkeypatch.context() as patch:
        cuts = sorted({0, len(data), *chance.choices(range(len(data) + 1), k=chance.choice((0, 3, 40)))})
        chunks = (data[start:end] for start, end in zip(cuts, cuts[1:], strict=False))  # noqa: RUF007
        system = SimpleNamespace(close=os.close, read=lambda *_: next(chunks, b""))
        patch.setattr("kvserve.supervise.drain.os", system)
        ours, theirs = os.pipe()
        drain = Drain(ours, Mask(["n_ctx_slot"]), stored.append, engine._read)
        os.close(theirs)
        drain._thread.join()
    assert b"".join(stored).rstrip(b"\n") == data.replace(b"n_ctx_slot", b"***").rstrip(b"\n")
    return conclusions(engine.monitor, engine.tally)


def as_json(line):
    return json.dumps({"type": "log", "msg": f"{line}\n"}, separators=(",", ":"))


@pytest.mark.parametrize("backend", [pytest.param(each, marks=pytest.mark.slow) for each in BACKENDS])
def test_chunks_give_what_lines_give(backend, monkeypatch):
    chance = random.Random(backend)
    logs = [path.read_bytes() for of, path, _ in all_logs() if of == backend]
    lines = [line for log in logs for line in log.splitlines(keepends=True)]
    # Shuffled lines reach states that no one start does, and put lines side by side that never are.
    logs += [b"".join(chance.sample(lines, 60)) for _ in range(100)]
    if backend == "llamacpp":
        logs += ["\n".join(map(as_json, lines_of(log))).encode() for log in logs[::3]]
    for log in logs:
        assert in_chunks(backend, log, chance, monkeypatch) == line_by_line(backend, log)


@pytest.mark.parametrize(
    "log",
    [
        b"Ignore import error: x\nValueError: late\n",
        b"OSError: early\n" + b"text\n" * 50 + b"[end of libtorchcodec loading traceback]\nFATAL: late\n",
        b"\x1b[31mCUDA out\x1b[0m of memory\xff\n",
        b"50%\rLoad weight end. " + "\u2588".encode() * 150 + b" mem usage=1.5 GB\rdone\x0cbye",
        b"last words\n\n \nINFO later\n",
    ],
)
def test_awkward_output_is_sifted_as_it_is_read(log, monkeypatch):
    for seed in range(6):
        assert in_chunks("sglang", log, random.Random(seed), monkeypatch) == line_by_line("sglang", log)


@pytest.mark.parametrize("pattern", ["^Error", r"failed$", r"\Afailed"])
def test_a_pattern_that_could_be_missed_is_refused(pattern):
    assert Sieve([r"\$[^\s]+"]).lines(b"a\nb $c\nd") == ["b $c"]
    with pytest.raises(ValueError, match="anchored"):
        Sieve([pattern])
