"""`kvserve models`."""

import os
from typing import TYPE_CHECKING, Any

from kvserve.cli import options as shared
from kvserve.cli.output import print_json, print_table, wrap
from kvserve.cli.summary import describe_gpus
from kvserve.core.units import format_size

if TYPE_CHECKING:
    from kvserve.model.stores import Stored
    from kvserve.planning.facts import Gatherer

_PRECISIONS = ("16bit", "8bit")


def run(gpu: shared.GpuOption = None, as_json: shared.JsonOption = False) -> None:
    """List the models on this machine, and the longest context of each."""
    from kvserve.model.stores import stored_models
    from kvserve.planning.facts import Gatherer

    # The question is about what is here, whatever the hub has by now.
    os.environ["HF_HUB_OFFLINE"] = "1"
    gatherer = Gatherer(gpu)
    models = [_describe(stored, gatherer) for stored in stored_models()]
    if as_json:
        print_json({"schema_version": 1, "models": models})
    elif not models:
        print("Ollama, LM Studio and the Hugging Face cache hold no model here.")
    else:
        print(
            wrap(f"The longest context on {describe_gpus(gatherer.machine.gpus)}, for each cache type:"),
            end="\n\n",
        )
        print_table(["store", "model", "weights", *_PRECISIONS], map(_cells, models))
        for name, problem in ((model["model"], model["problem"]) for model in models):
            if problem:
                print("", wrap(problem if name in problem else f"{name}: {problem}"), sep="\n")


def _describe(stored: "Stored", gatherer: "Gatherer") -> dict[str, Any]:
    from kvserve.planning.api import plan_with

    plans = {
        precision: plan_with(
            shared.model_profile(stored.model, {"context": "max", "kv_cache.precision": precision}), gatherer
        )
        for precision in _PRECISIONS
    }
    plan = next((each for each in plans.values() if each.ok), plans[_PRECISIONS[0]])
    weights = plan.facts.model.model.weights
    return stored._asdict() | {
        "backend": plan.backend.name,
        "weights_bytes": weights.total_bytes if weights else None,
        "max_context": {precision: each.max_context if each.ok else 0 for precision, each in plans.items()},
        "problem": None if plan.ok else plan.errors[0].message,
    }


def _cells(model: dict[str, Any]) -> list[str]:
    contexts = (
        "?" if each is None else f"{each:,}" if each else "no" for each in model["max_context"].values()
    )
    weights = format_size(model["weights_bytes"]) if model["weights_bytes"] else "?"
    return [model["store"], model["model"], weights, *contexts]
