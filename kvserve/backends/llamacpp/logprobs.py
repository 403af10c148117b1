"""Measuring llama-server. Only its own /completion lists every token that it generated."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from kvserve.backends.contract import sampler
from kvserve.backends.contract.records import Decision
from kvserve.backends.contract.sampler import Control, Messages, Post, Prompt, Sampler, Scored, Step


class LlamaCppSampler(Sampler):
    unpenalised: ClassVar = {"repeat_penalty": 1.0}

    def tokenize(self, post: Post, text: str) -> list[int]:
        return list(post("/tokenize", {"content": text, "add_special": True})["tokens"])

    def tokenize_chat(self, post: Post, messages: Messages) -> list[int]:
        text = post("/apply-template", {"messages": messages, **sampler.NO_THINKING})["prompt"]
        return self.tokenize(post, text)

    def score(self, post: Post, prompt: Prompt, count: int, *, past_end: bool) -> Scored:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": past_end}
        wanted = {"n_probs": sampler.TOP_TOKENS, "return_tokens": True}
        reply = post("/completion", {**body, **wanted, **self.unpenalised})
        return Scored(
            list(_steps(reply, "token" if isinstance(prompt, str) else "id")), reply["tokens_evaluated"]
        )

    def cached_tokens(self, chunk: Mapping[str, Any]) -> int | None:
        count = super().cached_tokens(chunk)
        if count is None and "timings" in chunk:
            return int(chunk["usage"]["prompt_tokens"] - chunk["timings"]["prompt_n"])
        return count

    def controls(self, decision: Decision) -> Sequence[Control]:
        return ggml_controls(decision)


def ggml_controls(decision: Decision) -> list[Control]:
    """A restart is bit-identical, and so is a reused prefix. Another attention kernel is not."""
    other = "on" if decision.settings.flash_attention is False else "off"
    return [
        Control(f"flash attention {other}", {"flash_attention": other}),
        sampler.other_chunks(decision, 16),
    ]


def _steps(reply: Mapping[str, Any], key: str) -> Iterator[Step]:
    """A token that ends in the middle of a character has no entry; the one that completes it has."""
    entries = list(reversed(reply.get("completion_probabilities") or ()))
    skipped = False
    for token in reply["tokens"]:
        if entries and entries[-1]["id"] == token and (skipped or not _completes_earlier(entries[-1])):
            entry = entries.pop()
            top = sampler.top_of((each[key], each["logprob"]) for each in entry["top_logprobs"])
            yield Step("" if skipped and key == "token" else entry[key], top)
            skipped = False
        else:
            yield Step(token if key == "id" else "", {})
            skipped = True


def _completes_earlier(entry: Mapping[str, Any]) -> bool:
    own = next((each["bytes"] for each in entry["top_logprobs"] if each["id"] == entry["id"]), None)
    return own is not None and len(entry["bytes"]) > len(own)


SAMPLER = LlamaCppSampler()
