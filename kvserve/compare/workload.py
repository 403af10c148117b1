"""How much is asked of each server, and the prompts that are cut to size for it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvserve.backends.contract.sampler import Messages
from kvserve.compare import texts
from kvserve.core.errors import UsageError

SHORTEST_CONTEXT = 512
SHORTEST_INPUT = 32
_HEADROOM = 96
"""Tokens left free for a chat template, a question and a short answer."""

CountTokens = Callable[[str], int]


@dataclass(frozen=True)
class Workload:
    quick: bool
    context: int
    """The least that any variant has."""
    drift_prompts: int
    drift_tokens: int
    long_generation_tokens: int
    document_tokens: tuple[int, ...]
    needles: int
    conversation_tokens: int
    facts: int
    questions: int
    answer_tokens: int
    input_lengths: tuple[int, ...]
    concurrency: tuple[int, ...]
    output_tokens: int
    repeats: int


_FULL = Workload(
    quick=False,
    context=0,
    drift_prompts=12,
    drift_tokens=64,
    long_generation_tokens=1024,
    document_tokens=(),
    needles=9,
    conversation_tokens=4096,
    facts=6,
    questions=4,
    answer_tokens=256,
    input_lengths=(1024, 8192),
    concurrency=(1, 8),
    output_tokens=64,
    repeats=5,
)
_QUICK = replace(
    _FULL,
    quick=True,
    drift_prompts=6,
    long_generation_tokens=512,
    document_tokens=(8192,),
    needles=5,
    conversation_tokens=1024,
    facts=3,
    questions=2,
    input_lengths=(4096,),
    concurrency=(1,),
    repeats=3,
)
_FULL_ON_CPU = replace(
    _FULL, conversation_tokens=1024, input_lengths=(256, 1024), concurrency=(1, 4), output_tokens=32
)
_QUICK_ON_CPU = replace(
    _QUICK,
    drift_prompts=4,
    drift_tokens=16,
    long_generation_tokens=64,
    document_tokens=(384,),
    needles=3,
    conversation_tokens=128,
    facts=3,
    questions=1,
    answer_tokens=40,
    input_lengths=(192,),
    output_tokens=8,
)


def size_workload(
    context: int,
    *,
    quick: bool,
    on_gpu: bool,
    input_lengths: Sequence[int] = (),
    concurrency: Sequence[int] = (),
) -> Workload:
    if context < SHORTEST_CONTEXT:
        raise UsageError(f"a comparison needs a context of {SHORTEST_CONTEXT} tokens or more, not {context}")
    base = ((_FULL_ON_CPU, _QUICK_ON_CPU), (_FULL, _QUICK))[on_gpu][quick]
    room = context - _HEADROOM
    longest = room - base.output_tokens
    for length in input_lengths:
        if not SHORTEST_INPUT <= length <= longest:
            raise UsageError(
                f"--input-lengths {length} does not suit a context of {context}; "
                f"write {SHORTEST_INPUT} to {longest}"
            )
    documents = base.document_tokens or (max(room // 4, 256), room)
    return replace(
        base,
        context=context,
        long_generation_tokens=min(base.long_generation_tokens, room),
        document_tokens=_capped(documents, room - base.drift_tokens),
        conversation_tokens=min(base.conversation_tokens, room // 2),
        answer_tokens=min(base.answer_tokens, room // 3),
        input_lengths=_capped(input_lengths or base.input_lengths, longest),
        concurrency=tuple(sorted({1, *(concurrency or base.concurrency)})),
    )


def _capped(lengths: Sequence[int], ceiling: int) -> tuple[int, ...]:
    return tuple(sorted({min(length, ceiling) for length in lengths}))


@dataclass(frozen=True)
class Needle:
    depth: float
    cue: str
    """The start of the sentence that holds the code."""
    code: str


@dataclass(frozen=True)
class Document:
    tokens: int
    text: str
    needles: Sequence[Needle]


@dataclass(frozen=True)
class Recollection:
    messages: Messages
    cue: str
    """The start of the answer."""
    expected: str


@dataclass(frozen=True)
class Material:
    """The same text goes to every variant. It is sized once, with the baseline's tokenizer."""

    documents: Sequence[Document]
    conversation: Sequence[Recollection]
    fillers: dict[int, str]
    """For timed requests, by input length."""


def make_material(workload: Workload, count: CountTokens) -> Material:
    return Material(
        [make_document(tokens, workload.needles, count) for tokens in workload.document_tokens],
        _conversation(workload, count),
        # A timed request adds a few tokens at either end.
        {length: " ".join(_filler(length - 10, length, count)) for length in workload.input_lengths},
    )


def make_document(tokens: int, needle_count: int, count: CountTokens) -> Document:
    codes = random.Random(tokens).sample(range(1000, 10000), needle_count)
    needles = [
        Needle(at / max(1, needle_count - 1), cue, str(code))
        for at, (cue, code) in enumerate(zip(texts.NEEDLES, codes, strict=False))
    ]
    facts = [f"{needle.cue} {needle.code}." for needle in needles]
    lines = _filler(tokens - count(" ".join(facts)), tokens, count)
    total = len(lines)
    for needle, fact in reversed(list(zip(needles, facts, strict=True))):
        lines.insert(round(needle.depth * total), fact)
    return Document(tokens, " ".join(lines), needles)


def _conversation(workload: Workload, count: CountTokens) -> list[Recollection]:
    facts = texts.FACTS[: workload.facts]
    opening = f"Please remember this. {' '.join(fact for fact, *_ in facts)}"
    turns = [opening, "I will remember that."]
    lines = _filler(workload.conversation_tokens * 3 // 4 - count(opening), 1, count)
    size = max(3, len(lines) // 8 + 1)
    for start in range(0, len(lines), size):
        turns += [
            f"Some news from the village: {' '.join(lines[start : start + size])}",
            "Thank you for the news.",
        ]
    history = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return [
        Recollection([*history, *texts.asked(question)], cue, expected)
        for _, question, cue, expected in facts
    ]


def _filler(tokens: int, seed: int, count: CountTokens) -> list[str]:
    """As many whole sentences as stay within `tokens`, and at least one."""
    lines = texts.sentences(max(1, tokens // 8), seed)
    while len(lines) > 1 and (used := count(" ".join(lines))) > tokens:
        lines = lines[: max(1, min(len(lines) - 1, len(lines) * tokens // used))]
    return lines
