"""The best profile for a model on a machine: `kvserve init`."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any

from kvserve.backends import get_backend
from kvserve.backends.contract.backend import Backend
from kvserve.core.errors import CheckFailed
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.records import record
from kvserve.core.units import format_size, tokens_literal
from kvserve.hardware.vendors import vendor_of
from kvserve.hardware.visibility import listed_gpus
from kvserve.model.description import Weights
from kvserve.model.shape import shape_of
from kvserve.model.source import ModelFacts, Source
from kvserve.planning.api import candidate_backends
from kvserve.planning.cache_types import Pair, describe_pair, precision_ladder
from kvserve.planning.context import AUTO_CONTEXT
from kvserve.planning.facts import Facts, Gatherer
from kvserve.planning.fit import DOES_NOT_FIT
from kvserve.planning.passed_args import absorb
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.planning.smaller_weights import size_at_4_bits
from kvserve.planning.spreading import full_splits, moved_experts, moved_layers, usable_context
from kvserve.planning.workers import divides_heads
from kvserve.profile.loading import Profile
from kvserve.profile.schema import ENGINE_KEYS, FORMAT_VERSION

_FRACTIONS = (None, 0.9, 0.95, 0.8, 0.6, 0.4)
"""The engine's default, then more for a large model, then less for a GPU that others use."""


class _Cost(IntEnum):
    """What is given up to make it fit, from the least to the most."""

    NOTHING = 0
    EXPERTS = 1
    CONTEXT_OR_KEYS = 2
    LAYERS = 3
    USEFULNESS = 4
    """The context is too short for most requests, or the weights are read from disk."""
    CERTAINTY = 5
    EVERYTHING = 6


@record
class Suggestion:
    plan: Plan
    tree: dict[str, Any]
    reasons: dict[str, str]
    """By dotted key."""


@record
class _Choice:
    cost: _Cost
    plan: Plan
    """Where nothing passes, that of the widest split."""


def suggest(wishes: Profile, gatherer: Gatherer) -> Suggestion:
    """Keeps every key that `wishes` sets, and chooses the rest. Raises CheckFailed if nothing passes."""
    choice = _choose(wishes, gatherer)
    plan = make_plan(choice.plan.profile, choice.plan.backend, choice.plan.facts)
    if choice.cost is _Cost.EVERYTHING:
        errors = plan.errors or plan.findings
        if wishes.options().backend == "auto" and (advice := _gguf_advice(plan, wishes)):
            errors = tuple(
                replace(error, fix=f"{error.fix} {advice}") if error.code == DOES_NOT_FIT.code else error
                for error in errors
            )
        raise CheckFailed(errors)
    return _explained(plan, wishes)


def placed_as_suggested(wishes: Profile, gatherer: Gatherer) -> Profile:
    """With the weights, the GPUs and the experts' place that `init` would take. The cache is left open."""
    plan = _choose(wishes, gatherer).plan
    chosen, asked = plan.profile.options(plan.backend.name), wishes.options(plan.backend.name)
    keys = ("parallel.tensor", "parallel.pipeline", "cpu_experts", "model.gguf")
    values = {key: attrgetter(key)(chosen) for key in keys}
    return wishes.with_changes({key: new for key, new in values.items() if new != attrgetter(key)(asked)})


def _choose(wishes: Profile, gatherer: Gatherer) -> _Choice:
    refusals: list[_Choice] = []
    has_own_engines = any(not vendor_of(gpu).runs_checkpoints for gpu in gatherer.machine.gpus)
    for backend in candidate_backends(wishes, gatherer):
        # On such a GPU, an engine for checkpoints passes only because no rule speaks of it.
        if refusals and has_own_engines and not backend.loads_gguf:
            continue
        choice = _best_weights(wishes.with_changes({"backend": backend.name}), backend, gatherer)
        if choice.cost is not _Cost.EVERYTHING:
            return choice
        refusals.append(choice)
    return refusals[0]


def _gguf_advice(refused: Plan, wishes: Profile) -> str:
    """Whether llama.cpp would run a checkpoint's usual quantization, going by its shape."""
    model, size = refused.facts.model.model, size_at_4_bits(refused.decision.request)
    if not size or not model.layers:
        return ""
    backend, source = get_backend("llamacpp"), Source("any/model", is_gguf=True)
    quantized = ModelFacts(source, backend.view(replace(model, weights=Weights(size))))
    facts = Facts(refused.facts.machine, backend.assume(backend.newest), quantized)
    choice = _best_settings(make_plan(wishes, backend, facts, thorough=False))
    if choice.cost > _Cost.CONTEXT_OR_KEYS:
        return ""
    settings, in_ram = choice.plan.settings, format_size(choice.plan.memory.host_bytes)
    moved = f", and {in_ram} in host RAM" if settings.cpu_experts else ""
    return f"That GGUF fits with llama.cpp, at a context of {settings.context:,}{moved}."


