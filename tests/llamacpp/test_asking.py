"""`--ask` on the real llama.cpp. The judge is the log of the llama-server that the plan then starts."""

import json
import os
import re
import subprocess

import pytest

from kvserve.asking.questions import asked
from kvserve.backends.llamacpp import ask, layout, split
from kvserve.core.memory import Basis
from kvserve.core.units import MIB
from kvserve.hardware.machine import Machine
from kvserve.model import families
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.profile.loading import load_profile
from tests import hub, support
from tests.llamacpp.cache_kinds import KINDS, written
from tests.tiny_models import tiny_model, write_gguf

CPU = Machine(is_local=True)
IN_CI = ("gemma4", "llama4", "minicpm3", "mamba", "falcon-h1", "lfm2")
SETTINGS = (
    {"context": 5000, "concurrency": 3},
    {"context": 6000, "max_requests": 3, "kv_cache.precision": "q8_0"},
    {"context": 3000, "concurrency": 2, "flash_attention": "off", "chunked_prefill": 256},
)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    support.program("llama-fit-params")
    monkeypatch.setenv("KVSERVE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def forget(monkeypatch):
    """Takes an architecture's row out of kvserve."""
    return lambda name: monkeypatch.delitem(families.BY_GGUF, name, raising=False)


def plans(model, changes=None, gpu=CPU, args=()):
    """Before and after the question."""
    own = {"llamacpp": {"args": ["--threads", "1", "--no-warmup", *args]}}
    profile = load_profile({"backend": "llamacpp", "model": {"gguf": str(model)}, "backends": own}, changes)
    gatherer = Gatherer(gpu)
    before = plan_with(profile, gatherer)
    return before, asked(before, gatherer, lambda _: None)


def message(plan, code):
    return next((each.message for each in plan.findings if each.code == code), f"no {code}")


def server_log(plan):
    """Up to where it has allocated everything. Invented dimensions need not compute."""
    argv, log = [*plan.launch.argv, "--port", str(support.free_port())], ""
    env = os.environ | plan.launch.env | {"GGML_NO_BACKTRACE": "1"}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        while (line := server.stderr.readline()) and "initializing slots" not in line:
            log += line
        server.kill()
    return server_log(plan) if "couldn't bind" in log else log


def assert_as_served(plan):
    assert plan.memory.basis is Basis.ENGINE, message(plan, "ask-failed") + message(plan, "engine-refuses")
    log = server_log(plan)
    assert plan.memory.capacity_tokens == int(re.search(r"n_ctx += (\d+)", log)[1])
    buffers = re.findall(r" (?:KV|RS) buffer size = +([\d.]+) MiB", log)
    assert plan.memory.kv_bytes / MIB == pytest.approx(sum(map(float, buffers)), abs=0.01 * len(buffers))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if name in IN_CI else pytest.mark.engines) for name in KINDS]
)
def test_an_unknown_architecture_gets_the_servers_cache(name, forget, tmp_path):
    forget(name)
    before, plan = plans(written(KINDS[name], tmp_path), SETTINGS[list(KINDS).index(name) % len(SETTINGS)])
    assert before.memory.kv_bytes is None
    assert_as_served(plan)


@slow
@pytest.mark.parametrize("kind", ["swa", "hybrid", "mla"])
def test_a_described_gpu_gets_the_plan_that_the_familys_row_gives(kind, forget, tmp_path):
    model, changes = (
        tiny_model(kind, tmp_path),
        {"context": "max", "concurrency": 64, "memory_fraction": 0.06},
    )
    known, answered = plans(model, changes, "rtx4090")
    assert "engine-differs" not in support.codes(answered)
    forget(known.decision.request.model.family)
    before, plan = plans(tiny_model(kind, tmp_path / "again"), changes, "rtx4090")
    assert (before.verdict, plan.verdict) == ("unknown", "yes")
    assert plan.settings == known.settings
    assert plan.memory.weights == known.memory.weights
    assert plan.memory.kv_bytes == pytest.approx(known.memory.kv_bytes, rel=0.001)


