"""SGLang's findings on speculation, adapters, media, quantizing and the ways to split a model."""

from collections.abc import Iterator

from kvserve.backends.sglang import history, rules, variables
from kvserve.backends.sglang.kernels import PLAIN, has_gated_delta, is_on_amd
from kvserve.backends.sglang.layout import draft_layers
from kvserve.backends.sglang.resolve import ARGS_KEY, Drafting, Run, dropping, passing
from kvserve.backends.sglang.rules import setting
from kvserve.backends.sglang.weights import loaded_of
from kvserve.backends.shared.makeup import has_mtp_layers, stated_ranks
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.units import format_size
from kvserve.model.config_weights import expert_counts
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_CONTEXT = "parallel.context"
_NEED_THEIR_CHECKPOINT = ("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16")
_SPLIT_LATENTS = ("flashinfer", "flashmla", "trtllm_mla", "cutedsl_mla", "dsa", "aiter")


def review_features(run: Run) -> Iterator[Finding]:
    if run.drafting:
        yield from _speculation(run, run.drafting)
        yield from _draft_settings(run, run.drafting)
    yield from _adapters(run)
    yield from _media(run)
    yield from _quantization(run)
    yield from _context_parallel(run)
    yield from _experts(run)


def _obstacle(run: Run, method: str) -> str | None:
    request, release, model = run.request, run.request.release, run.request.model
    is_staged = (
        request.options.parallel.pipeline > 1 and "--disaggregation-mode" not in request.unsized.values()
    )
    takes_adapters = method == "ngram" or (method != "draft" and release in history.ADAPTERS_BESIDE_HEADS)
    splits_drafts = is_on_amd(request) or release in history.CONTEXT_PARALLEL_DRAFTS
    is_headless = bool(model.config) and not (request.draft or model.experts or model.is_recurrent)
    vocabularies = {model.vocab_size, request.draft and request.draft.model.vocab_size} - {None}
    obstacles = {
        "with another vocabulary": method == "draft"
        and len(vocabularies) > 1
        and release in history.CHECKS_DRAFT_VOCABULARY,
        "with pipeline stages": is_staged and not variables.is_set(request, "SGLANG_ENABLE_PP_SPEC"),
        "with data-parallel attention": run.replicas > 1 and method in ("draft", "ngram"),
        "with adapters": run.lora and not takes_adapters,
        "with parallel.context": run.ranks.context > 1
        and (not splits_drafts or (model.is_mla and run.kernels.decode in ("fa3", "trtllm_mla"))),
        "on the CPU": method == "ngram" and not request.gpus and release not in history.NGRAM_ON_CPU,
        "with a model that has no MTP layer": method == "mtp" and is_headless and not has_mtp_layers(model),
        "with a draft whose heads do not divide over the GPUs": request.draft
        and any(each.heads % run.ranks.attention for each in draft_layers(run)),
    }
    return next((words for words, holds in obstacles.items() if holds), None)


def _speculation(run: Run, drafting: Drafting) -> Iterator[Finding]:
    request, model, method = run.request, run.request.model, drafting.method
    if obstacle := _obstacle(run, method):
        message = f"SGLang {request.release} cannot speculate by {method} {obstacle}."
        yield setting(rules.SPECULATION_REFUSED, message, "speculation", None, "Do without speculation.")
    elif method == "mtp" and not (request.draft or has_mtp_layers(model) or has_gated_delta(model)):
        message = "Nothing says that the model has an MTP layer."
        yield setting(rules.FEATURE_UNKNOWN, message, "speculation", None, "Try it, or do without it.")
    elif run.kernels.decode == PLAIN or not request.gpus:
        message = f"{run.kernels.decode or 'The CPU'} may have no kernel to verify guesses."
        yield setting(rules.FEATURE_UNKNOWN, message, "speculation", None, "Try it, or do without it.")
    elif request.model.weights and loaded_of(run).draft is None:
        message = "The size of the draft is unknown."
        yield rules.FEATURE_UNKNOWN.found(message, field="speculation.model", fix="Name a local copy.")


