"""Faults in real processes: llama-server with a tiny model, and the stand-in for vLLM and SGLang."""

import errno
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from kvserve.runstate.logfile import FILE_BYTES, OLDER_FILES
from kvserve.runstate.record import Folder
from tests.supervise.harness import lives, llama_profile, standin_profile, wait_for
from tests.support import kvserve, program

pytestmark = pytest.mark.slow

STALLS = {"stall_timeout": 1}


def test_a_killed_and_a_frozen_engine_are_replaced(start, tiny):
    up = start(llama_profile(tiny), health={"timeout": 0.5})
    up.ready()
    up.engine.kill()
    assert "killed by SIGKILL" in up.ready(restarts=1).last_failure
    frozen = up.engine
    frozen.suspend()
    up.until(lambda record: record.state == "unhealthy")
    assert "frozen" in up.ready(restarts=2).last_failure
    assert not lives(frozen)
    up.complete()
    assert up.stop() == 0


def test_a_short_freeze_is_no_reason_to_restart(start):
    up = start(standin_profile(), health={"failures": 1000})
    up.ready()
    up.worker.suspend()
    up.until(lambda record: record.state == "unhealthy")
    assert kvserve("health").returncode == 1
    up.worker.resume()
    up.ready(restarts=0)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_worker_that_dies_freezes_or_hangs_behind_a_healthy_port(start, engine):
    up = start(standin_profile(engine), health=STALLS, restart={"window": 0.1})
    up.ready()
    up.worker.kill()
    assert "no progress" in up.ready(restarts=1).last_failure
    up.worker.suspend()
    assert "frozen" in up.ready(restarts=2).last_failure
    up.post("/fault/hang")
    assert "no progress" in up.ready(restarts=3).last_failure
    assert up.stop() == 0


def test_a_worker_that_spins_for_ever_is_a_hang_too(start):
    up = start(standin_profile(), health={"stall_timeout": 0.1})
    up.ready()
    up.post("/fault/spin")
    assert "no progress" in up.ready(restarts=1).last_failure


def test_a_worker_that_computes_past_the_stall_timeout_is_only_busy(start):
    up = start(standin_profile(), health=STALLS)
    up.ready()
    up.complete("busy 3")
    up.ready(restarts=0)


def test_an_older_vllm_is_probed_only_when_a_client_waits(start):
    up = start(standin_profile(release="0.20.2"), health={"stall_timeout": 0.4})
    up.ready()
    time.sleep(1)
    assert up.log.count("completion:") == 1
    up.post("/fault/hang")
    with ThreadPoolExecutor() as pool:
        pool.submit(up.complete)
        assert "no progress" in up.ready(restarts=1).last_failure


def test_an_exit_with_code_zero_is_a_failure_and_its_orphan_goes(start):
    up = start(standin_profile(setsid=True))
    up.ready()
    worker = up.worker
    assert os.getsid(worker.pid) == worker.pid
    up.post("/fault/exit")
    assert "exited with code 0" in up.ready(restarts=1).last_failure
    assert not lives(worker)


def test_a_tree_that_ignores_sigterm_is_told_twice_and_then_killed(start):
    up = start(standin_profile(ignore_term=True, setsid=True), health={"stop_timeout": 2})
    up.ready()
    assert up.stop() == 0
    assert up.log.count("ignoring SIGTERM") == 3  # the server twice, its worker once


def test_a_second_ctrl_c_does_not_wait(start):
    up = start(standin_profile(ignore_term=True), health={"stop_timeout": 1000})
    up.ready()
    up.process.send_signal(signal.SIGINT)
    up.until(lambda record: record.state == "stopping")
    up.process.send_signal(signal.SIGINT)
    assert up.ended() == 0


def test_llama_server_is_stopped_in_mid_stream(start, tiny):
    up = start(llama_profile(tiny))
    up.ready()
    with up.stream("/v1/completions", prompt="A", max_tokens=4000, ignore_eos=True, temperature=1) as lines:
        next(lines)
        assert up.stop() == 0


def test_a_taken_port_is_found_before_the_launch(start, tiny):
    with socket.create_server(("127.0.0.1", 0)) as other:
        up = start(llama_profile(tiny), server={"port": other.getsockname()[1]})
        assert up.ended() == 3
    assert "is already in use by" in up.words
    assert up.log == ""


def test_a_port_that_is_taken_during_the_load(start):
    asked = []

    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()

    keyed = {"server": {"api_key_env": "KEY"}, "launch": {"env": {"KEY": "s3cret"}}}
    slow = start(standin_profile(load_seconds=100), name="slow", **keyed)
    port = int(slow.until(lambda record: record.engine_pid).url.rpartition(":")[2])
    second = start(standin_profile(), name="second", server={"port": port})
    assert second.ended() == 3
    assert "slow is starting at" in second.words
    with HTTPServer(("127.0.0.1", port), Stranger) as stranger:
        stranger.timeout = 60
        stranger.handle_request()
        assert slow.ended() == 3
    assert f"Port {port} is already in use" in slow.words
    assert asked == [("/health", None)]


def test_a_crash_loop_backs_off_and_gives_up(start):
    up = start(standin_profile(), restart={"max_restarts": 2})
    for restarts in range(3):
        up.ready(restarts)
        up.post("/fault/exit")
    assert up.ended() == 4
    assert "Restarting in 1 s" in up.words
    assert (up.record.state, up.record.restarts) == ("failed", 2)


