"""Models that are loaded beside the main one: a draft, a projector and adapters."""

from collections.abc import Iterator

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.model.hub import HubUnreachable
from kvserve.planning.general import HUB_UNREACHABLE, MODEL_UNAVAILABLE

WRONG_FORMAT = Rule(
    "companion-format",
    Severity.ERROR,
    "A draft, projector or adapter is in the other engine's format",
    "llama.cpp loads them from GGUF files only, and vLLM and SGLang from Hugging Face folders only.",
)
DRAFT_MISSING = Rule(
    "speculation-needs-model",
    Severity.ERROR,
    "The method of speculation needs a model",
    "`draft` and `eagle3` guess tokens with a second model, which `speculation.model` names.",
)


def review_companions(backend: Backend, request: Request) -> Iterator[Finding]:
    speculation = request.options.speculation
    if speculation.method in ("draft", "eagle3") and not speculation.model:
        yield DRAFT_MISSING.found(
            f"speculation.method is {speculation.method}, and no model is named for it.",
            field="speculation.model",
            fix="Name the model, or do without speculation.",
            set={"speculation": None},
        )
    for key, known in request.companions.items():
        if known.source.is_gguf != backend.loads_gguf:
            form = "a GGUF file" if backend.loads_gguf else "a Hugging Face folder or id"
            message = f"{backend.title} cannot load {known.source.text}."
            changes = {"speculation" if key.startswith("speculation") else key: None}
            yield WRONG_FORMAT.found(message, field=key, fix=f"Name {form}, or remove the key.", set=changes)
        elif isinstance(known.problem, HubUnreachable):
            fix = "Check the connection, or name a local copy."
            yield HUB_UNREACHABLE.found(str(known.problem), field=key, fix=fix)
        elif known.problem:
            severity = None if request.machine.is_local else Severity.INFO
            fix = f"Correct {key} or its files."
            yield MODEL_UNAVAILABLE.found(str(known.problem), field=key, fix=fix, severity=severity)
