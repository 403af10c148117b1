"""One engine's container, as Docker, Compose and Kubernetes all need to know it."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from zlib import crc32

from kvserve.backends.contract.cluster import Node, cluster_of
from kvserve.backends.contract.container import images_of
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.memory import Place
from kvserve.core.units import GIB, ceil_div
from kvserve.export.mounts import Mount, review_paths, with_mounts
from kvserve.export.secrets import by_reference, review_secrets, words_by_reference
from kvserve.export.shell import VARIABLE, write_private_file
from kvserve.export.target import Target
from kvserve.hardware.nvidia import ORDER
from kvserve.hardware.vendor import Containers
from kvserve.hardware.vendors import CHOOSERS, vendor_of
from kvserve.hardware.visibility import gpu_named, listed_gpus
from kvserve.planning.nodes import node_words
from kvserve.planning.plan import Plan
from kvserve.planning.workers import gpus_spanned

EVERY_ADDRESS = "0.0.0.0"

_PRIVATE_FOLDER = "/dev/shm"  # memory, so a key never reaches a disk
# A pod's labels add two indices and a hash to the name, and must stay within 63 characters.
_LONGEST_NAME = 40
_SLOW_DOWNLOAD = 10 * 10**6  # bytes a second
_UNKNOWN_WEIGHTS = 100 * GIB


@dataclass(frozen=True)
class Probe:
    """All times are whole seconds."""

    path: str
    is_tls: bool
    interval: int
    timeout: int
    failures: int
    startup: int
    """The time to get ready, with the download."""
    metrics_path: str | None


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    command: tuple[str, ...]
    """The entry point."""
    args: tuple[str, ...]
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    """The container's variable -> the user's variable whose value it gets."""
    port: int
    gpu_access: Containers | None
    """None on the CPU."""
    gpu_count: int
    gpu_ids: tuple[str, ...]
    """The host's names for them, where the profile or a variable chooses among its GPUs."""
    shared_memory_gib: int
    host_bytes: int
    """What the plan keeps in host RAM, at most."""
    cache_folder: str
    download_bytes: int
    mounts: tuple[Mount, ...]
    probe: Probe | None
    stop_seconds: int


def container_for(target: Target, host: str = EVERY_ADDRESS, node: Node | None = None) -> Container:
    """`host` is the address to listen on inside. A node's words come last in `args`."""
    plan, mounts = with_mounts(_listening_on(target.plan, host))
    request, options, images = plan.decision.request, plan.decision.options, images_of(plan.backend)
    launch = by_reference(plan.launch)
    command, args = _entry(launch, images.variables, len(request.engine.command))
    words, variables = words_by_reference((*command, *args))
    if variables:
        command, args = words[:-1], words[-1:]
    # The container is given only its own GPUs, and numbers them from 0.
    pinned = {*CHOOSERS, ORDER} - set(options.env)
    weights = request.model.weights.total_bytes if request.model.weights else _UNKNOWN_WEIGHTS
    download = 0 if request.source.is_local else weights
    count = _gpu_count(request)
    return Container(
        name=label(plan.profile.name),
        image=target.image,
        command=command,
        args=(*args, *(node_words(plan.decision, plan.backend, node) if node else ())),
        env={name: value for name, value in launch.env.items() if name not in pinned},
        secrets={name: name for text in launch.files.values() for name in VARIABLE.findall(text)}
        | dict(launch.env_from)
        | variables,
        port=options.server.port_number,
        gpu_access=vendor_of(request.gpus[0]).containers if request.gpus else None,
        gpu_count=count,
        gpu_ids=_gpu_ids(request, count),
        shared_memory_gib=ceil_div(images.shared_memory(request), GIB),
        host_bytes=_host_bytes(plan),
        cache_folder=images.cache_folder,
        download_bytes=download,
        mounts=mounts,
        probe=_probe(plan, node, download),
        stop_seconds=math.ceil(options.health.stop_timeout),
    )


