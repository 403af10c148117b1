"""A server's state and cache health on a Prometheus port."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvserve.core.errors import UsageError
from kvserve.runstate.record import Record, State
from kvserve.supervise.cache_health import METRICS


class _RecordCollector(Collector):
    def __init__(self, record: Record) -> None:
        self._record = record

    def collect(self) -> Iterator[Metric]:
        record = self._record
        names, labels = ["name", "backend"], [record.name, record.backend or ""]
        states = GaugeMetricFamily("kvserve_state", "1 for the server's state.", labels=[*names, "state"])
        for state in State:
            states.add_metric([*labels, state.value], state is record.state)
        yield states
        for name, value in (record.metrics | {"restarts_total": record.restarts}).items():
            if value is not None:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"kvserve_{name}", METRICS[name], labels=names)
                family.add_metric(labels, value)
                yield family


def export(record: Record, host: str, port: int) -> None:
    """Serve in a thread, for as long as the process lives."""
    registry = CollectorRegistry()
    registry.register(_RecordCollector(record))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"--metrics-port {port}: {error.strerror}; choose another port") from None
