"""A server's words as flags, from every source in the engine's order, with broken spellings mended."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.commandline import CommandLine, FromVariables, command_line, truth
from kvserve.core.errors import UsageError
from kvserve.importing.engines import engine_of_image
from kvserve.importing.records import Note, Server, info
from kvserve.importing.variables import is_unresolved, shown

MAX_WORDS = 2000


@dataclass(frozen=True)
class Flags:
    passed: Passed
    """Weakest first, so that the last one wins."""
    env: dict[str, str]
    """The variables that stand for no flag."""
    notes: list[Note]


def flags_of(server: Server) -> Flags:
    line, place = command_line(server.backend), server.place
    if len(server.words) + len(server.config or ()) + len(place.env) > MAX_WORDS:
        raise UsageError(
            f"the server has more than {MAX_WORDS} arguments and variables; is it the right file?"
        )
    is_own_image = place.container and engine_of_image(place.container.image) is line
    preset, variables = (
        line.from_variables(line.image_env if is_own_image else {}),
        _from_variables(line, place.env),
    )
    notes: list[Note] = []
    typed = _with_named_model(list(_split(line, server.words, notes)), line)
    if server.config is not None and line.config_replaces_flags:
        if ignored := [flag.name for flag in typed if flag.name and not flag.is_called(line.config_flag)]:
            notes.append(info(f"With a config file, {line.backend.title} ignores {', '.join(ignored)}."))
        typed = []
    weak = [*preset.weak, *preset.strong, *variables.weak, *(server.config or ())]
    flags = [*_split(line, weak, notes), *typed, *_split(line, variables.strong, notes)]
    if server.config is not None:
        flags = [flag for flag in flags if not flag.is_called(line.config_flag)]
    flags = list(_respelt(Passed(flags), line, notes))
    env = {name: value for name, value in place.env.items() if name not in variables.names}
    return Flags(Passed(flags), env, notes)


def _from_variables(line: CommandLine, env: Mapping[str, str]) -> FromVariables:
    """A switch whose variable has no value may as well be off, so only the lack of the value is kept."""
    unsure = {
        name: value
        for name, value in env.items()
        if is_unresolved(value)
        for flag in line.grammar.split(line.from_variables({name: value}).weak)
        if flag.known and flag.known.arity == "0"
    }
    found = line.from_variables({name: value for name, value in env.items() if name not in unsure})
    return FromVariables([*unsure.values(), *found.weak], found.strong, {*found.names, *unsure})


def stray(word: str) -> PassedFlag:
    return PassedFlag("", (word,), (word,))


def _split(line: CommandLine, words: Sequence[str], notes: list[Note]) -> Iterator[PassedFlag]:
    flags = list(line.grammar.split([_unabbreviated(line, word) for word in words]))
    while flags:
        flag = flags.pop(0)
        arity = flag.known.arity if flag.known else "*"
        if arity == "0" and flags and not flags[0].name and flags[0].value.lower() in ("true", "false"):
            flag = replace(flag, values=(flags.pop(0).value,))
        if arity == "0" and flag.values and (is_on := truth(flag.value)) is not None:
            plain = [flag.name] if is_on else line.opposite(flag.name)
            meant = plain[0] if plain else "the default"
            notes.append(info(f"{flag.name} takes no value today; {flag.value} was read as {meant}."))
            yield from line.grammar.split(plain)
        elif arity in "+*" and len(flag.values) > 1 and is_unresolved(flag.values[-1]):
            # As in `--served-model-name a $EXTRA_ARGS`, which need not cost the name.
            flags[:0] = [
                replace(flag, values=flag.values[:-1], words=flag.words[:-1]),
                stray(flag.values[-1]),
            ]
        elif arity == "1" and len(flag.words) == 2 and flag.value in line.grammar:
            # llama-server would take the next flag as the missing value.
            rest = [flag.value, *(word for later in flags for word in later.words)]
            flags = list(line.grammar.split(rest))
            yield replace(flag, values=(), words=flag.words[:1])
        elif flag.known and not line.grammar.is_argparse and "=" in flag.words[0]:
            notes.append(info(f"{line.backend.title} refuses {flag.name}=VALUE; it was read as two words."))
            yield replace(flag, words=(flag.name, flag.value))
        else:
            yield flag


def _respelt(passed: Passed, line: CommandLine, notes: list[Note]) -> Iterator[PassedFlag]:
    for flag in passed:
        words = line.respelt(flag, passed)
        if words and words[0] != flag.name:
            notes.append(info(f"{flag.name} was read as {words[0]}, which means the same."))
        yield from (flag,) if words is None else line.grammar.split(words)


def _unabbreviated(line: CommandLine, word: str) -> str:
    """An abbreviation need only be unique in the release that it was written for."""
    written, equals, value = word.partition("=")
    if not re.fullmatch(r"--[\w-]{2,80}", written) or line.grammar.full_name(written):
        return word
    catalogue = line.backend.catalogue
    if not any(name.startswith(written.replace("_", "-")) for name in line.grammar.by_name):
        return word
    names = (catalogue.grammar(release).full_name(written) for release in reversed(catalogue.releases))
    name = next(filter(None, names), written)
    # A whole name may be a flag from before those releases: vLLM's --device is not --device-ids.
    if name.startswith(f"{written}-") and not any(row.name == name for row in line.backend.table):
        return word
    return name + equals + value


def _with_named_model(flags: list[PassedFlag], line: CommandLine) -> list[PassedFlag]:
    """A positional model as the flag that means the same."""
    loose = [at for at, flag in enumerate(flags) if not flag.name]
    if not (line.has_positional_model and loose):
        return flags
    at = loose[0]
    is_named = any(flag.is_called(*line.model_flags) for flag in flags)
    if (is_named and (at or is_unresolved(flags[at].value))) or not shown(flags[at].value).strip("\\"):
        return flags
    name = line.model_flags[0]
    named = PassedFlag(name, flags[at].values, (name, flags[at].value), line.grammar.by_name.get(name))
    return [*flags[:at], *flags[at + 1 :], named]