@slow
def test_the_engine_wins_over_a_wrong_formula(monkeypatch, tmp_path):
    monkeypatch.setitem(layout.BLOCK_BYTES, "f16", 48)
    monkeypatch.setattr(layout, "_CELL_PADDING", 32)
    before, plan = plans(tiny_model("dense", tmp_path), {"context": 5000, "concurrency": 6})
    assert before.memory.capacity_tokens != plan.memory.capacity_tokens
    assert "of cache" in message(plan, "engine-differs")
    assert_as_served(plan)


@slow
def test_an_override_of_the_metadata_is_sized(tmp_path):
    override = ["--override-kv", "gemma3.attention.sliding_window=int:2048"]
    before, plan = plans(tiny_model("swa", tmp_path), {"context": "8k"}, args=override)
    assert before.memory.kv_bytes is None
    assert "llamacpp-memory-uncounted" not in support.codes(plan)
    assert_as_served(plan)


@slow
def test_a_draft_of_an_unknown_architecture_is_sized(forget, tmp_path):
    forget("gemma3")
    changes = {"context": "8k", "speculation.model.gguf": str(tiny_model("swa", tmp_path))}
    before, plan = plans(tiny_model("dense", tmp_path), changes)
    assert before.memory.is_partly_unsized
    assert not plan.memory.is_partly_unsized
    assert_as_served(plan)


@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize(("name", "is_corrected"), [("lfm2", False), ("gemma2", True)])
def test_a_gpu_that_is_here_says_which_weights_it_gets(name, is_corrected, forget, monkeypatch, tmp_path):
    forget(name)
    if is_corrected:
        monkeypatch.setattr(split, "layers_on_gpu", lambda runtime: range(2, runtime.blocks + 1))
    changes = {"context": "4k", "gpu_layers": 7, "flash_attention": "on"}
    _, plan = plans(written(KINDS[name], tmp_path), changes, gpu=None)
    assert bool(plan.decision.request.answer.corrections.weights) is is_corrected
    served = re.search(r"Vulkan0 model buffer size = +([\d.]+)", server_log(plan))[1]
    assert plan.memory.weights.likely / MIB == pytest.approx(float(served), abs=0.5)


@slow
def test_a_split_model_on_the_hub_is_asked_without_its_weights(forget, monkeypatch, tmp_path):
    forget("lfm2")
    whole = written(KINDS["lfm2"], tmp_path)
    command = [support.program("llama-gguf-split"), "--no-tensor-first-split", "--split-max-size", "60M"]
    subprocess.run([*command, whole, tmp_path / "lfm2-Q8_0"], check=True, capture_output=True)
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*-of-*")}
    assert len(files) > 2
    _, local = plans(whole)
    with hub.serving(files, monkeypatch, tmp_path) as stand_in:
        _, plan = plans("org/model:Q8_0")
        assert not stand_in.downloads
        assert stand_in.sent < 3 * MIB * len(files) < whole.stat().st_size / 10
    assert plan.memory.basis is Basis.ENGINE
    assert plan.decision.request.answer == local.decision.request.answer


@slow
@pytest.mark.parametrize(
    ("changes", "args", "words"),
    [
        ({"kv_cache.precision": "q8_0"}, [], "does not divide n_embd_head_k=80"),
        ({}, ["--reasoning", "perhaps"], 'error while handling argument "--reasoning"'),
        ({}, ["--override-kv", "llama.block_count=int:3"], "missing tensor 'blk.2."),
    ],
)
def test_a_refusal_comes_in_the_engines_words(changes, args, words, forget, tmp_path):
    forget("llama")
    before, plan = plans(tiny_model("head80", tmp_path), changes, args=args)
    assert before.ok
    assert not plan.ok
    assert words in message(plan, "engine-refuses")


