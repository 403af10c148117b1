"""From `kv_cache.offload: auto` to a number of bytes."""

from dataclasses import replace

from kvserve.backends.contract.records import Decision
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.memory import Place
from kvserve.core.units import GIB, MIB, format_size

LOWERED = Rule(
    "offload-lowered",
    Severity.INFO,
    "Less RAM keeps prefixes than the engine would take",
    "`kv_cache.offload: auto` is the engine's own default, but at most three quarters of the RAM that stays "
    "free beside the server, within the cgroup's limit. The engine itself looks at neither, and is killed "
    "once its prefixes outgrow them. A size in the profile is passed as it is.",
    "server_prompt_cache in tools/server of llama.cpp 1.0",
)

# The rest is for the engine's process and its checkpoints, which are not sized.
SHARE_OF_SPARE_RAM = 0.75
_SMALL_STEP = 32 * MIB


def choose_offload(decision: Decision) -> tuple[Decision, list[Finding]]:
    """`auto` takes what the rest leaves over, so it is chosen last, and never changes what fits."""
    usual = decision.settings.offload_bytes
    if decision.options.kv_cache.offload != "auto" or not usual:
        return decision, []
    spare, most = _spare_ram(decision), most_offload(decision)
    size = usual if most is None else min(usual, most)
    if size == usual:
        return decision, []
    chosen = replace(decision, settings=replace(decision.settings, offload_bytes=size))
    message = (
        f"Earlier prompts get {format_size(size)} of RAM, not the engine's usual {format_size(usual)}: "
        f"{format_size(spare or 0)} stays free beside the server."
    )
    return chosen, [LOWERED.found(message, field="kv_cache.offload")]


def most_offload(decision: Decision) -> int | None:
    """What is safe to give to prefixes, where the RAM is known."""
    spare = _spare_ram(decision)
    return None if spare is None else _steady(int(spare * SHARE_OF_SPARE_RAM))


def _spare_ram(decision: Decision) -> int | None:
    free, gpus, memory = decision.request.machine.free_ram_bytes, decision.request.gpus, decision.memory
    if free is None:
        return None
    taken = memory.host_bytes if memory.place is Place.GPU else 0
    if not gpus or any(gpu.unified for gpu in gpus):
        # The low end of the weights leaves out mapped experts, whose pages the kernel can take back.
        taken += memory.weights.low if memory.weights else 0
        taken += (memory.overhead.high if memory.overhead else 0) + (memory.kv_bytes or 0)
    return max(0, free - taken)


def _steady(size: int) -> int:
    """Rounded down, so that the command does not change with every page that is freed."""
    return size - size % (GIB if size >= 2 * GIB else _SMALL_STEP)
