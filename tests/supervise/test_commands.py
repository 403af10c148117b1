"""--detach, status, logs, down and health; and what services and scrapers see."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvserve.runstate.record import Folder, Record, State, all_records
from kvserve.supervise.cache_health import METRICS
from kvserve.supervise.reservation import stop_server
from tests.supervise.harness import (
    engine_process,
    lives,
    llama_profile,
    standin_profile,
    wait_for,
    write_profile,
)
from tests.support import free_port, kvserve, run_python


@pytest.fixture
def detached():
    yield
    for record in all_records():
        stop_server(record)


def status(*arguments):
    return json.loads(kvserve("status", "--json", *arguments).stdout)


def test_two_detached_servers_from_start_to_stop(detached, tiny, tmp_path):
    assert status() == []
    one = write_profile(tmp_path, llama_profile(tiny), "one")
    document = json.loads(kvserve("up", one, "--detach", "--json", timeout=100).stdout)
    assert (document["schema_version"], document["state"], document["restarts"]) == (1, "ready", 0)
    assert list(document["metrics"]) == list(METRICS)
    assert document["metrics"]["cache_usage"] is None
    assert set(document["verified"][0]) == {"setting", "requested", "effective", "ok"}

    two = write_profile(tmp_path, standin_profile()).read_text()
    result = kvserve("up", "-", "--detach", "--set", "name=two", input=two, timeout=100)
    assert "kvserve down two" in result.stdout
    assert [(each["name"], each["state"]) for each in status()] == [("one", "ready"), ("two", "ready")]
    assert max(map(len, kvserve("status").stdout.splitlines())) <= 80
    assert "name one of one, two" in kvserve("down").stderr
    assert "did you mean two" in kvserve("logs", "twoo").stderr
    assert "llama_kv_cache" in kvserve("logs", "one").stdout
    assert kvserve("health", "one").returncode == 0

    engine = engine_process(document["engine_pid"])
    assert kvserve("down", "one").returncode == 0
    assert not lives(engine)
    assert kvserve("health", "one").returncode == 1
    assert kvserve("health").stdout == "two: ready\n"


def test_detach_returns_the_failure(detached, tmp_path):
    profile = write_profile(tmp_path, standin_profile(fail_with="vllm-0.26.0-context-too-long.log"))
    result = kvserve("up", profile, "--detach", "--json")
    assert result.returncode == 3
    assert "12096" in json.loads(result.stdout)["error"]
    assert "12096" in status("test")["detail"]


def test_interrupting_detach_stops_the_start(start):
    up = start(standin_profile(load_seconds=100), "--detach")
    up.until(lambda record: record.engine_pid)
    assert up.stop() == 0
    assert up.record.state == "stopped"


def test_of_two_ups_of_one_name_one_wins(start, tmp_path):
    rivals = [
        start(standin_profile(), "--set", "name=same", name=name, launch={"name": "same"}) for name in "ab"
    ]
    (loser,) = wait_for(lambda: [up for up in rivals if up.process.poll() is not None])
    assert loser.ended() == 2
    assert "already running" in loser.words
    rivals.remove(loser)
    assert rivals[0].ready().pid == rivals[0].process.pid


@pytest.mark.slow
def test_a_reused_pid_is_neither_believed_nor_signalled():
    with subprocess.Popen(["sleep", "100"]) as bystander:
        try:
            stale = {
                "pid": bystander.pid,
                "stamp": "earlier+1",
                "processes": {str(bystander.pid): "earlier+1"},
            }
            Folder("old").write(Record("old", State.READY, **stale))
            assert (status("old")["state"], status("old")["pid"]) == ("failed", None)
            assert kvserve("down", "old").returncode == 0
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_damaged_and_newer_state():
    folder = Folder("x")
    folder.path.mkdir(parents=True)
    for damaged in ("", "[]", '{"version": 1}', '{"version": 1, "state": "odd"}'):
        (folder.path / "state.json").write_text(damaged)
        assert all_records() == []
    (folder.path / "state.json").write_text('{"version": 2}')
    assert "newer kvserve" in kvserve("status").stderr
    assert kvserve("health").returncode == 1
    assert kvserve("logs", "../x").returncode == 2


def test_logs_follow_a_restart_and_end_with_the_server(start):
    up = start(standin_profile())
    up.ready()
    command = [sys.executable, "-m", "kvserve", "logs", "-f", "-n", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as logs:
        assert "Ready after" in logs.stdout.readline()
        up.post("/fault/exit")
        up.ready(restarts=1)
        up.stop()
        rest = logs.stdout.read()
    assert "exited with code 0" in rest
    assert rest.endswith("Stopped\n")


def test_cache_health_reaches_status_the_watcher_and_prometheus(start):
    port = free_port()
    up = start(standin_profile(), "--metrics-port", port)
    assert up.ready().metrics["requests_total"] == 0
    command = [sys.executable, "-m", "kvserve", "status", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert watch.stdout.readline().startswith("test: ready")
            up.post("/fault/preempt")
            assert any("Preemptions are 12% of requests" in line for line in watch.stdout)
        finally:
            watch.kill()
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    families = text_string_to_metric_families(text)
    values = {each.name: each.value for family in families for each in family.samples if each.value}
    assert values["kvserve_prefix_hit_rate"] == 0.25
    assert values["kvserve_preemptions_total"] == 12
    assert "kvserve_gpu_memory_bytes" not in text


def test_a_service_gets_json_lines_readiness_and_a_fed_watchdog(start):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"{folder}/notify")
        manager.settimeout(60)
        variables = {"NOTIFY_SOCKET": f"{folder}/notify", "WATCHDOG_USEC": "400000"}
        up = start(standin_profile(load_seconds=0.3), "--log-format", "json", "-v", launch={"env": variables})
        messages = (manager.recv(4096).decode().splitlines()[0] for _ in iter(int, 1))
        assert "EXTEND_TIMEOUT_USEC=60000000" in messages
        assert "READY=1" in messages
        assert up.record.state == "ready"
        assert "WATCHDOG=1" in messages
        assert "NOTIFY_SOCKET" not in up.engine.environ()
        up.process.terminate()
        assert "STOPPING=1" in messages
    assert up.ended() == 0
    events = [json.loads(line)["event"] for line in up.output.splitlines()]
    steps = [event for event in events if event not in ("output", "phase")]
    assert steps == ["check", "starting", "verified", "ready", "stopping", "stopped"]
    assert "output" in events


def test_health_and_the_resident_load_nothing_heavy(start):
    start(standin_profile()).ready()
    heavy = {"httpx", "pynvml", "numpy", "rich", "huggingface_hub", "yaml"}
    resident = (
        "import kvserve.cli.resident, kvserve.supervise.supervisor, kvserve.core.engines as engines;"
        "from kvserve.backends.contract.monitor import new_monitor; [*map(new_monitor, engines.BACKENDS)]"
    )
    for arguments in (["-m", "kvserve", "health"], ["-c", resident]):
        result = run_python("-X", "importtime", *arguments)
        assert result.returncode == 0, result.stderr
        assert not heavy & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.slow
def test_an_unusable_state_folder(tmp_path):
    profile = write_profile(tmp_path, standin_profile())
    result = kvserve("up", profile, env={"KVSERVE_STATE_DIR": os.fspath(profile)})
    assert result.returncode == 2
    assert "KVSERVE_STATE_DIR" in result.stderr
