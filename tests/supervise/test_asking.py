"""`check --ask` and `up` on the real llama-server, beside a llama-fit-params that is sound or broken."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from kvserve.backends.llamacpp import layout
from tests.supervise.harness import lives, llama_profile, wait_for, write_profile
from tests.support import kvserve, program
from tests.tools import drift

pytestmark = pytest.mark.slow

# It restates the model's own value, which kvserve cannot know without asking.
UNSIZED = ("--override-kv", "llama.block_count=int:2")
HANG = 'setsid sleep 600 & echo $! > "$0.pid"; sleep 600'


@pytest.fixture
def engine_with(tmp_path):
    """A copy of llama-server, whose llama-fit-params counts its calls and then runs a script."""

    def copied(script):
        real = Path(program("llama-server")).resolve()
        (tmp_path / "bin").mkdir()
        (tmp_path / "lib").symlink_to(real.parent.parent / "lib")
        tool = tmp_path / "bin/llama-fit-params"
        script = script or f'exec {real.with_name(tool.name)} "$@"'
        tool.write_text(f'#!/bin/sh\necho >> "$0.calls"\n{script}\n')
        tool.chmod(0o755)
        return [shutil.copy(real, tool.parent)]

    return copied


def calls(tmp_path):
    counted = tmp_path / "bin/llama-fit-params.calls"
    return len(counted.read_text()) if counted.exists() else 0


def check(profile, *options):
    report = json.loads(kvserve("check", profile, "--json", *options).stdout)
    return report["verdict"], report["memory"]["basis"], {finding["code"] for finding in report["findings"]}


def test_a_plain_check_never_asks_and_uses_what_is_remembered(tiny, engine_with, tmp_path):
    model = shutil.copy(tiny, tmp_path)
    profile = write_profile(tmp_path, llama_profile(model, *UNSIZED, command=engine_with(None)))
    verdict, basis, codes = check(profile)
    assert (verdict, basis, "ask-suggested" in codes, calls(tmp_path)) == ("unknown", "formula", True, 0)

    assert check(profile, "--ask")[:2] == ("yes", "engine")
    asked = calls(tmp_path)
    assert check(profile, "--set", "context=2k", "--set", "server.port=9")[:2] == ("yes", "engine")
    assert check(profile, "--no-ask")[1] == "formula"
    assert check(profile, "--set", "kv_cache.precision=f16")[1] == "formula"
    Path(model).touch()
    assert check(profile)[1] == "formula"
    assert calls(tmp_path) == asked


def test_up_asks_only_when_in_doubt(tiny, engine_with, start, tmp_path):
    command = engine_with(None)
    for args, options in (((), ()), (UNSIZED, ("--no-ask",))):
        up = start(llama_profile(tiny, *args, command=command), *options)
        up.ready()
        assert (up.stop(), calls(tmp_path)) == (0, 0)
    up = start(llama_profile(tiny, *UNSIZED, command=command), concurrency=2)
    up.ready()
    assert "the installed engine's own answer" in up.words


def test_a_refusal_stops_up_before_the_engine_starts(tiny, start):
    up = start(llama_profile(tiny, "--override-kv", "llama.block_count=int:3"))
    assert up.ended() == 1
    assert "missing tensor 'blk.2." in up.words
    assert not up.log


@pytest.mark.parametrize("script", ["kill -SEGV $$", "head -c 99999 /dev/urandom", HANG], ids=lambda s: s[:4])
def test_a_broken_probe_is_unknown_and_up_still_serves(script, tiny, engine_with, start, tmp_path):
    keys = llama_profile(tiny, command=engine_with(script))
    profile = write_profile(tmp_path, keys, health={"startup_timeout": 2})
    verdict, basis, codes = check(profile, "--ask")
    assert (verdict, basis, "ask-failed" in codes) == ("unknown", "formula", True)
    if script == HANG:
        assert not psutil.pid_exists(int((tmp_path / "bin/llama-fit-params.pid").read_text()))

    up = start(keys, "--ask", health={"startup_timeout": 6})
    up.ready()
    assert up.complete()["choices"]


def test_a_probe_ends_with_a_kvserve_that_is_killed(tiny, engine_with, start, tmp_path):
    up = start(llama_profile(tiny, *UNSIZED, command=engine_with(HANG)))
    written = tmp_path / "bin/llama-fit-params.pid"
    escaped = psutil.Process(int(wait_for(lambda: written.exists() and written.read_text())))
    up.process.kill()
    assert wait_for(lambda: not lives(escaped))


def test_the_maintainers_command_lists_a_rule_that_is_out_of_date(monkeypatch, capsys):
    arguments = ["llamacpp", program("llama-server"), "--only", "arch/phi3"]
    assert drift.main(arguments) == 0
    monkeypatch.setattr(layout, "_CELL_PADDING", 5000)
    assert drift.main(arguments) == 1
    assert "differs: llamacpp/arch/phi3: llama-server gives" in capsys.readouterr().out
