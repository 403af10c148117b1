"""A server stays within reach, and ends whole, whatever happens to its files and its owner."""

import gc
import shutil
import subprocess
import sys

import pytest

import kvserve as package
from kvserve.runstate.claim import Claim
from kvserve.runstate.record import Folder, Record, State, all_records, find_record
from kvserve.supervise.engine import Engine
from kvserve.supervise.reservation import stop_server
from tests.supervise.harness import engine_process, lives, standin_profile, wait_for, write_profile
from tests.support import kvserve


@pytest.mark.slow
def test_a_program_that_ends_with_its_block_open_stops_the_server(tmp_path):
    program = (
        "import contextlib, kvserve, os, sys\n"
        "stack = contextlib.ExitStack()\n"
        "server = stack.enter_context(kvserve.serve(sys.argv[1]))\n"
        "if os.fork() == 0: sys.exit()\n"
        "os.wait()\n"
        "print(server.engine_pid, flush=True)\n"
        "input()\n"
        "sys.exit(7)"
    )
    command = [sys.executable, "-c", program, write_profile(tmp_path, standin_profile())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            engine = engine_process(int(process.stdout.readline()))
            assert find_record("test").state is State.READY, "the end of a forked child must not stop it"
            process.communicate(b"\n", timeout=60)
        finally:
            process.kill()
    assert process.returncode == 7
    assert not lives(engine)
    assert find_record("test").state is State.STOPPED


@pytest.mark.slow
def test_down_stops_a_server_of_the_api_and_frees_its_name(tmp_path):
    with package.serve(write_profile(tmp_path, standin_profile())) as server:
        engine = engine_process(server.engine_pid)
        assert kvserve("down").stdout == "Stopped test.\n"
        assert not lives(engine)
        Claim.take("test").release()


@pytest.mark.slow
def test_ended_runs_do_not_pile_up(tmp_path, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with package.serve(write_profile(tmp_path, standin_profile(), restart={"window": 0.01})) as server:
        for restarts in range(1, 5):
            engine_process(server.engine_pid).kill()
            wanted = {"state": "ready", "restarts": restarts}
            wait_for(lambda wanted=wanted: wanted.items() <= server.status().items())
        ports = [each.job.port for each in gc.get_objects() if type(each) is Engine]
        assert ports.count(int(server.url.rpartition(":")[2])) in (1, 2)


@pytest.mark.slow
def test_a_deleted_state_folder_is_made_anew(start, tmp_path):
    up = start(standin_profile(), health={"interval": 600})
    before = up.ready()
    shutil.rmtree(up.folder.path)
    assert up.ready().engine_pid == before.engine_pid
    wait_for(lambda: "made anew" in up.log)
    assert up.folder.path.stat().st_mode & 0o777 == 0o700
    assert "already running" in kvserve("up", tmp_path / "test.yaml").stderr
    assert kvserve("down", "test").returncode == 0
    assert up.ended() == 0


def test_a_claim_that_lost_its_files_leaves_its_successor_alone():
    first = Claim.take("test")
    shutil.rmtree(first.folder.path)
    second = Claim.take("test")
    first.release()
    assert Folder("test").is_supervised()
    second.release()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["down", "kill"])
def test_no_frozen_process_is_left(start, ending):
    up = start(standin_profile())
    record = up.ready()
    for process in (up.process, *up.seen):
        process.suspend()
    if ending == "down":
        stop_server(record)
        assert up.ended() == 0
    else:
        up.process.kill()
        wait_for(lambda: not up.survivors(), 20)


@pytest.mark.slow
def test_arguments_may_be_as_long_as_the_system_allows(start):
    keys = standin_profile()
    keys["backends"]["vllm"]["args"] = ["--chat-template", "{{ messages }}" + "x" * 100_000]
    up = start(keys)
    up.ready()
    assert max(map(len, up.engine.cmdline())) == 100_014


@pytest.mark.slow
def test_a_server_starts_though_no_byte_can_be_stored(start):
    prefix = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    up = start(standin_profile(), launch={"prefix": prefix, "stderr": subprocess.PIPE})
    assert any(b"Ready after" in line for line in up.process.stderr)
    assert up.stop() == 0


def test_stray_folders_and_copies_are_not_servers():
    folder = Folder("a")
    folder.write(Record("a", State.STOPPED))
    for name in ("a copy", "a.bak", ".trash"):
        shutil.copytree(folder.path, folder.path.with_name(name))
    Folder("b").create()
    Folder("b").control.touch()
    Folder("c").create()
    (Folder("c").path / "state.json").write_text('{"version": 2}')
    assert [record.name for record in all_records()] == ["a"]


def test_newer_state_is_not_overwritten(tmp_path):
    Folder("test").create()
    state = Folder("test").path / "state.json"
    state.write_text('{"version": 2}')
    with (
        pytest.raises(package.KvserveError, match="newer kvserve"),
        package.serve(write_profile(tmp_path, standin_profile())),
    ):
        pass
    assert state.read_text() == '{"version": 2}'
