"""Set an engine going under a keeper. What comes of it is plain data, which `up` hands to its resident."""

import errno
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kvserve.core.errors import EngineFailed
from kvserve.core.records import record
from kvserve.runstate.record import Folder
from kvserve.supervise import secrets
from kvserve.supervise.gpus import GpuMemory
from kvserve.supervise.job import Job
from kvserve.supervise.ports import require_free_port

# No site-packages and no environment: the keeper stays small, and starts in milliseconds.
_KEEPER = "import sys; sys.path.append(sys.argv[1]); from kvserve.supervise.keeper import main; main()"
_PACKAGE_PARENT = Path(__file__).parents[2]


@record
class Keeper:
    pid: int
    line: int
    """The socket on which it reports. When that closes, it kills all that it has started."""
    program: str


@record
class Launched:
    keeper: Keeper
    output: int
    private_files: tuple[Path, ...]
    gpus: GpuMemory
    """Marked just before the start."""


def launch(job: Job, more_arguments: Sequence[str] = ()) -> Launched:
    if job.serves_api:
        require_free_port(job.host, job.port)
    gpus, scratch = GpuMemory(job.gpu_meters), Folder(job.name).path / "scratch"
    gpus.mark()
    files = secrets.write_files(job.launch, scratch)
    argv = [str(files.get(word, word)) for word in (*job.launch.argv, *more_arguments)]
    output, engine_end = os.pipe()
    try:
        keeper = start_keeper(argv, secrets.environment_for(job.launch, scratch), files.values(), engine_end)
    except EngineFailed:
        os.close(output)
        secrets.remove_files(files.values())
        raise
    finally:
        os.close(engine_end)
    return Launched(keeper, output, tuple(files.values()), gpus)


def start_keeper(
    argv: Sequence[str], environment: Mapping[str, str], secret_files: Iterable[Path], output: int
) -> Keeper:
    command = [sys.executable, "-I", "-S", "-c", _KEEPER, str(_PACKAGE_PARENT)]
    line, theirs = socket.socketpair()
    with line:
        try:
            with theirs:
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=output, stderr=output, start_new_session=True
                )
        except OSError as error:
            raise cannot_run(argv[0], str(error)) from None
        process.returncode = 0  # its `Tree` waits for it, perhaps in the next program
        with suppress(OSError):  # that also notices a keeper that has died
            line.sendall(marshal.dumps((list(argv), dict(environment), list(map(str, secret_files)))))
        return Keeper(process.pid, line.detach(), argv[0])


def cannot_run(program: str, reason: str) -> EngineFailed:
    fix = "Check backends.NAME.command, and the file's permissions."
    if reason == os.strerror(errno.E2BIG):
        fix = "Put the longest value in a file, and pass the engine that file's name."
    return EngineFailed(f"Cannot run {program}: {reason}.\nFix: {fix}")
