"""Measuring vLLM. Its log-probabilities are those before any penalty or temperature."""

from collections.abc import Sequence
from typing import ClassVar

from kvserve.backends import sampling
from kvserve.backends.records import Decision
from kvserve.backends.sampling import Control, Messages, Post, Prompt, QuietOnMiss, Scored, Step, Token


class VllmSampler(QuietOnMiss):
    # A model's generation_config.json may set one.
    unpenalised: ClassVar = {"repetition_penalty": 1.0}

    def tokenize(self, post: Post, text: str) -> list[int]:
        return list(post("/tokenize", {"prompt": text})["tokens"])

    def tokenize_chat(self, post: Post, messages: Messages) -> list[int]:
        return list(post("/tokenize", {"messages": messages, **sampling.NO_THINKING})["tokens"])

    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        by_id = not isinstance(prompt, str)
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": past_end}
        wanted = {"logprobs": sampling.TOP_TOKENS, "return_tokens_as_token_ids": by_id}
        scored = sampling.keyed_by_text(post("/v1/completions", {**body, **wanted, **self.unpenalised}))
        if not by_id:
            return scored
        steps = [
            Step(_id(step.token), {_id(key): step.top[key] for key in step.top}) for step in scored.steps
        ]
        return Scored(steps, scored.prompt_tokens)

    def controls(self, decision: Decision) -> Sequence[Control]:
        return [sampling.BATCHED, sampling.other_chunks(decision, 256)]


def _id(placeholder: Token) -> int:
    return int(str(placeholder).removeprefix("token_id:"))


SAMPLER = VllmSampler()
