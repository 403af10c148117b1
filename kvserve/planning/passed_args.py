"""Passed-through `args`: which profile keys they stand for, and whether this release takes them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kvserve.backends.contract.arguments import Grammar, Passed, PassedFlag
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.backends.contract.table import Flag
from kvserve.core.errors import ProfileError
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.core.names import did_you_mean
from kvserve.profile.loading import Profile
from kvserve.profile.schema import Options

CLASH = Rule(
    "args-clash",
    Severity.ERROR,
    "A passed flag sets what the profile sets",
    "A setting has one home. Where the profile leaves a key out, a flag in `args` may replace kvserve's "
    "default, and the check takes it into account. Where both are given, neither can be trusted.",
)
UNKNOWN_FLAG = Rule(
    "args-unknown-flag",
    Severity.ERROR,
    "This release has no such flag",
    "The engine exits on a flag that it does not know, and flags are renamed and removed often. For a "
    "release whose own flags were not examined, this is a warning.",
    "The parsers and --help of the examined releases (each engine's flags.json)",
)
BAD_VALUE = Rule(
    "args-bad-value",
    Severity.ERROR,
    "A passed flag has a missing or wrong value",
    "The engine would refuse the value or misread it: llama-server reads `-c 32k` as 32, and takes the "
    "word after a bare `-fa` as its value. Each flag and each value is one item of `args`.",
)

_MOST_PROBLEMS_SHOWN = 10
_ROPE = "model.rope_scaling"
_TYPE_KEYS = ("kv_cache.precision", "kv_cache.k", "kv_cache.v")


@dataclass
class Absorbed:
    options: Options
    passed: Passed = field(default_factory=Passed)
    findings: list[Finding] = field(default_factory=list)
    carriers: dict[PassedFlag, str] = field(default_factory=dict)
    """The flags that stand for a profile key, with that key."""
    others: list[PassedFlag] = field(default_factory=list)
    """The flags that the engine may take, and whose values no key has got."""

    def completed(self, changes: Changes, backend: Backend) -> Changes:
        """A change to a key must also drop the flag that carries it, or the two would clash."""
        stale = [
            flag for flag, key in self.carriers.items() if any(_overlap(key, other) for other in changes)
        ]
        if not stale or args_key(backend) in changes:
            return changes
        return {**changes, **_dropping(backend, self.passed, *stale)}


def args_key(backend: Backend) -> str:
    return f"backends.{backend.name}.args"


def rows_for(backend: Backend, engine: Engine, flag: PassedFlag) -> list[Flag]:
    return [
        row
        for row in backend.table
        if row.key and engine.release in row.releases and (flag.is_called(row.name) or row.is_part(flag))
    ]


def absorb(backend: Backend, engine: Engine, profile: Profile) -> Absorbed:
    options = profile.options(backend.name)
    if not options.args:
        return Absorbed(options)
    grammar = backend.grammar(engine)
    result = Absorbed(options, grammar.split(options.args))
    read: dict[str, object] = {}
    problems: list[tuple[PassedFlag, Finding]] = []
    for flag in result.passed:
        values: dict[str, object] = {}
        try:
            problem = next(_misuse(backend, engine, grammar, flag), None) or _read(
                backend, engine, flag, result, values
            )
        except ValueError as error:
            problem = BAD_VALUE.found(
                f"{' '.join(flag.words)}: {error}.", fix="Correct the value, or drop it."
            )
        if problem:
            problems.append((flag, problem))
        if not values and not (problem and problem.severity is Severity.ERROR):
            result.others.append(flag)
        read |= values
    for flags, problem in _bundled(problems):
        dropped = _dropping(backend, result.passed, *flags)
        result.findings.append(replace(problem, field=args_key(backend), set=dropped))
    changes = backend.combine(read, result.passed, options.concurrency)
    # Keys of one section may be valid only together, so they are judged as one change.
    for group in _by_section(changes):
        try:
            profile = profile.with_changes({f"backends.{backend.name}.{key}": group[key] for key in group})
        except ProfileError as error:
            flags = [
                flag for flag, key in result.carriers.items() if any(_overlap(key, each) for each in group)
            ]
            written = " ".join(word for flag in flags for word in flag.words)
            message = f"{written} stands for {str(error).splitlines()[0].partition(': ')[2]}."
            dropped = _dropping(backend, result.passed, *flags)
            fix = "Correct the value, or drop it."
            result.findings.append(BAD_VALUE.found(message, field=args_key(backend), fix=fix, set=dropped))
    result.options = profile.options(backend.name)
    return result


def _bundled(problems: list[tuple[PassedFlag, Finding]]) -> Iterator[tuple[list[PassedFlag], Finding]]:
    """Each finding's fix repeats all of `args`, so after the first few, those of one kind become one."""
    kinds: dict[object, list[tuple[PassedFlag, Finding]]] = {}
    for at, (flag, problem) in enumerate(problems):
        kind = at if at < _MOST_PROBLEMS_SHOWN else (problem.code, problem.severity)
        kinds.setdefault(kind, []).append((flag, problem))
    for (flag, problem), *others in kinds.values():
        if others:
            names = ", ".join(other.words[0] for other, _ in others)
            problem = replace(problem, message=f"{problem.message} Likewise: {names}.")
        yield [flag, *(other for other, _ in others)], problem


