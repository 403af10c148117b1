"""Tell the kinds of YAML document apart. One of an unknown kind is refused, and never searched."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvserve.core.errors import UsageError
from kvserve.importing.compose import compose_servers
from kvserve.importing.configs import config_servers
from kvserve.importing.documents import UnknownKindError, mapping, text_of, texts
from kvserve.importing.kubernetes import is_workload, kubernetes_servers, objects_in
from kvserve.importing.llama_swap import swap_servers
from kvserve.importing.llmkube import is_llmkube, llmkube_servers
from kvserve.importing.production_stack import stack_servers, stack_values
from kvserve.importing.records import Place, Reading, Server
from kvserve.importing.scripts import servers_of
from kvserve.importing.variables import Variables, unresolved

_SERVICE_KEY = re.compile(
    r"image|build|command|entrypoint|environment|ports|expose|volumes|deploy|gpus|runtime|restart|ipc|pid|user"
    r"|networks|healthcheck|ulimits|devices|privileged|labels|logging|profiles|extends|configs|secrets|hostname"
    r"|init|tty|dns|tmpfs|sysctls|platform|links|cpus|cpuset|name|x-.*|env_file|working_dir|depends_on|shm_size"
    r"|(container|network|cap|security|group|extra|stdin|stop|pull|mem|memswap|cpu|read|device|oom|pids)_\w+"
)
_BUILT_IN = re.compile(r"(\w+/|[\w.]+\.k8s\.io/)?v\w+")
RENDER_IT = "render it with `helm template ... | kvserve import`"
_PROFILE_KEYS = ("backend", "backends", "kv_cache", "extends", "context")


def document_servers(data: list[Any], reading: Reading) -> Iterator[Server]:
    manifests = []
    for document in data:
        top = mapping(document)
        entries = [mapping(entry) for entry in top.values()]
        if values := stack_values(top):
            yield from stack_servers(values, reading)
        elif "kind" in top:
            manifests.append(document)
        elif "services" in top:
            yield from compose_servers(top, mapping(top, "services"), reading)
        elif _is_swap_config(top):
            yield from swap_servers(top, reading)
        elif any("cmd" in entry for entry in entries):
            yield from swap_servers({"models": top}, reading)
        elif "argv" in top:
            yield from _rendered(top, reading)
        elif texts(document) == document:
            yield from servers_of(document, Place("command"), reading)
        elif not top or top.keys() & {"items", "spec", "containers", "args", "env"}:
            manifests.append(document)
        elif _is_service(top):
            yield from compose_servers({}, {"server": top}, reading)
        elif any(map(_is_service, entries)) and all(isinstance(entry, dict | None) for entry in top.values()):
            yield from compose_servers({}, top, reading)
        elif "model" in top and top.keys() & _PROFILE_KEYS:
            raise UsageError(f"{reading.source} is already a profile; give it to `kvserve check`")
        else:
            yield from config_servers(top, reading)
    objects = objects_in(manifests)
    yield from kubernetes_servers(objects, reading)
    if resources := list(filter(is_llmkube, objects)):
        yield from llmkube_servers(resources, reading)


def _rendered(launch: dict[str, Any], reading: Reading) -> Iterator[Server]:
    """What `kvserve render --json` prints."""
    env = {name: text_of(value) for name, value in mapping(launch, "env").items()}
    env |= {name: unresolved(f"${source}") for name, source in mapping(launch, "env_from").items()}
    files = {
        name: Variables(reading).expand(text_of(text)) for name, text in mapping(launch, "files").items()
    }
    return servers_of(texts(launch["argv"]), replace(Place("argv"), env=env, files=files), reading)


def refuse_unknown(data: list[Any], reading: Reading) -> None:
    """Unless the documents are of known kinds, and just start no engine."""
    objects = objects_in(data)
    custom = (each for each in objects if not _BUILT_IN.fullmatch(text_of(each.get("apiVersion"))[:100]))
    kinds = dict.fromkeys(text_of(each["kind"]) for each in custom if not is_workload(each))
    if "HelmRelease" in kinds:
        raise UnknownKindError(
            f"{reading.source} holds a HelmRelease of a chart that kvserve does not read; {RENDER_IT}"
        )
    if kinds:
        raise UnknownKindError(
            f"{reading.source} holds no workload with an engine, and kvserve does not know what is started "
            f"by the kind {', '.join(list(kinds)[:5])}; import the running pod, with "
            "`kubectl get pod NAME -o yaml | kvserve import`"
        )
    if not any(each.keys() & {"kind", "services"} or _is_swap_config(each) for each in objects):
        raise UnknownKindError(
            f"{reading.source} is YAML of a kind that kvserve does not read. If it holds a chart's values, "
            f"{RENDER_IT}; otherwise paste the engine's command itself"
        )


def _is_swap_config(top: dict[str, Any]) -> bool:
    return any("cmd" in mapping(model) for model in mapping(top, "models").values())


def _is_service(entry: dict[str, Any]) -> bool:
    """One service of a compose file. A chart's values have an image too, among keys of their own."""
    return bool(entry.keys() & {"image", "command", "entrypoint"}) and all(map(_SERVICE_KEY.fullmatch, entry))
