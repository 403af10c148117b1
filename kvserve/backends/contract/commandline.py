"""How an engine's command line is told and read, beyond its flag table: `<engine>/commandline.py`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar

from kvserve.backends import get_backend, load_part
from kvserve.backends.contract.arguments import Grammar, KnownFlag, Passed, PassedFlag
from kvserve.backends.contract.backend import Backend
from kvserve.core.releases import Release

_TRUTH = {
    **dict.fromkeys(("true", "on", "yes", "enabled", "1"), True),
    **dict.fromkeys(("false", "off", "no", "disabled", "0"), False),
}


@dataclass(frozen=True)
class Default:
    """What the engine does unasked, where a profile's default differs."""

    key: str
    value: object
    reason: str


@dataclass
class FromVariables:
    """The flags that an engine's variables stand for."""

    weak: list[str] = field(default_factory=list)
    strong: list[str] = field(default_factory=list)
    """These beat the command line."""
    names: set[str] = field(default_factory=set)


class CommandLine:
    program: ClassVar[str]
    """A pattern for the program's file name."""
    subcommand: ClassVar[str | None] = None
    tool_command: ClassVar[str | None] = None
    """A pattern for another program and its subcommand, which start the same server."""
    module: ClassVar[str | None] = None
    """A pattern for what follows a Python's -m."""
    image: ClassVar[str]
    """A pattern for the last part of an image's name, where the image starts the server."""
    image_env: ClassVar[Mapping[str, str]] = {}
    model_flags: ClassVar[tuple[str, ...]]
    has_positional_model: ClassVar[bool] = False
    serves_under_path: ClassVar[bool] = False
    """Unless it is named, a local model goes by its whole path."""
    key_flag: ClassVar[str] = "--api-key"
    key_variable: ClassVar[str]
    """Where the engine reads its API key; failing that, the name to suggest."""
    config_flag: ClassVar[str]
    config_is_ini: ClassVar[bool] = False
    config_replaces_flags: ClassVar[bool] = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @cached_property
    def grammar(self) -> Grammar:
        """Every release's flags. One that has been both a switch and a flag with a value may be either."""
        catalogue = self.backend.catalogue
        switches = {name for flag in catalogue.presence if flag.arity == "0" for name in flag.names}
        every = catalogue.any_release()
        flags = (
            KnownFlag(flag.names, "?") if flag.arity == "1" and switches & set(flag.names) else flag
            for flag in every.flags
        )
        return Grammar(tuple(flags), every.is_argparse, is_exact=False)

    def model(self, passed: Passed) -> str | None:
        """What `model_flags` name, as a profile would."""
        return passed.value(*self.model_flags)

    def respelt(self, flag: PassedFlag, passed: Passed) -> list[str] | None:
        """Words that mean the same, where the catalogue or the table would not know this spelling."""
        return None

    def from_variables(self, env: Mapping[str, str]) -> FromVariables:
        return FromVariables()

    def servers_in(self, config: Mapping[str, Any]) -> list[tuple[str | None, Mapping[str, Any]]]:
        """Each server of a config file: its name, and its settings by flag name."""
        return [(None, config)]

    def defaults(self, passed: Passed, release: Release | None) -> Iterable[Default]:
        """They count only for keys that the command leaves alone."""
        return ()

    def departures(self, passed: Passed) -> Iterable[str]:
        """Defaults of the engine that kvserve changes on purpose, where a client could tell."""
        return ()

    def nearest(self, settings: Mapping[str, object]) -> Iterable[Default]:
        """Corrections, where what was read would mean something else in a profile."""
        return ()

    def fault_in(self, flag: PassedFlag) -> str | None:
        """What is wrong with a value that the table refuses, where there is more to say than it does."""
        return None

    def flag_for(self, key: str) -> str:
        """The flag that a key of a config file stands for."""
        spelt = next((name for name in (f"--{key}", f"-{key}") if name in self.grammar), None)
        return spelt or self.grammar.full_name(f"--{key}") or f"--{key}"

    def setting_words(self, key: str, value: str) -> list[str]:
        """A config file's or variable's setting, as a flag."""
        name = self.flag_for(key)
        known = self.grammar.by_name.get(name)
        is_switch = known.arity == "0" if known else value.lower() in ("true", "false")
        if is_switch and (is_on := truth(value)) is not None:
            return [name] if is_on else self.opposite(name)
        return [name, value]

    def opposite(self, name: str) -> list[str]:
        """The switch that undoes this one. Without one, off is the default."""
        names = self.grammar.by_name[name].names if name in self.grammar else ()
        candidates = (f"--no-{name[2:]}", name.replace("--no-", "--", 1), f"-no{name}")
        return [other for other in candidates if other != name and other in names][:1]


def truth(word: str) -> bool | None:
    return _TRUTH.get(word.lower())


@cache
def command_line(name: str) -> CommandLine:
    recognised: CommandLine = load_part(name, "commandline", "COMMAND_LINE")(get_backend(name))
    return recognised
