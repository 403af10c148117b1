"""Run an installer as a child process, which can be stopped for certain before its files are cleared."""

import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kvserve.core.linux import signal_at_parents_death
from kvserve.installs.failures import failure


@contextmanager
def started(command: Sequence[str | Path], env: Mapping[str, str] | None) -> Iterator[subprocess.Popen[str]]:
    """All its output comes through `stdout`, and it does not outlive the block."""
    with subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # At a limit on file size it should say so, and not die of SIGXFSZ.
        restore_signals=False,
        preexec_fn=partial(signal_at_parents_death, signal.SIGKILL),
    ) as child:
        try:
            yield child
        finally:
            child.kill()
            child.wait()


def run_tool(
    command: Sequence[str | Path],
    doing: str,
    *,
    env: Mapping[str, str] | None = None,
    takes_line: Callable[[str], bool] = lambda line: False,
) -> None:
    """`takes_line` sees the output as it comes. What it does not take explains a failure."""
    with started(command, env) as child:
        said = [line for line in child.stdout or () if not takes_line(line)]
        child.wait()
    if child.returncode:
        raise failure(doing, f"{''.join(said)} (status {child.returncode})")
