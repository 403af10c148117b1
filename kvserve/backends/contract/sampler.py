"""What differs by engine when a running server is measured. Each package's logprobs.py fills it in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from kvserve.backends import load_part
from kvserve.backends.contract.records import Decision
from kvserve.core.findings import Changes

TOP_TOKENS = 20
"""The longest list that vLLM gives without a flag."""
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
"""Templates that have this switch answer at once; the others ignore it."""

Token = int | str
"""An id where the prompt was ids; else the token's text."""
Prompt = list[int] | str
Messages = Sequence[Mapping[str, str]]


class Post(Protocol):
    def __call__(self, path: str, body: Mapping[str, object]) -> Any:
        """The JSON reply. The served model's name is added to the body."""


@dataclass(frozen=True)
class Step:
    token: Token
    top: Mapping[Token, float]
    """The likeliest tokens and their log-probabilities. Empty where the engine left them out."""


@dataclass(frozen=True)
class Scored:
    steps: Sequence[Step]
    prompt_tokens: int


@dataclass(frozen=True)
class Control:
    """A change that leaves the mathematics alone, and moves only the rounding."""

    description: str
    changes: Changes = field(default_factory=dict)
    concurrent: bool = False
    """The prompts are sent all at once, so the engine batches them."""


def other_chunks(decision: Decision, tokens: int) -> Control:
    tokens *= 2 if decision.options.chunked_prefill == tokens else 1
    return Control(f"prefill in chunks of {tokens} tokens", {"chunked_prefill": tokens})


class Sampler(ABC):
    """Replies of another shape raise KeyError, TypeError or ValueError."""

    takes_ids: ClassVar[bool] = True
    """Prompts may be token ids, which unlike text cannot be split in two ways."""
    longest_scored_prompt: ClassVar[int | None] = None
    unpenalised: ClassVar[Mapping[str, object]] = {}
    """Request fields that undo a repetition penalty which is on by default."""

    @abstractmethod
    def tokenize(self, post: Post, text: str) -> list[int]:
        """The ids of a plain prompt, with BOS if the model takes one."""

    def tokenize_chat(self, post: Post, messages: Messages) -> list[int] | None:
        """The ids of a conversation in the model's template, where the engine gives them."""
        return None

    @abstractmethod
    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        """Up to `count` greedy tokens. With `past_end`, the end of the answer does not stop it."""

    def exactly(self, count: int) -> dict[str, object]:
        """Fields of /v1/completions that yield this many tokens."""
        return {"max_tokens": count, "ignore_eos": True}

    def cached_tokens(self, chunk: Mapping[str, Any]) -> int | None:
        """From the chunk of a stream that holds its usage. None where the engine does not say."""
        count: int | None = (chunk["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        return count

    def scoring_changes(self, decision: Decision) -> Changes:
        """What a server needs to give log-probabilities. Memory and speed are measured without it."""
        return {}

    @abstractmethod
    def controls(self, decision: Decision) -> Sequence[Control]:
        """Best first. The first that starts and moves the logits sets the noise floor."""


class BatchingSampler(Sampler):
    """What vLLM and SGLang have in common."""

    # A model's generation_config.json may set one.
    unpenalised: ClassVar = {"repetition_penalty": 1.0}

    def tokenize(self, post: Post, text: str) -> list[int]:
        return list(post("/tokenize", {"prompt": text})["tokens"])

    def tokenize_chat(self, post: Post, messages: Messages) -> list[int]:
        """SGLang 0.5.9 refuses messages; 0.5.16 takes them."""
        return list(post("/tokenize", {"messages": messages, **NO_THINKING})["tokens"])

    def cached_tokens(self, chunk: Mapping[str, Any]) -> int:
        """Some releases leave the count out when it is 0."""
        return super().cached_tokens(chunk) or 0

    def controls(self, decision: Decision) -> Sequence[Control]:
        return [Control("the prompts sent all at once", concurrent=True), other_chunks(decision, 256)]


def get_sampler(backend: str) -> Sampler:
    sampler: Sampler = load_part(backend, "logprobs", "SAMPLER")
    return sampler


def top_of(pairs: Iterable[tuple[Token, float | None]]) -> dict[Token, float]:
    """Without -inf (null in JSON), and without texts that stand for several tokens."""
    top: dict[Token, float] = {}
    repeated: set[Token] = set()
    for token, logprob in pairs:
        if token in top:
            repeated.add(token)
        elif logprob is not None and is_named(token):
            top[token] = float(logprob)
    return {token: logprob for token, logprob in top.items() if token not in repeated}


def is_named(token: Token) -> bool:
    """Part of a UTF-8 character, and some special tokens, have no text of their own."""
    return isinstance(token, int) or (token != "" and "\ufffd" not in token)


def keyed_by_text(reply: Mapping[str, Any]) -> Scored:
    """The shape of OpenAI's /v1/completions."""
    logprobs = reply["choices"][0]["logprobs"]
    pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    steps = [Step(token, top_of((top or {}).items())) for token, top in pairs]
    return Scored(steps, reply["usage"]["prompt_tokens"])
