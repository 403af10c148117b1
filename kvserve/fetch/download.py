"""Download from the hub in a process of its own.

There huggingface_hub sees the engine's environment, and can be stopped whatever its threads wait for.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvserve.core.errors import ModelError
from kvserve.core.secrets import masked

if TYPE_CHECKING:
    from kvserve.model.loading import Loading
    from kvserve.model.source import Source

# Newer clients give each attempt a file of its own, which nothing resumes. Older ones resume theirs.
_NEVER_RESUMED = re.compile(r"\.[0-9a-f]{8}\.incomplete$")
_ENGINES_OWN = ("PYTHON", "LD_", "HF_HUB_ENABLE_HF_TRANSFER")


def download(source: "Source", patterns: Sequence[str], loading: "Loading") -> Path:
    """The snapshot's folder."""
    order = {
        "repo_id": source.repo,
        "revision": source.revision,
        "allow_patterns": patterns,
        "endpoint": loading.endpoint,
        "cache_dir": str(loading.cache),
    }
    # The engine's Python settings and plug-ins are for its own Python.
    added = {name: value for name, value in loading.env if not name.startswith(_ENGINES_OWN)}
    env = os.environ | added
    env |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_VERBOSITY": "error"}
    try:
        answer = _run(order, env)
    except (OSError, ValueError) as error:
        answer = {"error": f"the download's process failed ({error})"}
    if "error" in answer:
        raise ModelError(
            f"Cannot download {source.text} to {loading.cache}: {masked(answer['error'])}\n"
            "Check the connection, the proxy, HF_TOKEN and the free disk space (HF_HOME names another "
            "folder); complete files are kept."
        )
    return Path(answer["folder"])


def _run(order: dict[str, Any], env: dict[str, str]) -> Any:
    """Leaving the block closes the process's input, which is what stops it."""
    command, pipe = [sys.executable, "-P", "-W", "ignore", "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True) as process:
        assert process.stdin
        assert process.stdout
        process.stdin.write(json.dumps(order).encode() + b"\n")
        process.stdin.flush()
        line = process.stdout.readline()
    return json.loads(line) if line else {"error": f"the download ended with status {process.returncode}"}


def _serve() -> None:
    bars = ExitStack()

    def leave(*_: object) -> None:
        try:
            bars.close()
        finally:
            _remove_partial_files()
            os._exit(0)

    def leave_with_parent() -> None:
        sys.stdin.buffer.read()
        leave()

    signal.signal(signal.SIGTERM, leave)
    if order := sys.stdin.buffer.readline():
        threading.Thread(target=leave_with_parent, daemon=True).start()
        answer = _snapshot(json.loads(order), bars)
        with suppress(OSError):
            print(json.dumps(answer), flush=True)
    leave()


def _snapshot(order: dict[str, Any], bars: ExitStack) -> dict[str, str]:
    try:
        from huggingface_hub import snapshot_download

        return {"folder": str(snapshot_download(**order, tqdm_class=_bar_erased_by(bars)))}
    except Exception as error:  # The hub client raises the errors of whichever HTTP library it uses.
        return {"error": next(iter(str(error).strip().splitlines()), type(error).__name__)}


def _remove_partial_files() -> None:
    import psutil

    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if _NEVER_RESUMED.search(file.path):
                Path(file.path).unlink(missing_ok=True)


def _bar_erased_by(bars: ExitStack) -> Any:
    """The hub client leaves some bars open, and the next line would run into them."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]
            bars.callback(self.close)

    return Bar


if __name__ == "__main__":
    _serve()
