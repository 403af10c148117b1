"""Measuring vLLM. Its log-probabilities are those before any penalty or temperature."""

from collections.abc import Sequence

from kvserve.backends.contract import sampler
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.sampler import BatchingSampler, Control, Post, Prompt, Scored, Step, Token
from kvserve.backends.vllm.resolve import ARGS, Run


class VllmSampler(BatchingSampler):
    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        by_id = not isinstance(prompt, str)
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": past_end}
        wanted = {"logprobs": sampler.TOP_TOKENS, "return_tokens_as_token_ids": by_id}
        scored = sampler.keyed_by_text(post("/v1/completions", {**body, **wanted, **self.unpenalised}))
        if not by_id:
            return scored
        steps = [
            Step(_id(step.token), {_id(key): step.top[key] for key in step.top}) for step in scored.steps
        ]
        return Scored(steps, scored.prompt_tokens)

    def controls(self, decision: Decision[Run]) -> Sequence[Control]:
        """Its CPU kernels can give the same bits for any batch or chunk. A wider type cannot."""
        request, usual = decision.request, super().controls(decision)
        if request.gpus or decision.settings.k != decision.resolved.dtype:
            return usual
        flags = decision.resolved.flags
        kept = flags.words_without(*flags.called("--dtype"))
        wider = {ARGS: [*kept, "--dtype", "float32"], "backends.vllm.kv_cache.precision": "auto"}
        return [Control("32-bit arithmetic", wider), *usual]


def _id(placeholder: Token) -> int:
    return int(str(placeholder).removeprefix("token_id:"))


SAMPLER = VllmSampler()
