"""Files and folders that passed flags name, and that the engine cannot start without."""

import os
from collections.abc import Collection, Iterator

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.planning.passed_args import args_key

PATH_ABSENT = Rule(
    "args-path-absent",
    Severity.ERROR,
    "A passed flag names a file or folder that does not exist",
    "The engine opens it at the start, and exits. A relative path starts from the working folder. In a check "
    "for another machine, which may have it, this is a warning.",
    "Runs of llama-server b9222",
)


def find_absent(backend: Backend, passed: Passed) -> frozenset[str]:
    named = (flag.value for flag in passed.called(*backend.path_flags) if backend.names_path(flag))
    return frozenset(path for path in named if path and not os.path.exists(path))  # noqa: PTH110 (never raises)


def review_paths(backend: Backend, request: Request, absent: Collection[str]) -> Iterator[Finding]:
    for flag in request.passed.called(*backend.path_flags):
        if flag.value in absent:
            yield PATH_ABSENT.found(
                f"{flag.name} names {flag.value}, which does not exist here.",
                field=args_key(backend),
                fix="Correct the path, or drop the flag.",
                set={args_key(backend): request.passed.words_without(flag)},
                severity=None if request.machine.is_local else Severity.WARNING,
            )
