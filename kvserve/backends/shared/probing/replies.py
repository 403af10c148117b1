"""One line of JSON for each question: {"answer": ...}, {"refusal": "words"} or {"failure": "words"}."""

import gc
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from kvserve.backends.shared.probing.stand_ins import GUESSES

Json = dict[str, Any]
_CHECKS = (ValueError, AssertionError, NotImplementedError, RuntimeError)


class RefusalError(Exception):
    """The engine's own check has turned the command down."""


class _NotingRecord(logging.LogRecord):
    """An engine that logs an exception and goes on may give a later error whose true cause was that one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            GUESSES.append(repr(self.exc_info[1]))


def _forbid_network(event: str, _arguments: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        GUESSES.append("a use of the network")
        raise OSError("the probe uses no network")


def _note_hub_names() -> None:
    """The probe is offline, and engines take a repository that they cannot reach for a wrong name."""
    with suppress(ImportError):
        from huggingface_hub.utils import _validators

        validate = _validators.validate_repo_id

        def validate_and_note(repo_id: str) -> None:
            validate(repo_id)
            GUESSES.append(f"a look-up of {repo_id} on the hub")

        _validators.validate_repo_id = validate_and_note  # type: ignore[assignment]


def reply_to_all(prepare: Callable[[], Callable[[Json], object]], questions: Path, replies: Path) -> None:
    """Each question gets a fork, so that the imports are paid for once and none sees another's globals."""
    sys.addaudithook(_forbid_network)
    gc.disable()  # collections during the import cost time, and free little
    answer = prepare()
    gc.freeze()
    gc.enable()
    GUESSES.clear()
    logging.setLogRecordFactory(_NotingRecord)
    _note_hub_names()
    for question in json.loads(questions.read_text()):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                with os.fdopen(writing, "w") as pipe:
                    print(json.dumps(reply_of(answer, question)), file=pipe)
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe, replies.open("a") as file:
            line, status = pipe.readline(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            print(line.strip() or json.dumps({"failure": f"it ended with status {status}"}), file=file)


def reply_of(work: Callable[..., object], *arguments: object) -> Json:
    try:
        return {"answer": work(*arguments)}
    except RefusalError as refusal:
        return {"refusal": str(refusal)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        after = f" (after {GUESSES[-1]})" if GUESSES else ""
        return {"failure": f"{type(error).__name__} at {place}: {_words(error)}{after}"}


def answer_in(reply: Json) -> Any:
    """Undoes `reply_of`, for work that was done in another process."""
    if "answer" in reply:
        return reply["answer"]
    raise RefusalError(reply["refusal"]) if "refusal" in reply else ChildProcessError(reply["failure"])


def refuse(words: str) -> NoReturn:
    """To take the place of `ArgumentParser.error`."""
    raise RefusalError(words)


@contextmanager
def refusals_by(*packages: str) -> Iterator[None]:
    """In here a check that fails in one of these packages is a refusal, unless it may rest on a guess."""
    try:
        yield
    except _CHECKS as error:
        causes = _causes(error)
        if GUESSES or not all(_is_check(cause, packages) for cause in causes):
            raise
        raise RefusalError(_words(next((each for each in causes if not _invalid(each)), error))) from error


def _invalid(error: BaseException) -> list[Json]:
    """What pydantic found, if the error is one of its own."""
    return error.errors() if type(error).__module__.startswith("pydantic") else []  # type: ignore[attr-defined]


def _causes(error: BaseException) -> list[BaseException]:
    inner = [each.get("ctx", {}).get("error") for each in _invalid(error)]
    found = (
        each for each in (*inner, error.__cause__ or error.__context__) if isinstance(each, BaseException)
    )
    return [error, *(cause for each in found for cause in _causes(each))]


def _is_check(error: BaseException, packages: tuple[str, ...]) -> bool:
    """A `raise` or `assert` that the package wrote, with a message. Anything else is an accident."""
    if _invalid(error):
        return not any(each["type"].startswith(("missing", "unexpected")) for each in _invalid(error))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not isinstance(error, (*_CHECKS, KeyError)) or not str(error):
        return False
    is_import = "ImportError" in str(error) or any(frame.f_code.co_name == "<module>" for frame in frames)
    is_own = frames[-1].f_globals.get("__name__", "").partition(".")[0] in packages
    statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
    is_written = statement.startswith("raise ") or isinstance(error, AssertionError)
    return is_own and is_written and not is_import


def _words(error: BaseException) -> str:
    fields = (": ".join(map(str, (*each["loc"], each["msg"]))) for each in _invalid(error))
    return " ".join(("; ".join(fields) or str(error)).split())
