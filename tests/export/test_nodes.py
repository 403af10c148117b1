"""One server over several machines."""

import json

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.cluster import cluster_of
from kvserve.core.errors import UsageError
from kvserve.planning.nodes import node_launch
from tests import support
from tests.export import readers
from tests.export.readers import exported, render, write_profile

SPLIT = {"parallel": {"pipeline": 2, "nodes": 2}}


def launch(backend="vllm", rank=1, head="node0:5000", changes=SPLIT):
    plan = support.planned(backend, changes)
    return node_launch(plan.decision, plan.backend, rank, head)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"rank": 2}, "from 0 to 1"),
        ({"rank": -1}, "from 0 to 1"),
        *(
            ({"head": head}, "HOST:PORT")
            for head in ("node0", ":1", "a:0", "a:65536", "::1:5", "[x]:5", "a b:5")
        ),
        ({"head": "0.0.0.0:5000"}, "other nodes reach"),
        ({"head": "node0:8000"}, "clients use that port"),
        ({"changes": {}}, "parallel.nodes"),
        ({"backend": "llamacpp"}, "no multi-node mode"),
        ({"changes": SPLIT | {"backends.vllm.args": ["--master_addr", "a"]}}, "drop it"),
    ],
)
def test_bad_place_is_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        launch(**arguments)


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_every_examined_release_has_the_node_flags(name):
    backend = get_backend(name)
    known = [each for each in backend.catalogue.releases if each >= backend.oldest]
    for flag in cluster_of(backend).flags:
        assert set(known) <= set(backend.catalogue.releases_with(flag)), flag


@pytest.mark.parametrize(("form", "sign"), [("k8s", "kind: Deployment"), ("docker", "--publish")])
def test_engine_without_a_multi_node_mode_stays_on_one_machine(tmp_path, form, sign):
    result = render(write_profile(tmp_path, "llamacpp", {"parallel": {"nodes": 2}}), form, gpu="h100")
    assert "setting-unsupported" in result.findings
    assert sign in result.text


def test_ipv6_head_is_written_in_each_engines_form():
    assert "fd00::1" in launch("vllm", head="[fd00::1]:5000").argv
    assert "[fd00::1]:5000" in launch("sglang", head="[fd00::1]:5000").argv


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_fit_follows_the_split(tmp_path, backend):
    large = {"model": {"hf": "org/model", "shape": support.LLAMA_8B | {"weights": "100GiB"}}}
    assert render(write_profile(tmp_path, backend, large), "k8s", gpu="h100").code == 1
    assert render(write_profile(tmp_path, backend, large | SPLIT), "k8s", gpu="h100").code == 0


def test_command_without_a_place_is_flagged(tmp_path):
    profile = write_profile(tmp_path, "vllm", SPLIT)
    assert "export-node-not-named" in render(profile, "shell", gpu="h100").findings
    placed = render(profile, "json", gpu="h100", node_rank=1, head="node0:5000")
    assert json.loads(placed.text)["argv"][-1] == "--headless"
    assert "export-node-not-named" not in placed.findings
    for form in ("docker", "compose", "systemd"):
        with pytest.raises(UsageError, match="--node-rank and --head"):
            render(profile, form, gpu="h100")


@pytest.mark.slow
def test_containers_of_one_server_use_the_hosts_network(tmp_path):
    place = {"head": "node0:5000", "changes": SPLIT}
    head = readers.read_docker(exported(tmp_path, "vllm", "docker", node_rank=0, **place), {})
    assert (head["HostConfig"]["NetworkMode"], head["HostConfig"]["PortBindings"]) == ("host", {})
    assert head["Cmd"][head["Cmd"].index("--host") + 1] == "127.0.0.1"
    assert head["Healthcheck"]["Test"]
    worker = readers.read_compose(exported(tmp_path, "vllm", "compose", node_rank=1, **place), {})
    assert worker["network_mode"] == "host"
    assert not {"ports", "healthcheck"} & set(worker)
