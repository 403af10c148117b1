"""Values in `args` that a release's parser refuses."""

import sys
from dataclasses import replace

import pytest

from kvserve import load_profile
from kvserve.backends import get_backend
from tests.support import codes, planned

CODE = "args-unknown-value"
TOOLS = "--enable-auto-tool-choice --tool-call-parser"


def with_args(backend, words, **facts):
    return planned(backend, {f"backends.{backend}.args": words.split()}, **facts)


@pytest.mark.parametrize(
    ("backend", "version", "words", "fixed"),
    [
        ("sglang", "1.0.1", "--tool-call-parser qwen25 --log-level info", "--log-level info"),
        ("sglang", "1.0.1", "--reasoning-parser=deepseek_r1", "--reasoning-parser deepseek-r1"),
        ("sglang", "0.5.9", "--tool-call-parser gemma4", ""),
        ("sglang", "1.0.1", "--watchdog-timeout 10m", ""),
        ("sglang", "1.0.1", "--schedule-pol LPM", "--schedule-policy lpm"),
        ("vllm", "0.35.0", f"{TOOLS} Qwen3-Coder --seed 1", f"{TOOLS} qwen3_coder --seed 1"),
        ("vllm", "0.26.0", "--reasoning-parser deepseek-r1", "--reasoning-parser deepseek_r1"),
        ("vllm", "0.35.0", "--scheduling-policy lpm", ""),
        ("vllm", "0.35.0", "--seed 1.5", ""),
    ],
)
def test_a_refused_value_is_an_error_whose_fix_passes(backend, version, words, fixed):
    (error,) = with_args(backend, words, version=version).errors
    assert (error.code, error.set) == (CODE, {f"backends.{backend}.args": fixed.split()})
    assert with_args(backend, fixed, version=version).verdict == "yes"


@pytest.mark.parametrize(
    ("backend", "version", "words"),
    [
        ("sglang", "0.5.23", "--tool-call-parser qwen25"),
        ("sglang", "0.5.12", "--tool-call-parser gemma4"),
        ("sglang", "1.0.1", "--watchdog-timeout 1e3 --random-seed -1"),
        ("vllm", "0.19.0", "--block-size 512"),
        ("vllm", "0.35.0", "--tool-call-parser mine"),
        ("vllm", "0.35.0", f"{TOOLS} mine --tool-parser-plugin mine.py"),
        ("vllm", "0.35.0", "--reasoning-parser mine --reasoning-parser-plugin mine.py"),
        ("vllm", "0.35.0", "--linear-backend AUTO"),
    ],
)
def test_what_the_engine_may_take_passes(backend, version, words):
    assert CODE not in codes(with_args(backend, words, version=version))


def test_a_parser_that_was_not_examined_leaves_it_unknown():
    backend = get_backend("vllm")
    nightly = replace(backend.assume(backend.newest), is_own_build=True)
    for facts in ({"version": "0.33.0"}, {"version": "0.36.0"}, {"engine": nightly}):
        plan = with_args("vllm", f"{TOOLS} mine", **facts)
        assert (plan.verdict, CODE in codes(plan, "warning")) == ("unknown", True)


@pytest.mark.parametrize(
    ("backend", "words"),
    [("vllm", "--dtype nope"), ("sglang", "--attention-backend nope"), ("sglang", "--page-size many")],
)
def test_a_flag_is_refused_once(backend, words):
    (error,) = with_args(backend, words).errors
    assert error.code != CODE


@pytest.mark.parametrize(
    ("version", "plugins", "is_own"),
    [
        ("0.35.0", {"vllm-0.35.0": "[vllm.general_plugins]", "pip-25.0": "[console_scripts]"}, False),
        ("0.35.0", {"mine-1.0": "[vllm.general_plugins]"}, True),
        ("0.35.0rc1.dev7+g1234567", {}, True),
    ],
)
def test_a_nightly_or_a_plugin_may_add_values(version, plugins, is_own, tmp_path, monkeypatch):
    for name, groups in ({f"vllm-{version}": ""} | plugins).items():
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info/entry_points.txt").write_text(groups)
    monkeypatch.setattr("kvserve.core.pythons.folders_of", lambda _: [tmp_path])
    keys = {
        "model": "org/model",
        "backends": {"vllm": {"command": [sys.executable], "args": ["--seed", "1"]}},
    }
    assert get_backend("vllm").find(load_profile(keys).options("vllm")).is_own_build is is_own


@pytest.mark.parametrize(
    ("backend", "others", "cause"),
    [
        ("vllm", "--seed 3 --max-num-seqs 8", "--num-gpu-blocks-override 3"),
        ("sglang", "--log-level info", "--chunked-prefill-size 99999999"),
    ],
)
def test_a_flag_that_leaves_no_room_is_dropped_alone(backend, others, cause):
    (error,) = with_args(backend, f"{others} {cause}").errors
    assert error.set == {f"backends.{backend}.args": others.split()}
    assert error.fix == f"In the profile, leave out {cause.split()[0]}."
