"""The containers of Kubernetes workloads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvserve.importing import docker
from kvserve.importing.documents import items, mapping, mappings, text_of, texts
from kvserve.importing.records import Container, Note, Place, Reading, Server, info, warning
from kvserve.importing.scripts import container_servers
from kvserve.importing.variables import NAME, shown, unresolved

_GROUP_SIZE = "LWS_GROUP_SIZE"
_READ = ("name", "image", "command", "args", "env", "envFrom", "ports", "volumeMounts", "workingDir")
_CONTAINER_KEY = re.compile(
    "|".join(_READ)
    + r"|resources|\w+Probe|\w+Policy|securityContext|lifecycle|volumes|stdin\w*|tty|termination\w+"
)
# These run their containers as written. Another kind's operator may add to them, or replace them.
_WORKLOADS = (
    *("Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job"),
    *("CronJob", "JobSet", "LeaderWorkerSet", "Rollout", "DeploymentConfig", "Service"),
)


@dataclass
class Workload:
    """The container that a chart or an operator would make."""

    kind: str
    name: str
    container: dict[str, Any]
    volumes: list[dict[str, Any]]
    replicas: str
    notes: list[Note] = field(default_factory=list)

    def servers(self, reading: Reading) -> list[Server]:
        manifest = {"kind": self.kind, "metadata": {"name": self.name}, "spec": {"replicas": self.replicas}}
        launch = _launch(manifest, {"volumes": self.volumes}, self.container, {}, reading)
        return container_servers(replace(launch, place=launch.place.noting(*self.notes)), reading)


def secret_variable(name: str) -> dict[str, Any]:
    return {"name": name, "valueFrom": {"secretKeyRef": {"key": name}}}


def objects_in(documents: Sequence[Any]) -> list[dict[str, Any]]:
    return [each for document in documents for each in mappings(mapping(document).get("items") or document)]


def is_workload(manifest: Mapping[str, Any]) -> bool:
    """A piece of a manifest has no kind. KServe runs a predictor's own containers as they are."""
    is_custom_predictor = "containers" in mapping(manifest, "spec", "predictor")
    return "kind" not in manifest or manifest["kind"] in _WORKLOADS or is_custom_predictor


def kubernetes_servers(objects: Sequence[dict[str, Any]], reading: Reading) -> Iterator[Server]:
    config_maps = {
        name_of(each): mapping(each, "data") for each in objects if each.get("kind") == "ConfigMap"
    }
    for each in filter(is_workload, objects):
        is_container = "image" in each and all(map(_CONTAINER_KEY.fullmatch, each))
        for pod in [{"containers": [each]}] if is_container else _pods(each):
            for container in mappings(pod.get("containers")):
                yield from container_servers(_launch(each, pod, container, config_maps, reading), reading)


def name_of(manifest: Mapping[str, Any]) -> str:
    return text_of(mapping(manifest, "metadata").get("name"))


def _pods(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict) and "containers" in data:
        yield data
    elif isinstance(data, dict) and "leaderTemplate" in data:
        yield from _pods(data["leaderTemplate"])  # the workers are other ranks of the same server
    elif isinstance(data, dict | list):
        for child in data.values() if isinstance(data, dict) else data:
            yield from _pods(child)


def _launch(
    manifest: dict[str, Any],
    pod: dict[str, Any],
    container: dict[str, Any],
    config_maps: Mapping[str, dict[str, Any]],
    reading: Reading,
) -> docker.Launch:
    env, notes = _environment(container, config_maps, reading)
    if size := text_of(mapping(manifest, "spec", "leaderWorkerTemplate").get("size")):
        env[_GROUP_SIZE] = size
    command, arguments = (
        [_expand(word, env, reading) for word in texts(container.get(key))] for key in ("command", "args")
    )
    if (replicas := text_of(mapping(manifest, "spec").get("replicas"))) not in ("", "1"):
        notes.append(info(f"A profile is one server; render it with --format k8s --replicas {replicas}."))
    notes += docker.left_behind(key for key in container if key not in _READ)
    mounts, files = _volumes(pod, container, config_maps)
    name = name_of(manifest) or text_of(container.get("name"))
    place = Place(
        f"{text_of(manifest.get('kind')) or 'container'} {name}",
        name,
        env,
        text_of(container.get("workingDir")),
        Container(text_of(container.get("image")), mounts=mounts),
        files,
        tuple(notes),
        supplied=(f"${_GROUP_SIZE}",),
    )
    return docker.Launch(place, command or None, arguments)


def _environment(
    container: dict[str, Any], config_maps: Mapping[str, dict[str, Any]], reading: Reading
) -> tuple[dict[str, str], list[Note]]:
    env: dict[str, str] = {}
    notes = []
    for source in mappings(container.get("envFrom")):
        name = text_of((mapping(source, "configMapRef") or mapping(source, "secretRef")).get("name"))
        if "configMapRef" in source and name in config_maps:
            prefix = text_of(source.get("prefix"))
            env |= {prefix + key: text_of(value) for key, value in config_maps[name].items()}
            reading.spend(len(env))
        else:
            notes.append(warning(f"The variables that come from {shown(name)} are not imported."))
    for entry in mappings(container.get("env")):
        name, origin = text_of(entry.get("name")), mapping(entry, "valueFrom")
        stored, secret = mapping(origin, "configMapKeyRef"), mapping(origin, "secretKeyRef")
        value = config_maps.get(text_of(stored.get("name")), {}).get(text_of(stored.get("key")))
        if not origin:
            env[name] = _expand(text_of(entry.get("value")), env, reading)
        elif isinstance(value, str):
            env[name] = value
        else:
            key = text_of(secret.get("key"))
            env[name] = unresolved(f"${key if re.fullmatch('[A-Z_][A-Z0-9_]*', key) else name}")
    return env, notes


def _expand(text: str, env: Mapping[str, str], reading: Reading) -> str:
    def value(reference: re.Match[str]) -> str:
        name = reference[1]
        if name is None:
            return "$"
        # Kubernetes leaves an unknown one alone; in lower case it is a shell's command.
        found = env.get(name, unresolved(f"${name}") if name.isupper() else reference[0])
        reading.spend(len(found))
        return found

    return re.sub(rf"\$\$|\$\(({NAME})\)", value, text)


def _volumes(
    pod: dict[str, Any], container: dict[str, Any], config_maps: Mapping[str, dict[str, Any]]
) -> tuple[dict[str, str], dict[str, str]]:
    volumes = {text_of(volume.get("name")): volume for volume in mappings(pod.get("volumes"))}
    mounts, files = {}, {}
    for mount in mappings(items(container.get("volumeMounts"))):
        volume = volumes.get(text_of(mount.get("name")), {})
        target, part = text_of(mount.get("mountPath")).rstrip("/"), text_of(mount.get("subPath"))
        if source := text_of(mapping(volume, "hostPath").get("path")):
            mounts[target] = f"{source}/{part}" if part else source
        for key, content in config_maps.get(text_of(mapping(volume, "configMap").get("name")), {}).items():
            if part in ("", key):
                files[target if part else f"{target}/{key}"] = text_of(content)
    return mounts, files
