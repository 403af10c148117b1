"""The answer to "will this profile work here, and how is it started?"."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision
from kvserve.core.findings import Finding, Severity
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Place, Role
from kvserve.core.secrets import Mask
from kvserve.core.settings import Settings
from kvserve.hardware.machine import Gpu
from kvserve.planning.facts import Facts
from kvserve.profile.loading import Profile

SCHEMA_VERSION = 1

_GRAVEST_FIRST = list(Severity)


@dataclass(frozen=True)
class Plan:
    """Public: `ok`, `verdict`, `findings`, `errors`, `settings`, `memory`, `launch` and `as_json`."""

    profile: Profile
    backend: Backend
    facts: Facts
    decision: Decision
    findings: tuple[Finding, ...]
    max_context: int | None = None
    """The longest context that is sure to fit."""

    def __repr__(self) -> str:
        engine = f"{self.backend.title} {self.facts.engine.release}"
        return f"<Plan {self.profile.name} on {engine}: {self.verdict}>"

    @property
    def settings(self) -> Settings:
        return self.decision.settings

    @property
    def memory(self) -> Memory:
        return self.decision.memory

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity is Severity.ERROR)

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def verdict(self) -> str:
        """yes, no or unknown."""
        return "no" if self.errors else "unknown" if any(found.unknown for found in self.findings) else "yes"

    @cached_property
    def launch(self) -> Launch:
        return self.backend.launch(self.decision)

    def with_findings(self, more: Iterable[Finding]) -> "Plan":
        """The gravest come first. Many quote the profile, so its secrets are masked here."""
        mask = Mask(self.profile.secrets)
        findings = (*self.findings, *(finding.masked(mask) for finding in more))
        ordered = sorted(
            map(self._marked, findings), key=lambda finding: _GRAVEST_FIRST.index(finding.severity)
        )
        return replace(self, findings=tuple(ordered))

    def _marked(self, finding: Finding) -> Finding:
        is_accepted = finding.severity is Severity.WARNING and finding.code in self.decision.options.accept
        return replace(finding, accepted=True) if is_accepted else finding

    def on_port(self, port: int) -> "Plan":
        request = self.decision.request
        options = replace(request.options, server=replace(request.options.server, port=port))
        return replace(self, decision=self.decision.with_request(replace(request, options=options)))

    def with_weights_at(self, path: str) -> "Plan":
        """The same plan, with its model loaded from a path, under the same served name."""
        request = self.decision.request
        model = replace(request.options.model, served_name=request.served_name)
        options = replace(request.options, model=model)
        request = replace(request, options=options, source=replace(request.source, text=path))
        return replace(self, decision=self.decision.with_request(request))

    def with_companion_at(self, key: str, path: str) -> "Plan":
        """The same plan, with the draft, projector or adapter of this key loaded from a path."""
        request = self.decision.request
        known = request.companions[key]
        companions = {**request.companions, key: replace(known, source=replace(known.source, text=path))}
        return replace(self, decision=self.decision.with_request(replace(request, companions=companions)))

    def as_json(self) -> dict[str, Any]:
        memory = self.memory
        on_host = [part for part in memory.parts if part.place is Place.HOST and memory.place is Place.GPU]
        is_host_unsized = any(part.size is None and part.role is Role.WEIGHTS for part in on_host)
        return {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "verdict": self.verdict,
            "backend": self.backend.name,
            "engine_version": str(self.facts.engine.release) if self.facts.engine.release_is_known else None,
            "gpus": [gpu_json(gpu) for gpu in self.decision.request.gpus],
            "settings": asdict(self.settings),
            "memory": {
                "weights_bytes": memory.weights_bytes,
                "kv_bytes": memory.kv_bytes,
                "overhead_bytes": memory.overhead_bytes,
                "budget_bytes": memory.budget_bytes,
                "capacity_tokens": memory.capacity_tokens,
                "max_context": self.max_context,
                "fits": memory.fits,
                "basis": memory.basis.value,
                "host_bytes": None if is_host_unsized else memory.host_bytes,
                "parts": [
                    {"name": part.name, "place": part.place.value, "bytes": part.bytes}
                    for part in memory.parts
                ],
            },
            "findings": [finding.as_json() for finding in self.findings],
        }


def gpu_json(gpu: Gpu) -> dict[str, object]:
    return {
        "name": gpu.name,
        "compute_capability": gpu.capability_text,
        "total_bytes": gpu.total_bytes,
        "free_bytes": gpu.free_bytes,
    }
