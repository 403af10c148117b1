"""Where no setting helps: how large the weights may be."""

from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Request
from kvserve.core.findings import Changes
from kvserve.core.units import MIB, format_size
from kvserve.model.description import Weights
from kvserve.planning.cache_types import describe_pair
from kvserve.planning.context import largest
from kvserve.planning.remedies import Replan, more_gpus
from kvserve.planning.spreading import usable_context

_STEP = 128 * MIB
# Q4_K_M has about 4.85 bits a weight, and 4-bit checkpoints with their 16-bit embeddings about as many.
_SHARE_AT_4_BITS = 4.85 / 16


def describe_smaller_weights(backend: Backend, decision: Decision, replan: Replan) -> str:
    """Empty where smaller weights would not help."""
    request, weights = decision.request, decision.request.model.weights
    if weights is None:
        return ""
    spread: Changes = next((step.changes for step in reversed(more_gpus(backend, decision))), {})
    frugal = {**spread, "context": min(decision.settings.context, usable_context(request))}
    if not any(request.options.sets(f"kv_cache.{key}") for key in ("precision", "k", "v")):
        frugal["kv_cache.precision"] = "8bit"
    limits: dict[int, str] = {}
    for changes in ({**spread, "context": decision.settings.context}, frugal):
        tried = replan(changes).decision
        if size := _most_weights(backend, tried, weights.total_bytes):
            cache = describe_pair((tried.settings.k, tried.settings.v))
            limits.setdefault(size, f"{format_size(size)} with {tried.settings.context:,} tokens of {cache}")
    if not limits or max(limits) == weights.total_bytes:
        return ""
    where = f" on {len(tried.request.gpus)} GPUs" if len(tried.request.gpus) > 1 else ""
    text = (
        f"Smaller weights would fit: these take {format_size(weights.total_bytes)}, and there is room{where} "
        f"for {', or '.join(limits.values())}."
    )
    if quantized := size_at_4_bits(request):
        text += f" At 4 bits, as AWQ or a Q4_K_M GGUF, this model takes about {format_size(quantized)}."
    return text


def size_at_4_bits(request: Request) -> int | None:
    """Of a checkpoint that has 16."""
    model = request.model
    if request.source.is_gguf or model.quantization or model.dtype == "f32" or not model.weights:
        return None
    return round(model.weights.total_bytes * _SHARE_AT_4_BITS)


def _most_weights(backend: Backend, decision: Decision, now: int) -> int:
    request, settings = decision.request, decision.settings

    def fits(size: int) -> bool:
        lighter = replace(request, model=replace(request.model, weights=Weights(size)))
        resolved = backend.resolve(lighter, settings.k, settings.v)
        return backend.memory(resolved, backend.settle(resolved, settings.context)).fits is True

    return largest(fits, now, _STEP)
