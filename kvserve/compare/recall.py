"""Ask for what the prompt said earlier, and collect answers to read side by side."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kvserve.compare import texts
from kvserve.compare.client import Client, transcript
from kvserve.compare.results import Answer
from kvserve.compare.texts import Question
from kvserve.compare.workload import Document, Material, Needle, Recollection, Workload

_CUED_TOKENS = 6
"""A space, four digits that may each be a token, and what follows them; or a short word."""

Task = Callable[[Client], Answer]


def tasks(workload: Workload, material: Material, own: Sequence[Question]) -> Iterator[Task]:
    # The longest document first: the drift measure has just put it into the cache.
    for document in reversed(material.documents):
        yield from (partial(_find, document, needle) for needle in document.needles)
    yield from (partial(_remember, recollection) for recollection in material.conversation)
    for question in (*texts.QUESTIONS[: workload.questions], *own):
        yield partial(
            _ask,
            question,
            own_answer_tokens(workload) if question.kind == "prompt" else workload.answer_tokens,
        )
    if not workload.quick:
        yield partial(_ask, texts.LONG_ANSWER, workload.long_generation_tokens)


def own_answer_tokens(workload: Workload) -> int:
    """An answer that is cut short would miss its expected strings for no fault of the cache."""
    return min(256, workload.context // 4)


def _find(document: Document, needle: Needle, client: Client) -> Answer:
    # A sentence to complete needs no chat template, and no thinking first.
    text = client.complete(f"{document.text}\n\n{needle.cue}", _CUED_TOKENS)
    name = f"{needle.depth:.0%} into {document.tokens:,} tokens"
    return Answer("needle", name, needle.cue, text, [needle.code], holds(text, [needle.code]))


def _remember(recollection: Recollection, client: Client) -> Answer:
    text = client.complete(f"{transcript(recollection.messages)} {recollection.cue}", _CUED_TOKENS, "\n")
    question, expected = recollection.messages[-1]["content"], [recollection.expected]
    return Answer("conversation", question, recollection.cue, text, expected, holds(text, expected))


def _ask(question: Question, count: int, client: Client) -> Answer:
    text = client.chat(question.messages, count)
    prompt = question.messages[0]["content"] if len(question.messages) == 1 else transcript(question.messages)
    correct = holds(text, question.expected) if question.expected else None
    return Answer(question.kind, question.name, prompt, text, list(question.expected), correct)


def holds(text: str, expected: Sequence[str]) -> bool:
    """Every expected string is there, in any letter case and spacing. 42 is not found in 1420."""

    def plain(words: str) -> str:
        return " ".join(words.casefold().split())

    def pattern(wanted: str) -> str:
        before = r"(?<!\d)" if wanted[:1].isdigit() else ""
        return before + re.escape(wanted) + (r"(?!\d)" if wanted[-1:].isdigit() else "")

    return all(re.search(pattern(plain(wanted)), plain(text)) for wanted in expected)
