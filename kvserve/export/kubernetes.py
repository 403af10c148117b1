"""A Deployment, or a LeaderWorkerSet for a server over several machines, and its Service."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kvserve.backends.contract.cluster import Node, cluster_of
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding, Severity
from kvserve.core.network import is_loopback
from kvserve.core.units import GIB, ceil_div
from kvserve.export import findings
from kvserve.export.container import EVERY_ADDRESS, Container, container_for, review_container
from kvserve.export.manifest import manifest, without_empty
from kvserve.export.mounts import with_mounts
from kvserve.export.secrets import HUB_TOKEN
from kvserve.export.target import Target, node_count
from kvserve.planning.general import OPEN_WITHOUT_KEY
from kvserve.planning.nodes import node_words

_Object = dict[str, object]

_NAME_LABEL = "app.kubernetes.io/name"
_ROLE_LABEL = "app.kubernetes.io/component"
_IMAGE_PULL_SECONDS = 1800
_PROCESS_GIB = 2  # an allowance for each worker's own code and heap, which no plan sizes
_CLAIM_NAME = re.compile(r"[a-z\d]([a-z\d-]*[a-z\d])?(\.[a-z\d]([a-z\d-]*[a-z\d])?)*", re.ASCII)


def review_kubernetes(target: Target) -> Iterator[Finding]:
    plan, options = target.plan, target.plan.decision.options
    yield from review_container(plan)
    if is_loopback(options.server.host) and not options.server.api_key_env:
        yield OPEN_WITHOUT_KEY.found(
            "Every pod of the cluster can reach the Service, and it asks for no API key.",
            field="server.api_key_env",
            fix="Name a variable in server.api_key_env; the manifest reads it from a Secret.",
        )
    if mounts := with_mounts(plan)[1]:
        yield findings.LOCAL_FILES.found(
            f"Every node that runs a pod must have {mounts[0].source}.",
            fix="Name a model on the hub, or replace the hostPath volumes by a claim.",
            severity=Severity.WARNING,
        )
    if options.gpus or plan.decision.request.machine.choice:
        message = "Kubernetes picks the GPUs; only their number is kept."
        yield findings.SETTING_DROPPED.found(message, field="gpus", severity=Severity.INFO)
    if options.restart.policy == "never":
        yield findings.SETTING_DROPPED.found(
            "Kubernetes restarts the engine, whatever restart.policy says.",
            field="restart.policy",
            fix="Remove the key.",
            set={"restart.policy": None},
        )


def kubernetes_manifest(target: Target, replicas: int = 1, claim: str | None = None) -> str:
    """`claim` names a PersistentVolumeClaim that all pods share as their model cache."""
    if claim is not None and not (len(claim) <= 253 and _CLAIM_NAME.fullmatch(claim)):
        raise UsageError(f"--cache-claim {claim!r}: a claim's name has lower-case letters, digits, - and .")
    options = target.plan.decision.options
    host = "::" if options.server.host == "::" else EVERY_ADDRESS
    container = _escaped(container_for(target, host))
    name, objects = container.name, []
    if node_count(target.plan) > 1:
        objects.append(_leader_worker_set(target, host, replicas, claim))
        # The LeaderWorkerSet takes the plain name for a headless Service of its own.
        objects.append(_service(f"{name}-api", container, "leader"))
    else:
        # A default claim attaches to one node only, so several pods each keep their own copy.
        if claim is None and replicas == 1 and container.download_bytes:
            claim = f"{name}-cache"
            objects.append(_claim(claim, container))
        objects += [_deployment(container, replicas, claim), _service(name, container, "server")]
    keys = [
        f'--from-literal={key}="${key}"' for key in dict.fromkeys([*container.secrets.values(), HUB_TOKEN])
    ]
    need = "The pods need this Secret:" if container.secrets else "A gated model needs this Secret:"
    return manifest(objects, [need, f"  kubectl create secret generic {name} {' '.join(keys)}"])


def _object(version: str, kind: str, name: str, container: Container, spec: _Object) -> _Object:
    metadata = {"name": name, "labels": {_NAME_LABEL: container.name}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _labels(container: Container, role: str) -> _Object:
    return {_NAME_LABEL: container.name, _ROLE_LABEL: role}


def _claim(name: str, container: Container) -> _Object:
    # Room for a second revision, or a second format, of the weights.
    storage = f"{2 * ceil_div(container.download_bytes, GIB) + 5}Gi"
    spec: _Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage}}}
    return _object("v1", "PersistentVolumeClaim", name, container, spec)


def _service(name: str, container: Container, role: str) -> _Object:
    ports = [{"name": "http", "port": container.port, "targetPort": "http"}]
    return _object("v1", "Service", name, container, {"selector": _labels(container, role), "ports": ports})


def _deployment(container: Container, replicas: int, claim: str | None) -> _Object:
    # A surplus pod would wait for the GPU that the old one holds.
    in_turn = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    spec: _Object = {
        "replicas": replicas,
        "strategy": {"type": "Recreate"} if replicas == 1 else in_turn,
        "progressDeadlineSeconds": _IMAGE_PULL_SECONDS + (container.probe.startup if container.probe else 0),
        "selector": {"matchLabels": _labels(container, "server")},
        "template": _pod(container, "server", claim),
    }
    return _object("apps/v1", "Deployment", container.name, container, spec)


def _leader_worker_set(target: Target, host: str, replicas: int, claim: str | None) -> _Object:
    plan, options = target.plan, target.plan.decision.options
    port = cluster_of(plan.backend).head_port
    port += port == options.server.port_number

    def member(rank: str) -> Container:
        node = Node(rank, "$(LWS_LEADER_ADDRESS)", port)
        words = node_words(plan.decision, plan.backend, node)
        container = _escaped(container_for(target, host, node))
        # Only these words are left for Kubernetes to expand.
        return replace(container, args=(*container.args[: -len(words)], *words))

    leader = member("0")
    group = {
        "size": options.parallel.nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": _pod(leader, "leader", claim),
        "workerTemplate": _pod(member("$(LWS_WORKER_INDEX)"), "worker", claim),
    }
    spec = {"replicas": replicas, "startupPolicy": "LeaderCreated", "leaderWorkerTemplate": group}
    return _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", leader.name, leader, spec)


def _pod(container: Container, role: str, claim: str | None) -> _Object:
    cache = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{container.shared_memory_gib}Gi"}}
    volumes = [{"name": "cache", **cache}, {"name": "shm", **memory}]
    mounts: list[_Object] = [
        {"name": "cache", "mountPath": container.cache_folder},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    for number, mount in enumerate(container.mounts):
        source = {"path": mount.source, "type": "File" if mount.is_file else "Directory"}
        volumes.append({"name": f"local-{number}", "hostPath": source})
        mounts.append({"name": f"local-{number}", "mountPath": mount.target, "readOnly": True})
    engine = without_empty(
        name="engine",
        image=container.image,
        command=list(container.command),
        args=list(container.args),
        env=_variables(container),
        ports=container.probe and [{"name": "http", "containerPort": container.port}],
        resources=_resources(container),
        volumeMounts=mounts,
        **_probes(container),
    )
    spec = {
        # Else a Service named vllm sets VLLM_PORT=tcp://..., which the engine reads as its own setting.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": container.stop_seconds,
        "containers": [engine],
        "volumes": volumes,
    }
    metadata = without_empty(labels=_labels(container, role), annotations=_scraping(container))
    return {"metadata": metadata, "spec": spec}


def _resources(container: Container) -> _Object:
    """RAM is requested but not limited: a limit would also count, and evict, the mapped weights."""
    ram = ceil_div(container.host_bytes, GIB) + _PROCESS_GIB * max(1, container.gpu_count)
    return without_empty(
        requests={"memory": f"{ram}Gi"} if container.host_bytes else None,
        limits=container.gpu_access and {container.gpu_access.resource: container.gpu_count},
    )


def _scraping(container: Container) -> _Object:
    """The annotations by which most Prometheus setups find a pod."""
    if not ((probe := container.probe) and probe.metrics_path):
        return {}
    return {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(container.port),
        "prometheus.io/path": probe.metrics_path,
        "prometheus.io/scheme": "https" if probe.is_tls else "http",
    }


def _variables(container: Container) -> list[_Object]:
    def from_secret(name: str, key: str, **more: bool) -> _Object:
        return {"name": name, "valueFrom": {"secretKeyRef": {"name": container.name, "key": key, **more}}}

    variables: list[_Object] = [{"name": name, "value": value} for name, value in container.env.items()]
    variables += [from_secret(name, key) for name, key in container.secrets.items()]
    if HUB_TOKEN not in {*container.secrets, *container.env}:
        variables.append(from_secret(HUB_TOKEN, HUB_TOKEN, optional=True))
    return variables


def _probes(container: Container) -> _Object:
    probe = container.probe
    if probe is None:
        return {}
    request = without_empty(path=probe.path, port="http", scheme="HTTPS" if probe.is_tls else None)
    asking = {"httpGet": request, "periodSeconds": probe.interval, "timeoutSeconds": probe.timeout}
    return {
        "startupProbe": asking | {"failureThreshold": ceil_div(probe.startup, probe.interval)},
        "readinessProbe": asking | {"failureThreshold": probe.failures},
        "livenessProbe": asking | {"failureThreshold": probe.failures},
    }


def _escaped(container: Container) -> Container:
    """Kubernetes expands $(NAME), and reads $$ as $, in the command and in variables."""

    def literal(text: str) -> str:
        return re.sub(r"\$(?=[$(])", "$$", text)

    return replace(
        container,
        command=tuple(map(literal, container.command)),
        args=tuple(map(literal, container.args)),
        env={name: literal(value) for name, value in container.env.items()},
    )
