"""The options of `docker run` and its likes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvserve.importing.paths import on_host
from kvserve.importing.records import Container, Note, Place, PublishedPort, Reading, info, warning
from kvserve.importing.variables import env_file_values, is_unresolved, passed_variable, shown

RUNTIMES = ("docker", "podman", "nerdctl", "nvidia-docker")

# Every other option takes a value.
_SWITCHES = re.compile(
    r"-[ditqP]+|--(detach|interactive|tty|rm|init|privileged|read-only|publish-all|no-healthcheck|quiet"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|replace|rmi|env-host|no-hosts|use-api-socket)"
)
_LONG_NAMES = {"-e": "--env", "-p": "--publish", "-v": "--volume", "-w": "--workdir", "--net": "--network"}
_READ = (
    "--env",
    "--env-file",
    "--publish",
    "--volume",
    "--mount",
    "--workdir",
    "--network",
    "--name",
    "--gpus",
)


@dataclass
class Launch:
    """A container as its runtime is asked for it."""

    place: Place
    entrypoint: list[str] | None = None
    arguments: list[str] = field(default_factory=list)


def read_run(words: Sequence[str], place: Place, reading: Reading) -> Launch | None:
    """`words` follow `docker run`."""
    options, rest = _split(words)
    if not rest:
        return None

    def given(name: str) -> list[str]:
        return options.get(name, [])

    env, notes = env_files(given("--env-file"), place, reading)
    env |= dict(passed_variable(entry, place.env) for entry in given("--env"))
    notes += [warning(f"{shown(word)} has no value, so its options are unknown.") for word in given("")]
    notes += left_behind(name for name in options if name and name not in (*_READ, "--entrypoint"))
    volumes = bind_mounts([*given("--volume"), *map(_as_volume, given("--mount"))])
    container = Container(
        image=rest[0],
        ports=None if "host" in given("--network") else tuple(published_ports(given("--publish"))),
        mounts={target: on_host(source, place) or source for target, source in volumes},
        gpus=_devices(given("--gpus"), given("--device")),
        inherits=True,
    )
    name = next(iter(given("--name")), place.name)
    inside = replace(
        place, name=name, env=env, folder=next(iter(given("--workdir")), ""), container=container
    )
    entrypoint = [word for word in given("--entrypoint")[-1:] if word] if "--entrypoint" in options else None
    return Launch(inside.noting(*notes), entrypoint, list(rest[1:]))


def _split(words: Sequence[str]) -> tuple[dict[str, list[str]], Sequence[str]]:
    options: dict[str, list[str]] = {}
    at = 0
    while at < len(words):
        word, following = words[at], words[at + 1] if at + 1 < len(words) else ""
        name, equals, value = word.partition("=")
        if is_unresolved(word) and following and _precedes_image(words[at + 1 : at + 200]):
            name, value = "", word
        elif not word.startswith("-"):
            break
        elif _SWITCHES.fullmatch(name) or word == "--":
            at += 1
            continue
        elif short := re.fullmatch(r"-[dit]*([A-Za-z])=?(.*)", word, re.DOTALL):
            name, value, at = f"-{short[1]}", short[2] or following, at + (not short[2])
        elif not equals:
            value, at = following, at + 1
        options.setdefault(_LONG_NAMES.get(name, name), []).append(value)
        at += 1
    return options, words[at:]


def _precedes_image(words: Sequence[str]) -> bool:
    return words[0] in (*_LONG_NAMES, *_READ) or bool(
        _SWITCHES.fullmatch(words[0]) or re.match(r"[\w.-]+/.*:", words[0])
    )


def left_behind(settings: Iterable[str]) -> list[Note]:
    names = ", ".join(map(shown, settings))
    return [info(f"A profile has no place for these settings of the container: {names}.")] if names else []


def file_text(path: str, place: Place, reading: Reading) -> str | None:
    """A file that a command names, if the text gives it or it is here."""
    outside = on_host(path, place)
    return place.files.get(path) or (reading.neighbour(outside) if outside else None)


def env_files(paths: Iterable[str], place: Place, reading: Reading) -> tuple[dict[str, str], list[Note]]:
    env: dict[str, str] = {}
    notes = []
    for path in paths:
        text = file_text(path, place, reading)
        if text is None:
            notes.append(warning(f"{shown(path)} is not here, so the variables in it are not imported."))
        else:
            env |= env_file_values(text)
    return env, notes


def published_ports(entries: Iterable[str]) -> Iterator[PublishedPort]:
    for entry in entries:
        match = re.fullmatch(r"(?:(?:\[?(.*?)\]?:)?([^:]*):)?([^:/]+)(/tcp)?", entry[:200].strip())
        if match:
            yield PublishedPort(match[1] or None, match[2] or match[3], match[3])


def bind_mounts(entries: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A named volume has no path on the host."""
    for entry in entries:
        match = re.fullmatch(r"((?:[A-Za-z]:[\\/])?[^:]*):(/[^:]*)(:.*)?", entry)
        if match and re.search(r"[/\\\0]|^[.~]", match[1]):
            yield match[2].rstrip("/"), match[1]


def _as_volume(mount: str) -> str:
    fields = dict(_csv_field(part).partition("=")[::2] for part in re.findall(r'(?:"[^"]*"|[^,"])+', mount))
    target = fields.get("target") or fields.get("dst") or fields.get("destination")
    return f"{fields.get('source') or fields.get('src') or ''}:{target}"


def _csv_field(text: str) -> str:
    return text[1:-1].replace('""', '"') if text.startswith('"') else text


def _devices(gpus: list[str], devices: list[str]) -> str | None:
    named = [match[1] for text in gpus if (match := re.search(r"device=([\w,-]+?)(,\w+=|[^\w,-]|$)", text))]
    named += [match[1] for text in devices if (match := re.fullmatch(r"nvidia\.com/gpu=(?!all)(.+)", text))]
    return ",".join(named) or None
