"""Speculative decoding as --speculative-config asks for it, after config/speculative.py."""

import json
from contextlib import suppress
from typing import NamedTuple

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.effects import Effect, Kind
from kvserve.backends.contract.records import Request
from kvserve.backends.shared.makeup import has_mtp_layers, head_layers
from kvserve.backends.vllm.methods import LIKE_NGRAM, WORDS, method_named
from kvserve.model.description import Attention, Model
from kvserve.model.metadata import Metadata

FLAG = "--speculative-config"
TOKENS = "num_speculative_tokens"
UNSIZED = Effect(Kind.ADDS, "takes memory for this kind of speculative decoding")
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": TOKENS}
_OTHER_HEADS = ("eagle-", "dflash", "dspark", "medusa")
"""vLLM tells the method from such a word in the draft's name."""
_USUAL_TOKENS = 3
_KEY_FIELDS = {"method", "model", TOKENS}
_FREE_FIELDS = {
    *("prompt_lookup_min", "prompt_lookup_max", "draft_sample_method", "rejection_sample_method"),
    *("revision", "code_revision", "max_model_len", "enforce_eager", "disable_padded_drafter_batch"),
    *("draft_tensor_parallel_size", "use_local_argmax_reduction", "moe_backend", "attention_backend"),
}
"""They leave the weights and the cache as they are."""


class Drafting(NamedTuple):
    method: str | None
    """As a profile names it. None is one that kvserve does not size."""
    tokens: int
    layers: tuple[Attention, ...]
    """Those that the draft keeps in the model's pool."""


def is_part(flag: PassedFlag) -> bool:
    return flag.is_called(*_SHORTHANDS) or bool(_field(flag))


def carriers(flags: Passed) -> list[PassedFlag]:
    return [flag for flag in flags if flag.is_called(FLAG) or is_part(flag)]


def _field(flag: PassedFlag) -> str | None:
    stem, _, field = (flag.known.names[0] if flag.known else flag.name).partition(".")
    return field.replace("-", "_") if stem == FLAG and field else None


def fields_of(flag: PassedFlag) -> Metadata:
    """Raises ValueError where the flag needs a JSON object, and has none."""
    value: object = flag.value
    with suppress(ValueError, RecursionError):
        value = json.loads(flag.value)
    if field := _field(flag) or _SHORTHANDS.get(flag.name):
        return Metadata({field: value})
    if not isinstance(value, dict):
        raise ValueError("it takes a JSON object")
    return Metadata({name.replace("-", "_"): each for name, each in value.items() if each is not None})


def passed_config(flags: Passed) -> Metadata:
    """Dotted fields replace the JSON as a whole, and the shorthands add to either."""
    dotted = [flag for flag in flags if _field(flag)]
    config = Metadata()
    for flag in (*(dotted or flags.called(FLAG)[-1:]), *flags.called(*_SHORTHANDS)):
        with suppress(ValueError):
            config |= fields_of(flag)
    return config


def _method(config: Metadata) -> str | None:
    name = (config.text("model") or "").lower()
    if word := config.text("method") or (name in ("ngram", "[ngram]") and name):
        return method_named(word)
    if not name or any(word in name for word in _OTHER_HEADS):
        return None
    return "eagle3" if "eagle3" in name else "draft"


def is_sized(flag: PassedFlag) -> bool:
    with suppress(ValueError):
        config = fields_of(flag)
        is_named = config.text("method") or config.text("model")
        return config.keys() <= _KEY_FIELDS | _FREE_FIELDS and not (is_named and _method(config) is None)
    return True


def as_keys(config: Metadata) -> dict[str, object] | None:
    if (method := _method(config)) is None:
        return None
    model = None if method == "ngram" else config.text("model")
    keys = {"method": method, "model": model, "tokens": config.optional(TOKENS)}
    return {name: value for name, value in keys.items() if value}


def read(flag: PassedFlag) -> dict[str, object] | None:
    """None where the flag says more than the keys can, or only a part."""
    config = fields_of(flag)
    is_plain = config.keys() <= _KEY_FIELDS and config.text("method") not in LIKE_NGRAM
    # With no method, vLLM looks at the checkpoint. Told `draft_model`, it refuses an MTP or EAGLE head.
    is_guessed = not config.text("method") and _method(config) == "draft"
    return as_keys(config) if is_plain and not is_guessed and not is_part(flag) else None


def write(request: Request, drafting: Drafting) -> str:
    config: dict[str, object] = {"method": WORDS[drafting.method or ""], TOKENS: drafting.tokens}
    if request.draft and drafting.method != "ngram":
        source = request.draft.source
        config["model"] = source.text
        if not source.is_local and source.revision != "main":
            config["revision"] = source.revision
    return json.dumps(config)


def mtp_depth(model: Model) -> int:
    return Metadata(model.config).optional("num_nextn_predict_layers", "mtp_num_hidden_layers") or 1


def drafting_of(request: Request, flags: Passed) -> Drafting | None:
    asked, model = request.options.speculation, request.model
    method, draft = asked.chosen, request.draft.model if request.draft else None
    if not method:
        tokens = passed_config(flags).optional(TOKENS) or 1
        return Drafting(None, tokens, ()) if carriers(flags) else None
    layers: list[Attention] = []
    if method == "mtp" and not (draft and draft.layers and not has_mtp_layers(draft)):
        layers = head_layers(model, None) * min(mtp_depth(model), len(model.layers))
        if model.is_compressed:
            layers = [each.compressed(0, 0) for each in layers]  # it keeps only its window
    elif method == "eagle3" or (method != "ngram" and draft and draft.layers):
        layers = head_layers(model, draft)
    usual = mtp_depth(model) if method == "mtp" else _USUAL_TOKENS
    return Drafting(method, asked.tokens or usual, tuple(layers))
