"""Profile keys as flags of `vllm serve`."""

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import (
    Flag,
    above_one,
    as_float,
    as_int,
    as_suffixed,
    as_switch,
    as_text,
    explicit,
)
from kvserve.backends.shared import checkpoints, rope_override
from kvserve.backends.vllm import adapters, cache_types, history, media, memory, resolve, speculation
from kvserve.backends.vllm.resolve import Run
from kvserve.backends.vllm.review import calculates_scales
from kvserve.core.names import parse_precision
from kvserve.core.units import GIB

_count = as_suffixed({"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30})


def _read_context(flag: PassedFlag) -> int | str:
    return "max" if flag.value in ("auto", "-1") else _count(flag)


def _write_override(decision: Decision[Run]) -> str | None:
    # From 0.30 YaRN no longer multiplies the limit, so the limit itself is raised.
    return rope_override.write_override(
        decision, states_limit=decision.request.release in history.YARN_KEEPS_LIMIT
    )


def _read_skipped(flag: PassedFlag) -> list[str]:
    if not all(value == "sliding_window" or value.isdecimal() for value in flag.values):
        raise ValueError("vLLM ignores all but layer numbers and sliding_window, each as an item of its own")
    return list(flag.values)


def _write_size(decision: Decision[Run]) -> int | None:
    return None if resolve.sizes_cpu_cache_by_variable(decision.request) else decision.cache_size


def _write_skipped(decision: Decision[Run]) -> list[str]:
    run = decision.resolved
    layers = sorted(run.skipped) if cache_types.needs_layer_numbers(run.request, run.k) else None
    return [str(layer) for layer in layers or decision.options.kv_cache.skip_layers]


def _write_requests(decision: Decision[Run]) -> int | None:
    requests = memory.forecast(decision.resolved, decision.settings).batch.requests
    default = decision.resolved.default_batch.requests
    is_default = requests == min(default, decision.resolved.chunk or default)
    return None if is_default and not decision.options.max_requests else requests


def _write_chunk(decision: Decision[Run]) -> int | None:
    context = decision.settings.context
    tokens = decision.resolved.batch(context).tokens
    default = max(
        decision.resolved.default_batch.tokens, context * (decision.options.chunked_prefill == "off")
    )
    is_raised = tokens > min(default, context * decision.resolved.batch(context).requests)
    return explicit(decision.options.chunked_prefill) or (tokens if is_raised else None)


def _write_speculation(decision: Decision[Run]) -> str | None:
    run = decision.resolved
    is_ours = run.drafting and not speculation.carriers(run.flags)
    return speculation.write(run.request, run.drafting) if run.drafting and is_ours else None


def _write_rank(decision: Decision[Run]) -> int | None:
    lora = decision.resolved.lora
    return lora.rank if lora and lora.rank > adapters.USUAL_RANK else None


def _write_limits(decision: Decision[Run]) -> str | None:
    return media.NO_MEDIA if decision.options.model.vision == "off" else None


def _write_prefix_caching(decision: Decision[Run]) -> bool:
    """The flag also forces it on embedding and speech models, which can then crash or answer wrongly."""
    needs_flag = decision.options.sets("kv_cache.prefix_caching") or decision.request.model.is_recurrent
    return decision.settings.prefix_caching and needs_flag


def _write_backend(decision: Decision[Run]) -> str | None:
    name = (decision.options.attention_backend or "auto").upper()
    return None if name == "AUTO" else name


TABLE = (
    Flag(
        "--served-model-name",
        "model.served_name",
        lambda d: d.request.served_name,
        lambda flag: flag.value if len(flag.values) == 1 else None,
        "A folder is served under its name, not its path.",
    ),
    Flag("--revision", "model.revision", checkpoints.write_revision, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port_number, as_int),
    Flag("--max-model-len", "context", lambda d: d.settings.context, _read_context),
    Flag("--hf-overrides", "model.rope_scaling", _write_override, rope_override.read_override),
    Flag(
        "--kv-cache-dtype",
        "kv_cache.precision",
        lambda d: cache_types.own_spelling(d.request, d.settings.k),
        lambda flag: parse_precision(flag.value),
        "One type for K and V. `16bit` overrules a checkpoint that asks for FP8, which halves the tokens.",
    ),
    Flag(
        "--kv-cache-dtype-skip-layers",
        "kv_cache.skip_layers",
        _write_skipped,
        _read_skipped,
        releases=history.SKIP_LAYERS,
    ),
    Flag(
        "--calculate-kv-scales",
        "kv_cache.scales",
        calculates_scales,
        lambda flag: "checkpoint" if flag.is_negated else "calculate",
        releases=history.CALCULATES_SCALES,
    ),
    Flag(
        "--enable-prefix-caching",
        "kv_cache.prefix_caching",
        _write_prefix_caching,
        as_switch,
        "Only if the key is set, or for recurrent layers. Else vLLM turns it on wherever it is safe.",
    ),
    Flag("--no-enable-prefix-caching", "kv_cache.prefix_caching", lambda d: not d.settings.prefix_caching),
    Flag("--gpu-memory-utilization", "memory_fraction", lambda d: d.options.memory_fraction, as_float),
    Flag("--kv-cache-memory-bytes", "kv_cache.size", _write_size, lambda flag: f"{_count(flag)}B"),
    Flag("--block-size", "kv_cache.block_size", lambda d: explicit(d.options.kv_cache.block_size), as_int),
    Flag(
        "--kv-offloading-size",
        "kv_cache.offload",
        lambda d: d.resolved.offload_bytes / GIB or None,
        lambda flag: f"{round(as_float(flag) * GIB)}B",
        "In GiB.",
    ),
    Flag(
        "--kv-offloading-backend",
        None,
        lambda d: "native" if d.resolved.offload_bytes else None,
        note="Only with an offload. 0.13 has no default for it.",
    ),
    Flag(
        "--disable-hybrid-kv-cache-manager",
        "kv_cache.full_window",
        lambda d: d.options.kv_cache.full_window and not d.request.model.is_recurrent,
        as_switch,
    ),
    Flag(
        "--max-num-seqs",
        "max_requests",
        _write_requests,
        as_int,
        "Unset, it is raised to the concurrency, or lowered to the blocks of recurrent state.",
    ),
    Flag(
        "--no-enable-chunked-prefill",
        "chunked_prefill",
        lambda d: d.options.chunked_prefill == "off",
        lambda flag: "off" if flag.is_negated else None,
    ),
    Flag(
        "--max-num-batched-tokens",
        "chunked_prefill",
        _write_chunk,
        _count,
        "Unset, it is raised to hold a block of recurrent state or a media item, where vLLM demands that.",
    ),
    Flag(
        "--attention-backend",
        "attention_backend",
        _write_backend,
        as_text,
    ),
    Flag("--tensor-parallel-size", "parallel.tensor", lambda d: above_one(d.options.parallel.tensor), as_int),
    Flag(
        "--pipeline-parallel-size",
        "parallel.pipeline",
        lambda d: above_one(d.options.parallel.pipeline),
        as_int,
    ),
    Flag("--nnodes", "parallel.nodes", lambda d: above_one(d.options.parallel.nodes), as_int),
    Flag("--data-parallel-size", "parallel.data", lambda d: above_one(d.options.parallel.data), as_int),
    Flag("--enable-expert-parallel", "parallel.expert", lambda d: d.options.parallel.expert, as_switch),
    Flag(
        "--decode-context-parallel-size",
        "parallel.context",
        lambda d: above_one(d.options.parallel.context),
        as_int,
    ),
    Flag(
        speculation.FLAG,
        "speculation",
        _write_speculation,
        speculation.read,
        "Unset, the tokens are one for each MTP layer, and else 3. With further fields it stays in `args`. "
        "Its dotted fields and the `--spec-` shorthands are read like the JSON.",
        is_part=speculation.is_part,
    ),
    Flag(
        "--language-model-only",
        "model.vision",
        lambda d: d.options.model.vision == "off",
        lambda flag: "on" if flag.is_negated else "off",
        "The tower is not loaded.",
        history.TEXT_ONLY_SWITCH,
    ),
    Flag(media.LIMITS, None, _write_limits, None, "For `model.vision: off`.", history.TEXT_ONLY_BY_LIMITS),
    Flag("--enable-lora", None, lambda d: bool(d.request.adapters), note="With `model.adapters`."),
    Flag(
        "--lora-modules",
        "model.adapters",
        lambda d: [f"{name}={known.source.text}" for name, known in d.request.adapters.items()],
        adapters.read,
    ),
    Flag("--max-lora-rank", None, _write_rank, note="Where an adapter's rank is above vLLM's default."),
    Flag(
        "--enforce-eager",
        None,
        lambda d: not d.request.gpus,
        note="On the CPU, which else compiles for minutes at the start. It may generate more slowly.",
    ),
    Flag("--enable-prompt-tokens-details", None, lambda _: True, note="Replies count their cached tokens."),
)
