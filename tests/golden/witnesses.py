"""For each move of a release boundary, a golden case whose answer it changes."""

from contextlib import ExitStack

from kvserve.core.releases import release
from tests import golden
from tests.golden.answers import answer
from tests.golden.boundaries import moves
from tests.golden.generator import plan_case

_FIRST_SEARCH_SEED = 100_000


def _release_of(case):
    words = case.get("argv", [])
    named = words[words.index("--engine-version") + 1] if "--engine-version" in words else case.get("release")
    return named and release(named)


def _changes(move, case, quick_answer):
    with move.made():
        return answer(golden.complete(case), thorough=False) != quick_answer


def _noticed(moves, case):
    """Most cases notice none, which one plan with all the moves made can tell."""
    before = answer(golden.complete(case), thorough=False)
    with ExitStack() as stack:
        for move in moves:
            stack.enter_context(move.made())
        if answer(golden.complete(case), thorough=False) == before:
            return []
    return [move for move in moves if _changes(move, case, before)]


def unwitnessed(engine):
    """The moves that change no stored case. One whose answer names a range notices it at any release."""
    cases = {**golden.stored_cases("commands"), **golden.stored_cases(engine)}
    left = moves(engine)
    for case in reversed(cases.values()):
        version = _release_of(case)
        wanted = [move for move in left if release(move.affects) == version or case.get("names_a_range")]
        if wanted:
            shown = set(map(id, _noticed(wanted, case)))
            left = [move for move in left if id(move) not in shown]
    return left


def search(engine, tries):
    """New cases for the moves that have none, and the moves that are left."""
    left, found = unwitnessed(engine), []
    for version in sorted({release(move.affects) for move in left}):
        for seed in range(_FIRST_SEARCH_SEED, _FIRST_SEARCH_SEED + tries):
            wanted = [move for move in left if release(move.affects) == version]
            if not wanted:
                break
            case = plan_case(engine, seed, str(version)) | {"name": f"{engine}-{seed}-{version}"}
            if shown := set(map(id, _noticed(wanted, case))):
                found.append(case)
                left = [move for move in left if id(move) not in shown]
    return found, left
