"""Findings on a model from Ollama's store."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.core.findings import Finding, Rule, Severity

ONLY_OLLAMA = Rule(
    "model-needs-ollama",
    Severity.ERROR,
    "Stock llama.cpp cannot load this file",
    "Ollama converts some models in a way of its own, and patches its llama.cpp to repair them as they load. "
    "With `backends.ENGINE.command` the build may be such a one, so this is then a warning.",
    "llama/compat in Ollama; done_getting_tensors in llama.cpp 1.0; runs of b9222",
)
WEIGHTS_ONLY = Rule(
    "ollama-weights-only",
    Severity.INFO,
    "Only the weights come from Ollama",
    "The file is read in place. The chat template is the one inside it, and Ollama's template, system "
    "prompt, sampling parameters, projector and adapters are not applied.",
)


def review_ollama(request: Request) -> Iterator[Finding]:
    if repair := request.model.needed_repair:
        yield ONLY_OLLAMA.found(
            f"Stock llama.cpp cannot load {request.served_name}: {repair}. Ollama repairs that as it loads.",
            field="model.gguf",
            fix="Name a GGUF of this model from the hub, as repo:quant.",
            severity=Severity.WARNING if request.options.command else None,
        )
    elif request.source.ollama_name:
        yield WEIGHTS_ONLY.found(
            "Ollama's template, system prompt, parameters, projector and adapters are not applied.",
            field="model.gguf",
        )
