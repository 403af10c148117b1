"""A container on one Docker host: as a `docker run` command, and as a Compose file."""

import ipaddress
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from kvserve.backends.contract.cluster import Node
from kvserve.backends.contract.container import images_of
from kvserve.core.findings import Finding
from kvserve.core.network import local_url
from kvserve.export import findings
from kvserve.export.container import EVERY_ADDRESS, Container, Probe, container_for, review_container
from kvserve.export.manifest import manifest, without_empty
from kvserve.export.mounts import with_mounts
from kvserve.export.secrets import HUB_TOKEN
from kvserve.export.shell import continued, flag_lines, secret_assignments
from kvserve.export.target import Target, node_count
from kvserve.hardware.vendor import DockerRequest


@dataclass(frozen=True)
class _Service:
    container: Container
    gpus: DockerRequest
    published: str | None
    """None: the host's own network, which the nodes of one server need to reach each other."""
    restart: str
    volume: str
    health_command: tuple[str, ...]


def review_docker(target: Target) -> Iterator[Finding]:
    plan, options = target.plan, target.plan.decision.options
    yield from review_container(plan)
    if node_count(plan) == 1 and _address(options.server.host) is None:
        yield findings.HOST_NOT_AN_ADDRESS.found(
            f"Docker cannot publish a port on the name {options.server.host}.",
            field="server.host",
            fix="Write that host's address.",
            set={"server.host": "127.0.0.1"},
        )
    if (mounts := with_mounts(plan)[1]) and not plan.facts.conversion:
        yield findings.LOCAL_FILES.found(f"The Docker host must have {mounts[0].source}.")


def docker_command(target: Target, node: Node | None = None) -> str:
    service = _service(target, node)
    container, probe = service.container, service.container.probe
    options = [["--name", container.name], ["--restart", service.restart], ["--init"]]
    options += [
        *map(list, service.gpus.options),
        ["--shm-size", f"{container.shared_memory_gib}g"],
        ["--publish", service.published] if service.published else ["--network", "host"],
        ["--volume", f"{service.volume}:{container.cache_folder}"],
        *(
            [
                "--mount",
                f"type=bind,{_field('source', mount.source)},{_field('target', mount.target)},readonly",
            ]
            for mount in container.mounts
        ),
        *(["--env", name] for name in dict.fromkeys([HUB_TOKEN, *container.secrets])),
        *(["--env", f"{name}={value}"] for name, value in container.env.items()),
        ["--stop-timeout", str(container.stop_seconds)],
    ]
    if probe:
        options += [
            ["--health-cmd", shlex.join(service.health_command)],
            ["--health-start-period", f"{probe.startup}s", "--health-interval", f"{probe.interval}s"],
            ["--health-timeout", f"{probe.timeout}s", "--health-retries", str(probe.failures)],
        ]
    options.append(["--entrypoint", container.command[0]])
    lines = ["docker run --detach", *map(shlex.join, options)]
    lines += flag_lines([container.image, *container.command[1:], *container.args])
    return secret_assignments(container.secrets) + continued(lines)


def compose_file(target: Target, node: Node | None = None) -> str:
    service = _service(target, node)
    container, probe = service.container, service.container.probe
    environment: dict[str, str | None] = {HUB_TOKEN: None}
    environment |= {name: _literal(value) for name, value in container.env.items()}
    environment |= {name: f"${{{source}:?is not set}}" for name, source in container.secrets.items()}
    binds = [
        {
            "type": "bind",
            "source": _literal(mount.source),
            "target": _literal(mount.target),
            "read_only": True,
            "bind": {"create_host_path": False},
        }
        for mount in container.mounts
    ]
    definition = without_empty(
        image=container.image,
        entrypoint=[_literal(word) for word in container.command],
        command=[_literal(word) for word in container.args],
        environment=environment,
        ports=service.published and [service.published],
        network_mode=None if service.published else "host",
        volumes=[f"{service.volume}:{container.cache_folder}", *binds],
        shm_size=f"{container.shared_memory_gib}gb",
        **service.gpus.compose,
        healthcheck=probe
        and {
            "test": ["CMD", *map(_literal, service.health_command)],
            "start_period": f"{probe.startup}s",
            "interval": f"{probe.interval}s",
            "timeout": f"{probe.timeout}s",
            "retries": probe.failures,
        },
        init=True,
        restart=service.restart,
        stop_grace_period=f"{container.stop_seconds}s",
    )
    volumes = {service.volume: {"name": service.volume}}
    return manifest([{"services": {container.name: definition}, "volumes": volumes}])


def _service(target: Target, node: Node | None) -> _Service:
    options = target.plan.decision.options
    host, port, on_host_network = options.server.host, options.server.port_number, node_count(target.plan) > 1
    outside = "" if options.server.port == "auto" else port  # left empty, Docker picks a free one
    inside = host if on_host_network else EVERY_ADDRESS
    container = container_for(target, inside, node)
    access = container.gpu_access
    gpus = access.docker_request(container.gpu_count, container.gpu_ids) if access else DockerRequest((), {})
    has_python = images_of(target.plan.backend).has_python
    return _Service(
        container=replace(container, env={**gpus.env, **container.env}),
        gpus=gpus,
        published=None if on_host_network else f"{_address(host) or host}:{outside}:{port}",
        # Not on-failure: an engine whose worker died may exit with 0.
        restart="no" if options.restart.policy == "never" else "unless-stopped",
        volume=f"kvserve-{PurePosixPath(container.cache_folder).name.lstrip('.')}",
        health_command=_health_command(container.probe, local_url(inside, port), has_python=has_python),
    )


def _health_command(probe: Probe | None, url: str, *, has_python: bool) -> tuple[str, ...]:
    """Neither form goes through a proxy, which Docker may have put into the environment."""
    if probe is None:
        return ()
    if not has_python:
        secure = ("--insecure", url.replace("http", "https", 1) + probe.path)
        return ("curl", "-fsS", "--noproxy", "*", *(secure if probe.is_tls else (url + probe.path,)))
    address = json.dumps(urlsplit(url).netloc)
    connect = f"h.HTTPConnection({address})"
    if probe.is_tls:
        connect = f"h.HTTPSConnection({address}, context=h.ssl._create_unverified_context())"
    ask = f'c.request("GET", {json.dumps(probe.path)}); raise SystemExit(c.getresponse().status != 200)'
    return ("python3", "-c", f"import http.client as h; c = {connect}; {ask}")


def _address(host: str) -> str | None:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:
        return None
    return f"[{address}]" if address.version == 6 else str(address)


def _field(key: str, value: str) -> str:
    """--mount is one row of CSV."""
    text = f"{key}={value}"
    return '"' + text.replace('"', '""') + '"' if set(value) & set(',"\r\n') else text


def _literal(text: str) -> str:
    return text.replace("$", "$$")
