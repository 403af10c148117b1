"""From `kvserve up` to a verified server, or to the reason why there is none."""

import json

import psutil
import pytest

import kvserve as api
from tests.supervise.harness import (
    engine_process,
    lives,
    llama_profile,
    running,
    standin_profile,
    wait_for,
    write_profile,
)
from tests.support import ROOT, free_port, kvserve, needs_module, program, run_python

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_the_quickstart_profile_answers_a_question(backend, smollm2):
    program("llama-server") if backend == "llamacpp" else needs_module("llama_cpp")
    options = ["--backend", backend, "--set", f"server.port={free_port()}"]
    with running(ROOT / "profiles/quickstart.yaml", *options) as up:
        record = up.ready(seconds=240)
        effective = {row["setting"]: row["effective"] for row in record.verified if row["ok"]}
        assert (effective["k"], effective["v"], effective["context"]) == ("q8_0", "q8_0", 4096)
        cache = next(row for row in record.memory if row["term"] == "kv_bytes")
        assert cache["actual"] == pytest.approx(cache["predicted"], rel=0.001)
        reply = up.post(
            "/v1/chat/completions", model="smollm2", messages=QUESTION, max_tokens=12, temperature=0
        )
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
        assert up.stop() == 0
        assert f"curl {record.url}/v1/chat/completions" in up.output
        assert "\x1b" not in up.output


def test_the_python_example_answers_a_question(smollm2_gguf, tmp_path):
    profile = write_profile(tmp_path, llama_profile(smollm2_gguf))
    result = run_python(ROOT / "examples/serve_from_python.py", profile)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


def wrapper(folder, extra):
    path = folder / "llama-server"
    path.write_text(f'#!/bin/sh\n"{program("llama-server")}" "$@" {extra}\n')
    path.chmod(0o755)
    return [str(path)]


@pytest.mark.parametrize(
    ("extra", "words"), [("-ctv f16", "v is f16, not q8_0"), ("-c 1024", "context is 1,024, not 4,096")]
)
def test_a_wrapper_that_overrides_a_setting_stops_the_server(start, tiny, tmp_path, extra, words):
    up = start(llama_profile(tiny, command=wrapper(tmp_path, extra)))
    assert up.ended() == 3
    assert words in up.words
    assert up.record.restarts == 0


def test_no_verify_only_reports(start, tiny, tmp_path):
    up = start(llama_profile(tiny, command=wrapper(tmp_path, "-ctk f16 --no-cache-prompt")), "--no-verify")
    assert [row["setting"] for row in up.ready().verified if not row["ok"]] == ["k", "prefix_caching"]
    assert up.stop() == 0
    assert "k is f16, not q8_0" in up.words


def test_what_a_quiet_engine_does_not_say_is_unverified(start, tiny, tmp_path):
    up = start(llama_profile(tiny, command=wrapper(tmp_path, "--log-disable")))
    verdicts = {row["setting"]: row["ok"] for row in up.ready().verified}
    assert (verdicts["k"], verdicts["context"]) == (None, True)
    assert "unverified" in kvserve("status").stdout


def test_a_pool_below_the_context_is_a_contradiction(start):
    up = start(standin_profile("sglang"), context=8192)
    assert up.ended() == 3
    assert "context is 4,096, not 8,192" in up.words


def test_a_failed_start_gives_cause_fix_and_log_and_is_not_retried(start):
    up = start(standin_profile(fail_with="vllm-0.26.0-context-too-long.log"))
    assert up.ended() == 3
    for part in ("maximum model length is 12096", "Fix: Lower context", f"Log: {up.folder.log}"):
        assert part in up.words
    assert "See root cause above" not in up.words
    assert up.log.count("server_args") == 1


def test_a_real_failed_start_is_diagnosed(start, tiny, tmp_path):
    up = start(llama_profile(tiny, command=wrapper(tmp_path, "-ctk q3_0")))
    assert up.ended() == 3
    assert "Unsupported cache type: q3_0 Fix: Set kv_cache.precision" in up.words


def test_a_real_crash_at_the_start_gets_a_fix(start, tiny, tmp_path):
    up = start(llama_profile(tiny, command=wrapper(tmp_path, "-fa off")))
    assert up.ended() == 3
    # llama-server logs from a thread, so its crash can come before the line with the cause.
    logged = "requires flash_attn" in up.log
    assert ("Fix: Set flash_attention: on" if logged else "Fix: It crashed before it could log") in up.words


def test_good_health_without_a_token_is_not_ready(start):
    up = start(standin_profile(no_tokens=True), health={"failures": 1})
    assert up.ended() == 3
    assert "the sampler is broken" in up.words


