"""Each format: the findings that it adds to a plan, and its text. A module loads when it is asked for."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvserve.backends.contract.cluster import Node
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding
from kvserve.export import findings
from kvserve.export.secrets import by_reference, review_secrets, words_by_reference
from kvserve.export.shell import shell_script
from kvserve.export.target import Target, node_count
from kvserve.planning.nodes import node_launch, read_node
from kvserve.planning.plan import SCHEMA_VERSION, Plan

Place = tuple[int, str] | None
"""A node's rank, and HOST:PORT of the head."""

_NAME_THE_NODE = "pass --node-rank and --head for each machine, or use --format k8s"


@dataclass(frozen=True)
class Export:
    plan: Plan
    write: Callable[[], str]
    """Called only once the plan's findings allow it."""


def as_command(plan: Plan, place: Place, *, as_json: bool) -> Export:
    found = [*review_secrets(plan), *_review_without_up(plan), *_review_port(plan)]
    if place is None and _needs_place(plan):
        message = f"The command is the same for all {node_count(plan)} nodes, and incomplete."
        fix = f"{_NAME_THE_NODE.capitalize()}."
        found.append(findings.NODE_NOT_NAMED.found(message, field="parallel.nodes", fix=fix))

    def write() -> str:
        launch = by_reference(node_launch(plan.decision, plan.backend, *place) if place else plan.launch)
        argv, variables = words_by_reference(launch.argv)
        launch = replace(launch, argv=argv, env_from={**launch.env_from, **variables})
        if as_json:
            return json.dumps({"schema_version": SCHEMA_VERSION, **launch.as_json()}, indent=2) + "\n"
        return shell_script(launch, plan.launch.engine_bin)

    return Export(plan.with_findings(found), write)


def as_docker(target: Target, place: Place, *, compose: bool) -> Export:
    from kvserve.export.docker import compose_file, docker_command, review_docker

    node, write = _node(target.plan, place), compose_file if compose else docker_command
    found = [*review_docker(target), *_review_without_up(target.plan)]
    found += _review_port(target.plan) if node_count(target.plan) > 1 else ()
    return Export(target.plan.with_findings(found), lambda: write(target, node))


def as_kubernetes(target: Target, replicas: int, claim: str | None) -> Export:
    from kvserve.export.kubernetes import kubernetes_manifest, review_kubernetes

    plan = target.plan.with_findings([*review_kubernetes(target), *_review_without_up(target.plan)])
    return Export(plan, lambda: kubernetes_manifest(target, replicas, claim))


def as_unit(plan: Plan, place: Place, changes: Sequence[str], switches: Sequence[str]) -> Export:
    """`changes` and `switches` are the arguments of `render` that `up` takes too."""
    from kvserve.export.systemd import review_unit, systemd_unit

    # A profile with no file is written into the unit, with the changes applied.
    arguments = [*(changes if plan.profile.path else ()), *switches]
    if _node(plan, place) and place:
        arguments += ["--node-rank", str(place[0]), "--head", place[1]]
    return Export(plan.with_findings(review_unit(plan, arguments)), lambda: systemd_unit(plan, arguments))


def _review_without_up(plan: Plan) -> Iterator[Finding]:
    request = plan.decision.request
    for source in (request.source, *(each.source for each in request.companions.values())):
        if source.ollama_name and not source.is_local and not request.machine.is_local:
            yield findings.NOT_IN_STORE.found(
                f"The export needs the file of {source.text}, and Ollama's store here lacks it.",
                fix="Pull it here, name a GGUF from the hub, or use --format systemd.",
            )
    if plan.decision.options.kv_cache.persist and "kv_cache.persist" not in plan.backend.unsupported:
        yield findings.SETTING_DROPPED.found(
            "`kvserve up` saves and restores the cache, and this export runs the engine without it.",
            field="kv_cache.persist",
            fix="Remove the key, or use --format systemd.",
            set={"kv_cache.persist": None},
        )


def _review_port(plan: Plan) -> Iterator[Finding]:
    """For an export that listens on the host's own network."""
    if (server := plan.decision.options.server).port == "auto":
        yield findings.SETTING_DROPPED.found(
            f"`kvserve up` picks a free port, and this export listens on {server.port_number}.",
            field="server.port",
            fix="Name a port, or use --format systemd.",
            set={"server.port": server.port_number},
        )


def _needs_place(plan: Plan) -> bool:
    return node_count(plan) > 1 and not plan.decision.request.passed.last("--node-rank")


def _node(plan: Plan, place: Place) -> Node | None:
    if place is None and _needs_place(plan):
        raise UsageError(f"the profile spans {node_count(plan)} machines; {_NAME_THE_NODE}")
    return place and read_node(plan.decision, plan.backend, *place)
