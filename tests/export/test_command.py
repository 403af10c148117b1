"""`kvserve render` as a user types it."""

import re

import pytest
import yaml

from kvserve.profile.loading import shipped_profiles
from tests.export import readers
from tests.export.readers import render, write_profile
from tests.support import kvserve


@pytest.mark.slow
def test_every_shipped_profile_exports_for_the_gpu_that_it_is_meant_for():
    manifests = []
    for path in shipped_profiles().values():
        meant = re.search(r"Meant for: --gpu (\S+)", path.read_text())
        texts = {
            form: render(path, form, gpu=meant[1] if meant else "none").text
            for form in (*readers.CONTAINER_FORMATS, "systemd")
        }
        docker, compose, pod = (
            readers.process_in(form, texts[form])[0] for form in readers.CONTAINER_FORMATS
        )
        assert docker == compose == pod
        assert readers.read_unit(texts["systemd"])["Type"] == "notify"
        manifests.append(texts["k8s"])
    readers.validate_kubernetes(manifests)


@pytest.mark.slow
def test_replicas_alone_give_a_deployment_and_a_service(tmp_path):
    result = kvserve("render", write_profile(tmp_path, "vllm"), "--gpu", "h100", "--replicas", "3")
    assert [document["kind"] for document in yaml.safe_load_all(result.stdout)] == ["Deployment", "Service"]
    assert "open-without-key" in result.stderr


@pytest.mark.slow
def test_nothing_is_printed_for_a_refused_profile_unless_forced(tmp_path):
    words = ("render", write_profile(tmp_path, "vllm"), "--format", "compose", "--gpu", "sm86:8GiB")
    refused, forced = kvserve(*words), kvserve(*words, "--force")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert (forced.returncode, list(yaml.safe_load(forced.stdout)["services"])) == (0, ["server"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--format docker --replicas 2", "only to k8s"),
        ("--replicas 0", "--replicas"),
        ("--image team/engine", "only to docker, compose, k8s"),
        ("--format docker --image=--privileged", "write an image's name"),
        ("--format docker --gpu apple:32GiB", "--gpu none"),
        ("--format k8s --node-rank 1 --head a:1", "--node-rank does not apply"),
        ("--node-rank 1", "go together"),
        ("--format helm", "systemd"),
    ],
)
def test_options_that_do_not_fit_are_usage_errors(tmp_path, words, complaint):
    result = kvserve("render", write_profile(tmp_path, "vllm"), *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in " ".join(result.stderr.split())
