"""Every failure that a user can cause or meet, with the exit code that reports it."""

from collections.abc import Sequence
from enum import IntEnum

from kvserve.core.findings import Finding
from kvserve.core.secrets import masked


class ExitCode(IntEnum):
    OK = 0
    NO = 1
    USAGE = 2
    ENGINE_FAILED = 3
    GAVE_UP = 4
    CANNOT_TELL = 5


class KvserveError(Exception):
    """The message names the cause and the fix, and is shown as it is."""

    exit_code: ExitCode = ExitCode.USAGE

    def __str__(self) -> str:
        return masked(super().__str__())


class UsageError(KvserveError):
    """An option, argument or input file is wrong."""


class ProfileError(KvserveError):
    """The profile cannot be read, or breaks the schema."""


class ModelError(KvserveError):
    """The model's files are missing, damaged or out of reach."""

    exit_code = ExitCode.NO


class CheckFailed(KvserveError):
    """The check found errors, so nothing was started."""

    exit_code = ExitCode.NO

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("\n".join(f"{found.code}: {found.message} {found.fix}" for found in findings))
        self.findings = tuple(findings)


class EngineFailed(KvserveError):
    """The engine failed, and a retry will not help."""

    exit_code = ExitCode.ENGINE_FAILED
