"""Walk a server along the baseline's own tokens, and compare what each would have said next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvserve.backends.contract.sampler import Prompt, Step, is_named
from kvserve.compare import texts
from kvserve.compare.client import Client, RequestFailed, all_at_once
from kvserve.compare.divergence import Top, interval_over, mean_over, same_top_token, top_k_kl
from kvserve.compare.results import Drift, PromptDrift
from kvserve.compare.texts import Question
from kvserve.compare.workload import Workload

# Tokens after a mismatch are wasted, and so is a request for too few.
_FIRST_STRIDE = 4
_LONGEST_STRIDE = 64
_VOCABULARY_PROBE = "Zürich's 12,345 quokkas\n\tprint(x_1)  東京"

Advance = Callable[[], None]


@dataclass(frozen=True)
class Trace:
    """What the baseline wrote after one prompt."""

    name: str
    prompt: Prompt
    prompt_tokens: int
    steps: Sequence[Step]

    def prefix(self, length: int) -> Prompt:
        tokens = [step.token for step in self.steps[:length]]
        if isinstance(self.prompt, str):
            return self.prompt + "".join(map(str, tokens))
        return self.prompt + [int(token) for token in tokens]


@dataclass(frozen=True)
class Reference:
    traces: Sequence[Trace]
    vocabulary: list[int]


def prompt_count(workload: Workload, own: Sequence[Question]) -> int:
    return len(own) + workload.drift_prompts + 2


def record(
    client: Client,
    workload: Workload,
    own: Sequence[Question],
    document: str,
    *,
    as_ids: bool,
    advance: Advance,
) -> Reference:
    """The document comes last, so that the questions about it find it in the cache."""
    questions = [*own, *texts.DRIFT_PROMPTS[: workload.drift_prompts], texts.LONG_ANSWER]
    traces = []
    for question in questions:
        is_long = question is texts.LONG_ANSWER
        count = workload.long_generation_tokens if is_long else workload.drift_tokens
        prompt = client.encode(question.messages, as_ids=as_ids)
        traces.append(_trace(client, question.name, prompt, count, past_end=is_long))
        advance()
    prompt = client.tokenize(document) if as_ids else document
    traces.append(_trace(client, "long document", prompt, workload.drift_tokens, past_end=True))
    advance()
    return Reference(traces, client.tokenize(_VOCABULARY_PROBE))


def _trace(client: Client, name: str, prompt: Prompt, count: int, *, past_end: bool) -> Trace:
    scored = client.score(prompt, count, past_end=past_end)
    # Text cannot be continued past a token that has none.
    end = next((at + 1 for at, step in enumerate(scored.steps) if not is_named(step.token)), None)
    return Trace(name, prompt, scored.prompt_tokens, scored.steps[:end])


def follow(client: Client, trace: Trace) -> list[Top | None]:
    """This server's likeliest tokens after each of the baseline's prefixes.

    While it writes the baseline's tokens, one request covers many positions. After the first that
    differs, the baseline's prefix is sent again.
    """
    tops: list[Top | None] = []
    stride = _FIRST_STRIDE
    while (start := len(tops)) < len(trace.steps):
        expected = trace.steps[start : start + stride]
        scored = client.score(trace.prefix(start), len(expected))
        # A text prefix may split into other tokens than those that it was written with.
        if scored.prompt_tokens != trace.prompt_tokens + start or not scored.steps:
            tops.append(None)
            stride = 1
            continue
        stride = min(stride * 2, _LONGEST_STRIDE)
        for step, wanted in zip(scored.steps, expected, strict=False):
            tops.append(step.top)
            if step.token != wanted.token:
                stride = _FIRST_STRIDE
                break
    return tops


def measure(
    client: Client, reference: Reference, into: Drift, advance: Advance, *, concurrent: bool = False
) -> None:
    if client.tokenize(_VOCABULARY_PROBE) != reference.vocabulary:
        raise RequestFailed("its tokenizer is not the baseline's")

    def walk(trace: Trace) -> list[Top | None]:
        tops = follow(client, trace)
        advance()
        return tops

    traces = list(reference.traces)
    summarise(traces, all_at_once(walk, traces) if concurrent else list(map(walk, traces)), into)
    if into.kl is None:
        raise RequestFailed("the engine gave no log-probabilities")


def summarise(traces: Sequence[Trace], followed: Sequence[Sequence[Top | None]], into: Drift) -> None:
    into.drift_by_prompt, agreements = [], []
    for trace, tops in zip(traces, followed, strict=True):
        pairs = [
            (step.top, top) if step.top and top else None for step, top in zip(trace.steps, tops, strict=True)
        ]
        agreed = [float(same_top_token(*pair)) for pair in pairs if pair]
        by_position = [round(top_k_kl(*pair), 9) if pair else None for pair in pairs]
        into.drift_by_prompt.append(PromptDrift(trace.name, by_position, int(sum(agreed))))
        agreements += [agreed] if agreed else []
    if divergences := [values for prompt in into.drift_by_prompt if (values := measured(prompt))]:
        into.kl, into.kl_interval = mean_over(divergences), interval_over(divergences)
        into.top1_agreement, into.top1_interval = mean_over(agreements), interval_over(agreements)
    into.positions = sum(map(len, divergences))


def measured(prompt: PromptDrift) -> list[float]:
    return [value for value in prompt.kl if value is not None]
