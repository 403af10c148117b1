"""From the precision that a profile asks for to the exact K and V types."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.core.names import NOMINAL_BITS, PRECISION_CLASSES

Pair = tuple[str, str]

SUBSTITUTED = Rule(
    "cache-type-substituted",
    Severity.WARNING,
    "Another cache type is used",
    "This engine build has no such type, or cannot keep the two types side by side on the GPU. kvserve "
    "takes the first working type with no fewer bits, and plans memory for that one.",
)
WIDENED = Rule(
    "cache-class-widened",
    Severity.WARNING,
    "No type of the class works",
    "16bit, 8bit and 4bit each stand for a list of types. None of the list runs on this GPU with this "
    "model, so the next wider class is used, which takes more memory.",
)
CHOSEN = Rule(
    "cache-type-chosen",
    Severity.INFO,
    "The exact cache type",
    "Says which type `auto` or a class came to, and when f16 and bf16 stand in for each other.",
)

_STAND_INS = {"f16": "bf16", "bf16": "f16"}


def choose_types(backend: Backend, request: Request) -> tuple[Pair, list[Finding]]:
    wanted = request.options.wanted_types
    named = (_exact(backend, request, wanted[0]), _exact(backend, request, wanted[1]))
    pairs = list(_candidates(backend, request, named)) or [(backend.automatic_type(request),) * 2]
    # An exact type that the build has is honoured or refused, never replaced.
    exact = [
        (name, kind) for name, kind in zip(named, pairs[0], strict=True) if name not in PRECISION_CLASSES
    ]
    tried = pairs[:1] if exact and all(name == kind for name, kind in exact) else pairs
    refusals: list[Finding] = []
    for pair in tried:
        refusal = backend.refusal(request, *pair)
        if refusal is None:
            return pair, list(_report(backend, request, named, pair, refusals))
        refusals.append(refusal)
    return tried[0], [_with_fix(backend, request, refusals[0], tried[0])]


def working_pairs(backend: Backend, request: Request) -> list[Pair]:
    """For each class, widest first, the type that it comes to, if any of its own works."""
    built = backend.cache_types(request)
    working = (
        next(
            (kind for kind in backend.classes[name] if kind in built and _works(backend, request, kind)), None
        )
        for name in reversed(PRECISION_CLASSES)
    )
    return [(kind, kind) for kind in working if kind]


def is_built(backend: Backend, request: Request, name: str) -> bool:
    """Whether the build has this type, its stand-in, or a type of this class."""
    kinds = backend.classes.get(name) or (_exact(backend, request, name),)
    return name == "auto" or any(kind in backend.cache_types(request) for kind in kinds)


def pair_bits(pair: Pair) -> int:
    return NOMINAL_BITS[pair[0]] + NOMINAL_BITS[pair[1]]


def precision_ladder(backend: Backend, request: Request) -> list[Pair]:
    """The working pairs from widest to narrowest, with 8-bit keys over 4-bit values where they mix."""
    equal = working_pairs(backend, request)
    mixed = [(wide[0], narrow[1]) for wide, narrow in pairwise(equal) if _bits(wide[0]) == 8]
    kept = [
        pair for pair in mixed if backend.keeps_pair(request, *pair) and not backend.refusal(request, *pair)
    ]
    return sorted(equal + kept, key=pair_bits, reverse=True)


def changes_for(pair: Pair) -> Changes:
    return {"kv_cache.precision": pair[0]} | ({} if pair[0] == pair[1] else {"kv_cache.v": pair[1]})


def describe_pair(pair: Pair) -> str:
    return pair[0] if pair[0] == pair[1] else f"K {pair[0]}, V {pair[1]}"


def _works(backend: Backend, request: Request, kind: str) -> bool:
    return backend.keeps_pair(request, kind, kind) and not backend.refusal(request, kind, kind)


def _exact(backend: Backend, request: Request, name: str) -> str:
    if name == "auto":
        return backend.automatic_type(request)
    return name if name in backend.cache_types(request) else _STAND_INS.get(name, name)


def _bits(name: str) -> int:
    return int(name.removesuffix("bit")) if name in PRECISION_CLASSES else NOMINAL_BITS[name]


def _candidates(backend: Backend, request: Request, named: Pair) -> Iterator[Pair]:
    """Pairs that the build runs, nearest to the wish first."""
    built = backend.cache_types(request)
    ladder = [kind for name in PRECISION_CLASSES for kind in backend.classes[name] if kind in built]

    def choices(name: str) -> list[str]:
        wide_enough = [kind for kind in ladder if _bits(kind) >= min(16, _bits(name))]
        return list(dict.fromkeys([name, *wide_enough] if name in built else wide_enough))

    keys, values = choices(named[0]), choices(named[1])
    if named[0] == named[1]:
        pairs = [(kind, kind) for kind in keys]
    else:
        equal = [(kind, kind) for kind in keys + values if _bits(kind) >= min(16, max(map(_bits, named)))]
        pairs = [*zip(keys[:1], values[:1], strict=False), *equal]
    return (pair for pair in dict.fromkeys(pairs) if backend.keeps_pair(request, *pair))


def _report(
    backend: Backend, request: Request, named: Pair, pair: Pair, refusals: list[Finding]
) -> Iterator[Finding]:
    wanted, field = request.options.wanted_types, "kv_cache.precision"
    asked, used = describe_pair(wanted), describe_pair(pair)
    missed = [
        name for name, kind in zip(named, pair, strict=True) if kind not in backend.classes.get(name, (name,))
    ]
    if not missed:
        if pair != wanted and wanted != ("16bit", "16bit"):
            yield CHOSEN.found(f"{asked} is {used} on {backend.title} here.", field=field)
        return
    engine = f"{backend.title} {request.release}"
    absent = [name for name in dict.fromkeys(missed) if not is_built(backend, request, name)]
    fix = f"Ask for {used} to accept it."
    if absent:
        cause = f"{engine} has no {' or '.join(absent)} cache."
    elif refusals:
        cause = refusals[0].message
    else:
        cause = f"{engine} cannot keep {asked} {'on the GPU' if request.gpus else 'together'}."
    rule = WIDENED if named[0] == named[1] and named[0] in PRECISION_CLASSES else SUBSTITUTED
    yield rule.found(
        f"Using {used} in place of {asked}: {cause}", field=field, fix=fix, set=changes_for(pair)
    )


def _with_fix(backend: Backend, request: Request, refusal: Finding, refused: Pair) -> Finding:
    if refusal.set:
        return refusal
    working = working_pairs(backend, request)
    wide_enough = [pair for pair in working if _bits(pair[0]) >= max(map(_bits, refused))]
    nearest = wide_enough[-1:] or working[:1]
    if not nearest:
        return replace(refusal, fix=refusal.fix or "Use another engine or GPU for this model.")
    fix = refusal.fix or f"Use a cache of {describe_pair(nearest[0])}."
    return replace(refusal, fix=fix, set=changes_for(nearest[0]), field=refusal.field or "kv_cache.precision")
