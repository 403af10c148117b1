"""How far two lists of likeliest tokens are apart, and how sure the mean of that is."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean

from kvserve.backends.contract.sampler import Token

Top = Mapping[Token, float]

_RESAMPLES = 2000
# The listed probabilities are 32-bit floats, so what they leave over is known no better than this.
_SMALLEST_REST = 1e-6


def top_k_kl(baseline: Top, other: Top) -> float:
    """KL(baseline || other) in nats, over the tokens in both lists and one bucket for all the rest.

    Merging tokens never raises KL, so this is a lower bound on the figure over the whole vocabulary.
    """
    pairs = [(math.exp(baseline[token]), math.exp(other[token])) for token in baseline if token in other]
    # Left in the bucket, the top token would make two lists with nothing in common look alike.
    # Where the other list lacks it, it is at most as likely there as that list's last entry.
    best = max(baseline, key=baseline.__getitem__)
    if best not in other:
        p, (p_rest, q_rest) = math.exp(baseline[best]), _rests(pairs)
        pairs.append((p, min(math.exp(min(other.values())), q_rest * p / p_rest)))
    return max(0.0, sum(p * math.log(p / max(q, 1e-300)) for p, q in [*pairs, _rests(pairs)] if p > 0))


def _rests(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    p_rest, q_rest = (max(1 - sum(pair[side] for pair in pairs), _SMALLEST_REST) for side in (0, 1))
    return p_rest, q_rest


def same_top_token(baseline: Top, other: Top) -> bool:
    """16-bit logits often tie, and either of two tied tokens is the top one."""
    return not _best(baseline).isdisjoint(_best(other))


def _best(top: Top) -> set[Token]:
    highest = max(top.values())
    return {token for token, logprob in top.items() if logprob == highest}


def mean_over(prompts: Sequence[Sequence[float]]) -> float:
    """Each prompt counts once, so that one long generation does not outvote the rest."""
    return fmean(fmean(values) for values in prompts)


def interval_over(prompts: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """A 95% bootstrap interval of that mean. Positions of one prompt move together, so prompts are drawn."""
    means = [fmean(values) for values in prompts]
    if len(means) < 2:
        return None
    draw = random.Random(0)
    resampled = sorted(fmean(draw.choices(means, k=len(means))) for _ in range(_RESAMPLES))
    tail = _RESAMPLES // 40
    return resampled[tail], resampled[-tail - 1]
