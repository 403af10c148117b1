"""The dashboard and the rules in examples/ name only metrics that are served, and pods can be scraped."""

import json
import re

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from kvserve.runstate.record import Record
from kvserve.supervise.cache_health import METRICS
from kvserve.supervise.exporter import _RecordCollector
from tests.corpus import recorded
from tests.export.readers import exported, pod_templates
from tests.support import ROOT

FOLDER = ROOT / "examples/monitoring"
NAME = re.compile(r"\b(?:kvserve_|vllm:|sglang:|llamacpp:)\w+")


def served(text):
    return {match[0] for line in text.splitlines() if (match := NAME.match(line))}


@pytest.mark.parametrize("file", ["dashboard.json", "alerts.yml", "engines.yml"])
def test_each_metric_is_served_by_kvserve_or_was_recorded_from_its_engine(file):
    registry = CollectorRegistry()
    registry.register(_RecordCollector(Record("chat", metrics=dict.fromkeys(METRICS, 1))))
    llama = json.loads(recorded("llamacpp/recordings/endpoints/v1.0.0-dev.json").read_text())
    pages = [
        generate_latest(registry).decode(),
        recorded("gpu-runs/recordings/vllm-h100-llama-auto/metrics.txt").read_text(),
        recorded("gpu-runs/recordings/sglang-h100-llama-auto/metrics.txt").read_text(),
        recorded("sglang/recordings/1.0.1-metrics-evicting.txt").read_text(),
        llama["metrics"]["body"],
    ]
    used = set(NAME.findall((FOLDER / file).read_text()))
    assert len(used) > 10
    assert used - served("\n".join(pages)) == set()


@pytest.mark.parametrize(
    ("backend", "changes", "paths"),
    [
        ("vllm", {}, ["/metrics"]),
        ("sglang", {"parallel": {"tensor": 2, "pipeline": 2, "nodes": 2}}, ["/metrics", None]),
        ("llamacpp", {"backends": {"llamacpp": {"args": ["--api-prefix", "/llm"]}}}, ["/llm/metrics"]),
        ("llamacpp-python", {}, [None]),
    ],
)
def test_the_pods_that_serve_metrics_say_where(backend, changes, paths, tmp_path):
    pods = list(pod_templates(yaml.safe_load_all(exported(tmp_path, backend, "k8s", changes))))
    notes = [pod["metadata"].get("annotations", {}) for pod in pods]
    assert [each.get("prometheus.io/path") for each in notes] == paths
    if paths[0]:
        (engine,) = pods[0]["spec"]["containers"]
        assert notes[0]["prometheus.io/port"] == str(engine["ports"][0]["containerPort"])
        keys = {*notes[0], *pods[0]["metadata"]["labels"]}
        job = (FOLDER / "prometheus.yml").read_text()
        wanted = set(re.findall(r"__meta_kubernetes_pod_(?:annotation|label)_(\w+)", job))
        assert wanted <= {re.sub(r"\W", "_", key) for key in keys}
        assert f"true;{engine['name']}" in job
