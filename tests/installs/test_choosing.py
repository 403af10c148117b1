"""Which engine a profile gets, among the user's own and those that kvserve installed."""

import sys

import pytest

from kvserve import plan
from kvserve.core.errors import UsageError
from kvserve.core.releases import release
from kvserve.export.target import plan_target
from kvserve.installs import store
from kvserve.profile.loading import load_profile
from tests.support import codes, run_python


def script(path):
    path.parent.mkdir(parents=True)
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return path


def managed(number, variant="cpu"):
    install = store.Install("llamacpp", release(number), variant, "conda-forge", "bin/llama-server")
    with store.locked(print), store.being_made(install, []):
        return str(script(install.program))


def checked(**section):
    return plan(load_profile("quickstart", {"backend": "llamacpp", "backends.llamacpp": section}))


def test_the_users_own_engine_comes_first_unless_another_is_pinned(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "own"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    older, newer, _ = managed("b7700"), managed("b8224"), managed("b9222", "cuda")
    assert checked().launch.argv[0] == newer
    own = str(script(tmp_path / "own/llama-server"))
    assert checked().launch.argv[0] == own
    assert checked(release="b7700").launch.argv[0] == older
    absent = checked(release="b6999")
    assert (str(absent.facts.engine.release), "engine-assumed" in codes(absent)) == ("b6999", True)
    assert str(checked(release="b6999", command=own).facts.engine.release) == "b6999"


def test_a_pin_names_the_image_and_another_tag_is_reported():
    profile = load_profile("llama8b-fp8", {"backend": "vllm", "backends.vllm.release": "0.26.0"})
    assert plan_target(profile, "h100", None, None).image == "vllm/vllm-openai:v0.26.0"
    other = plan_target(profile, "h100", None, "vllm/vllm-openai:v0.35.0").plan
    assert any("holds 0.35.0" in finding.message for finding in other.findings)


def test_a_folder_that_kvserve_did_not_make_is_left_alone():
    theirs = script(store.engines_dir() / "llamacpp-b7700-cpu-conda-forge/mine")
    with pytest.raises(UsageError, match="in the way"):
        managed("b7700")
    assert theirs.exists()


@pytest.mark.slow
def test_check_loads_no_installer():
    loaded = run_python("-X", "importtime", "-m", "kvserve", "check", "quickstart").stderr.split()
    assert "kvserve.installs.store" in loaded
    assert not {"rattler", "uv", "kvserve.installs.installer"} & set(loaded)
