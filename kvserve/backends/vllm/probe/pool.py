"""The pool of cache blocks, found by putting questions to vLLM's planner. No kind of cache is known here."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from kvserve.backends.shared.probing.replies import Json, refusals_by
from kvserve.backends.shared.probing.stand_ins import constant

_AMPLE = 1 << 80
"""So many bytes that their count of blocks gives the size of one exactly."""
LONGEST = 1 << 24


class _PlannedError(Exception):
    """Raised where vLLM would allocate."""


def measure(config: Any, stages: Sequence[Any], largest_batch: int | None) -> Json:
    from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config

    block_size = config.cache_config.block_size
    with refusals_by("vllm"):
        plans, plan_with = _start(config, stages)
    plan = generate_scheduler_kv_cache_config(plans)
    if not plan.kv_cache_groups:
        raise LookupError("the model has no cache")
    # All stages get the blocks of the poorest, so each is made the poorest in turn.
    budgets = ([_AMPLE << 40 * (other is not stage) for other in stages] for stage in stages)
    counts = [plan_with(budget)[0].num_blocks for budget in budgets]
    specs = [getattr(group, "kv_cache_spec", group) for group in plan.kv_cache_groups]
    scheduler = config.scheduler_config
    scheduler.max_num_batched_tokens = largest_batch or scheduler.max_num_batched_tokens
    return {
        "block_size": block_size,
        "block_bytes": [_AMPLE // count if count > 1 else 0 for count in counts],
        "has_state": any("Mamba" in getattr(spec, "manager_cls", type(spec)).__name__ for spec in specs),
        "demands": list(zip((spec.block_size for spec in specs), _demands(config, plan), strict=True)),
    }


def _start(config: Any, stages: Sequence[Any]) -> tuple[Any, Callable[[list[int]], Any]]:
    """The stages' plans, and the planner as start-up called it. What lies beneath is often renamed."""
    from vllm.v1.engine import core
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    ample, planner, called = [_AMPLE] * len(stages), core.get_kv_cache_configs, SimpleNamespace()

    def plan_and_note(*args: object) -> Any:
        called.plan_with = lambda budget: planner(*(budget if each is ample else each for each in args))
        return called.plan_with(ample)

    def on_every_stage(method: str, timeout: object = None, args: Any = (), kwargs: Any = None) -> list[Any]:
        return [stage.call(method, *args, **kwargs or {}) for stage in stages]

    def stop(plans: object) -> None:
        raise _PlannedError(plans)

    core.get_kv_cache_configs = plan_and_note
    UniProcExecutor._init_executor = constant(None)
    executor = UniProcExecutor(config)
    executor.collective_rpc, executor.initialize_from_config = on_every_stage, stop
    executor.determine_available_memory = constant(ample)
    engine = SimpleNamespace(model_executor=executor, vllm_config=config, collective_rpc=on_every_stage)
    try:
        core.EngineCore._initialize_kv_caches(engine, config)
    except _PlannedError as planned:
        return planned.args[0], called.plan_with
    raise LookupError("vLLM did not allocate a cache")


def _demands(config: Any, plan: Any) -> list[list[tuple[int, int, int, int]]]:
    """Staircases whose sum is the blocks of one request, at any context."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    def demand_of(groups: list[Any]) -> Callable[[int], int]:
        part = copy.copy(plan)
        part.kv_cache_groups = groups

        def blocks(context: int) -> int:
            config.model_config.max_model_len = context
            return round(float(part.num_blocks / get_max_concurrency_for_kv_cache_config(config, part)))

        return blocks

    asked = config.model_config.max_model_len
    whole, parts = demand_of(plan.kv_cache_groups), [demand_of([group]) for group in plan.kv_cache_groups]
    adds_up = all(whole(context) == sum(part(context) for part in parts) for context in (1, asked, LONGEST))
    if not adds_up:
        raise LookupError("the groups' blocks do not add up to those of a request")
    return [staircase(part) for part in parts]


def staircase(blocks: Callable[[int], int]) -> list[tuple[int, int, int, int]]:
    """A rising function as flights of even steps: the first context, its blocks, a step's width and rise."""
    flights, start = [], 1
    while start < LONGEST:
        flights.append(flight := _flight(blocks, start))
        start = _end(blocks, *flight)
    return flights


def _flight(blocks: Callable[[int], int], start: int) -> tuple[int, int, int, int]:
    first = blocks(start)
    width = bisect_left(range(start, LONGEST), first + 1, key=blocks)
    return start, first, width, blocks(start + width) - first


def _end(blocks: Callable[[int], int], start: int, first: int, width: int, rise: int) -> int:
    def is_uneven(context: int) -> bool:
        return not blocks(context) == blocks(context + width - 1) == first + (context - start) // width * rise

    end = start + width * bisect_left(range(start, LONGEST, width), True, key=is_uneven)
    # A step that goes on belongs to the next flight, which would otherwise begin in the middle of it.
    return end - width if end < LONGEST and blocks(end) == blocks(end - 1) else end
