"""What a llama-server build can do, read from its `--help`. Its version number is not reliable."""

import re

from kvserve.backends.arguments import KnownFlag

_OPTION = re.compile(r"(?m)^((?:-[\w.-]+, *)*--?[A-Za-z][\w.-]*)(?: (\S+(?: \S+)*))?")


def flags_in(help_text: str) -> tuple[KnownFlag, ...]:
    flags = []
    for option in _OPTION.finditer(help_text):
        names = tuple(name.strip() for name in option[1].split(","))
        hint = option[2] or ""
        arity = "2" if re.fullmatch(r"[A-Z]+ [A-Z]+", hint) else "1" if hint else "0"
        flags.append(KnownFlag(names, arity))
    return tuple(flags)


def cache_types_in(help_text: str) -> tuple[str, ...]:
    listed = re.search(r"--cache-type-k TYPE.*?allowed values:(.*?)\(default", help_text, re.DOTALL)
    return tuple(re.findall(r"\w+", listed[1])) if listed else ()
