"""For each move of a release boundary, a golden case whose answer it changes."""

from functools import cache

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


def unwitnessed(engine):
    """The moves that change no stored case."""
    cases = {**golden.stored_cases("commands"), **golden.stored_cases(engine)}
    before = cache(lambda name: answer(golden.complete(cases[name]), thorough=False))
    newest_first = [(_release_of(case), name) for name, case in reversed(cases.items())]
    return [
        move
        for move in moves(engine)
        if not any(
            _changes(move, cases[name], before(name))
            for at, name in newest_first
            if at == release(move.affects)
        )
    ]


def search(engine, tries):
    """New cases for the moves that have none, and the moves that are left."""
    left, found = unwitnessed(engine), []
    for version in sorted({release(move.affects) for move in left}):
        for seed in range(_FIRST_SEARCH_SEED, _FIRST_SEARCH_SEED + tries):
            wanted = [move for move in left if release(move.affects) == version]
            if not wanted:
                break
            case = plan_case(engine, seed, str(version)) | {"name": f"{engine}-{seed}-{version}"}
            before = answer(golden.complete(case), thorough=False)
            if shown := [id(move) for move in wanted if _changes(move, case, before)]:
                found.append(case)
                left = [move for move in left if id(move) not in shown]
    return found, left
