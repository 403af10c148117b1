"""Planted secrets reach the engine, and no output or file."""

import io
import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from kvserve.cli.main import main
from kvserve.core.launch import Launch
from kvserve.profile.loading import load_profile
from kvserve.supervise.secrets import environment_for
from tests.export.readers import CONTAINER_FORMATS, process_in, render, write_profile
from tests.secrets.planting import Planted
from tests.supervise import harness
from tests.support import kvserve, program
from tests.tiny_models import tiny_model

PROGRAMS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama-server"}
FORMATS = ("shell", "json", "systemd", *CONTAINER_FORMATS)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The folder of all that kvserve writes."""
    monkeypatch.setenv("KVSERVE_STATE_DIR", str(tmp_path / "work/state"))
    monkeypatch.setenv("KVSERVE_CACHE_DIR", str(tmp_path / "work/cache"))
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr("kvserve.cli.main.prepare_streams", lambda: None)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["kvserve", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with suppress(SystemExit):
            main()
        output = "".join(capsys.readouterr())
        assert output.strip()
        assert "Usage:" not in output
        return output

    return run


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_command_shows_a_planted_secret(tmp_path, work, run, seed):
    planted, backend = Planted(seed), list(PROGRAMS)[seed % len(PROGRAMS)]
    sections = {name: planted.section(f"/opt/engine/bin/{PROGRAMS[name]}") for name in PROGRAMS}
    profile = write_profile(tmp_path, backend, {"backends": sections})
    common = ("--gpu", "h100", *planted.assignments(*PROGRAMS))
    outputs = [run(name, profile, *common, *more) for name in ("check", "plan") for more in ([], ["--json"])]
    for form in FORMATS:
        image = ["--image", "my/own"] if form in CONTAINER_FORMATS else []
        outputs.append(run("render", profile, *common, "--format", form, "--force", *image))
    outputs.append(
        run("render", "-", *common[:2], "--format", "systemd", "--force", stdin=profile.read_text())
    )
    outputs.append(run("check", profile, "--set", f"context={planted.by_look()}", "--json"))

    outputs.append(run("check", profile, "--set", f"backends.vllm.env.MY_KEY {planted.core()}"))

    own = sections[backend]
    start = {"vllm": ["serve", "org/model"], "sglang": ["serve", "--model-path", "org/model"]}
    words = [PROGRAMS[backend], *start.get(backend, ["-m", "a.gguf"]), *own["args"]]
    script = shlex.join(["env", *(f"{name}={value}" for name, value in own["env"].items()), *words])
    outputs += [run("import", "-", *more, stdin=script) for more in ([], ["--json"])]
    assert planted.found_in("\n".join(outputs), work) == []


def test_init_leaves_secrets_out_and_the_server_locked(tmp_path, work, run):
    planted = Planted(0)
    args = json.dumps(["--threads", "1", "--api-key", planted.core()])
    changes = ["--set", f"backends.llamacpp.args={args}", *planted.assignments("llamacpp")]
    output = run("init", tiny_model("dense", tmp_path), "--gpu", "none", *changes, "-o", work / "a.yaml")
    assert planted.found_in(output, work) == []
    options = load_profile(work / "a.yaml").options("llamacpp")
    assert (options.args, options.server.api_key_env) == (("--threads", "1"), "LLAMA_API_KEY")


def test_a_password_in_the_hubs_address_is_masked(work, run, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_ENDPOINT", f"http://bob:hunter2@127.0.0.1:{harness.free_port()}")
    output = run("check", "-", "--gpu", "h100", "--json", stdin="model: org/model")
    assert "127.0.0.1" in output
    assert "hunter2" not in output


def test_a_short_key_does_not_cost_an_import_its_model(run):
    assert "gguf: /models/llama/a.gguf" in run(
        "import", stdin="llama-server -m /models/llama/a.gguf --api-key llama"
    )


def test_the_fix_for_a_key_in_args_keeps_the_server_locked(tmp_path):
    profile = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"args": ["--api-key", "hunter2"]}}})
    assert "--set server.api_key_env=VLLM_API_KEY" in render(profile, "shell", gpu="h100").findings


def engine_in(folder):
    """It prints its PATH and its arguments."""
    engine = folder / "bin/vllm"
    engine.parent.mkdir(parents=True)
    engine.write_text('#!/bin/sh\nprintf "%s\\0" "$PATH" "$HTTPS_PROXY" "$@"\n')
    engine.chmod(0o755)
    return engine


@pytest.mark.parametrize("form", ["shell", pytest.param("compose", marks=pytest.mark.slow), "k8s"])
def test_a_forced_export_reads_its_secrets_where_it_runs(tmp_path, form):
    engine, config, proxy = engine_in(tmp_path / "it's"), '{"password": "a $b"}', "http://bob:hunter2@proxy"
    args = ["--api-key=hunter3", "--additional-config", config]
    section = {"command": [str(engine)], "args": args, "env": {"HTTPS_PROXY": proxy}}
    image = {} if form == "shell" else {"image": "my/own"}
    profile = write_profile(tmp_path, "vllm", {"backends": {"vllm": section}})
    text = render(profile, form, gpu="h100", force=True, **image).text
    given = {"KVSERVE_API_KEY": "hunter3", "KVSERVE_ADDITIONAL_CONFIG": config, "HTTPS_PROXY": proxy}
    if form == "shell":
        words, environment = ["/bin/sh", "-c", text], given | {"PATH": os.defpath}
    else:
        words, environment = process_in(form, text, given)
    path, *seen = subprocess.check_output(words, env=environment, text=True).split("\0")[:-1]
    assert (seen[0], seen[-3:]) == (proxy, args)
    assert form != "shell" or path == f"{engine.parent}:{os.defpath}"


def test_the_engines_own_bin_is_first_on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/mine:/usr/bin")
    script = engine_in(tmp_path / "venv")
    (python := script.with_name("python3")).symlink_to(os.path.realpath(sys.executable))
    (link := tmp_path / "vllm").symlink_to(script)
    for argv in ([script], [python, "-m", "vllm"], [link], ["/usr/bin/numactl", "-N0", script]):
        assert environment_for(Launch(tuple(map(str, argv))))["PATH"] == f"{script.parent}:/mine:/usr/bin"
    assert environment_for(Launch(("/usr/bin/python3", "-m", "vllm")))["PATH"] == "/mine:/usr/bin"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exec {}", "exit 1"])
def test_up_hands_secrets_to_the_engine_and_keeps_none(tmp_path, work, ending):
    planted, seen = Planted(len(ending)), tmp_path / "seen"
    talker = tmp_path / "talker"
    standin = ending.format(f'{sys.executable} -S {harness.STANDIN} "$@"')
    talker.write_text(
        f'#!/bin/sh\n{{ env; printf "%s\\n" "$@"; }} | tee {seen}\necho "Error: $*"\n{standin}\n'
    )
    talker.chmod(0o755)
    keys = harness.standin_profile()
    own = keys["backends"]["vllm"]
    section = planted.section(str(talker))
    own |= section | {"env": own["env"] | section["env"]}
    profile = harness.write_profile(tmp_path, keys)
    inherited = dict([planted.variable()])
    try:
        up = kvserve(
            "up", profile, "-d", "-v", "--force", "--no-verify", *planted.assignments("vllm"), env=inherited
        )
        results = [
            up,
            kvserve("status", "test", "--json"),
            kvserve("status", "test"),
            kvserve("logs", "test"),
        ]
    finally:
        kvserve("down", "test")
    assert up.returncode == (3 if ending == "exit 1" else 0), up.stderr
    assert [core for core in planted.cores if core not in seen.read_text()] == []
    assert planted.found_in("".join(each.stdout + each.stderr for each in results), work) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_compare_uses_a_key_in_args_and_keeps_no_secret(tmp_path, work):
    planted = Planted(1)
    keys = harness.llama_profile(tiny_model("dense", tmp_path)) | {"context": 1024, "version": 1}
    keys["kv_cache"]["prefix_caching"] = True
    keys["backends"]["llamacpp"] |= {
        "command": [program("llama-server"), "--hf-token", planted.core()],
        "args": ["--threads", "1", "--api-key", f"{planted.core()},{planted.core()}"],
        "env": dict(planted.variable() for _ in range(5)),
    }
    result = kvserve(
        *(
            "compare",
            harness.write_profile(tmp_path, keys),
            "--quick",
            *planted.assignments("llamacpp", "vllm"),
        ),
        *("--vary", f"backends.llamacpp.env.MY_TOKEN={planted.core()}", "--max-kl", "1"),
        *("--input-lengths", "64", "--out", work / "out", "--write-best", work / "best.yaml"),
    )
    assert planted.found_in(result.stdout + result.stderr, work) == []
    variants = json.loads((work / "out/results.json").read_text())["variants"]
    assert [variant["kl"] is not None for variant in variants] == [True, True]
    best = (work / "best.yaml").read_text()
    assert {"version: 1", "context: 1024", "  prefix_caching: true"} <= set(best.splitlines())
    assert load_profile(work / "best.yaml").options("llamacpp").server.api_key_env == "LLAMA_API_KEY"