def review_container(plan: Plan) -> Iterator[Finding]:
    yield from review_secrets(plan)
    yield from review_paths(plan)


def label(name: str) -> str:
    """A name that Docker, Compose and every kind of Kubernetes object accept."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    text = re.sub(r"[^a-z0-9]+", "-", plain).strip("-")
    if not re.match(r"[a-z].", text):
        text = f"kvserve-{text}".rstrip("-")
    if len(text) > _LONGEST_NAME or not name.isascii():
        # What was cut may be all that tells two servers apart.
        digest = crc32(name.encode(errors="replace"))
        text = f"{text[: _LONGEST_NAME - 9].rstrip('-')}-{digest:08x}"
    return text


def _listening_on(plan: Plan, host: str) -> Plan:
    request = plan.decision.request
    carriers = [row.name for row in plan.backend.table if row.key == "server.host"]
    args = request.passed.words_without(*request.passed.called(*carriers))
    server = replace(request.options.server, host=host)
    options = replace(request.options, server=server, args=tuple(args))
    request = replace(request, options=options, passed=plan.backend.grammar(request.engine).split(args))
    return replace(plan, decision=plan.decision.with_request(request))


def _entry(launch: Launch, preset: frozenset[str], length: int) -> tuple[tuple[str, ...], Sequence[str]]:
    """The entry point and its arguments. The first `length` words of the launch start the engine."""
    paths = {name: f"{_PRIVATE_FOLDER}/{name}" for name in launch.files}
    command = launch.argv[:length]
    if unset := sorted(preset.intersection(launch.unset_env)):
        command = ("env", *(word for name in unset for word in ("-u", name)), *command)
    if launch.files:
        writes = [write_private_file(paths[name], text) for name, text in launch.files.items()]
        command = ("sh", "-c", " && ".join([*writes, 'exec "$@"']), "sh", *command)
    return command, [paths.get(word, word) for word in launch.argv[length:]]


def _host_bytes(plan: Plan) -> int:
    """An offload of `auto` is no part of the plan's memory, but the engine will fill it all the same."""
    parts = (part.size for part in plan.memory.parts if part.size and part.place is Place.HOST)
    is_automatic = plan.decision.options.kv_cache.offload == "auto"
    return sum(size.high for size in parts) + (plan.settings.offload_bytes or 0) * is_automatic


def _gpu_count(request: Request) -> int:
    if not request.gpus or not request.passed.last(*request.workers.flags):
        return len(request.gpus)
    return gpus_spanned(request.options, replace(request.workers, may_be_elsewhere=False))


def _gpu_ids(request: Request, count: int) -> tuple[str, ...]:
    options, machine = request.options, request.machine
    listed = listed_gpus(options, machine)
    if (options.gpus is None and machine.choice is None) or len(listed) < count:
        return ()
    by_uuid = {gpu_named(entry, machine) for entry in options.gpus or () if isinstance(entry, str)}
    # To Docker, a number is always a whole card.
    return tuple(gpu.handle if gpu.mig or gpu in by_uuid else gpu.selector for gpu in listed[:count])


def _probe(plan: Plan, node: Node | None, download_bytes: int) -> Probe | None:
    request, health, images = plan.decision.request, plan.decision.options.health, images_of(plan.backend)
    is_worker = not node.is_head if node else bool(request.passed.number("--node-rank"))
    path = cluster_of(plan.backend).worker_probe if is_worker else images.probe_path(request)
    if path is None:
        return None
    return Probe(
        path=path,
        is_tls=not is_worker and any(re.match(r"--ssl[-_]cert-?file", flag.name) for flag in request.passed),
        interval=math.ceil(health.interval),
        timeout=max(math.ceil(health.timeout), images.probe_seconds),
        failures=health.failures,
        startup=math.ceil(health.startup_timeout) + ceil_div(download_bytes, _SLOW_DOWNLOAD),
        metrics_path=None if is_worker else images.metrics_path(request),
    )
