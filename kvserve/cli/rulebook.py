"""Every rule, for `explain` and the generated pages."""

from kvserve.backends import get_backend
from kvserve.backends.shared import cuda_tools
from kvserve.core.engines import BACKENDS
from kvserve.core.findings import Rule, rules_in
from kvserve.export import findings as export_findings
from kvserve.planning import (
    answers,
    architectures,
    builds,
    cache_types,
    companions,
    context,
    devices,
    fit,
    general,
    offload,
    ollama,
    passed_args,
    passed_paths,
    passed_values,
    placement,
    running,
    targets,
    workers,
)
from kvserve.planning.fleet import rules as fleet_rules


def rules_by_owner() -> dict[str, tuple[Rule, ...]]:
    """A rule that two engines share stands under the first."""
    owners = {
        "Every engine": rules_in(
            general,
            architectures,
            ollama,
            companions,
            cache_types,
            context,
            placement,
            fit,
            offload,
            workers,
            builds,
            devices,
            running,
            targets,
            cuda_tools,
            passed_args,
            passed_paths,
            passed_values,
            answers,
        )
    }
    for backend in map(get_backend, BACKENDS):
        listed = {rule for rules in owners.values() for rule in rules}
        owners[backend.title] = tuple(rule for rule in backend.rules if rule not in listed)
    return owners | {"Servers side by side": rules_in(fleet_rules), "Exports": rules_in(export_findings)}


def rules_by_code() -> dict[str, Rule]:
    return {rule.code: rule for rules in rules_by_owner().values() for rule in rules}
