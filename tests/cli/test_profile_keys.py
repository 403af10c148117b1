"""`target`, `accept` and `server.port: auto` in the commands that launch nothing, and the Python API."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import kvserve as package
from kvserve.hardware import detect
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from tests.support import LLAMA_8B, codes, kvserve, planned

KEYS = {"backend": "vllm", "model": {"hf": "org/model", "shape": LLAMA_8B}, "context": "8k"}
OPEN = {"target": "l40s", "server": {"host": "0.0.0.0"}}


def written(folder, **keys):
    path = folder / "one.yaml"
    path.write_text(json.dumps(KEYS | keys))
    return path


def gpu_names(plan):
    return [gpu["name"] for gpu in plan.as_json()["gpus"]]


@pytest.fixture
def here(monkeypatch):
    def become(machine):
        monkeypatch.setattr(detect, "local_machine", lambda: replace(machine, is_local=True))

    become(Machine())
    return become


def test_a_target_stands_in_for_gpu_only_where_there_is_none(here):
    profile = package.load_profile(KEYS, {"target": "l40s"})
    assert package.plan(profile).as_json() == package.plan(package.load_profile(KEYS), gpu="l40s").as_json()
    assert gpu_names(package.plan(profile, gpu="rtx4090")) == [named_machine("rtx4090").gpus[0].name]
    here(named_machine("h100"))
    plan = package.plan(profile)
    assert (gpu_names(plan), "target-differs" in codes(plan)) == ([named_machine("h100").gpus[0].name], True)
    here(named_machine("l40s"))
    assert "target-differs" not in codes(package.plan(profile))
    here(Machine(gpu_fault="NVML fails"))
    assert gpu_names(package.plan(profile)) == []


def test_serve_judges_the_real_machine(here):
    here(Machine(ram_bytes=2**30, free_ram_bytes=2**30))
    plan = package.plan(package.load_profile(KEYS, {"target": "l40s"}))
    assert plan.ok
    for source in (plan, plan.profile):
        with pytest.raises(package.CheckFailed, match="of RAM"), package.serve(source):
            pass


def test_neither_key_changes_what_is_remembered():
    plain, keyed = planned("vllm"), planned("vllm", {"target": "l40s", "accept": "memory-tight"})
    assert plain.facts.digest(plain.decision.options) == keyed.facts.digest(keyed.decision.options)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check --json", "plan --json", "render", "render --format compose"])
def test_commands_take_the_target_and_the_accepted_warnings(command, tmp_path):
    arguments = [*command.split(), written(tmp_path, **OPEN), "--strict"]
    warning = next(each.code for each in planned("vllm", OPEN).findings if each.severity == "warning")
    assert kvserve(*arguments).returncode == 1
    result = kvserve(*arguments, "--set", f"accept=[{warning}]")
    assert (result.returncode, "accepted" in result.stdout + result.stderr) == (0, True)


@pytest.mark.slow
def test_init_writes_the_target_that_check_then_takes(tmp_path):
    shape = f"model.shape={json.dumps(LLAMA_8B)}"
    text = kvserve("init", "org/model", "--set", shape, "--gpu", "2xl40s").stdout
    assert "\ntarget: 2xl40s\n" in text
    assert "L40S" in kvserve("check", "-", input=text).stdout


@pytest.mark.slow
def test_tune_takes_the_target(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text('{"input_length": 900, "output_length": 50}\n')
    by_key = kvserve("tune", written(tmp_path, target="l40s"), "--trace", trace, "--json").stdout
    assert json.loads(by_key)["current"]["capacity_tokens"] > 100_000
    assert by_key == kvserve("tune", written(tmp_path), "--trace", trace, "--json", "--gpu", "l40s").stdout


def test_an_error_cannot_be_accepted():
    plan = planned("vllm", {"context": "128k", "accept": ["does-not-fit"]}, gpu="rtx4090")
    assert [(each.code, each.accepted) for each in plan.errors] == [("does-not-fit", False)]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("keys", "words"),
    [({"accept": ["memory-tigth"]}, "memory-tight"), ({"target": "l41s"}, "target: l41s: unknown GPU")],
)
def test_a_misspelt_value_is_refused_with_its_place(keys, words, tmp_path):
    result = kvserve("check", written(tmp_path, **keys), "--gpu", "h100")
    assert (result.returncode, words in result.stderr, "one.yaml:1" in result.stderr) == (2, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "words", "warns"),
    [("shell", "--port 8000", True), ("docker", "127.0.0.1::8000", False), ("k8s", "port: 8000", False)],
)
def test_exports_of_an_automatic_port(form, words, warns, tmp_path):
    result = kvserve("render", written(tmp_path, target="l40s", server={"port": "auto"}), "--format", form)
    assert (words in result.stdout, "picks a free port" in result.stderr) == (True, warns)


def test_memory_matches_its_json():
    plan = planned("vllm")
    document = plan.as_json()["memory"]
    names = (
        "weights_bytes",
        "kv_bytes",
        "overhead_bytes",
        "budget_bytes",
        "capacity_tokens",
        "fits",
        "basis",
    )
    assert {name: getattr(plan.memory, name) for name in names} == {name: document[name] for name in names}
    parts = [{"name": part.name, "place": part.place, "bytes": part.bytes} for part in plan.memory.parts]
    assert parts == document["parts"]


def test_a_path_is_taken_like_its_text(tmp_path):
    def trees(kind):
        keys = {
            "model": kind(tmp_path / "m.gguf"),
            "backends": {"llamacpp": {"args": ["-f", kind(tmp_path)]}},
        }
        profile = package.load_profile(keys, {"model.adapters": {"sql": kind(Path("lora/a/sql"))}})
        changed = profile.with_changes({"backends.llamacpp.command": kind(Path("bin/llama-server"))})
        return changed.as_tree("llamacpp")

    assert trees(Path) == trees(str)


def test_gpus_may_be_a_list():
    profile = package.load_profile(KEYS, {"parallel.tensor": 2})
    assert (
        package.plan(profile, gpu=["h100", "h100"]).as_json() == package.plan(profile, gpu="2xh100").as_json()
    )


def test_public_objects_have_a_short_repr():
    plan = planned("vllm", {"context": "128k"}, gpu="rtx4090")
    shown = (plan, plan.profile, plan.settings, plan.memory, *plan.memory.parts, plan.launch, *plan.findings)
    assert max(len(repr(each)) for each in shown) < 80
