"""A checkpoint's tokenizer, if it is one that llama.cpp is known to reproduce.

With the wrong splitter a model still answers simple questions, while most texts get wrong tokens.
So the whole pipeline must match, and nothing is taken on a name.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvserve.core.errors import ModelError, UsageError
from kvserve.core.textfile import read_text
from kvserve.core.units import MIB
from kvserve.model.description import Model
from kvserve.model.local import read_json
from kvserve.model.metadata import Metadata

_SPLITTERS = {
    "smollm": [
        {"type": "Digits", "individual_digits": True},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    ],
}
_UNUSUAL_BPE = (
    "dropout",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
    "ignore_merges",
)


@dataclass(frozen=True)
class Vocabulary:
    splitter: str
    tokens: list[str]
    kinds: list[str]
    merges: list[str]
    special: dict[str, int]
    chat_template: str | None


def not_convertible(reason: str) -> ModelError:
    return ModelError(
        f"kvserve cannot convert this model to GGUF: {reason}. "
        "Name a GGUF of it as model.gguf (repo:quant, or a file)."
    )


def read_vocabulary(folder: Path, model: Model) -> Vocabulary:
    if not (folder / "tokenizer.json").is_file():
        raise not_convertible("it has no tokenizer.json")
    tokenizer = Metadata(read_json(folder / "tokenizer.json"))
    settings_file = folder / "tokenizer_config.json"
    settings = Metadata(read_json(settings_file) if settings_file.is_file() else {})
    try:
        splitter = _recognise(tokenizer, settings)
        ids: dict[str, int] = dict(tokenizer["model"]["vocab"])
        added = {token["id"]: token for token in tokenizer.get("added_tokens", ())}
        ids |= {token["content"]: number for number, token in added.items()}
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
        by_id = {number: text for text, number in ids.items()}
        size = model.vocab_size or 0
        if max(by_id) >= size:
            raise not_convertible("its tokenizer has more tokens than the model")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise not_convertible("its tokenizer.json has an unknown layout") from error
    named = {role: _special(settings, role) for role in ("bos", "eos", "unk", "pad")}
    return Vocabulary(
        splitter=splitter,
        tokens=[by_id.get(number, f"[PAD{number}]") for number in range(size)],
        kinds=[_kind(added.get(number), number in by_id) for number in range(size)],
        merges=merges,
        special={role: ids[text] for role, text in named.items() if text in ids},
        chat_template=_chat_template(folder / "chat_template.jinja", settings),
    )


def _chat_template(file: Path, settings: Metadata) -> str | None:
    if file.is_file():
        try:
            return read_text(file, MIB)
        except UsageError as error:
            raise ModelError(f"{error}.") from error
    named = settings.get("chat_template")
    if isinstance(named, list):
        usual = (each for each in named if isinstance(each, dict) and each.get("name") == "default")
        return Metadata(next(usual, {})).text("template")
    return settings.text("chat_template")


def _recognise(tokenizer: Metadata, settings: Metadata) -> str:
    bpe, first = tokenizer.section("model"), tokenizer.section("pre_tokenizer")
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in first.get("pretokenizers", [first])
    ]
    is_plain = (
        bpe.get("type") == "BPE"
        and not any(bpe.get(key) for key in _UNUSUAL_BPE)
        and not tokenizer.get("normalizer")
        and tokenizer.section("post_processor").text("type") in (None, "ByteLevel")
        and not settings.get("add_bos_token")
        and not any(token.get("lstrip") or token.get("rstrip") for token in tokenizer.get("added_tokens", ()))
    )
    splitter = next((name for name, known in _SPLITTERS.items() if steps == known), None)
    if not is_plain or splitter is None:
        raise not_convertible("its tokenizer is not one that kvserve recognises")
    return splitter


def _special(settings: Metadata, role: str) -> str:
    return settings.text(f"{role}_token") or settings.section(f"{role}_token").text("content") or ""


def _kind(added: dict[str, Any] | None, is_used: bool) -> str:
    if added:
        return "CONTROL" if added.get("special") else "USER_DEFINED"
    return "NORMAL" if is_used else "UNUSED"
