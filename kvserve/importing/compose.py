"""The services of a compose file."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvserve.core.errors import UsageError
from kvserve.importing import docker
from kvserve.importing.documents import items, map_text, mapping, mappings, text_of, texts
from kvserve.importing.lexer import split_words
from kvserve.importing.records import MAX_NESTING, Container, Note, Place, Reading, Server, warning
from kvserve.importing.scripts import container_servers
from kvserve.importing.variables import NAME, Variables, env_file_values, passed_variable, unresolved

_READ = (
    *("image", "command", "entrypoint", "environment", "env_file", "ports", "volumes", "deploy", "gpus"),
    *("working_dir", "container_name", "network_mode", "extends", "configs"),
)


def compose_servers(
    document: Mapping[str, Any], services: Mapping[str, Any], reading: Reading
) -> Iterator[Server]:
    variables = Variables(reading)
    for line in (reading.neighbour(".env") or "").splitlines():
        is_literal = line.partition("=")[2].startswith("'")
        variables.values |= {
            name: value if is_literal else variables.expand(value)
            for name, value in env_file_values(line).items()
        }
    configs = map_text(mapping(document, "configs"), variables.expand)
    for name in services:
        yield from container_servers(_launch(name, _with_base(services, name), configs, variables), reading)


def _with_base(services: Mapping[str, Any], name: str) -> dict[str, Any]:
    service = dict(mapping(services, name))
    for _ in range(MAX_NESTING):
        parent = service.get("extends")
        base = text_of(parent) or ("file" not in mapping(parent) and text_of(mapping(parent).get("service")))
        if not base or base not in services:
            return service
        del service["extends"]
        inherited = mapping(services, base)
        environment = [*_entries(inherited.get("environment")), *_entries(service.get("environment"))]
        service = inherited | service | {"environment": environment}
    raise UsageError(f"the service {name} extends itself; remove one link")


def _launch(
    name: str, written: dict[str, Any], configs: dict[str, Any], variables: Variables
) -> docker.Launch:
    place, service = Place(f"service {name}", name), map_text(written, variables.expand)
    paths = [
        text_of(entry) or text_of(mapping(entry).get("path")) for entry in items(service.get("env_file"))
    ]
    env, notes = docker.env_files(paths, place, variables.reading)
    env |= dict(passed_variable(entry, variables.values) for entry in _entries(service.get("environment")))
    if "extends" in service:
        notes.append(warning("What the service extends is in another file, which is not imported."))
    notes += _overrides(name, variables.reading)
    notes += docker.left_behind(key for key in service if key not in _READ)
    ports = [text_of(entry) or _short_port(mapping(entry)) for entry in items(service.get("ports"))]
    volumes = [text_of(entry) or _short_volume(mapping(entry)) for entry in items(service.get("volumes"))]
    devices = mapping(service, "deploy", "resources", "reservations").get("devices") or service.get("gpus")
    container = Container(
        image=text_of(service.get("image")) or unresolved("the built image"),
        ports=None if service.get("network_mode") == "host" else tuple(docker.published_ports(ports)),
        mounts={target: _beside(source, variables.reading) for target, source in docker.bind_mounts(volumes)},
        gpus=",".join(each for device in mappings(devices) for each in texts(device.get("device_ids")))
        or None,
        filled_in=_filled_in(written),
        inherits=True,
    )
    files = {
        text_of(entry.get("target")): content
        for entry in mappings(service.get("configs"))
        if (content := text_of(mapping(configs, text_of(entry.get("source"))).get("content")))
    }
    place = Place(place.label, name, env, text_of(service.get("working_dir")), container, files, tuple(notes))
    entrypoint = _words(service["entrypoint"]) if "entrypoint" in service else None
    return docker.Launch(place, entrypoint, _words(service.get("command")))


def _filled_in(service: dict[str, Any]) -> dict[int, list[str]]:
    words = [text_of(word) for key in ("entrypoint", "command") for word in items(service.get(key))]
    lines = max(words, key=len, default="").replace("$$", "").split("\n")
    return {number: re.findall(rf"\$\{{?({NAME})", line) for number, line in enumerate(lines, start=1)}


def _overrides(name: str, reading: Reading) -> Iterator[Note]:
    """Compose merges an override file into a file of a standard name."""
    if standard := re.search(r"(?:^|/)((?:docker-)?compose)\.ya?ml$", reading.source):
        for path in (f"{standard[1]}.override.yaml", f"{standard[1]}.override.yml"):
            if f"{name}:" in (reading.neighbour(path) or ""):
                yield warning(f"{path} is not imported. Import what `docker compose config` prints.")


def _beside(source: str, reading: Reading) -> str:
    """A relative volume starts from the compose file's folder."""
    is_elsewhere = source.startswith(".") and reading.folder.parts
    return os.path.normpath(reading.folder.absolute() / source) if is_elsewhere else source


def _words(command: Any) -> list[str]:
    return split_words(command) if isinstance(command, str) else texts(command)


def _entries(environment: Any) -> list[str]:
    if isinstance(environment, dict):
        return [name if value is None else f"{name}={text_of(value)}" for name, value in environment.items()]
    return texts(environment)


def _short_port(port: dict[str, Any]) -> str:
    return ":".join(text_of(port.get(key)) for key in ("host_ip", "published", "target"))


def _short_volume(volume: dict[str, Any]) -> str:
    return f"{text_of(volume.get('source'))}:{text_of(volume.get('target'))}"