def _draft_settings(run: Run, drafting: Drafting) -> Iterator[Finding]:
    request, kernels, release = run.request, run.kernels, run.request.release
    takes_pages = {"flashinfer"}
    if drafting.method != "ngram":
        takes_pages |= {"fa3", "triton"} if release in history.TRITON_TAKES_PAGED_TREES else {"fa3"}
    is_paged = (kernels.page or 1) > 1 and kernels.main not in takes_pages
    if drafting.branches > 1 and (is_paged or "trtllm_mha" in (kernels.prefill, kernels.decode)):
        yield rules.SPECULATION_REFUSED.found(
            f"{kernels.main} with blocks of {kernels.page} cannot verify a tree of guesses.",
            field=ARGS_KEY,
            fix=f"Guess one chain, with {drafting.branches_flag} 1.",
            set=passing(request, drafting.branches_flag, "1"),
        )
    if not request.model.is_recurrent or not kernels.prefix_caching:
        return
    if run.wish.saves_states and drafting.tokens > run.state_interval:
        message = f"Recurrent layers with prefix caching verify at most {run.state_interval} tokens a step."
        changes: Changes = {
            "speculation.tokens": None,
            **dropping(request, "--speculative-num-draft-tokens", "--speculative-num-steps"),
        }
        yield rules.SPECULATION_REFUSED.found(
            message, field="speculation.tokens", fix="Guess fewer.", set=changes
        )
    elif not run.wish.saves_states and release in history.STATES_AND_DRAFTS_NEED_BUFFER:
        message = f"SGLang {release} cannot speculate on recurrent layers with its default prefix cache."
        if has_gated_delta(request.model) and not is_on_amd(request):
            changes = passing(request, "--mamba-scheduler-strategy", "extra_buffer")
            fix = "Pass --mamba-scheduler-strategy extra_buffer."
            yield rules.SPECULATION_REFUSED.found(message, field=ARGS_KEY, fix=fix, set=changes)
        else:
            fix = "Turn prefix caching off."
            yield setting(rules.SPECULATION_REFUSED, message, "kv_cache.prefix_caching", False, fix)


def _adapters(run: Run) -> Iterator[Finding]:
    request, lora = run.request, run.lora
    if not lora:
        return
    if name := next(iter(request.adapters), None):
        message = f"Clients must ask for {request.served_name}:{name}; {name} alone gets the base model."
        yield rules.ADAPTER_NAMES.found(message, field="model.adapters")
    highest = max(filter(None, stated_ranks(request)), default=0)
    if not lora.has_paths and not (lora.rank and lora.modules):
        message = "Without adapters, --enable-lora needs --max-lora-rank and --lora-target-modules."
        fix, changes = "Name adapters, or drop the flag.", dropping(request, "--enable-lora")
        yield rules.ADAPTERS_REFUSED.found(message, field=ARGS_KEY, fix=fix, set=changes)
    elif lora.rank and highest > lora.rank:
        message = f"An adapter has a rank of {highest}, above --max-lora-rank {lora.rank}."
        changes = dropping(request, "--max-lora-rank")
        yield rules.ADAPTERS_REFUSED.found(message, field=ARGS_KEY, fix="Drop the flag.", set=changes)
    elif request.adapters and not request.gpus:
        message = "SGLang's adapters may need pinned memory, which fails without a GPU's driver."
        yield setting(rules.FEATURE_UNKNOWN, message, "model.adapters", None, "Try it, or do without them.")
    elif request.adapters and loaded_of(run).adapters is None:
        fix = "Name local copies, or pass --max-lora-rank and --lora-target-modules."
        yield rules.FEATURE_UNKNOWN.found(
            "The size of the adapters is unknown.", field="model.adapters", fix=fix
        )


def _media(run: Run) -> Iterator[Finding]:
    request, model, vision = run.request, run.request.model, run.request.options.model.vision
    if vision == "off" and run.media.is_served:
        message = f"SGLang {request.release} has no text-only mode, so it still takes images."
        yield setting(rules.IGNORED, message, "model.vision", None, "Upgrade SGLang, or remove the key.")
    elif vision not in (None, "on", "off"):
        message = "SGLang takes the tower from the checkpoint, and loads no projector."
        yield setting(rules.IGNORED, message, "model.vision", None, "Remove the key.")
    came_later = model.has(Quirk.TWO_HEAD_SIZES) and request.release not in history.TEXT_ONLY
    if run.media.drops_tower and model.layers and (came_later or not model.has(Quirk.SGLANG_DROPS_TOWER)):
        message = f"SGLang {request.release} refuses --language-model-only for this model."
        changes = {"model.vision": "off", **dropping(request, "--language-model-only")}
        yield rules.TOWER_REFUSED.found(message, field=ARGS_KEY, fix="Use model.vision: off.", set=changes)


