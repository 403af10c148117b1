"""Run `kvserve up` as a user does, and watch it from outside."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from kvserve.runstate.record import Folder
from tests.support import LLAMA_8B, free_port, program

STANDIN = Path(__file__).with_name("standin.py")
QUICK = {"interval": 0.1, "timeout": 2, "failures": 3, "stall_timeout": 60, "stop_timeout": 1}
PATIENCE = 60


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return value


def lives(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def engine_process(pid, output=""):
    # psutil takes None for the test's own process, which a fault would then kill.
    assert pid, f"no engine is running\n{output}"
    return psutil.Process(pid)


def standin_profile(engine="vllm", **script):
    return {
        "backend": engine,
        "model": {"hf": "org/model", "shape": LLAMA_8B | {"layers": 2, "weights": "1MiB"}},
        "context": 2048,
        "gpus": "none",
        "kv_cache": {"precision": "fp8" if engine == "sglang" else "auto", "size": "needed"},
        "backends": {
            engine: {
                "command": [sys.executable, "-S", str(STANDIN)],
                "env": {"STANDIN": json.dumps({"engine": engine, **script})},
            }
        },
    }


def llama_profile(model, *args, command=None):
    engine = {"command": command or [program("llama-server")], "args": ["--threads", "1", *args]}
    keys = {"backend": "llamacpp", "model": str(model), "context": 4096, "gpus": "none"}
    return keys | {"kv_cache": {"precision": "q8_0"}, "backends": {"llamacpp": engine}}


def write_profile(folder, keys, name="test", **sections):
    """With quick probes and a free port. `sections` are merged into the profile's own."""
    keys = {"health": QUICK, "server": {"port": free_port()}} | keys
    for key, value in sections.items():
        keys[key] = keys.get(key, {}) | value if isinstance(value, dict) else value
    path = Path(folder) / f"{name}.yaml"
    path.write_text(json.dumps(keys))
    return path


def _request_options(key):
    return {"headers": {"Authorization": f"Bearer {key}"} if key else {}, "trust_env": False, "verify": False}


class Up:
    """One foreground `kvserve up`."""

    def __init__(self, profile, *options, name=None, prefix=(), env=None, **streams):
        self.folder = Folder(name or Path(profile).stem)
        self._output = self.folder.path.parent.parent / f"output-{time.monotonic_ns()}"
        self._output.parent.mkdir(parents=True, exist_ok=True)
        self.seen = set()
        with self._output.open("w") as output:
            self.process = psutil.Popen(
                [*prefix, sys.executable, "-m", "kvserve", "up", str(profile), *map(str, options)],
                env=os.environ | (env or {}),
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | streams,
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def words(self):
        """The output, unwrapped."""
        return " ".join(self.output.split())

    @property
    def record(self):
        return self.folder.read()

    @property
    def log(self):
        return self.folder.log.read_text(errors="replace") if self.folder.log.exists() else ""

    def until(self, condition, seconds=PATIENCE):
        def holds():
            assert self.process.poll() is None, self.output
            return (record := self.record) and condition(record) and record

        record = wait_for(holds, seconds)
        self.note_processes()
        return record

    def ready(self, restarts=0, seconds=PATIENCE):
        record = self.until(lambda record: record.state == "ready" and record.restarts >= restarts, seconds)
        assert record.restarts == restarts, self.output
        return record

    def note_processes(self):
        with suppress(psutil.Error):
            self.seen.update(self.process.children(recursive=True))

    @property
    def engine(self):
        # The engine may have written to the log before the supervisor has recorded it.
        return engine_process(self.until(lambda record: record.engine_pid).engine_pid, self.output)

    @property
    def worker(self):
        (worker,) = self.engine.children()
        return worker

    def post(self, path, seconds=PATIENCE, key=None, **body):
        return httpx.post(self.record.url + path, json=body, timeout=seconds, **_request_options(key))

    @contextmanager
    def stream(self, path, key=None, **body):
        body = {"model": self.record.model, "stream": True} | body
        url = self.record.url + path
        with httpx.stream("POST", url, json=body, timeout=300, **_request_options(key)) as reply:
            yield reply.iter_lines()

    def complete(self, prompt="A", **more):
        reply = self.post(
            "/v1/completions", **{"model": self.record.model, "prompt": prompt, "max_tokens": 1} | more
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    def survivors(self):
        return [process for process in self.seen if lives(process)]

    def ended(self, seconds=PATIENCE):
        """The exit code, once kvserve has ended and left nothing behind."""
        wait_for(lambda: self.note_processes() or self.process.poll() is not None, seconds)
        assert not self.survivors()
        assert "Traceback" not in self.output, self.output
        return self.process.returncode

    def stop(self):
        self.process.terminate()
        return self.ended()


@contextmanager
def running(*arguments, **options):
    up = Up(*arguments, **options)
    try:
        yield up
    finally:
        up.note_processes()
        for process in (up.process, *up.seen):
            with suppress(psutil.Error):
                process.kill()
        up.process.wait()
