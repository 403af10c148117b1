"""Measuring llama-cpp-python's server: text prompts only, and no count of cached tokens."""

from collections.abc import Sequence
from typing import ClassVar

from kvserve.backends.contract import sampler
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.sampler import Control, Post, Prompt, Sampler, Scored
from kvserve.backends.llamacpp.logprobs import ggml_controls
from kvserve.core.findings import Changes


class LlamaCppPythonSampler(Sampler):
    takes_ids = False
    # Each request takes the softmax of prompt x vocabulary values (llama.py, 0.3.38).
    longest_scored_prompt = 1024
    unpenalised: ClassVar = {"repeat_penalty": 1.0}

    def tokenize(self, post: Post, text: str) -> list[int]:
        return list(post("/extras/tokenize", {"input": text})["tokens"])

    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        length = self.exactly(count) if past_end else {"max_tokens": count}
        body = {"prompt": prompt, "temperature": 0, "logprobs": sampler.TOP_TOKENS}
        return sampler.keyed_by_text(post("/v1/completions", {**body, **length, **self.unpenalised}))

    def exactly(self, count: int) -> dict[str, object]:
        return {"max_tokens": count, "min_tokens": count}

    def scoring_changes(self, decision: Decision) -> Changes:
        # It keeps context x vocabulary x 4 bytes, which would swamp the cache in the memory figures.
        return {"backends.llamacpp-python.args": [*decision.options.args, "--logits_all", "true"]}

    def controls(self, decision: Decision) -> Sequence[Control]:
        return ggml_controls(decision)


SAMPLER = LlamaCppPythonSampler()