def _best_weights(profile: Profile, backend: Backend, gatherer: Gatherer) -> _Choice:
    """Larger than the usual quantization where that costs nothing; smaller where layers would move."""
    source = gatherer.facts(backend, profile).model.source

    @cache
    def choice(quant: str | None) -> _Choice:
        named = profile.with_changes({"model.gguf": f"{source.repo}:{quant}"} if quant else {})
        return _best_settings(make_plan(named, backend, gatherer.facts(backend, named), thorough=False))

    usual = next((at for at, (_, file) in enumerate(source.quants) if file in source.files), None)
    if source.quant or usual is None:
        return choice(None)
    names = [name for name, _ in source.quants]
    cost = choice(names[usual]).cost
    if cost is _Cost.NOTHING:
        others, bearable = names[:usual], _Cost.NOTHING
    else:
        others, bearable = names[usual + 1 :] if cost >= _Cost.LAYERS else [], _Cost.CONTEXT_OR_KEYS
    # Each look reads a header from the hub.
    at = bisect_left(others, True, key=lambda name: choice(name).cost <= bearable)
    return choice(others[at] if at < len(others) else names[usual])


def _best_settings(base: Plan) -> _Choice:
    def planned(changes: Changes) -> Plan:
        return make_plan(base.profile.with_changes(changes), base.backend, base.facts, thorough=False)

    options, splits = base.decision.options, _splits(base)
    has_share = not base.backend.splits_by_layer and base.decision.request.gpus
    shares = _FRACTIONS if has_share and not options.sets("memory_fraction") else (None,)
    spreads = [
        {**split, **({"memory_fraction": share} if share else {})} for split, share in product(splits, shares)
    ]
    fallbacks: list[_Choice] = []
    refused: list[Plan] = []

    def first_sound(changes: Changes) -> Plan | None:
        for plan in (planned({**changes, **spread}) for spread in spreads):
            if plan.ok and plan.memory.fits and _is_useful(plan):
                return plan
            if plan.ok:
                fallbacks.append(_Choice(_Cost.USEFULNESS if plan.memory.fits else _Cost.CERTAINTY, plan))
            else:
                refused.append(plan)
        return None

    best = None
    for cost, trials in _trials(base):
        # Only a `max` that fell short of the usual length goes on, and only as far as moving experts.
        if best and (best.cost is _Cost.NOTHING or cost > _Cost.EXPERTS):
            break
        for plan in filter(None, map(first_sound, trials)):
            if best is None or plan.settings.context > best.plan.settings.context:
                is_short = options.context == "max" and plan.settings.context < _usual_context(base)
                best = _Choice(max(cost, _Cost.CONTEXT_OR_KEYS) if is_short else cost, plan)
            if options.context != "max" or plan.settings.context == plan.decision.request.context_limit:
                break
    if best or fallbacks:
        return best or min(fallbacks, key=lambda choice: choice.cost)
    # An error that some trial does without is not the user's to solve.
    tried = (*map(planned, splits), *refused)
    return _Choice(
        _Cost.EVERYTHING, max(tried, key=lambda plan: (len(plan.decision.request.gpus), -len(plan.errors)))
    )


def _usual_context(base: Plan) -> int:
    return min(AUTO_CONTEXT, base.decision.request.context_limit or base.settings.context)


def _is_useful(plan: Plan) -> bool:
    request, memory = plan.decision.request, plan.memory
    in_ram = memory.host_bytes
    if memory.required and any(gpu.unified for gpu in request.gpus):
        in_ram += memory.required.likely
    is_long = request.options.context not in ("auto", "max") or plan.settings.context >= usable_context(
        request
    )
    return is_long and in_ram <= (request.machine.ram_bytes or in_ram)


def _trials(base: Plan) -> Iterator[tuple[_Cost, list[Changes]]]:
    """Best first: the full context at the widest type, and a shorter context before 4-bit keys."""
    backend, request, options = base.backend, base.decision.request, base.decision.options
    is_chosen = any(options.sets(f"kv_cache.{key}") for key in ("precision", "k", "v"))
    ladder = [] if is_chosen else precision_ladder(backend, request)
    safe = [_as_classes(pair) for pair in ladder if NOMINAL_BITS[pair[0]] > 4] or [{}]
    equal = [each for each in safe if "kv_cache.v" not in each][-1:]
    full = {"context": _usual_context(base)} if options.context == "auto" else {}
    # A checkpoint that kvserve converts has 16 bits. Quantized weights serve better than RAM does.
    may_move = not base.facts.conversion
    experts = moved_experts(backend, request) if may_move and not options.sets("cpu_experts") else {}
    layers = moved_layers(backend, request) if may_move and not options.sets("gpu_layers") else {}
    yield _Cost.NOTHING, [{**each, **full} for each in safe]
    if experts:
        yield _Cost.EXPERTS, [{**each, **full, **experts} for each in safe]
    if options.context == "auto":
        yield _Cost.CONTEXT_OR_KEYS, [{**each, **experts} for each in equal]
    elif options.context != "max":
        risky = [_as_classes(pair) for pair in ladder if NOMINAL_BITS[pair[0]] <= 4]
        yield _Cost.CONTEXT_OR_KEYS, [{**each, **experts} for each in risky]
    if layers:
        yield _Cost.LAYERS, [{**each, **experts, **layers} for each in equal]