def _by_section(changes: Changes) -> list[dict[str, object]]:
    scaling = {key.rpartition(".")[2]: changes[key] for key in changes if key.startswith(_ROPE + ".")}
    alone = [{key: value} for key, value in changes.items() if not key.startswith(_ROPE + ".")]
    return [*alone, {_ROPE: scaling}] if "factor" in scaling else alone


def _read(
    backend: Backend, engine: Engine, flag: PassedFlag, result: Absorbed, read: dict[str, object]
) -> Finding | None:
    for row in rows_for(backend, engine, flag):
        key = row.key or ""
        rivals = [key, *(other for other in _TYPE_KEYS if _overlap(key, other))]
        is_model = key in ("model.hf", "model.gguf")
        if taken := "model" if is_model else next(filter(result.options.sets, rivals), None):
            return CLASH.found(
                f"{flag.name} sets what {taken} already sets.", fix=f"Keep {taken}, and drop the flag."
            )
        result.carriers[flag] = key
        if row.read and (value := row.read(flag)) is not None:
            read[key] = value
    return None


def _misuse(backend: Backend, engine: Engine, grammar: Grammar, flag: PassedFlag) -> Iterator[Finding]:
    written, name = flag.words[0], f"{backend.title} {engine.release}"
    if not flag.name:
        yield BAD_VALUE.found(f"{written!r} follows no flag that takes it.", fix="Drop it.")
    elif flag.known is None:
        had = backend.catalogue.releases_with(flag.name)
        older = [known for known in had if known < engine.release]
        if " " in written.partition("=")[0]:
            message, fix = f"{written!r} is one word.", "Write the flag and its value as two items."
        elif had:
            when = f"{older[-1]} still had it" if older else f"{had[0]} has it"
            message, fix = f"{name} has no {flag.name}; {when}.", "Drop the flag."
        else:
            hint = did_you_mean(flag.name, grammar.by_name)
            message, fix = f"{name} has no {flag.name}{hint}.", "Correct the name, or drop the flag."
        # A flag that both neighbouring releases lack, and that another one had, is surely absent.
        is_sure = engine.release_is_known and (
            grammar.is_exact or (bool(had) and engine.release < backend.newest)
        )
        yield UNKNOWN_FLAG.found(message, fix=fix, severity=Severity.ERROR if is_sure else Severity.WARNING)
    elif flag.lacks_value or (not grammar.is_argparse and flag.value in grammar):
        yield BAD_VALUE.found(f"{flag.name} takes a value in {name}.", fix="Add the value, or drop the flag.")
    elif "=" in written and not grammar.is_argparse:
        yield BAD_VALUE.found(f"{name} refuses {written}.", fix="Write the flag and its value as two items.")


def _overlap(one: str, other: str) -> bool:
    if "kv_cache.precision" in (one, other) and {one, other} <= set(_TYPE_KEYS):
        return True
    one, other = (key.split(".", 2)[2] if key.startswith("backends.") else key for key in (one, other))
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _dropping(backend: Backend, passed: Passed, *flags: PassedFlag) -> Changes:
    return {args_key(backend): passed.words_without(*flags)}
