"""A running server in a few lines, for `up` and `status`."""

import json
import shlex
import time
from collections.abc import Sequence
from typing import Any, TextIO

from kvserve.cli.output import columns, paint, printable, wrap
from kvserve.core.units import format_size
from kvserve.runstate.record import Folder, Record, State
from kvserve.supervise.verify import shown

_STATE_STYLES = {State.READY: "green", State.FAILED: "red", State.STOPPED: "dim"}
_VERDICTS = {True: ("ok", "green"), False: ("differs", "red"), None: ("unverified", "yellow")}
_TERMS = {
    "weights_bytes": "weights",
    "kv_bytes": "cache",
    "capacity_tokens": "tokens",
    "gpu_bytes": "whole GPU",
}


def _figure(name: str, value: Any) -> str:
    if value is not None and name.endswith("_bytes"):
        return format_size(value)
    if value is not None and name in ("cache_usage", "prefix_hit_rate"):
        return f"{value:.0%}"
    return printable(shown(value))


def verification(record: Record, stream: TextIO | None = None) -> list[str]:
    if not record.verified:
        return []
    settings = [
        (
            row["setting"],
            _figure("", row["requested"]),
            _figure("", row["effective"]),
            paint(*_VERDICTS[row["ok"]], stream),
        )
        for row in record.verified
    ]
    memory = [
        (_TERMS[row["term"]], _figure(row["term"], row["predicted"]), _figure(row["term"], row["actual"]))
        for row in record.memory
    ]
    return [
        *("", *columns([("setting", "requested", "effective", ""), *settings], stream=stream)),
        *("", *columns([("memory", "predicted", "actual"), *memory], stream=stream)),
    ]


def invitation(record: Record, key_variable: str | None) -> list[str]:
    request = {"model": record.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    key = [f'    -H "Authorization: Bearer ${key_variable}" \\'] if key_variable else []
    return [
        f"Serving {printable(record.model or '')} at {paint(f'{record.url}/v1', 'bold')}. Try:",
        f"  curl {shlex.quote(f'{record.url}/v1/chat/completions')} \\",
        "    -H 'Content-Type: application/json' \\",
        *key,
        "    -d " + shlex.quote(json.dumps(request)).replace(' "messages"', '\n         "messages"'),
    ]


def details(record: Record) -> list[str]:
    state = paint(record.state.value, _STATE_STYLES.get(record.state, "yellow"))
    lines = [f"{paint(record.name, 'bold')}: {state}" + (f" for {_age(record)}" if record.since else "")]
    earlier = record.last_failure if record.restarts else None
    facts = {
        "": record.detail,
        "url": record.url,
        "model": record.model,
        "engine": f"{record.backend}, pid {record.engine_pid}" if record.engine_pid else record.backend,
        "restarts": f"{record.restarts}" + (f"; the last: {earlier.splitlines()[0]}" if earlier else ""),
        "log": str(Folder(record.name).log),
    }
    for heading, text in facts.items():
        lines += [wrap(line, f"  {heading:<10}" if heading else "  ") for line in (text or "").splitlines()]
    if record.state in (State.READY, State.UNHEALTHY):
        health = [
            (name.removesuffix("_total").replace("_", " "), _figure(name, value))
            for name, value in record.metrics.items()
            if value is not None and name != "restarts_total"
        ]
        lines += ["", *columns([("cache health", ""), *health])]
    return [*lines, *verification(record), *_advice([record], named=False)]


def overview(records: Sequence[Record]) -> list[str]:
    shown_metrics = ("cache_usage", "prefix_hit_rate", "running_requests", "waiting_requests")
    rows = [
        (
            *(record.name, record.state.value, record.url or "-"),
            *(_figure(name, record.metrics.get(name)) for name in shown_metrics),
            str(record.restarts),
        )
        for record in records
    ]
    headings = ("name", "state", "url", "cache", "hits", "run", "wait", "restarts")
    return [*columns([headings, *rows], ""), *_advice(records, named=True)]


def _advice(records: Sequence[Record], *, named: bool) -> list[str]:
    lines = [
        wrap(text, f"{each.name}: " if named else "Advice: ") for each in records for text in each.advice
    ]
    return ["", *lines] if lines else []


def _age(record: Record) -> str:
    seconds = max(0, time.time() - (record.since or 0))
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
