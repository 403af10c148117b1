"""Comparisons with chosen figures, for the code that judges and shows them."""

from kvserve.compare.divergence import interval_over, mean_over
from kvserve.compare.provenance import describe_environment, describe_setup
from kvserve.compare.results import Answer, Comparison, NoiseFloor, Outcome, PromptDrift
from kvserve.compare.verdict import judge
from kvserve.hardware.catalogue import named_machine
from tests.support import planned


def drifting(levels, positions=32):
    """One KL for all prompts, or a list with one for each, or a list of values by position for each."""
    if levels is None:
        return {}
    levels = levels if isinstance(levels, list) else [levels * share for share in (0.8, 0.9, 1, 1, 1.1, 1.2)]
    values = [level if isinstance(level, list) else [level] * positions for level in levels]
    return {
        "kl": mean_over(values),
        "kl_interval": interval_over(values),
        "top1_agreement": 1.0,
        "positions": sum(map(len, values)),
        "drift_by_prompt": [PromptDrift(f"p{at}", each, len(each)) for at, each in enumerate(values)],
    }


def variant(label, kl=None, *, share=1.0, right="", positions=32, **fields):
    """`right` has a + or - for each needle."""
    answers = [Answer("needle", str(at), "", "", ["1"], mark == "+") for at, mark in enumerate(right)]
    known = {"started": True, "finished": True, "kv_bytes": 2**33, "capacity_tokens": round(65536 / share)}
    known |= {"answers": answers, "setup": describe_setup(planned("vllm"))}
    return Outcome(label=label, changes={}, **drifting(kl, positions), **known | fields)


def judged(*others, floor=0.002, right="", **fields):
    comparison = Comparison(
        "made-up",
        describe_environment(named_machine("h100"), "kvserve compare"),
        {"repeats": 3},
        [variant("f16", right=right), *others],
        noise_floor=NoiseFloor(**drifting(floor)),
        **{"complete": True, "baseline": "f16"} | fields,
    )
    judge(comparison)
    return comparison