@slow
def test_an_architecture_that_the_build_lacks_is_refused(tmp_path):
    model = write_gguf(tmp_path / "new.gguf", "brandnew", {"block_count": 2}, {})
    result = support.kvserve("check", model, "--backend", "llamacpp", "--gpu", "rtx4090", "--ask", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"]) == (1, "no")
    assert any("unknown model architecture: 'brandnew'" in each["message"] for each in report["findings"])


@slow
def test_asking_touches_no_file_that_the_flags_name(tmp_path):
    log = tmp_path / "running.log"
    log.write_text("kept")
    args = ["--log-file", str(log), "--jinja", "-cram", "100", "-ot", "ffn=CUDA0"]
    _, plan = plans(tiny_model("dense", tmp_path), {"kv_cache.persist": True}, "rtx4090", args)
    assert plan.ok
    assert plan.memory.basis is Basis.ENGINE
    assert log.read_text() == "kept"


@slow
@pytest.mark.parametrize(
    ("changes", "args", "reason"),
    [
        ({"backends.llamacpp.env": {"LLAMA_ARG_HF_REPO": "org/model"}}, [], "would act on LLAMA_ARG_HF_REPO"),
        ({}, ["--fim-qwen-3b-default"], "sets its own model"),
    ],
)
def test_a_command_that_cannot_be_put_safely_is_not_asked(changes, args, reason, tmp_path):
    assert reason in message(plans(tiny_model("dense", tmp_path), changes, args=args)[1], "ask-failed")


@slow
def test_a_last_flag_without_its_value_starts_no_server(tmp_path):
    _, plan = plans(tiny_model("dense", tmp_path), {"health.startup_timeout": 20}, args=["--tags"])
    assert plan.memory.basis is Basis.ENGINE
    assert not plan.ok


@slow
def test_a_checkpoint_is_asked_once_it_is_converted(smollm2, smollm2_gguf):
    profile, gatherer = load_profile({"backend": "llamacpp", "model": str(smollm2)}), Gatherer(CPU)
    plan = asked(plan_with(profile, gatherer), gatherer, lambda _: None)
    assert "until `up` has converted it" in message(plan, "ask-failed")
    plan.facts.conversion.target.parent.mkdir(parents=True)
    os.link(smollm2_gguf, plan.facts.conversion.target)
    answered = asked(plan, gatherer, lambda _: None)
    assert (answered.memory.basis, answered.memory.kv_bytes) == (Basis.ENGINE, plan.memory.kv_bytes)


@slow
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "there is no llama-fit-params"),
        ("echo Host 1 2 3", "gave no sizes: Host 1 2 3"),
        ("echo 'error: invalid argument: --fit-print'; exit 1", "too old"),
        (
            "echo '0.1 E llama_model_load: error loading model: unable to allocate CUDA0 buffer'; exit 2",
            "failed",
        ),
    ],
)
def test_a_tool_that_fails_leaves_the_formulas(script, reason, monkeypatch, tmp_path):
    tool = tmp_path / "tool"
    if script:
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
    monkeypatch.setattr(ask, "_tool", lambda _: tool)
    before, plan = plans(tiny_model("dense", tmp_path))
    assert reason in message(plan, "ask-failed")
    assert plan.ok
    assert plan.memory == before.memory


@slow
def test_a_tool_that_loses_its_log_many_times_in_a_row_still_answers(monkeypatch, tmp_path):
    """On a busy machine the real tool has lost it seven times running."""
    tool, runs = tmp_path / "tool", tmp_path / "runs"
    tool.write_text(
        f'#!/bin/sh\necho >>"{runs}"\n[ "$(wc -l <"{runs}")" -le 7 ] && exec 2>/dev/null\n'
        f'exec "{support.program("llama-fit-params")}" "$@"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setattr(ask, "_tool", lambda _: tool)
    _, plan = plans(tiny_model("dense", tmp_path))
    assert plan.memory.basis is Basis.ENGINE
