"""Which settings are compared: from `--vary`, from several profiles, or by default."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from kvserve.core.errors import ProfileError, UsageError
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.secrets import Mask
from kvserve.core.textfile import plain_spaces
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.fit import CACHE_TOO_SMALL, DOES_NOT_FIT
from kvserve.planning.passed_args import absorb, args_key
from kvserve.planning.plan import Plan
from kvserve.profile.loading import Profile, parse_assignments
from kvserve.profile.schema import CacheOptions
from kvserve.profile.sections import keys_of

MAX_VARIANTS = 64

_EXAMPLE = "--vary kv_cache.precision=f16,q8_0,q4_0"
_PIECE = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)
_SIXTEEN_BITS = {"kv_cache.precision": "16bit", "kv_cache.skip_layers": None, "kv_cache.scales": None}


@dataclass(frozen=True)
class Variant:
    label: str
    plan: Plan
    """A first look, for sizing the work. It is planned again at its start, with the memory free by then."""
    changes: Changes = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def profile(self) -> Profile:
        return self.plan.profile.with_changes({"backend": self.plan.backend.name})


@dataclass(frozen=True)
class Choice:
    """One value of one `--vary`."""

    key: str
    text: str
    value: object


def parse_vary(argument: str) -> list[Choice]:
    written, equals, values = (part.strip() for part in plain_spaces(argument).partition("="))
    texts = _split(values)
    if not (written and equals and texts):
        raise UsageError(f"--vary {argument}: write KEY=A,B, as in {_EXAMPLE}")
    key = written if written.startswith("backends.") else re.sub(r"[\s-]+", "_", written.lower())
    key = f"kv_cache.{key}" if key in keys_of(CacheOptions) else key
    try:
        return [Choice(key, text, parse_assignments([f"{key}={text}"])[key]) for text in texts]
    except ProfileError as error:
        raise _as_vary(error) from None


def _split(values: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    texts, depth = [""], 0
    for piece in _PIECE.findall(values):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            texts.append("")
        else:
            texts[-1] += piece
    return [text.strip() for text in texts if text.strip()]


def _as_vary(error: ProfileError) -> ProfileError:
    return ProfileError(str(error).replace("--set ", "--vary "))


def changed(plan: Plan, changes: Changes) -> Profile:
    """The plan's profile with changes, less any passed flag that would clash with them."""
    backend, key = plan.backend, args_key(plan.backend)
    # `backend: auto` must not drift to another engine because one variant is refused.
    profile = plan.profile.with_changes(
        {"backend": backend.name} | ({key: changes[key]} if key in changes else {})
    )
    others = {name: value for name, value in changes.items() if name != key}
    return profile.with_changes(absorb(backend, plan.facts.engine, profile).completed(others, backend))


def choose_variants(profiles: Sequence[Profile], vary: Sequence[str], gatherer: Gatherer) -> list[Variant]:
    """The first is the baseline."""
    axes = [parse_vary(argument) for argument in vary]
    keys = [axis[0].key for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise UsageError(f"--vary {twice} is given twice; list all its values in one, as in {_EXAMPLE}")
    total = len(profiles)
    for axis in axes:
        total *= len(axis)
    if total > MAX_VARIANTS:
        raise UsageError(f"that makes {total} variants, and the limit is {MAX_VARIANTS}; vary fewer values")
    plans = [plan_with(profile, gatherer) for profile in profiles]
    if total == 1 and not axes:
        variants = _by_default(plans[0], gatherer)
    else:
        variants = [
            _varied(plan, choices, gatherer, named=len(plans) > 1)
            for plan in plans
            for choices in product(*axes)
        ]
        if total == 1:
            variants.insert(0, Variant(plans[0].profile.name, plans[0]))
    if "context" not in keys:
        variants[0] = _made_to_fit(variants[0], gatherer)
    labels = [variant.label for variant in variants]
    return [
        replace(variant, label=f"{variant.label} #{nth}")
        if (nth := labels[: at + 1].count(variant.label)) > 1
        else variant
        for at, variant in enumerate(variants)
    ]


def _varied(plan: Plan, choices: Sequence[Choice], gatherer: Gatherer, *, named: bool) -> Variant:
    changes = {choice.key: choice.value for choice in choices}
    try:
        profile = changed(plan, changes)
    except ProfileError as error:
        raise _as_vary(error) from None
    words = [
        choice.text
        if choice.key in ("backend", "kv_cache.precision")
        else f"{choice.key.rpartition('.')[2]}={choice.text}"
        for choice in choices
    ]
    label = " ".join([plan.profile.name] * named + Mask(profile.secrets).words(words))
    return Variant(label, plan_with(profile, gatherer), changes)


def _by_default(own: Plan, gatherer: Gatherer) -> list[Variant]:
    def variant(changes: Changes, suffix: str = "", notes: tuple[str, ...] = ()) -> Variant:
        plan = plan_with(changed(own, changes), gatherer)
        types = "/".join(dict.fromkeys((plan.settings.k, plan.settings.v)))
        return Variant(types + suffix, plan, changes, notes)

    skips = own.decision.options.kv_cache.skip_layers
    if min(NOMINAL_BITS[own.settings.k], NOMINAL_BITS[own.settings.v]) < 16:
        candidate = variant({}, " skipping" if skips else "")
    else:
        note = "The profile's own cache is not quantized, so 8bit stands in for it."
        candidate = variant({"kv_cache.precision": "8bit"}, notes=(note,))
    variants = [variant(_SIXTEEN_BITS), candidate]
    if own.decision.request.model.has_window and "sliding_window" not in skips:
        if reason := own.backend.unsupported.get("kv_cache.skip_layers"):
            note = f"Its sliding-window layers cannot be left at 16 bits on {own.backend.title}: {reason}."
            variants[1] = replace(candidate, notes=(*candidate.notes, note))
        else:
            skipping = {**candidate.changes, "kv_cache.skip_layers": ["sliding_window", *skips]}
            variants.append(variant(skipping, " skip=sliding"))
    return variants


def _made_to_fit(baseline: Variant, gatherer: Gatherer) -> Variant:
    """People quantize because 16 bits do not fit, so the baseline often needs a shorter context."""
    plan = baseline.plan
    codes = {finding.code for finding in plan.errors}
    if not (codes and codes <= {DOES_NOT_FIT.code, CACHE_TOO_SMALL.code} and plan.max_context):
        return baseline
    changes = {"context": plan.max_context}
    note = f"{plan.settings.context:,} tokens do not fit, so it has {plan.max_context:,}; no test is longer."
    shorter = plan_with(changed(plan, changes), gatherer)
    return Variant(baseline.label, shorter, {**baseline.changes, **changes}, (*baseline.notes, note))