def _takes_all_gpus(plan: Plan) -> bool:
    """Equal GPUs that were named are meant to be used. Those merely found here may have other work."""
    request = plan.decision.request
    is_named = request.options.gpus or request.machine.choice or not request.machine.is_local
    return bool(is_named) and len({gpu.name for gpu in listed_gpus(request.options, request.machine)}) == 1


def _splits(base: Plan) -> list[Changes]:
    request, options = base.decision.request, base.decision.options
    if (
        base.backend.splits_by_layer
        or not request.gpus
        or options.sets("parallel")
        or request.workers.copies > 1
    ):
        return [{}]
    count = len(listed_gpus(options, request.machine))
    fewer = [(size, 1) for size in range(1, count) if divides_heads(request, size)]
    every = full_splits(request, count)
    ordered = [*every, *reversed(fewer)] if _takes_all_gpus(base) else [*fewer, *every]
    return [
        {f"parallel.{key}": size for key, size in zip(("tensor", "pipeline"), split, strict=True) if size > 1}
        for split in ordered
    ] or [{}]


def _as_classes(pair: Pair) -> dict[str, object]:
    """Classes, unlike exact types, carry over to another engine or GPU."""
    k, v = (f"{min(16, NOMINAL_BITS[kind])}bit" for kind in pair)
    return {"kv_cache.precision": k} | ({} if k == v else {"kv_cache.v": v})


def _explained(plan: Plan, wishes: Profile) -> Suggestion:
    backend, settings, model = plan.backend, plan.settings, plan.facts.model.model
    chosen = plan.profile.as_tree(backend.name)
    own = {key: chosen.pop(key) for key in ENGINE_KEYS if key in chosen}
    if model.layers:
        chosen["model"] = {**chosen["model"], "shape": shape_of(model)}
    context = tokens_literal(settings.context)
    chosen |= {"context": int(context) if context.isdigit() else context, "concurrency": settings.concurrency}
    order = ("backend", "model", "context", "concurrency", "memory_fraction", "kv_cache")
    tree = {"version": FORMAT_VERSION} | {key: chosen[key] for key in order if key in chosen} | chosen
    return Suggestion(plan, tree | ({"backends": {backend.name: own}} if own else {}), _reasons(plan, wishes))


def _reasons(plan: Plan, wishes: Profile) -> dict[str, str]:
    settings, memory = plan.settings, plan.memory
    asked = absorb(plan.backend, plan.facts.engine, wishes).options
    limit, pair = plan.decision.request.context_limit, (settings.k, settings.v)
    if asked.context not in ("auto", "max"):
        context = "As asked."
    elif settings.context == limit:
        context = "The model's limit."
    elif settings.context < AUTO_CONTEXT or asked.context == "max":
        context = "The longest that fits." if memory.fits else "A cautious length: the fit is not certain."
    else:
        context = "The usual length; `max` takes the longest that fits."
    if asked.sets("kv_cache.precision") or asked.sets("kv_cache.k") or asked.sets("kv_cache.v"):
        precision = "as asked"
    elif min(map(NOMINAL_BITS.__getitem__, pair)) >= 16:
        precision = "so no quality is lost"
    else:
        precision = "the highest precision that fits; `kvserve compare` measures what it costs"
    size = f" The requests need {format_size(memory.kv_needed_bytes)}." if memory.kv_needed_bytes else ""
    presence = "installed here" if plan.facts.engine.is_installed else "assumed"
    reasons = {
        "backend": f"Checked for {plan.backend.title} {plan.facts.engine.release} ({presence}).",
        "model.shape": "Used only when the model's own metadata cannot be read.",
        "context": f"Tokens for one request. {context}",
        "concurrency": "Requests of that length that must fit at the same time.",
        "kv_cache.precision": f"{describe_pair(pair)} here, {precision}.{size}",
        "kv_cache.v": "Values bear 4 bits better than keys do.",
    }
    if not asked.sets("memory_fraction"):
        reasons["memory_fraction"] = "It does not fit with the engine's default share."
    if not asked.sets("parallel"):
        which = "The GPUs that were named" if _takes_all_gpus(plan) else "The fewest GPUs that hold it"
        reasons["parallel.tensor"] = f"{which}, as far as the model divides over them."
        reasons["parallel.pipeline"] = "Stages take the GPUs that tensor parallelism cannot."
    if not asked.sets("cpu_experts"):
        reasons["cpu_experts"] = "The GPU cannot hold every expert. As few as possible stay in host RAM."
    if not asked.sets("gpu_layers"):
        reasons["gpu_layers"] = (
            "The GPU cannot hold every layer, so it is slow. Smaller weights would be faster."
        )
    if asked.model.gguf != plan.decision.options.model.gguf:
        reasons["model.gguf"] = "The repository's best quantization for this memory."
    return reasons
