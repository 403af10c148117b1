"""Which candidate to take, and why, in plain words."""

from collections.abc import Sequence

from kvserve.core.findings import Changes
from kvserve.tune.candidates import Candidate, Figures

_RARE = 0.01
"""A longer context is not worth a smaller share of requests than this, nor a change so few hits."""
_OFTEN_PREEMPTED = 0.05


def choose(candidates: Sequence[Candidate], requests: int) -> Candidate:
    """The first, and so the smallest change, that is about the best in refusals, preemptions and hits."""
    candidates = [each for each in candidates if each.plan.ok] or candidates
    fewest = min(each.figures.refused or 0 for each in candidates)
    left = [each for each in candidates if (each.figures.refused or 0) <= max(_RARE, fewest)]
    left = [each for each in left if (each.figures.preemptions or 0) <= _OFTEN_PREEMPTED * requests] or left
    highest = max(each.figures.hit_rate or 0 for each in left)
    return next(each for each in left if (each.figures.hit_rate or 0) > highest - _RARE)


def explain(now: Figures, chosen: Candidate, candidates: Sequence[Candidate], requests: int) -> str:
    """It also tells of the highest precision that would have been chosen, had it been allowed."""
    choices = (
        choose([each for each in candidates if each.bits >= min(bits, chosen.bits)], requests)
        for bits in (8, 4)
    )
    unasked = next((each for each in choices if each.bits < chosen.bits), chosen)
    if chosen.changes:
        effects = _effects(now, chosen.figures) or "the profile then passes its check"
        sentences = [f"Set {spelled(chosen.changes)}: {effects}."]
    else:
        sentences = [
            "Keep the profile as it is: nothing that fits, at this precision, is known to do better."
        ]
    if (chosen.figures.refused or 0) > _RARE:
        sentences.append(
            f"At this concurrency, no context that fits and that the model allows serves the longest "
            f"{percent(chosen.figures.refused)} of the requests."
        )
    if unasked.bits < chosen.bits and (effects := _effects(chosen.figures, unasked.figures)):
        sentences.append(
            f"If you set {spelled(unasked.changes)} instead, {effects}. That can cost quality: "
            f"measure it with `kvserve compare`, and allow it with --min-precision {unasked.bits:g}bit."
        )
    return " ".join(sentences)


def _effects(before: Figures, after: Figures) -> str:
    effects = []
    for name, old, new in (
        ("the share of refused requests", before.refused, after.refused),
        ("the hit rate", before.hit_rate, after.hit_rate),
    ):
        if old is not None and new is not None and percent(old) != percent(new):
            effects.append(
                f"{name} {'rises' if new > old else 'falls'} from {percent(old)} to {percent(new)}"
            )
    if before.preemptions is not None and after.preemptions not in (None, before.preemptions):
        effects.append(f"preemptions go from {before.preemptions:,} to {after.preemptions:,}")
    return _listed(effects)


def spelled(changes: Changes) -> str:
    return _listed([f"{key} to {value}" for key, value in changes.items()])


def _listed(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def percent(share: float | None) -> str:
    return "-" if share is None else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
