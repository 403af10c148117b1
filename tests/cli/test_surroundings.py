"""No home, a full disk, a deleted folder, closed pipes and legacy locales."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvserve.core import storage
from kvserve.core.errors import UsageError
from tests.support import LLAMA_8B, kvserve

IMPORT = ("import", "--", "vllm", "serve", "org/model")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "a.yaml"
    keys = {"backend": "vllm", "model": {"hf": "org/model", "shape": LLAMA_8B}, "context": 4096}
    path.write_text(json.dumps(keys))
    return path


def in_shell(line, *arguments, **options):
    """`line` runs kvserve as "$@"."""
    command = ["sh", "-c", line, "sh", sys.executable, "-m", "kvserve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert "Exception ignored" not in result.stderr, result.stderr
    return result


@pytest.mark.sampled(1)
@needs_linux
@pytest.mark.parametrize("arguments", [IMPORT, ["schema"], ["status", "--json"], ["--help"]])
def test_a_full_disk_under_the_result_is_an_error(arguments):
    result = in_shell('"$@" > /dev/full', *arguments)
    assert result.returncode == 2
    assert "cannot write to standard output: No space left" in result.stderr


@needs_linux
def test_health_never_exits_with_the_code_that_docker_reserves():
    assert in_shell('"$@" > /dev/full', "health").returncode == 1


@pytest.mark.sampled(1)
@needs_linux
@pytest.mark.parametrize("redirection", ["2> /dev/full", "2>&-", "<&-"])
def test_the_result_needs_no_other_stream(redirection):
    result = in_shell(f'"$@" {redirection}', *IMPORT, "--no-such-flag")
    assert result.returncode == 0
    assert yaml.safe_load(result.stdout)["model"]["hf"] == "org/model"


@pytest.mark.slow
def test_a_reader_that_has_left_does_not_change_the_verdict(profile):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "kvserve", "check", profile, "--gpu", "sm86:4GiB"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.slow
def test_redirected_output_is_utf8_in_any_locale():
    result = kvserve("import", "--", "vllm", "serve", "/models/模型", env={"PYTHONIOENCODING": "cp1252"})
    assert yaml.safe_load(result.stdout)["model"]["hf"] == "/models/模型"


@pytest.mark.slow
@needs_linux
def test_a_deleted_working_folder_stops_only_what_needs_it(profile, tmp_path):
    def run(*arguments):
        return in_shell('mkdir gone && cd gone && rmdir ../gone && "$@"', *arguments, cwd=tmp_path)

    assert "org/model" in run(*IMPORT).stdout
    assert run("check", profile, "--gpu", "h100", "--set", "context=8k").returncode == 0
    unit = run("render", profile, "--gpu", "h100", "--format", "systemd")
    assert unit.returncode == 2
    assert "working folder was deleted" in unit.stderr


@pytest.fixture
def homeless(monkeypatch, tmp_path):
    """As in a container whose uid has no passwd entry."""
    for name in [*os.environ]:
        if name in ("HOME", "KVSERVE_STATE_DIR", "KVSERVE_CACHE_DIR") or name.startswith("XDG_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"kvserve-{os.getuid()}"


def test_with_no_home_a_private_temporary_folder_stands_in(homeless):
    from kvserve.backends.llamacpp.build import user_config

    assert (storage.state_dir(), storage.cache_dir()) == (homeless / "state", homeless / "cache")
    assert homeless.stat().st_mode & 0o777 == 0o700
    assert not user_config().exists()


def test_so_it_does_for_a_home_that_cannot_be_written(homeless, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert storage.state_dir().is_relative_to(tmp_path / "home")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path)  # root may write anywhere
    assert storage.state_dir() == homeless / "state"


def test_a_stand_in_that_others_can_write_is_refused(homeless):
    homeless.mkdir()
    homeless.chmod(0o777)
    with pytest.raises(UsageError, match="KVSERVE_STATE_DIR"):
        storage.state_dir()
    storage.remember("kind", "key", 1)
    assert storage.recall("kind", "key") is None