def test_no_restart_where_the_profile_says_never(start):
    up = start(standin_profile(), restart={"policy": "never"})
    up.ready()
    up.engine.kill()
    assert up.ended() == 3
    assert up.record.restarts == 0


def test_a_log_flood_is_drained_in_flat_memory_into_capped_files(start):
    up = start(standin_profile())
    up.ready()
    before = up.process.memory_info().rss
    up.post("/fault/flood")
    wait_for(lambda: "the flood is over" in up.log)
    sizes = [path.stat().st_size for path in up.folder.path.glob("engine.log*")]
    assert len(sizes) == OLDER_FILES + 1
    assert max(sizes) <= FILE_BYTES
    assert up.process.memory_info().rss - before < 8 * 2**20
    up.ready(restarts=0)


@pytest.mark.parametrize("reader", ["gone", "stuck", "never there"])
def test_its_own_output_may_be_closed_or_stuck(start, reader):
    read_end, write_end = os.pipe()
    prefix = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] if reader == "never there" else []
    if reader != "stuck":
        os.close(read_end)
    up = start(standin_profile(), "-v", launch={"stdout": write_end, "stderr": write_end, "prefix": prefix})
    os.close(write_end)
    up.ready()
    up.post("/fault/chatter")
    up.post("/fault/exit")
    up.ready(restarts=1)
    assert up.stop() == 0
    if reader == "stuck":
        os.close(read_end)


def test_a_full_disk_under_the_log_costs_only_the_log(start, tiny):
    folder = Folder("test")
    folder.path.mkdir(parents=True)
    folder.log.symlink_to("/dev/full")
    up = start(llama_profile(tiny))
    assert all(row["ok"] for row in up.ready().verified)
    up.engine.kill()
    up.ready(restarts=1)
    assert up.stop() == 0
    assert up.words.count(os.strerror(errno.ENOSPC)) == 1


@pytest.mark.parametrize("state", ["starting", "ready"])
def test_nothing_survives_a_killed_kvserve(start, state):
    up = start(standin_profile(setsid=True, ignore_term=True, load_seconds=100 * (state == "starting")))
    up.until(lambda record: record.state == state and record.engine_pid and up.engine.children())
    assert len(up.survivors()) == 3
    up.process.kill()
    wait_for(lambda: not up.survivors())
    assert up.record.state == "failed"


def test_a_killed_keeper_is_survived(start):
    up = start(standin_profile(setsid=True))
    up.ready()
    old = up.survivors()
    up.engine.parent().kill()
    up.ready(restarts=1)
    assert not any(map(lives, old))


def test_down_clears_what_outlived_both_kvserve_and_its_keeper(start):
    up = start(standin_profile(setsid=True))
    up.ready()
    keeper, worker = up.engine.parent(), up.worker
    up.process.suspend()
    keeper.kill()
    up.process.kill()
    up.process.wait()
    assert lives(worker)
    assert kvserve("down").returncode == 0
    assert not up.survivors()
    assert up.record.state == "stopped"


@pytest.fixture
def as_pid_1():
    prefix = [program("unshare"), "--pid", "--fork", "--mount-proc", "--kill-child"]
    prefix += ["--map-root-user"] if os.getuid() else []
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")
    return prefix


@pytest.mark.parametrize("state", ["starting", "ready"])
def test_as_pid_1_it_heeds_sigterm(start, as_pid_1, state):
    up = start(standin_profile(load_seconds=100 * (state == "starting")), launch={"prefix": as_pid_1})
    assert up.until(lambda record: record.state == state and record.engine_pid).pid == 1
    up.process.children()[0].terminate()
    assert up.ended() == 0
    assert up.record.state == "stopped"


def test_as_pid_1_it_reaps_strays_and_can_be_stopped_from_outside(start, as_pid_1, tiny):
    stray = ["sh", "-c", 'sleep 1000 & exec "$@"', "sh"]
    up = start(llama_profile(tiny), launch={"prefix": [*as_pid_1, *stray]})
    up.ready()
    by_name = {process.name(): process for process in up.survivors()}
    by_name["sleep"].kill()
    wait_for(lambda: not psutil.pid_exists(by_name["sleep"].pid))
    by_name["llama-server"].kill()
    up.ready(restarts=1)
    assert kvserve("down").returncode == 0
    assert up.ended() == 0


def test_a_restart_on_a_disk_that_is_full_for_the_state_too(start, as_pid_1, tiny, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = f'mount -t tmpfs -o size=256k none "{disk}" && exec "$@"'
    launch = {"prefix": [*as_pid_1, "sh", "-c", mount, "sh"], "env": {"KVSERVE_STATE_DIR": str(disk)}}
    up = start(llama_profile(tiny), launch=launch)
    wait_for(lambda: "Ready after" in up.output)
    up.note_processes()
    (supervisor,) = up.process.children()
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        Path(f"/proc/{supervisor.pid}/root{disk}/filler").write_bytes(bytes(2**20))
    next(process for process in up.survivors() if process.name() == "llama-server").kill()
    wait_for(lambda: up.output.count("Ready after") == 2)
    supervisor.terminate()
    assert up.ended() == 0
