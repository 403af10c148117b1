"""Measuring vLLM. Its log-probabilities are those before any penalty or temperature."""

from kvserve.backends import sampling
from kvserve.backends.sampling import BatchingSampler, Post, Prompt, Scored, Step, Token


class VllmSampler(BatchingSampler):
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


def _id(placeholder: Token) -> int:
    return int(str(placeholder).removeprefix("token_id:"))


SAMPLER = VllmSampler()
