"""Profile keys as flags of `sglang serve`."""

import re
from collections.abc import Callable, Iterator

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.table import Flag, above_one, as_float, as_int, as_text, explicit
from kvserve.backends.sglang import history, resolve, rules
from kvserve.backends.sglang.algorithms import ALGORITHMS, METHODS
from kvserve.backends.sglang.kernels import quantized_types
from kvserve.backends.sglang.memory import size_up
from kvserve.backends.sglang.resolve import ARGS_KEY, Drafting, Run, as_count, automatic_type, count, dropping
from kvserve.backends.sglang.rules import setting
from kvserve.backends.shared import checkpoints, rope_override
from kvserve.core.findings import Finding
from kvserve.core.names import parse_precision

KEY_FILE = "sglang-key.yaml"

_COUNTS = ("--context-length", "--max-total-tokens", "--chunked-prefill-size")


def write_type(decision: Decision[Run]) -> str:
    """`auto` is the only word for the model's own type that is sure to be right."""
    request, kind = decision.request, decision.settings.k
    is_automatic = kind == automatic_type(request)
    is_open = kind not in quantized_types(request) or decision.options.wanted_types == ("auto", "auto")
    return "auto" if is_automatic and is_open else kind


def _write_tokens(decision: Decision[Run]) -> int | None:
    cap = size_up(decision.resolved, decision.settings.context).cap
    return max(1, cap.tokens) if cap else None


def _write_states(decision: Decision[Run]) -> int | None:
    cap = size_up(decision.resolved, decision.settings.context).cap
    return cap.slots * decision.resolved.replicas if cap and cap.slots else None


def _kept_exact(read: Callable[[PassedFlag], float]) -> Callable[[PassedFlag], None]:
    """The flag's unit is not the profile's, so it stays a flag, and the memory model reads it."""

    def check(flag: PassedFlag) -> None:
        if read(flag) <= 0:
            raise ValueError("it takes a number above 0")

    return check


def _write_chunk(decision: Decision[Run]) -> int | None:
    return -1 if (chunk := decision.options.chunked_prefill) == "off" else explicit(chunk)


def _read_chunk(flag: PassedFlag) -> int | str:
    return "off" if as_count(flag) <= 0 else as_count(flag)


def _write_scales(decision: Decision[Run]) -> str | None:
    scales = decision.options.kv_cache.scales
    return None if scales in ("checkpoint", "calculate") else scales


def _write_adapters(decision: Decision[Run]) -> list[str]:
    return [f"{name}={known.source.text}" for name, known in decision.request.adapters.items()]


def _read_adapters(flag: PassedFlag) -> dict[str, str] | None:
    """SGLang also takes JSON, and a bare path, which is then the name too."""
    pairs = [re.fullmatch(r"(?:([^\s=,{]+)=)?([^\s=,{]+)", value) for value in flag.values]
    return {pair[1] or pair[2]: pair[2] for pair in pairs if pair} if pairs and all(pairs) else None


def _write_draft_revision(decision: Decision[Run]) -> str | None:
    source = draft.source if (draft := decision.request.draft) else None
    return source.revision if source and not source.is_local and source.revision != "main" else None


def _when_stated(number: Callable[[Drafting], int], *, for_ngram: bool = False) -> Callable[..., int | None]:
    def write(decision: Decision[Run]) -> int | None:
        drafting = decision.resolved.drafting
        is_written = drafting and drafting.is_stated and (for_ngram or drafting.method != "ngram")
        return number(drafting) if drafting and is_written else None

    return write


def _for_nvfp4(phase: str) -> Flag:
    def write(decision: Decision[Run]) -> str | None:
        return getattr(decision.resolved.kernels, phase) if decision.settings.k == "nvfp4" else None

    note = "For nvfp4, whose two backends later releases pick themselves."
    return Flag(f"--{phase}-attention-backend", None, write, None, note, history.NVFP4_BACKENDS_BY_HAND)


