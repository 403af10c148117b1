"""The real command on the real llama-server and llama-cpp-python."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import typer

from kvserve.cli import compare
from kvserve.compare.client import Client, RequestFailed
from kvserve.compare.results import Verdict
from kvserve.compare.texts import sentences
from kvserve.profile.loading import load_profile
from kvserve.supervise.api import serve
from tests.compare.running import assert_sampler_contract, compared
from tests.support import free_port, kvserve, needs_module, program
from tests.tiny_models import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# ggml's threads spin while they wait for each other, which on a busy machine is many times slower.
ONE_THREAD = {
    "llamacpp": ["--threads", "1"],
    "llamacpp-python": ["--n_threads", "1", "--n_threads_batch", "1"],
}


def keys_for(model, backend="llamacpp", **more):
    program("llama-server") if backend == "llamacpp" else needs_module("llama_cpp")
    threads = {name: {"args": args} for name, args in ONE_THREAD.items()}
    return {
        "backend": backend,
        "model": str(model),
        "context": 1024,
        "gpus": "none",
        "backends": threads,
        **more,
    }


def written(folder, keys):
    (folder / "mine.yaml").write_text(json.dumps(keys))
    return folder / "mine.yaml"


@pytest.fixture
def tiny(tmp_path):
    """All its logits are equal, so it is for what happens around the measures."""
    return keys_for(tiny_model("dense", tmp_path))


def perplexity_kl(model, folder, kinds):
    (folder / "text").write_text(" ".join(sentences(30, seed=0)))
    # It prints no summary for fewer than 100 positions.
    command = [program("llama-perplexity"), "-m", model, "-f", "text", "-c", "128", "-b", "128", "-t", "1"]
    command += ["--chunks", "2", "-fa", "on", "--kl-divergence-base", "logits"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    figures = []
    for kind in kinds:
        arguments = [*command, "--kl-divergence", "-ctk", kind, "-ctv", kind]
        output = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True).stdout
        figures.append(float(re.search(r"Mean +KLD: +(\S+)", output)[1]))
    return figures


def test_a_quick_comparison_of_three_cache_types(tmp_path, smollm2_gguf):
    with socket.create_server(("127.0.0.1", 0)) as running:
        port = running.getsockname()[1]
        profile = written(tmp_path, keys_for(smollm2_gguf, server={"port": port}))
        options = ["--vary", "kv_cache.precision=f16,q8_0,q4_0", "--quick", "--write-best", "best.yaml"]
        result = kvserve("compare", profile, *options, "--out", "out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    stored = json.loads((tmp_path / "out/results.json").read_text())
    f16, q8, q4 = variants = stored["variants"]

    assert [round(each["kv_bytes"] / f16["kv_bytes"], 2) for each in variants] == [1, 0.53, 0.28]
    assert re.findall(r"1,024 +(\d+)%", result.stdout) == ["100", "53", "28"]
    assert [each["setup"]["k"] for each in variants if each["setup"]["types_verified"]] == [
        "f16",
        "q8_0",
        "q4_0",
    ]
    assert all(each["peak_memory_bytes"] > smollm2_gguf.stat().st_size for each in variants)
    assert all(each["latency"][0]["reuse_confirmed"] for each in variants)
    assert not any(load["failed"] for each in variants for load in each["load"])
    assert f16["recall"] >= 0.5

    assert stored["noise_floor"]["kl"] > 0
    assert q4["kl_interval"][0] > 4 * q8["kl_interval"][1]
    assert q8["verdict"] == "within noise"
    assert q4["verdict"] in ("degraded", "measurable drift")
    by_perplexity = perplexity_kl(smollm2_gguf, tmp_path, ["q8_0", "q4_0"])
    assert by_perplexity[1] > 4 * by_perplexity[0]

    best = load_profile(tmp_path / "best.yaml").options("llamacpp")
    assert (best.kv_cache.precision, best.server.port) == ("q8_0", port)
    assert "def first_item(items): return items[0]" in (tmp_path / "out/report.html").read_text()
    assert not list((tmp_path / "state/servers").iterdir())


def test_f16_against_f16_finds_nothing(tmp_path, smollm2_gguf):
    comparison = compared(tmp_path, [load_profile(keys_for(smollm2_gguf))], "precision=f16,f16")
    again = comparison.variants[1]
    assert (again.kl, again.top1_agreement, again.lost, again.verdict) == (0, 1, 0, Verdict.WITHIN_NOISE)
    assert comparison.noise_floor.kl > 0
    assert comparison.best == "f16"


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_the_sampler_keeps_its_contract(backend, smollm2_gguf):
    logits = {
        "backends": {"llamacpp-python": {"args": [*ONE_THREAD["llamacpp-python"], "--logits_all", "true"]}}
    }
    with serve(
        load_profile(keys_for(smollm2_gguf, backend, server={"port": free_port()}, **logits))
    ) as server:
        assert_sampler_contract(server, backend)


def test_llama_cpp_python_is_scored_by_text_on_a_server_of_its_own(tmp_path, smollm2_gguf):
    needs_module("llama_cpp")
    comparison = compared(
        tmp_path, [load_profile(keys_for(smollm2_gguf))], "backend=llamacpp,llamacpp-python"
    )
    python = comparison.variants[1]
    assert python.finished
    assert python.positions >= 56
    assert 0 < python.kl < 0.01
    assert python.ttft_cold_s
    assert "--logits_all false" in python.setup.command
    assert "--logits_all true" in python.setup.scoring_command
    assert python.unavailable == {"cached_tokens": "the engine does not count cached tokens"}


def test_variants_that_cannot_start_are_rows_and_fail_the_gate(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("MY_KEY", "open-sesame")
    (tmp_path / "own.txt").write_text("Hello\n" + "word " * 5000)
    args = "backends.llamacpp.args=[--no-such-flag],[-t, 1],[--override-kv, llama.block_count=int:99]"
    options = [
        "--set",
        "server.api_key_env=MY_KEY",
        "--prompts",
        "own.txt",
        "--concurrency",
        "2",
        "--max-kl",
        "1",
    ]
    result = kvserve(
        "compare",
        written(tmp_path, tiny),
        "--vary",
        args,
        *options,
        "--quick",
        "--json",
        "--out",
        "out",
        cwd=tmp_path,
    )
    stored = json.loads(result.stdout)
    refused, served, crashed = stored["variants"]
    assert (result.returncode, stored["ok"], stored["baseline"]) == (1, False, "args=[-t, 1]")
    assert [each["started"] for each in stored["variants"]] == [False, True, False]
    assert "--no-such-flag" in refused["cause"]
    assert str(next((tmp_path / "out/logs").glob("*override*"))) in crashed["cause"]
    assert [answer["name"] for answer in served["answers"] if answer["kind"] == "prompt"] == ["prompt 1"]
    assert [(load["concurrency"], load["requests"]) for load in served["load"]] == [(1, 6), (2, 6)]
    assert "is the baseline" in stored["notes"][0]
    assert "prompt 2" in stored["notes"][1]
    assert not any("open-sesame" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))


def started_until(step, folder, keys):
    command = [sys.executable, "-m", "kvserve", "compare", written(folder, keys), "--out", folder / "out"]
    process = subprocess.Popen(
        [*command, "--vary", "precision=f16,q8_0,q4_0", "--quick"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert any(step in line for line in process.stderr)
    process.send_signal(signal.SIGSTOP)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_results_and_leaves_nothing_running(tmp_path, tiny, number):
    process, children = started_until("q8_0: token probabilities", tmp_path, tiny)
    os.killpg(process.pid, number)
    process.send_signal(signal.SIGCONT)
    output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert [each["finished"] for each in stored["variants"]] == [True, False, False]
    assert (stored["complete"], stored["best"]) == (False, None)
    assert "did not run to its end" in output


def test_an_engine_that_dies_ends_only_its_own_variant(tmp_path, tiny):
    process, children = started_until("q8_0: token probabilities", tmp_path, tiny)
    next(child for child in children if child.name() == "llama-server").kill()
    process.send_signal(signal.SIGCONT)
    process.communicate()
    variants = json.loads((tmp_path / "out/results.json").read_text())["variants"]
    assert [(each["started"], each["finished"]) for each in variants] == [
        (True, True),
        (True, False),
        (True, True),
    ]
    assert "stopped answering" in variants[1]["cause"]


def test_a_comparison_that_measures_nothing_fails(tmp_path, tiny, monkeypatch):
    def refuse(*_, **__):
        raise RequestFailed("HTTP 401")

    for request in ("score", "complete", "chat", "time"):
        monkeypatch.setattr(Client, request, refuse)
    monkeypatch.setattr(Client, "expect_alive", lambda _: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(typer.Exit) as stop:
        compare.run([str(written(tmp_path, tiny))], quick=True, out=str(tmp_path / "out"))
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert (stop.value.exit_code, stored["ok"], stored["best"]) == (3, False, None)
    assert stored["variants"][0]["cause"] == "Every measure failed: HTTP 401"
