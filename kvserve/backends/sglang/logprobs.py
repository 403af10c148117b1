"""Measuring SGLang. Only its own /generate names tokens by id."""

from kvserve.backends.contract import sampler
from kvserve.backends.contract.sampler import BatchingSampler, Post, Prompt, Scored, Step

# Each entry is [logprob, id, text].
_ID, _TEXT = 1, 2


class SglangSampler(BatchingSampler):
    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        by_text = isinstance(prompt, str)
        greedy = {"max_new_tokens": count, "temperature": 0, "ignore_eos": past_end, **self.unpenalised}
        body = {
            "text" if by_text else "input_ids": prompt,
            "sampling_params": greedy,
            "return_logprob": True,
            "top_logprobs_num": sampler.TOP_TOKENS,
            "return_text_in_logprobs": by_text,
        }
        meta, key = post("/generate", body)["meta_info"], _TEXT if by_text else _ID
        steps = [
            Step(chosen[key], sampler.top_of((entry[key], entry[0]) for entry in top or ()))
            for chosen, top in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        ]
        return Scored(steps, meta["prompt_tokens"])


SAMPLER = SglangSampler()
