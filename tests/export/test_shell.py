"""The shell format, run by a real sh."""

import json
import os
import stat
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvserve.core.launch import Launch
from kvserve.export.shell import shell_script
from tests.export.readers import AWKWARD, KEY, exported, render, write_profile

REPORT = ("-I", "-S", "-c", "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")


def run(launch, folder=None, **variables):
    script = shell_script(launch).encode()
    environment = {"PATH": os.environ["PATH"], "HOME": "/nowhere", "LANG": "C.UTF-8", **variables}
    return subprocess.run(["sh"], input=script, env=environment, cwd=folder, capture_output=True)


def seen(launch, folder=None, **variables):
    result = run(launch, folder, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_awkward_words_and_values_arrive_unchanged():
    values = {f"V{at}": text for at, text in enumerate(AWKWARD)}
    words, environment = seen(Launch((sys.executable, *REPORT, *AWKWARD), values))
    assert words == list(AWKWARD)
    assert values.items() <= environment.items()


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=5))
def test_any_text_arrives_unchanged(texts):
    words, environment = seen(Launch((sys.executable, *REPORT, *texts), {"VALUE": texts[0]}))
    assert (words, environment["VALUE"]) == (texts, texts[0])


def test_program_may_have_an_equals_sign_in_its_path(tmp_path):
    program = tmp_path / "cuda=13 python"
    program.symlink_to(os.path.realpath(sys.executable))
    assert seen(Launch((str(program), *REPORT, "word"), {"A": "1"}))[0] == ["word"]


def test_key_survives_the_removal_of_its_own_variable():
    launch = Launch((sys.executable, *REPORT), unset_env=("API_KEY", "PORT"), env_from={"API_KEY": "MY_KEY"})
    environment = seen(launch, MY_KEY=KEY, API_KEY="stale", PORT="1")[1]
    assert environment["API_KEY"] == KEY
    assert "PORT" not in environment


@pytest.mark.parametrize("secret", [{"env_from": {"A": "MY_KEY"}}, {"files": {"key.yaml": "${MY_KEY}"}}])
@pytest.mark.parametrize("variables", [{}, {"MY_KEY": ""}])
def test_nothing_starts_without_the_key(tmp_path, secret, variables):
    result = run(Launch((sys.executable, *REPORT), **secret), tmp_path, **variables)
    assert result.returncode != 0
    assert b"MY_KEY" in result.stderr
    assert result.stdout == b""


def test_key_file_is_private_even_where_one_was_readable(tmp_path):
    file, key = tmp_path / "a key.yaml", "%s \\n $HOME 'k\""
    file.write_text("old")
    file.chmod(0o644)
    seen(
        Launch((sys.executable, *REPORT), files={file.name: "- 100% \\t:\n  ${MY_KEY}\n"}),
        tmp_path,
        MY_KEY=key,
    )
    assert file.read_text() == f"- 100% \\t:\n  {key}\n"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_rendered_script_starts_what_the_json_describes(tmp_path):
    changes = {"backends": {"vllm": {"args": ["--chat-template", AWKWARD[2]], "env": {"NOTE": AWKWARD[1]}}}}
    described = json.loads(exported(tmp_path, "vllm", "json", changes))
    engine = tmp_path / "vllm"
    engine.write_text('#!/bin/sh\nprintf "%s\\0" "$NOTE" "$@"\n')
    engine.chmod(0o755)
    script = render(write_profile(tmp_path, "vllm", changes), "shell", gpu="2xh100").text
    path = f"{tmp_path}:{os.environ['PATH']}"
    output = subprocess.run(["sh", "-c", script], env={"PATH": path}, capture_output=True, text=True).stdout
    assert output.split("\0")[:-1] == [AWKWARD[1], *described["argv"][1:]]
