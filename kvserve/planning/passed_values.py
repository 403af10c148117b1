"""The values of passed flags, against those that each release's own parser takes."""

import re
from collections.abc import Iterator, Sequence

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.planning.passed_args import args_key

UNKNOWN_VALUE = Rule(
    "args-unknown-value",
    Severity.ERROR,
    "This release does not take a passed flag's value",
    "The engine exits on it. The names of tool-call and reasoning parsers differ between engines, and change "
    "between releases. This is a warning for a release whose own parser was not examined, for a pre-release, "
    "and for an engine with plugins, which can add values. `check --ask` settles it.",
    "The parsers of the examined releases of vLLM and SGLang (each engine's flags.json)",
)

_NUMBERS = {"<int>": "a whole number", "<float>": "a number"}


def review_values(backend: Backend, request: Request, found: Sequence[Finding]) -> Iterator[Finding]:
    """`found` may refuse a flag already, and with more to say."""
    engine, passed, key = request.engine, request.passed, args_key(backend)
    cures = [
        each.set[key] for each in found if each.severity is Severity.ERROR and each.set and key in each.set
    ]
    for flag in passed:
        taken = backend.catalogue.values_of(flag, engine.release)
        wrong = next((value for value in flag.values if taken and not _is_among(value, taken)), None)
        if not wrong or not backend.checks_value(flag, passed) or any(_lacks(each, flag) for each in cures):
            continue
        if meant := next((each for each in taken if _plain(each) == _plain(wrong)), None):
            fix, words = f"Write {meant}.", _respelled(passed, flag, wrong, meant)
        else:
            wanted = _NUMBERS.get(taken[-1]) or f"one of {', '.join(taken)}"
            fix, words = f"Give it {wanted}; or drop the flag.", passed.words_without(flag)
        is_sure = engine.release in backend.catalogue.releases and not engine.is_own_build
        refuses = "refuses" if is_sure else "probably refuses"
        finding = UNKNOWN_VALUE.found(
            f"{backend.title} {engine.release} {refuses} {flag.name} {wrong}.",
            field=key,
            fix=fix,
            set={key: words},
        )
        yield finding if is_sure else finding.doubted()


def _is_among(value: str, taken: Sequence[str]) -> bool:
    if _NUMBERS.keys().isdisjoint(taken):
        return value in taken
    try:
        (float if "<float>" in taken else int)(value)
    except ValueError:
        return False
    return True


def _lacks(words: object, flag: PassedFlag) -> bool:
    return not isinstance(words, list) or not set(flag.words) <= set(words)


def _plain(value: str) -> str:
    return re.sub(r"[-_.]", "", value.lower())


def _respelled(passed: Sequence[PassedFlag], flag: PassedFlag, wrong: str, meant: str) -> list[str]:
    corrected = (flag.name, *(meant if value == wrong else value for value in flag.values))
    return [word for each in passed for word in (corrected if each == flag else each.words)]
