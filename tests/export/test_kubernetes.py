import re

import pytest
import yaml

from kvserve.core.engines import BACKENDS
from kvserve.core.errors import UsageError
from tests.export import readers
from tests.export.readers import AWKWARD, exported, render, write_profile

TWO_NODES = {"parallel": {"tensor": 2, "pipeline": 2, "nodes": 2}}


def by_kind(text):
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@pytest.mark.slow
def test_manifests_pass_strict_validation_and_what_it_cannot_see(tmp_path):
    keyed = {"server": {"api_key_env": "MY_KEY"}, "name": "8B_" + "Long." * 19}
    awkward = {"backends": {"vllm": {"env": {f"V{at}": text for at, text in enumerate(AWKWARD)}}}}
    texts = [
        *(exported(tmp_path, backend, "k8s", keyed) for backend in BACKENDS),
        *(exported(tmp_path, backend, "k8s", TWO_NODES | keyed) for backend in ("vllm", "sglang")),
        exported(tmp_path, "vllm", "k8s", awkward, replicas=3, cache_claim="weights"),
    ]
    readers.validate_kubernetes(texts)
    for text in texts:
        objects = by_kind(text)
        assert all(
            re.fullmatch(r"[a-z][a-z0-9-]{0,50}[a-z0-9]", o["metadata"]["name"]) for o in objects.values()
        )
        serving, *others = pods = list(readers.pod_templates(objects.values()))
        selector = objects["Service"]["spec"]["selector"].items()
        assert selector <= serving["metadata"]["labels"].items()
        assert not any(selector <= pod["metadata"]["labels"].items() for pod in others)
        if "Deployment" in objects:
            assert objects["Deployment"]["spec"]["selector"]["matchLabels"] == serving["metadata"]["labels"]
        for pod in pods:
            mounted = [mount["name"] for mount in pod["spec"]["containers"][0]["volumeMounts"]]
            assert mounted == [volume["name"] for volume in pod["spec"]["volumes"]]
            assert pod["spec"]["enableServiceLinks"] is False


@pytest.mark.slow
def test_validation_notices_a_misspelt_field_in_a_worker(tmp_path):
    text = exported(tmp_path, "vllm", "k8s", TWO_NODES).replace("enableServiceLinks", "serviceLinks")
    with pytest.raises(AssertionError, match="serviceLinks"):
        readers.validate_kubernetes([text])


@pytest.mark.parametrize(
    ("options", "cache", "has_claim"),
    [
        ({}, {"persistentVolumeClaim": {"claimName": "server-cache"}}, True),
        ({"replicas": 3}, {"emptyDir": {}}, False),
        (
            {"replicas": 3, "cache_claim": "weights"},
            {"persistentVolumeClaim": {"claimName": "weights"}},
            False,
        ),
    ],
)
def test_replicas_never_share_a_claim_that_attaches_to_one_node(tmp_path, options, cache, has_claim):
    objects = by_kind(exported(tmp_path, "vllm", "k8s", **options))
    spec = objects["Deployment"]["spec"]
    assert spec["replicas"] == options.get("replicas", 1)
    assert spec["template"]["spec"]["volumes"][0] == {"name": "cache", **cache}
    assert ("PersistentVolumeClaim" in objects) == has_claim


def test_probes_follow_the_profile_and_allow_for_the_download(tmp_path):
    health = {
        "startup_timeout": "10m",
        "interval": "10s",
        "timeout": "1.5s",
        "failures": 4,
        "stop_timeout": "45s",
    }
    spec = by_kind(exported(tmp_path, "vllm", "k8s", {"health": health}))["Deployment"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    asking = {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": 10, "timeoutSeconds": 2}
    assert container["livenessProbe"] == asking | {"failureThreshold": 4}
    # 600 s, and 1,607 s for 14.96 GiB at 10 MB/s.
    assert container["startupProbe"] == asking | {"failureThreshold": 221}
    assert spec["progressDeadlineSeconds"] > 2210
    assert spec["template"]["spec"]["terminationGracePeriodSeconds"] == 45


@pytest.mark.parametrize(("backend", "workers_are_probed"), [("vllm", False), ("sglang", True)])
def test_several_nodes_make_a_leader_worker_set(tmp_path, backend, workers_are_probed):
    objects = by_kind(exported(tmp_path, backend, "k8s", TWO_NODES, replicas=3))
    spec = objects["LeaderWorkerSet"]["spec"]
    assert (spec["replicas"], spec["leaderWorkerTemplate"]["size"]) == (3, 2)
    assert objects["Service"]["metadata"]["name"] != objects["LeaderWorkerSet"]["metadata"]["name"]
    leader, worker = (pod["spec"]["containers"][0] for pod in readers.pod_templates(objects.values()))
    assert leader["resources"] == worker["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert ("livenessProbe" in leader, "livenessProbe" in worker) == (True, workers_are_probed)


@pytest.mark.parametrize("backend", ["vllm", "sglang", "llamacpp"])
def test_the_memory_request_holds_the_offloaded_prefixes(tmp_path, backend):
    objects = by_kind(exported(tmp_path, backend, "k8s", {"kv_cache": {"offload": "200GiB"}}))
    (pod,) = readers.pod_templates(objects.values())
    assert 200 < int(pod["spec"]["containers"][0]["resources"]["requests"]["memory"].removesuffix("Gi")) < 210


def test_what_a_cluster_changes_is_reported(tmp_path):
    changes = {"gpus": [0], "restart": "never", "model": {"gguf": "/weights/model.gguf"}}
    result = render(write_profile(tmp_path, "llamacpp", changes), "k8s", gpu="h100")
    for finding in (
        "warning open-without-key",
        "warning export-local-files",
        "warning export-setting-dropped",
    ):
        assert finding in result.findings
    assert "path: /weights/model.gguf" in result.text


def test_claim_must_have_a_valid_name(tmp_path):
    with pytest.raises(UsageError, match="--cache-claim"):
        exported(tmp_path, "vllm", "k8s", cache_claim="My Claim")
