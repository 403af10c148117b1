"""Real comparisons, cut down to the least that still gives a verdict."""

from dataclasses import replace

from kvserve.backends.contract.sampler import get_sampler
from kvserve.compare.client import Client
from kvserve.compare.divergence import top_k_kl
from kvserve.compare.session import Asked, Session
from kvserve.compare.texts import asked, sentences

SMALLEST = {
    "drift_prompts": 2,
    "drift_tokens": 16,
    "long_generation_tokens": 16,
    "document_tokens": (64,),
    "needles": 1,
    "conversation_tokens": 32,
    "facts": 1,
    "answer_tokens": 4,
    "input_lengths": (48,),
    "output_tokens": 3,
    "repeats": 1,
}


def compared(folder, profiles, *vary, **sizes):
    session = Session(Asked(profiles, vary, quick=True))
    session.workload = replace(session.workload, **SMALLEST | sizes)
    session.run(folder, lambda step, share: None)
    return session.comparison


def assert_sampler_contract(server, backend):
    """What every engine's logprobs.py promises, on a server of SmolLM2."""
    sampler = get_sampler(backend)
    client = Client(server.url, server.model, sampler)
    text = "The capital of France is"
    ids = client.tokenize(text)
    assert ids == [504, 3575, 282, 4649, 314]

    by_text = client.score(text, 3)
    assert (by_text.prompt_tokens, len(by_text.steps), by_text.steps[0].token) == (5, 3, " Paris")
    for step in by_text.steps:
        assert len(step.top) >= 18
        assert step.top[step.token] == max(step.top.values())
    # A list that is off by one position would differ by whole nats.
    resumed = client.score(text + " Paris", 1).steps[0]
    assert top_k_kl(by_text.steps[1].top, resumed.top) < 0.05

    if sampler.takes_ids:
        by_id = client.score(ids, 3)
        assert (by_id.prompt_tokens, by_id.steps[0].token) == (5, 7042)
        assert abs(by_id.steps[0].top[7042] - by_text.steps[0].top[" Paris"]) < 0.2
        assert client.encode(asked("Hi"), as_ids=True)[-4:] == [1, 520, 9531, 198]

    prompt = " ".join(sentences(14, seed=0))
    cold, reused = client.time(f"{prompt} Later,", 3), client.time(f"{prompt} Then", 3)
    assert (cold.output_tokens, reused.output_tokens) == (3, 3)
    if sampler.takes_ids:
        assert cold.cached_tokens <= 1
        assert reused.cached_tokens >= 128
    else:
        assert reused.cached_tokens is None
