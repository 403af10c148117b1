"""Run a probe under a deadline. Nothing that it starts outlives it, or kvserve."""

import tempfile
import threading
import time
from collections.abc import Mapping, Sequence

from kvserve.backends.contract.asking import Ended, ProbeError
from kvserve.core.errors import EngineFailed
from kvserve.core.units import MIB
from kvserve.supervise.launching import start_keeper
from kvserve.supervise.tree import Tree

_KEPT_OUTPUT = 16 * MIB
_SECONDS_TO_DIE = 5


class Runner:
    def __init__(self, environment: Mapping[str, str], seconds: float) -> None:
        self._environment, self._seconds = environment, seconds
        self._deadline = time.monotonic() + seconds

    def __call__(self, argv: Sequence[str], env: Mapping[str, str]) -> Ended:
        changed = threading.Event()
        with tempfile.TemporaryFile() as output:
            try:
                tree = Tree(
                    start_keeper(argv, {**self._environment, **env}, (), output.fileno()), changed.set
                )
            except EngineFailed as error:
                raise ProbeError(str(error).splitlines()[0]) from error
            try:
                has_ended = changed.wait(max(0, self._deadline - time.monotonic()))
            finally:
                _end(tree)
            if not has_ended:
                raise ProbeError(f"it gave no answer within {self._seconds:g} s")
            output.seek(max(0, output.seek(0, 2) - _KEPT_OUTPUT))
            return Ended(tree.exit_code, output.read().decode(errors="replace"))


def _end(tree: Tree) -> None:
    tree.kill()
    patience = time.monotonic() + _SECONDS_TO_DIE
    while not tree.is_gone and time.monotonic() < patience:
        time.sleep(0.005)
    tree.close()
