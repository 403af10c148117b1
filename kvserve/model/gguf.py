"""A model's description from its GGUF headers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvserve.model.description import Model, NotUnderstood, Weights
from kvserve.model.families import BY_GGUF
from kvserve.model.gguf_header import Header
from kvserve.model.gguf_layers import layers_of
from kvserve.model.metadata import Metadata
from kvserve.model.ollama import needed_repair

ARCHITECTURES = tuple(name for name, family in BY_GGUF.items() if family.cache)
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every file of the model that this file is part of, the first one first."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[3]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)]


def describe_gguf(headers: Sequence[Header]) -> Model:
    everything = Metadata(headers[0]["metadata"])
    family = everything.text("general.architecture")
    prefix = f"{family}."
    keys = Metadata({key.removeprefix(prefix): v for key, v in everything.items() if key.startswith(prefix)})
    parts: Counter[str] = Counter()
    for header in headers:
        parts.update(header["part_bytes"])
    routed = _widest(keys, "expert_used_count") * _widest(keys, "expert_feed_forward_length")
    model = Model(
        family=family,
        max_context=keys.optional("context_length"),
        unscaled_context=keys.optional("rope.scaling.original_context_length"),
        dtype="f16",
        hidden_size=keys.optional("embedding_length"),
        ffn_size=max(routed, _widest(keys, "feed_forward_length")) or None,
        vocab_size=keys.optional("vocab_size")
        or everything.section("tokenizer.ggml.tokens").optional("length"),
        tied_embeddings=not any(name.partition(".")[0] == "output" for name in parts),
        experts=keys.optional("expert_count") or 0,
        weights=Weights(parts.total(), tensors=tuple(parts.items())),
        config=keys,
        needed_repair=needed_repair(family, keys, parts),
    )
    try:
        return replace(model, layers=layers_of(keys, family))
    except NotUnderstood as reason:
        return replace(model, unknown_reason=str(reason))


def _widest(keys: Metadata, key: str) -> int:
    """Of a key that holds one number, or one for each layer."""
    listed = keys.get(key)
    if not isinstance(listed, list):
        return keys.optional(key) or 0
    return max((each for each in listed if isinstance(each, int) and 0 < each < 2**31), default=0)
