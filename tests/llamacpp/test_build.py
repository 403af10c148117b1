"""What is learnt from an installed build."""

import os
import shlex
from pathlib import Path

import pytest

from kvserve.backends import get_backend
from kvserve.backends.llamacpp import build, helptext
from kvserve.core.releases import release
from kvserve.profile.loading import load_profile
from tests import support
from tests.support import codes, planned

RECORDINGS = Path(__file__).with_name("recordings")
BACKEND = get_backend("llamacpp")


def find(program):
    keys = {"model": "org/model", "backends": {"llamacpp": {"command": [str(program)]}}}
    return BACKEND.find(load_profile(keys).options("llamacpp"))


def replaying_server(folder, version, devices="v1.0.0-dev-cpu-list-devices.txt"):
    """A script that lists a release's flags and replays a device list, and counts its runs."""
    hints = {"0": "", "1": " N", "2": " START END"}
    flags = BACKEND.catalogue.grammar(release(version)).flags
    (folder / "help").write_text("".join(f"{', '.join(f.names)}{hints[f.arity]}   does\n" for f in flags))
    script = folder / "llama-server"
    script.write_text(
        f"#!/bin/sh\ncd {shlex.quote(str(folder))}\necho run >> runs\n"
        f"case $1 in --help) cat help;; --list-devices) cat {shlex.quote(str(RECORDINGS / devices))};; esac\n"
    )
    script.chmod(0o755)
    return script


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*-list-devices.txt")), ids=lambda path: path.stem)
def test_the_device_list_tells_the_accelerator(path):
    assert helptext.accelerator_in(path.read_text()) == ("cuda" if "cuda" in path.name else "cpu")


@pytest.mark.parametrize(
    ("flags_of", "said", "expected"),
    [
        ("b7700", (RECORDINGS / "b7700-cuda-version.txt").read_text(), "b7700"),
        ("b9222", (RECORDINGS / "b9222-cpu-version.txt").read_text(), "b9222"),
        ("b9222", (RECORDINGS / "v1.0.0-dev-cpu-version.txt").read_text(), "1.0.0"),
        ("b9222", "version: 9235 (0123abc)", "b9235"),
        ("b9222", "version: 1234 (0123abc)", "b9222"),
        ("b5649", "version: 4876 (0123abc)", "b4876"),
        ("b6191", "version: 20000 (0123abc)", "b6191"),
    ],
)
def test_a_build_number_counts_only_where_the_flags_agree(flags_of, said, expected):
    flags = BACKEND.catalogue.grammar(release(flags_of)).flags
    assert helptext.release_of(flags, said, BACKEND.catalogue) == release(expected)


def test_a_build_is_examined_again_only_when_its_files_change(tmp_path):
    script = replaying_server(tmp_path, "b7700", "b7700-cuda-list-devices.txt")
    engine = find(script)
    assert (engine.release, engine.accelerator) == (release("b7700"), "cuda")
    runs = (tmp_path / "runs").read_text()
    assert find(script) == engine
    assert (tmp_path / "runs").read_text() == runs
    (tmp_path / "libggml-cuda.so").write_bytes(b"new")
    find(script)
    assert (tmp_path / "runs").read_text() != runs


def test_a_program_that_is_no_llama_server_has_an_unknown_release(tmp_path):
    assert find(tmp_path / "absent") is None
    assert not find(support.program("true")).release_is_known


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", {}),
        (b"ggml_cuda_init\0libcudart.so.12\0", {"cuda_pairs": "equal", "cuda_major": 12}),
        (b"ggml_cuda_init\0FA_ALL_QUANTS\0", {"cuda_pairs": "all-quants"}),
        (b"ggml_cuda_init\0FA_QUANTS\0all\0", {"cuda_pairs": "any", "native_pairs": None}),
        (
            b"ggml_cuda_init\0q4_0-q4_0,q8_0-q4_0,f16-f16\0FA_QUANTS\0",
            {"cuda_pairs": "any", "native_pairs": ["q4_0-q4_0", "q8_0-q4_0", "f16-f16"]},
        ),
    ],
)
def test_the_cuda_library_tells_which_pairs_it_keeps(content, expected, tmp_path):
    (tmp_path / "libggml-cuda.so").write_bytes(content)
    assert build.read_traits(build.libraries_in([tmp_path])) == expected


@pytest.mark.slow
def test_the_installed_builds_are_understood():
    engine = find(support.program("llama-server"))
    assert engine.release_is_known
    assert engine.accelerator
    assert "q8_0" in engine.cache_types
    assert "llama" not in engine.absent_architectures
    support.needs_module("llama_cpp")
    package = get_backend("llamacpp-python").find(load_profile({"model": "a/b"}).options("llamacpp-python"))
    assert package.accelerator
    assert "llama" not in package.absent_architectures


def test_config_files_are_turned_off_or_reported(monkeypatch, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("version = 1\n[*]\nswa-full = true\n")
    (tmp_path / "system.ini").write_text("; site\nubatch-size = 4096\n[other]\nctx-size = 1\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SYSTEM_CONFIG", tmp_path / "system.ini")
    plan = planned("llamacpp", gpu="none", engine=find(replaying_server(tmp_path, "1.0.0")))
    messages = {finding.code: finding.message for finding in plan.findings}
    assert plan.launch.env["XDG_CONFIG_HOME"] == os.devnull
    assert "config.ini" in messages["llamacpp-outside-settings-ignored"]
    assert messages["llamacpp-outside-settings-unchecked"].endswith("sets ubatch-size.")

    (tmp_path / "old").mkdir()
    older = planned("llamacpp", gpu="none", engine=find(replaying_server(tmp_path / "old", "b9222")))
    assert not [code for code in codes(older) if "outside" in code]
