"""Which cache types a machine runs on each engine: `check` with no profile."""

from collections.abc import Collection
from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.core.findings import Finding
from kvserve.core.records import record
from kvserve.hardware.machine import Gpu, Machine
from kvserve.model.description import Attention, Layer, Model, Weights
from kvserve.model.source import ModelFacts, source_for
from kvserve.planning import cache_types, fit
from kvserve.planning.facts import Facts
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import Profile, load_profile

USUAL_TYPES = ("16bit", "fp8_e4m3", "fp8_e5m2", "q8_0", "int8_per_token_head", "nvfp4", "q4_0")
DENSE = Layer(Attention(heads=32, kv_heads=8, head_dim=128, v_head_dim=128))

# The question is about kernels, so the model is too small for memory to matter.
_NOT_ASKED = {fit.MEMORY_UNKNOWN.code, fit.TIGHT.code, fit.DOES_NOT_FIT.code}
_REPLACED = (cache_types.SUBSTITUTED.code, cache_types.WIDENED.code)


@record
class Support:
    verdict: str
    """yes, no or unknown."""
    reason: str
    finding: Finding | None = None
    gpus: tuple[Gpu, ...] = ()
    """Those that the engine would use."""


NO_SUCH_TYPE = Support("no", "no such type")


def probe_profile() -> Profile:
    return load_profile({"model": {"hf": "any/model", "gguf": "any/model:Q4_K_M"}, "context": 1024})


def probe_model(*layers: Layer, family: str = "llama") -> Model:
    return Model(
        layers or (DENSE,) * 8,
        family=family,
        max_context=8192,
        hidden_size=4096,
        ffn_size=4096,
        vocab_size=4096,
        weights=Weights(2**28),
    )


def probe(
    profile: Profile, backend: Backend, engine: Engine, machine: Machine, model: Model, kind: str
) -> Support:
    source = source_for(profile.options().model, prefers_gguf=backend.loads_gguf)
    facts = Facts(machine, engine, ModelFacts(replace(source, files=("weights",)), model))
    plan = make_plan(profile.with_changes({"kv_cache.precision": kind}), backend, facts, thorough=False)
    return support_in(plan, ignored=_NOT_ASKED)


def support_in(plan: Plan, ignored: Collection[str] = ()) -> Support:
    """Whether the plan runs the precision that it was asked for, and not a stand-in."""
    backend, request = plan.backend, plan.decision.request
    findings = [finding for finding in plan.findings if finding.code not in ignored]
    replaced = next((finding for finding in findings if finding.code in _REPLACED), None)
    if not cache_types.is_built(backend, request, request.options.wanted_types[0]):
        return NO_SUCH_TYPE
    if refusal := next((finding for finding in findings if finding in plan.errors), replaced):
        return Support("no", refusal.message, refusal, request.gpus)
    if doubt := next((finding for finding in findings if finding.unknown), None):
        return Support("unknown", doubt.message, doubt, request.gpus)
    return Support("yes", backend.remark(request, plan.settings.k), gpus=request.gpus)