TABLE = (
    Flag("--model-path", "model.hf", lambda d: d.request.source.text, as_text),
    Flag(
        "--served-model-name",
        "model.served_name",
        lambda d: d.request.served_name,
        as_text,
        "A folder is served under its name, not its path.",
    ),
    Flag("--revision", "model.revision", checkpoints.write_revision, as_text),
    Flag("--host", "server.host", lambda d: d.options.server.host, as_text),
    Flag("--port", "server.port", lambda d: d.options.server.port_number, as_int),
    Flag(
        "--config",
        "server.api_key_env",
        lambda d: d.options.server.api_key_env and KEY_FILE,
        note="SGLang reads no variable for the key, so it gets a private file.",
    ),
    Flag("--device", None, lambda d: None if d.request.gpus else "cpu", note="Only where no GPU is used."),
    Flag("--context-length", "context", lambda d: d.settings.context, as_count),
    Flag(
        "--json-model-override-args",
        "model.rope_scaling",
        rope_override.write_override,
        rope_override.read_override,
    ),
    Flag(
        "--kv-cache-dtype",
        "kv_cache.precision",
        write_type,
        lambda flag: parse_precision(flag.value),
        "One type for K and V.",
    ),
    Flag("--quantization-param-path", "kv_cache.scales", _write_scales, as_text),
    Flag(
        "--disable-radix-cache",
        "kv_cache.prefix_caching",
        lambda d: not d.options.kv_cache.prefix_caching,
        lambda _: False,
    ),
    Flag("--page-size", "kv_cache.block_size", lambda d: explicit(d.options.kv_cache.block_size), as_int),
    Flag("--enable-hierarchical-cache", "kv_cache.offload", lambda d: bool(d.resolved.offload_gb)),
    Flag(
        "--hicache-size",
        "kv_cache.offload",
        lambda d: d.resolved.offload_gb or None,
        lambda flag: f"{as_int(flag)}GB",
        "In whole GB for each GPU.",
    ),
    Flag(
        "--disable-hybrid-swa-memory",
        "kv_cache.full_window",
        lambda d: d.options.kv_cache.full_window,
        lambda _: True,
    ),
    Flag(
        "--max-running-requests",
        "max_requests",
        lambda d: d.resolved.running_cap,
        as_int,
        "Unset, it is written only for a concurrency above SGLang's own cap.",
    ),
    Flag("--chunked-prefill-size", "chunked_prefill", _write_chunk, _read_chunk),
    Flag(
        "--attention-backend",
        "attention_backend",
        lambda d: d.resolved.wish.main,
        as_text,
        "`flash_attention: off` is torch_native.",
    ),
    Flag("--tp-size", "parallel.tensor", lambda d: above_one(d.options.parallel.tensor), as_int),
    Flag("--pp-size", "parallel.pipeline", lambda d: above_one(d.options.parallel.pipeline), as_int),
    Flag("--nnodes", "parallel.nodes", lambda d: above_one(d.options.parallel.nodes), as_int),
    Flag("--dp-size", "parallel.data", lambda d: above_one(d.options.parallel.data), as_int),
    Flag(
        resolve.DP_ATTENTION,
        "parallel.data",
        lambda _: None,
        note="Never written. Beside it, --dp-size counts groups and not copies, so both stay in `args`.",
        releases=history.SWITCHES_DP_ATTENTION,
    ),
    Flag(
        "--ep-size",
        "parallel.expert",
        lambda d: d.options.parallel.expert and above_one(d.options.parallel.tensor),
        note="The tensor-parallel size.",
    ),
    Flag(
        "--dcp-size",
        "parallel.context",
        lambda d: above_one(d.options.parallel.context),
        as_int,
        releases=history.CONTEXT_PARALLEL,
    ),
    Flag(
        "--speculative-algorithm",
        "speculation.method",
        lambda d: ALGORITHMS.get(d.options.speculation.chosen or ""),
        lambda flag: METHODS.get(flag.value.upper()),
        "NEXTN is another name of EAGLE.",
    ),
    Flag(
        "--speculative-draft-model-path",
        "speculation.model",
        lambda d: d.request.draft.source.text if d.request.draft else None,
        as_text,
    ),
    Flag("--speculative-draft-model-revision", None, _write_draft_revision, note="The draft's revision."),
    Flag("--speculative-num-steps", "speculation.tokens", _when_stated(lambda each: each.steps), as_int),
    Flag(
        "--speculative-eagle-topk",
        None,
        _when_stated(lambda each: each.branches),
        note="With `speculation.tokens`: one chain of guesses.",
    ),
    Flag(
        "--speculative-num-draft-tokens",
        None,
        _when_stated(lambda each: each.tokens, for_ngram=True),
        note="With `speculation.tokens`: one more than that.",
    ),
    Flag("--enable-lora", None, lambda d: bool(d.request.adapters), note="With `model.adapters`."),
    Flag("--lora-paths", "model.adapters", _write_adapters, _read_adapters),
    Flag("--enable-multimodal", "model.vision", lambda d: d.options.model.vision == "on", lambda _: "on"),
    Flag(
        "--disable-multimodal",
        "model.vision",
        lambda d: d.options.model.vision == "off" and not d.resolved.media.drops_tower,
        lambda _: "off",
        "The tower is still loaded.",
        history.TEXT_ONLY,
    ),
    Flag(
        "--language-model-only",
        None,
        lambda d: d.resolved.media.drops_tower,
        note="For `model.vision: off`, on the few models whose tower SGLang can leave out.",
        releases=history.TEXT_ONLY,
    ),
    Flag(
        "--enable-metrics",
        None,
        lambda _: True,
        note="For `status` and hang detection. It opens /metrics, which needs no API key.",
    ),
    Flag("--enable-cache-report", None, lambda _: True, note="Replies count their cached tokens."),
    # An imported command keeps these as args, which come last: so must they, for the same command.
    _for_nvfp4("prefill"),
    _for_nvfp4("decode"),
    Flag(
        "--mem-fraction-static",
        "memory_fraction",
        lambda d: d.options.memory_fraction and size_up(d.resolved, d.settings.context).fraction,
        _kept_exact(as_float),
        "Converted: SGLang's fraction leaves out the CUDA context, activations and graphs.",
    ),
    Flag("--max-total-tokens", "kv_cache.size", _write_tokens, _kept_exact(as_count), "Converted to tokens."),
    Flag(
        "--max-mamba-cache-size", "kv_cache.size", _write_states, _kept_exact(as_int), "For recurrent layers."
    ),
)


