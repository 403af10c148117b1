"""Branches of one start are one server: follow a script's defaults, and try the rest to tell what differs."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kvserve.backends import get_backend
from kvserve.backends.contract.effects import Kind
from kvserve.core.errors import KvserveError
from kvserve.importing.flags import flags_of
from kvserve.importing.records import STEP, Note, Reading, Server, info, warning

Key = tuple[str, int]
"""A place in the script, and how often it was passed before."""

_CACHE_VARIABLE = re.compile("KV|ATTENTION|VISIBLE_DEVICES")
_MOST_NAMED = 8


@dataclass(frozen=True)
class Fork:
    where: str
    outcomes: Sequence[str]
    """Each completes a sentence that begins with `where`."""
    taken: int
    is_sure: bool
    variables: Sequence[str]
    names: Sequence[str | None] = ()
    """The value that selects each outcome, where there is one."""

    def name_of(self, outcome: int) -> str | None:
        return self.names[outcome] if outcome < len(self.names) else None

    @property
    def others(self) -> list[int]:
        return [outcome for outcome in range(len(self.outcomes)) if outcome != self.taken]


@dataclass
class Run:
    """One way through a script."""

    forced: Mapping[Key, int]
    forks: dict[Key, Fork] = field(default_factory=dict)
    servers: list[Server] = field(default_factory=list)
    passes: Counter[str] = field(default_factory=Counter)

    def take(self, fork: Fork) -> int:
        key = (fork.where, self.passes[fork.where])
        self.passes[fork.where] += 1
        self.forks[key] = fork
        return min(self.forced.get(key, fork.taken), len(fork.outcomes) - 1)


Play = Callable[[Run, Reading], Run]


def default_servers(play: Play, reading: Reading) -> list[Server]:
    """Where the defaults start nothing, each branch that does is a server to choose."""
    found: dict[object, tuple[Server, Run]] = {}
    for run in _ways(play(Run({}), reading), play, reading.trials, set()):
        notes = [] if reading.is_trial else list(_notes(run, play, reading.trials))
        for server in run.servers:
            identity = (server.backend, server.words, str(server.place.env), str(server.place.container))
            found.setdefault(identity, (replace(server, place=server.place.noting(*notes)), run))
    return [_named(server, run) if len(found) > 1 else server for server, run in found.values()]


def _trial(run: Run, key: Key, outcome: int, play: Play, trials: Reading) -> Run:
    forced = {**run.forced, key: outcome}
    with suppress(KvserveError):
        trials.spend(STEP)
        return play(Run(forced), trials)
    return Run(forced)


def _ways(run: Run, play: Play, trials: Reading, dead_ends: set[tuple[Key, int]]) -> list[Run]:
    """Go back to the last fork from which a server can be reached."""
    if run.servers:
        return [run]
    found: list[Run] = []
    for key, fork in reversed(run.forks.items()):
        if found or key in run.forced or trials.is_spent:
            break
        for outcome in fork.others:
            if (key, outcome) not in dead_ends:
                ways = _ways(_trial(run, key, outcome, play, trials), play, trials, dead_ends)
                if not ways:
                    dead_ends.add((key, outcome))
                found += ways
    return found


def _named(server: Server, run: Run) -> Server:
    names = (run.forks[key].name_of(outcome) for key, outcome in run.forced.items() if key in run.forks)
    name = "-".join(filter(None, names))
    place = replace(server.place, label=f"{server.place.label}, for {name}", name=name)
    return replace(server, place=place) if name else server


def _notes(run: Run, play: Play, trials: Reading) -> Iterator[Note]:
    for key, fork in sorted(run.forks.items(), key=lambda item: item[1].is_sure):
        variables = " or ".join(fork.variables[:_MOST_NAMED])
        if key in run.forced:
            if fork.is_sure:
                value = fork.name_of(run.forced[key]) or "given"
                yield info(f"The script starts no server without {variables}, which was taken to be {value}.")
            continue
        changes: dict[str, bool] = {}
        for other in fork.others:
            changes |= _changes(run.servers, _trial(run, key, other, play, trials).servers)
        changes = {name: matters for name, matters in changes.items() if name not in fork.variables}
        if trials.is_spent:
            yield warning("The script has too many branches to compare them all, so check its settings.")
            return
        listed = ", ".join(sorted(changes, key=lambda name: not changes[name])[:_MOST_NAMED])
        listed += " and more" if len(changes) > _MOST_NAMED else ""
        taken = f"{fork.where} {fork.outcomes[fork.taken]}"
        if changes and fork.is_sure:
            yield info(f"By default, {taken}. Another value of {variables} would change {listed}.")
        elif changes:
            note = warning if any(changes.values()) else info
            yield note(
                f"Only a run can tell, so kvserve assumed that {taken}. Otherwise {listed} would differ."
            )


def _changes(ours: Sequence[Server], others: Sequence[Server]) -> dict[str, bool]:
    """What differs, and whether each bears on the cache. A branch that starts nothing is a guard."""
    if not others:
        return {}
    if len(ours) != len(others):
        return {"the number of servers": True}
    changes: dict[str, bool] = {}
    for one, other in zip(ours, others, strict=True):
        if one.backend != other.backend:
            return {"the engine": True}
        changes |= {name: matters for name, _, matters in sorted(_settings(one) ^ _settings(other))}
    return changes


def _settings(server: Server) -> set[tuple[str, str, bool]]:
    backend, flags, container = get_backend(server.backend), flags_of(server), server.place.container
    settings = {(name, value, bool(_CACHE_VARIABLE.search(name))) for name, value in flags.env.items()}
    settings |= {("the engine's path", server.program or "", False), ("the container", str(container), False)}
    for flag in {flag.name or flag.value: flag for flag in flags.passed}.values():
        effect = backend.effect(flag)
        keys = [row.key or "" for row in backend.table if flag.is_called(row.name)]
        is_address = any(key.startswith(("server.", "model.served_name")) for key in keys)
        matters = not is_address and not (effect and effect.kind in (Kind.NEUTRAL, Kind.SECRET))
        settings.add((flag.name or "the arguments", " ".join(flag.values), matters))
    return settings