def _quantization(run: Run) -> Iterator[Finding]:
    request, model = run.request, run.request.model
    if not run.quantization or not model.weights or not model.layers:
        return
    changes = dropping(request, "--quantization", "--torchao-config")
    share = model.weights.total_bytes // (run.ranks.tensor * request.options.parallel.pipeline)
    free = min((gpu.free_bytes or gpu.total_bytes or share for gpu in request.gpus), default=share)
    if run.quantization in _NEED_THEIR_CHECKPOINT and model.config:
        message = f"--quantization {run.quantization} needs a checkpoint that is quantized so."
        fix = "Name such a checkpoint, or drop the flag."
        yield rules.QUANTIZATION_REFUSED.found(message, field=ARGS_KEY, fix=fix, set=changes)
    elif share - run.offloaded_weights > free:
        message = f"SGLang may load all {format_size(share)} of a GPU's weights before it quantizes them."
        yield rules.FEATURE_UNKNOWN.found(message, field=ARGS_KEY, fix="Name a quantized checkpoint.")


def _context_parallel(run: Run) -> Iterator[Finding]:
    request, model, size = run.request, run.request.model, run.request.options.parallel.context
    if size == 1:
        return
    backend, fix = run.kernels.decode, "Keep each request's cache on one GPU."
    if model.is_mla:
        is_known = backend in _SPLIT_LATENTS or (
            backend == "fa3" and request.release in history.FA3_SPLITS_CONTEXT
        )
    else:
        has_copies = all(each.kv_heads * size <= run.ranks.attention for each in model.attentions)
        is_known = backend == "triton" and has_copies and not model.has_window
    if request.release not in history.CONTEXT_PARALLEL:
        message = f"SGLang {request.release} has no decode context parallelism."
        yield setting(rules.SPLIT_REFUSED, message, _CONTEXT, None, fix)
    elif run.ranks.attention % size:
        message = f"{size} does not divide the {run.ranks.attention} GPUs that share the attention."
        yield setting(rules.SPLIT_REFUSED, message, _CONTEXT, None, fix)
    elif (run.offload_gb or run.offload_ratio) and model.layers and (not model.is_mla or model.is_sparse):
        message = "SGLang can offload a cache that is shared out only for dense MLA."
        yield setting(rules.SPLIT_REFUSED, message, _CONTEXT, None, fix)
    elif not is_known:
        message = f"{backend or 'The attention backend'} may not share out this model's cache."
        advice = "It is made for MLA, and for triton where several GPUs hold the same K/V head."
        yield setting(rules.FEATURE_UNKNOWN, message, _CONTEXT, None, advice)


def _experts(run: Run) -> Iterator[Finding]:
    request, ranks, config = run.request, run.ranks, Metadata(run.request.model.config)
    experts, width, _ = expert_counts(config)
    blocks = config.section("quantization_config").get("weight_block_size")
    block = blocks[0] if isinstance(blocks, list) and blocks and isinstance(blocks[0], int) else 0
    is_checked = (
        experts and block and request.release in history.EXPERTS_IN_WHOLE_BLOCKS and not is_on_amd(request)
    )
    if request.model.experts % ranks.experts:
        message = f"{request.model.experts} experts do not divide over {ranks.experts} GPUs."
        changes = {"parallel.expert": None, **dropping(request, "--ep-size", "--moe-a2a-backend")}
        fix = "Give each GPU a slice of every expert."
        is_padded = "--ep-num-redundant-experts" in request.unsized.values()
        severity = Severity.WARNING if is_padded else None
        yield rules.SPLIT_REFUSED.found(
            message, field="parallel.expert", fix=fix, set=changes, severity=severity
        )
    elif is_checked and ranks.tensor > ranks.experts and width * ranks.experts % (ranks.tensor * block):
        message = (
            f"Split over {ranks.tensor // ranks.experts} GPUs, an expert is not whole FP8 blocks of {block}."
        )
        whole = {"parallel.expert": True, **dropping(request, "--ep-size")}
        if experts % ranks.tensor:
            yield setting(
                rules.SPLIT_REFUSED, message, "parallel.tensor", 1, "Use fewer GPUs for each layer."
            )
        else:
            fix = "Give each GPU whole experts."
            yield rules.SPLIT_REFUSED.found(message, field="parallel.expert", fix=fix, set=whole)