def test_a_silent_load_is_limited_by_the_startup_timeout_alone(start):
    patient = start(standin_profile(load_seconds=2), name="patient", health={"stall_timeout": 0.5})
    hasty = start(standin_profile(load_seconds=100), name="hasty", health={"startup_timeout": 0.5})
    assert hasty.ended() == 3
    assert "raise health.startup_timeout" in hasty.words
    patient.ready()


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--set", "backends.vllm.command=/nowhere/vllm", "--force"], 3, "vLLM was not found at /nowhere"),
        (["--set", "server.api_key_env=NO_SUCH_KEY"], 2, "NO_SUCH_KEY, which is empty or not set"),
        (["--set", "context=1000k"], 1, "NO:"),
        (["--strict", "--set", "kv_cache.keep_tokens=9"], 1, "warning"),
        (["--node-rank", "1"], 2, "--head"),
    ],
)
def test_what_cannot_start_is_refused_at_once(start, options, code, words):
    up = start(standin_profile(), *options)
    assert up.ended() == code
    assert words in up.words
    assert up.record is None


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
def test_the_key_guards_the_server_and_is_written_nowhere(start, tiny, engine):
    key = "s3cret\\'\"-$HOME"
    keys = llama_profile(tiny) if engine == "llamacpp" else standin_profile(engine)
    key = key.replace('"', "") if engine == "llamacpp" else key  # llama-server reads its keys as CSV
    up = start(keys, "-v", server={"api_key_env": "MY_KEY"}, launch={"env": {"MY_KEY": key + "\n"}})
    up.ready()
    assert up.post("/v1/completions", prompt="A", max_tokens=1).status_code == 401
    up.complete(key=key)
    assert not any("s3cret" in " ".join(process.cmdline()) for process in up.survivors())
    files = [path for path in up.folder.path.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in files)
    assert up.stop() == 0
    assert "s3cret" not in up.output
    assert "Bearer $MY_KEY" in up.output
    if engine == "sglang":
        assert "config mode 600" in up.log
        assert "***" in up.log


def test_a_further_node_is_watched_as_a_process(start):
    keys = standin_profile(load_seconds=100)
    options = ["--force", "--node-rank", "1", "--head", f"127.0.0.1:{free_port()}"]
    up = start(keys, *options, parallel={"nodes": 2, "tensor": 2}, launch={"name": "test-rank1"})
    assert up.ready().url is None
    assert "--headless" in up.engine.cmdline()
    assert up.stop() == 0


def test_serve_gives_a_verified_server_and_cleans_up_after_an_interrupt(tiny, tmp_path):
    profile = write_profile(tmp_path, llama_profile(tiny))
    with pytest.raises(KeyboardInterrupt), api.serve(profile) as server:  # noqa: PT012
        engine = engine_process(server.engine_pid)
        assert (server.observed.k, server.observed.context) == ("q8_0", 4096)
        assert all(row.ok for row in server.verified)
        assert json.loads(kvserve("status", "test", "--json").stdout)["url"] == server.url
        raise KeyboardInterrupt
    assert not lives(engine)
    assert server.status()["state"] == "stopped"


def test_serve_raises_what_went_wrong_and_leaks_no_file(tmp_path):
    with (
        pytest.raises(api.CheckFailed),
        api.serve(write_profile(tmp_path, standin_profile(), context="1000k")),
    ):
        pass
    files = psutil.Process().num_fds()
    failing = write_profile(tmp_path, standin_profile(fail_with="vllm-0.26.0-context-too-long.log"))
    with pytest.raises(api.EngineFailed, match="12096"), api.serve(failing):
        pass
    mortal = write_profile(tmp_path, standin_profile(), restart={"policy": "never"})
    with pytest.raises(api.EngineFailed, match="SIGKILL"), api.serve(mortal, probes=False) as server:  # noqa: PT012
        engine_process(server.engine_pid).kill()
        wait_for(lambda: server.status()["state"] == "failed")
    assert psutil.Process().num_fds() <= files


def test_a_program_that_cannot_be_run(start, tmp_path):
    broken = tmp_path / "vllm"
    broken.write_text("#!/nowhere/interpreter\n")
    broken.chmod(0o755)
    up = start(standin_profile(), "--set", f"backends.vllm.command={broken}")
    assert up.ended() == 3
    assert f"Cannot run {broken}" in up.words


def test_a_key_in_passed_args_is_used_and_masked(start):
    up = start(standin_profile(), "-v", "--set", "backends.vllm.args=[--api-key, s3cret]")
    assert all(row["ok"] is not False for row in up.ready().verified)
    assert up.post("/v1/completions", prompt="A").status_code == 401
    assert "s3cret" not in up.log + up.output


def test_a_server_for_embeddings_under_a_prefix(start, tiny):
    up = start(llama_profile(tiny, "--embeddings", "--pooling", "mean", "--api-prefix", "/llm"))
    assert up.ready().url.endswith("/llm")
    assert kvserve("health").returncode == 0


def test_down_during_the_conversion(start, smollm2, tmp_path):
    up = start(llama_profile(smollm2), launch={"env": {"KVSERVE_CACHE_DIR": str(tmp_path / "cache")}})
    up.until(lambda _: "Converting" in up.output)
    up.folder.ask_to_stop()
    assert up.ended() == 0
    assert up.record.state == "stopped"
