"""vLLM's findings on speculation, adapters and media."""

from collections.abc import Iterator

from kvserve.backends.shared.makeup import has_mtp_layers
from kvserve.backends.vllm import adapters, history, rules, speculation
from kvserve.backends.vllm.resolve import ARGS, Run
from kvserve.backends.vllm.speculation import Drafting
from kvserve.core.findings import Changes, Finding
from kvserve.model.description import Model
from kvserve.model.quirks import Quirk

_COUNT_KEYS = {"n_predict", "num_lookahead_tokens", "speculators_config"}
"""With one of these, a draft's config.json says how many tokens it guesses."""


def review_features(run: Run) -> Iterator[Finding]:
    if run.drafting:
        yield from _speculation(run, run.drafting)
    yield from _adapters(run)
    if run.request.options.model.vision not in (None, "on", "off"):
        yield rules.IGNORED.found(
            "model.vision has no effect: vLLM takes the tower from the checkpoint, and loads no projector.",
            field="model.vision",
            fix="Remove the key.",
            set={"model.vision": None},
        )


def _without(run: Run, *names: str) -> Changes:
    return {ARGS: run.flags.words_without(*run.flags.called(*names))}


def _draft_obstacle(run: Run, draft: Model) -> str | None:
    model, release = run.request.model, run.request.release
    sizes = {model.vocab_size, draft.vocab_size}
    if release not in history.DRAFT_MODELS:
        return f"with a draft model before {history.DRAFT_MODELS.since}"
    if len(sizes) > 1 and all(sizes):
        return f"with a draft whose vocabulary has {draft.vocab_size:,} tokens, not {model.vocab_size:,}"
    return None


def _obstacle(run: Run, drafting: Drafting) -> str | None:
    request, model, release = run.request, run.request.model, run.request.release
    draft, config = request.draft, speculation.passed_config(run.flags)
    is_mtp, depth = drafting.method == "mtp", speculation.mtp_depth(model)
    is_headless = bool(model.config) and not (request.answer or draft or model.experts or model.is_recurrent)
    is_early = model.is_recurrent and release not in history.SPECULATES_ON_ANY_STATE
    may_state = is_mtp or (draft and (not draft.model.config or draft.model.config.keys() & _COUNT_KEYS))
    is_due = speculation.TOKENS in config or (drafting.method and not may_state)
    lacks_tokens = config and is_due and not config.optional(speculation.TOKENS)
    obstacles = {
        f"without a count of {speculation.TOKENS}": lacks_tokens,
        "by MTP with a model that has no MTP layer": is_mtp and is_headless and not has_mtp_layers(model),
        f"by {drafting.tokens} tokens with {depth} MTP layers": is_mtp
        and drafting.tokens > depth
        and drafting.tokens % depth,
        "on these recurrent layers": is_early and not model.has(Quirk.GATED_ATTENTION),
        "on recurrent layers with prefix caching": is_early and run.caches_prefixes,
        "with a draft whose heads do not divide over the GPUs": draft
        and any(each.heads % run.tensor for each in drafting.layers),
    }
    found = next((words for words, holds in obstacles.items() if holds), None)
    return found or (_draft_obstacle(run, draft.model) if draft and drafting.method == "draft" else None)


def _doubt(run: Run, drafting: Drafting) -> str | None:
    request, model, method = run.request, run.request.model, drafting.method
    has_head = method not in (None, "ngram")
    is_gated = any(layer.state and layer.state.kind == "gated-delta" for layer in model.layers)
    doubts = {
        "Nothing says that the model has an MTP layer": method == "mtp"
        and not (request.answer or request.draft or has_mtp_layers(model) or is_gated),
        "The size of the draft is unknown": model.weights and run.loaded[-1].draft is None,
        "Only some drafts run beside pipeline stages in this release": has_head
        and not request.answer
        and len(run.stages) > 1
        and request.release not in history.DRAFT_ON_LAST_STAGE,
        "Not every attention backend verifies guesses on a cache that is shared out": run.shards > 1,
        "These recurrent layers may keep no state for each guess": request.release
        not in history.SPECULATES_ON_CONVOLUTIONS
        and any(layer.state and layer.state.kind in ("conv", "linear") for layer in model.layers),
        "The CPU may have no kernel to verify guesses": not request.gpus and has_head,
    }
    return next((words for words, holds in doubts.items() if holds), None)


def _speculation(run: Run, drafting: Drafting) -> Iterator[Finding]:
    changes: dict[str, object] = {"speculation": None}
    if flags := speculation.carriers(run.flags):
        changes[ARGS] = run.flags.words_without(*flags)
    if obstacle := _obstacle(run, drafting):
        message = f"vLLM {run.request.release} cannot speculate {obstacle}."
        fix = "Correct that, or do without speculation."
        yield rules.SPECULATION_REFUSED.found(message, field="speculation", fix=fix, set=changes)
    elif doubt := _doubt(run, drafting):
        fix = "Try it, or do without speculation."
        yield rules.FEATURE_UNKNOWN.found(f"{doubt}.", field="speculation", fix=fix, set=changes)


def _adapters(run: Run) -> Iterator[Finding]:
    lora, highest = run.lora, adapters.highest_rank(run.request)
    if not lora:
        return
    on_host, fix = run.flags.number("--max-cpu-loras"), "Drop the flag."
    if highest > adapters.RANKS[-1]:
        message = f"An adapter has a rank of {highest}, and vLLM takes at most {adapters.RANKS[-1]}."
        fix, changes = "Merge it into the model.", {"model.adapters": None}
        yield rules.ADAPTERS_REFUSED.found(message, field="model.adapters", fix=fix, set=changes)
    elif lora.rank < highest or lora.rank not in adapters.RANKS:
        ranks = ", ".join(str(rank) for rank in adapters.RANKS if rank >= highest)
        message = f"--max-lora-rank is {lora.rank}, and must be one of {ranks} here."
        yield rules.ADAPTERS_REFUSED.found(message, field=ARGS, fix=fix, set=_without(run, "--max-lora-rank"))
    elif on_host is not None and on_host < lora.slots:
        message = f"--max-cpu-loras {on_host} is below the {lora.slots} adapters on the GPU."
        yield rules.ADAPTERS_REFUSED.found(message, field=ARGS, fix=fix, set=_without(run, "--max-cpu-loras"))
    elif run.loaded[0].adapters is None:
        message = "The size of the slots for adapters is unknown, as the model's layers are."
        yield rules.FEATURE_UNKNOWN.found(message, field="model.adapters")
