"""Measuring SGLang. Only its own /generate names tokens by id."""

from collections.abc import Sequence
from typing import ClassVar

from kvserve.backends import sampling
from kvserve.backends.records import Decision
from kvserve.backends.sampling import Control, Messages, Post, Prompt, QuietOnMiss, Scored, Step

# Each entry is [logprob, id, text].
_ID, _TEXT = 1, 2


class SglangSampler(QuietOnMiss):
    unpenalised: ClassVar = {"repetition_penalty": 1.0}

    def tokenize(self, post: Post, text: str) -> list[int]:
        return list(post("/tokenize", {"prompt": text})["tokens"])

    def tokenize_chat(self, post: Post, messages: Messages) -> list[int]:
        """0.5.9 refuses messages; 0.5.16 takes them."""
        return list(post("/tokenize", {"messages": messages, **sampling.NO_THINKING})["tokens"])

    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        by_text = isinstance(prompt, str)
        greedy = {"max_new_tokens": count, "temperature": 0, "ignore_eos": past_end, **self.unpenalised}
        body = {
            "text" if by_text else "input_ids": prompt,
            "sampling_params": greedy,
            "return_logprob": True,
            "top_logprobs_num": sampling.TOP_TOKENS,
            "return_text_in_logprobs": by_text,
        }
        meta, key = post("/generate", body)["meta_info"], _TEXT if by_text else _ID
        steps = [
            Step(chosen[key], sampling.top_of((entry[key], entry[0]) for entry in top or ()))
            for chosen, top in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        ]
        return Scored(steps, meta["prompt_tokens"])

    def controls(self, decision: Decision) -> Sequence[Control]:
        return [sampling.BATCHED, sampling.other_chunks(decision, 256)]


SAMPLER = SglangSampler()
