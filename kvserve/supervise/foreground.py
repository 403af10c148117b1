"""Run an engine in a process group of its own, until it exits or we are told to stop."""

import os
import signal
import subprocess
from contextlib import suppress

from kvserve.core.errors import EngineFailed
from kvserve.core.launch import Launch


def run_until_stopped(launch: Launch) -> None:
    inherited = {name: value for name, value in os.environ.items() if name not in launch.unset_env}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = subprocess.Popen(launch.argv, env=inherited | dict(launch.env), start_new_session=True)
    try:
        raise EngineFailed(f"The engine exited with code {engine.wait()}.")
    except KeyboardInterrupt:
        os.killpg(engine.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            engine.wait(20)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
