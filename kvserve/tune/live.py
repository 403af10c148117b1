"""What a server tells of its traffic: its log's lines for each request, its histograms and its counters."""

import re

from kvserve.backends.contract.monitor import Monitor, Samples, new_monitor
from kvserve.core.errors import UsageError
from kvserve.core.observation import Histogram, LoggedRequest, percentile_bound
from kvserve.runstate.logfile import read_lines
from kvserve.runstate.record import Folder, Record, State
from kvserve.supervise.client import Client
from kvserve.tune.candidates import Figures
from kvserve.tune.prefixes import Request
from kvserve.tune.traffic import SHARES, Quantiles, Traffic

_METRICS_SECONDS = 10
_STARTING = re.compile(rb"\[kvserve [^]]*\] Starting ")
_LONGEST_PROBE = 100
"""kvserve's own requests have fewer prompt tokens than this, and ask for one."""
_NO_PREFIXES = (
    "A server does not tell which prompts share a prefix, so the hit rate of other settings needs --trace."
)


def observe(record: Record) -> tuple[Traffic, Figures]:
    monitor, metrics = new_monitor(record.backend) if record.backend else None, record.metrics
    verified = {each["setting"]: each["effective"] for each in record.verified}
    capacity, preemptions = (metrics.get(name) for name in ("capacity_tokens", "preemptions_total"))
    hit_rate, refused = metrics.get("prefix_hit_rate"), None
    if monitor and (logged := _from_log(monitor, record)):
        served = [each for each in logged if not each.is_refused]
        hit_rate = (
            sum(each.cached for each in served) / sum(each.prompt for each in served) if served else None
        )
        refused = sum(each.is_refused or each.is_cut for each in logged) / len(logged)
        notes = ["The answers of requests that were refused or cut short count only as far as they got."]
        # Such an answer needed at least one token more.
        requests = [Request(each.prompt, each.output + (each.is_refused or each.is_cut)) for each in logged]
        traffic = Traffic.of(requests, [_NO_PREFIXES, *(notes if refused else ())])
    elif not (monitor and (traffic := _from_histograms(monitor, record)).count):
        raise UsageError(
            f"{record.name} is {record.state}, and has reported no request; let it serve some, "
            "or give a trace with --trace"
        )
    traffic.notes += record.advice
    figures = Figures(verified.get("context"), _whole(capacity), refused, hit_rate, _whole(preemptions))
    return traffic, figures


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _from_log(monitor: Monitor, record: Record) -> list[LoggedRequest]:
    """Those since the last start, as an earlier one may have had other settings."""
    logged: list[LoggedRequest] = []
    for line in read_lines(Folder(record.name).log, None, lambda: False):
        if _STARTING.match(line):
            logged.clear()
        elif request := monitor.logged_request(line.decode(errors="replace")):
            logged.append(request)
    return [each for each in logged if each.output > 1 or each.prompt >= _LONGEST_PROBE]


def _from_histograms(monitor: Monitor, record: Record) -> Traffic:
    if not (monitor.length_histograms and record.url and record.state is State.READY):
        return Traffic(0, {})
    samples = Samples(Client(record.url, _METRICS_SECONDS)("/metrics").text, "")
    prompts, outputs = map(samples.buckets, monitor.length_histograms)
    counted = max(prompts.values(), default=0)
    short = max((count for edge, count in prompts.items() if edge <= _LONGEST_PROBE), default=0)
    own = min(short, max(0, counted - (record.metrics.get("requests_total") or 0)))
    lengths = {"prompt": _edges(prompts, own), "output": _edges(outputs, own), "total": dict.fromkeys(SHARES)}
    note = "Histograms give upper bounds for the lengths, and leave out requests that were refused."
    return Traffic(round(counted - own), lengths, notes=[note, _NO_PREFIXES], are_bounds=True)


def _edges(lengths: Histogram, own: float) -> Quantiles:
    return {name: percentile_bound(lengths, share, own) for name, share in SHARES.items()}