def review_flags(run: Run) -> Iterator[Finding]:
    """Passed flags that this release does not take as they are written."""
    request, release, passed = run.request, run.request.release, run.request.passed
    if (key := request.options.server.api_key_env) and (without := dropping(request, "--api-key")):
        message = f"--api-key would replace the key in {key}."
        yield rules.KEY_REPLACED.found(message, field=ARGS_KEY, fix="Drop the flag.", set=without)
    word = passed.value("--kv-cache-dtype")
    plain = ("auto", "bf16") if run.kernels.decode == "trtllm_mla" else ("auto", "bf16", "bfloat16")
    if word and word not in (*plain, *quantized_types(request)):
        message = f"SGLang {release} refuses --kv-cache-dtype {word} here."
        fix, key = "Set kv_cache.precision in place of the flag.", "kv_cache.precision"
        changes = {key: request.options.wanted_types[0], **dropping(request, "--kv-cache-dtype")}
        yield rules.TYPE_SPELLING.found(message, field=ARGS_KEY, fix=fix, set=changes)
    yield from _removed_flags(run) if release in history.STOPS_ON_REMOVED_FLAGS else ()
    if request.workers.copies > 1 and (run.replicas > 1 or request.options.parallel.nodes > 1):
        beside = "data-parallel attention" if run.replicas > 1 else "several nodes"
        message = f"SGLang cannot run copies with {beside}."
        yield setting(rules.COPIES_REFUSED, message, "parallel.data", None, "Run one copy.")
    for name in _COUNTS if release in history.PLAIN_COUNTS_ONLY else ():
        if (given := passed.last(name)) and given.value[-1:].isalpha() and (number := count(passed, name)):
            message = f"SGLang {release} cannot read {name} {given.value}."
            words = [*passed.words_without(given), name, str(number)]
            yield setting(rules.COUNT_SUFFIX, message, ARGS_KEY, words, f"Write {number}.")
    if (flag := passed.last("--config")) and flag.words[0] != flag.name:
        fix = "Move its settings into the profile."
        yield rules.NOT_MODELLED.found(f"SGLang ignores {flag.words[0]}.", field=ARGS_KEY, fix=fix)


def _removed_flags(run: Run) -> Iterator[Finding]:
    """They look like abbreviations of others."""
    passed, since = run.request.passed, str(history.STOPS_ON_REMOVED_FLAGS.since).removesuffix(".0")
    successors = {
        "--disable-cuda-graph": ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"],
        resolve.DP_ATTENTION: ["--attn-dp-size", str(run.replicas)],
    }
    for old in passed:
        if new := successors.get(name := old.words[0]):
            sizes = passed.called("--dp-size", "--attn-dp-size") if name == resolve.DP_ATTENTION else []
            fix = f"Use {' '.join(new)}{''.join(f' in place of it and {size.name}' for size in sizes[:1])}."
            words = [*passed.words_without(old, *sizes), *new]
            yield setting(rules.FLAG_REMOVED, f"SGLang {since} removed {name}.", ARGS_KEY, words, fix)
