"""Findings about what llama.cpp loads beside the model: a draft, a projector and adapters."""

from collections.abc import Iterator

from kvserve.backends.llamacpp import history, rules
from kvserve.backends.llamacpp.drafts import prediction_layers
from kvserve.backends.llamacpp.resolve import Runtime, Server
from kvserve.backends.llamacpp.spellings import SPECULATION_TYPES
from kvserve.core.findings import Finding, Severity
from kvserve.model.quirks import Quirk

_ARGS = "backends.llamacpp.args"
_SINCE = {"mtp": history.DRAFT_TYPES, "eagle3": history.EAGLE3, "ngram": history.NGRAM_DRAFTS}
_MOST_VOCABULARY_GAP = 128


def review_files(runtime: Runtime) -> Iterator[Finding]:
    request = runtime.request
    for key, known in request.companions.items():
        model, wanted = known.model, "clip" if key == "model.vision" else runtime.architecture
        if not model.weights:
            yield _unsized(f"The size of {known.source.text} is not known.", key)
        elif not key.startswith("speculation") and wanted and model.family not in (None, wanted):
            message = f"{known.source.text} has the architecture {model.family}, not {wanted}."
            yield _unusable(message, key)
        elif key.startswith("model.adapters") and not any(".lora_" in name for name, _ in model.tensors):
            yield _unusable(f"{known.source.text} is no LoRA adapter.", key)
    for known in request.passed_adapters:
        if not known.model.weights:
            yield _unsized(f"The size of {known.source.text} is not known.", _ARGS)
        elif runtime.architecture not in (None, known.model.family):
            yield rules.COMPANION_UNUSABLE.found(
                f"{known.source.text} has the architecture {known.model.family}, not {runtime.architecture}.",
                field=_ARGS,
                fix="Name a file that suits the model, or drop --lora-scaled.",
                set={_ARGS: runtime.args_without_scaled_adapters},
            )
    if request.options.model.vision == "on" and not runtime.projector_bytes and request.source.files:
        yield rules.NO_PROJECTOR.found(
            "No projector goes with this GGUF, so the server takes text only.",
            field="model.vision",
            fix="Name the projector's GGUF as model.vision, or remove the key.",
            set={"model.vision": None},
        )
    if request.adapters:
        message = f"{', '.join(request.adapters)} will apply to every request, under the model's own name."
        yield rules.ADAPTERS_APPLY.found(message, field="model.adapters")


def review_speculation(server: Server) -> Iterator[Finding]:
    request = server.request
    methods = [method for method, name in SPECULATION_TYPES.items() if name in server.speculation_types]
    draft = server.draft.model if request.draft and server.draft else None
    for method in methods:
        if method in _SINCE and server.release not in _SINCE[method]:
            yield rules.NEEDS_NEWER.found(
                f"llama-server {request.release} cannot speculate with {method}.",
                field="speculation.method",
                fix=f"Upgrade to {_SINCE[method].since} or later, or do without speculation.",
                set={"speculation": None},
                severity=Severity.ERROR,
            )
    if "mtp" in methods and not draft:
        yield from _review_mtp(server)
    if draft and "eagle3" in methods and draft.family not in (None, "eagle3"):
        yield _unusable(f"The draft has the architecture {draft.family}, not eagle3.", "speculation")
    elif draft and draft.weights and not draft.layers:
        yield _unsized(f"The draft's cache is not sized: {draft.unknown_reason}.", "speculation.model")
    ours, theirs = server.model.vocab_size, draft and draft.vocab_size
    if methods == ["draft"] and ours and theirs and abs(ours - theirs) > _MOST_VOCABULARY_GAP:
        yield rules.DRAFT_VOCABULARY.found(
            f"The draft has {theirs:,} tokens in its vocabulary, and the model {ours:,}.",
            field="speculation.model",
            fix="Take a draft of the model's own family, or do without speculation.",
            set={"speculation": None},
        )
    known = SPECULATION_TYPES.values()
    for name in server.speculation_types:
        if name.startswith("draft-") and name not in known:
            yield _unsized(f"--spec-type {name} takes memory in a way of its own.", "backends.llamacpp.args")


def _review_mtp(server: Server) -> Iterator[Finding]:
    model, architecture = server.model, server.architecture
    names = [name for name, _ in model.tensors]
    if names and not (
        prediction_layers(model) and any(f"blk.{server.blocks - 1}." in f"{name}." for name in names)
    ):
        # Given a repository, the engine looks for a second file that holds them.
        is_local = server.request.source.is_local
        yield (rules.COMPANION_UNUSABLE if is_local else rules.MTP_UNCONFIRMED).found(
            "The GGUF has no layers for multi-token prediction.",
            field="speculation",
            fix="Name the GGUF that holds them as speculation.model, or do without speculation.",
            set={"speculation": None},
        )
    elif architecture and not (server.has(Quirk.LLAMACPP_MTP) or server.has(Quirk.LLAMACPP_MTP_FIRST)):
        yield _unusable(f"llama.cpp has no multi-token prediction for {architecture}.", "speculation")
    elif not server.has(Quirk.LLAMACPP_MTP_FIRST) and server.release not in history.MTP_FOR_MANY:
        yield rules.MTP_UNCONFIRMED.found(
            f"This build may lack multi-token prediction for {architecture or 'this model'}.",
            field="speculation.method",
            fix="Try it, or upgrade the engine.",
        )


def _unusable(message: str, key: str) -> Finding:
    fix = f"Name a file that suits the model, or remove {key}."
    return rules.COMPANION_UNUSABLE.found(message, field=key, fix=fix, set={key: None})


def _unsized(message: str, key: str) -> Finding:
    return rules.MEMORY_UNCOUNTED.found(message, field=key, fix="Only a launch can tell whether it fits.")
