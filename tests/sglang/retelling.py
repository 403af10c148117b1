"""Recorded SGLang command lines, retold as profiles with passed-through args."""

from dataclasses import replace

from kvserve.backends.sglang.memory import size_up
from kvserve.core.units import GIB, MIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.config import describe_config
from tests.sglang.configs import CONFIGS
from tests.support import planned, recorded_model

ARGS = "backends.sglang.args"
BACKEND = "backends.sglang.attention_backend"
FIT_ERRORS = {"does-not-fit", "cache-size-too-small"}


def model(name, **changes):
    return replace(describe_config(CONFIGS[name]), **changes)


def card(capability, mib):
    return f"sm{capability.replace('.', '')}:{mib}MiB"


def plan_args(args, changes=None, **facts):
    return planned(
        "sglang", {ARGS: args.split() if isinstance(args, str) else args, **(changes or {})}, **facts
    )


def refusals(plan):
    """The errors that are not about memory, which SGLang's resolution does not look at."""
    return [error for error in plan.errors if error.code not in FIT_ERRORS]


def foreseen(plan):
    """What kvserve expects, under the names of SGLang's resolved arguments."""
    run, settings = plan.decision.resolved, plan.settings
    kernels = run.kernels
    return {
        "attention_backend": settings.attention_backend,
        "prefill_attention_backend": kernels.prefill,
        "decode_attention_backend": kernels.decode,
        "page_size": settings.block_size,
        "disable_radix_cache": not settings.prefix_caching,
        "chunked_prefill_size": run.schedule.chunk or -1,
        "mem_fraction_static": round(size_up(run, settings.context).fraction, 6),
    }


def differences(plan, resolved):
    ours = foreseen(plan)
    theirs = resolved | {"mem_fraction_static": round(resolved["mem_fraction_static"], 6)}
    return {key: (ours[key], theirs[key]) for key in ours if theirs.get(key) not in (None, ours[key])}


def plan_run(run, changes=None):
    """A row of gpu-runs, from the model's config alone."""
    name, is_cut = run["model"].removesuffix("-4L"), run["model"].endswith("-4L")
    described = recorded_model(name.replace("Llama", "Meta-Llama"))
    if is_cut:
        described = describe_config(described.config | {"num_hidden_layers": 4})
    (gpu,) = named_machine("h200" if "H200" in run["gpu"] else "h100").gpus
    held = (run["other_process_gib"] or 0) * GIB
    # The holder has a CUDA context of its own, as large as vLLM's.
    gpu = replace(gpu, free_bytes=gpu.free_bytes - (held + 527 * MIB if held else 0))
    args = run["argv"][run["argv"].index("--model-path") + 2 :]
    if changes and "--context-length" in args:
        at = args.index("--context-length")
        args = args[:at] + args[at + 2 :]
    context = {} if "--context-length" in args else {"context": "model"}
    return plan_args(
        args, context | (changes or {}), gpu=Machine((gpu,)), version=run["version"], model=described
    )
