"""Each engine's replies, as recorded from the real one."""

import json
from pathlib import Path

import pytest

from kvserve.backends.contract.sampler import get_sampler, top_of
from kvserve.compare.client import RequestFailed, timing_of
from kvserve.core.engines import BACKENDS

RECORDED = json.loads((Path(__file__).parent / "recorded/replies.json").read_text())


def replaying(recording):
    def post(path, body):
        assert path == recording["path"]
        return recording["reply"]

    return post


@pytest.mark.parametrize("backend", BACKENDS)
def test_four_shapes_of_reply_read_alike(backend):
    sampler = get_sampler(backend)
    cases = [("by_text", "The capital of France is", " Paris"), ("by_id", [504, 3575, 282, 4649, 314], 7042)]
    for name, prompt, paris in cases[: 1 + sampler.takes_ids]:
        scored = sampler.score(replaying(RECORDED[backend][name]), prompt, 3, past_end=True)
        assert (scored.prompt_tokens, [len(step.top) for step in scored.steps]) == (5, [4, 4, 4])
        assert scored.steps[0].token == paris
        assert scored.steps[0].top[paris] == pytest.approx(-0.8, abs=0.2)


def test_llama_server_has_no_entry_for_half_a_character():
    def entry(token, text, own):
        top = [{"id": token, "token": "\ufffd" if own != 3 else text, "bytes": [0] * own, "logprob": -1.0}]
        return {"id": token, "token": text, "bytes": [0] * 3, "top_logprobs": top}

    # As b9222 continues a Japanese greeting: six tokens, four entries.
    entries = [entry(247, "そ", 1), entry(26453, "の", 3), entry(220, "も", 1), entry(26453, "の", 3)]
    tokens = [7365, 247, 26453, 10391, 220, 26453]
    reply = {"tokens": tokens, "tokens_evaluated": 10, "completion_probabilities": entries}
    steps = get_sampler("llamacpp").score(lambda path, body: reply, [1], 6, past_end=True).steps
    assert [step.token for step in steps] == tokens
    assert [list(step.top) for step in steps] == [[], [247], [26453], [], [220], [26453]]


def test_a_text_that_stands_for_several_tokens_is_no_key():
    assert top_of([("a", -1), ("", -2), ("b", -3), ("\ufffd", -4), ("b", -5), ("c", None)]) == {"a": -1}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stream_gives_its_times_and_cached_tokens(backend):
    timing = timing_of(enumerate(RECORDED[backend]["stream"], 1), get_sampler(backend))
    assert (timing.first_token_s, timing.inter_token_s, timing.output_tokens) == (1, 1, 3)
    if backend == "llamacpp-python":
        assert timing.cached_tokens is None
    else:
        assert timing.cached_tokens >= 128


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "ended early"),
        ([*RECORDED["llamacpp-python"]["stream"][:2], "data: [DONE]"], "ended early"),
        (['data: {"error": {"message": "Context size has been exceeded."}}'], "Context size"),
    ],
)
def test_a_failure_under_status_200_is_a_failure(lines, cause):
    with pytest.raises(RequestFailed, match=cause):
        timing_of(enumerate(lines), get_sampler("llamacpp-python"))
