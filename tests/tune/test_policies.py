"""The tree, the curve and the simulators, against slower and plainer ways to the same figure."""

import random
from collections import OrderedDict
from itertools import combinations, takewhile

import pytest

from kvserve.tune.curve import LruCurve, best_hit_rate
from kvserve.tune.policies.contract import HostTier
from kvserve.tune.policies.llamacpp import LlamaCache
from kvserve.tune.policies.sglang import SglangCache
from kvserve.tune.policies.vllm import VllmCache
from kvserve.tune.reading import read_trace
from kvserve.tune.replay import sample, token_ids
from tests.tune.made_up import conversations, requests_of, write_lines


def drawn(seed, count=60, outputs=(0, 1, 5, 40)):
    draw, prompts = random.Random(seed), [[1]]
    while len(prompts) < count:
        start = draw.choice(prompts)[: draw.choice((0, 3, 20, 60, 60))]
        prompts.append(start + draw.choices(range(3), k=draw.randint(not start, 20)))
    return prompts, requests_of(prompts, draw.choices(outputs, k=count))


def common(ours, theirs):
    return len(list(takewhile(bool, (a == b for a, b in zip(ours, theirs, strict=False)))))


def token_by_token(prompts, capacity):
    held, hits = OrderedDict(), []
    for prompt in prompts:
        prefixes = [tuple(prompt[: at + 1]) for at in range(len(prompt))]
        hits.append(len(list(takewhile(held.__contains__, prefixes))))
        for prefix in reversed(prefixes):
            held[prefix] = held.pop(prefix, None)
        while len(held) > capacity:
            held.popitem(last=False)
    return hits


@pytest.mark.parametrize("seed", range(3))
def test_paths_and_replayed_tokens_share_what_the_prompts_share(seed):
    prompts, requests = drawn(seed, 30)
    tokens = token_ids(requests, 512)
    sent = [[token for segment in request.path for token in tokens[segment]] for request in requests]
    for a, b in combinations(range(30), 2):
        shared = common(prompts[a], prompts[b])
        assert requests[a].shares_with(requests[b]) == shared == common(sent[a], sent[b])


@pytest.mark.parametrize("capacity", [80, 150, 400, 10**6])
def test_the_curve_and_the_host_tier_are_least_recently_used(capacity, monkeypatch):
    monkeypatch.setattr("kvserve.tune.curve._GROUP", 7)
    prompts, requests = drawn(capacity, outputs=[0])
    hits, host = token_by_token(prompts, capacity), HostTier(capacity)
    assert LruCurve(requests).at(capacity) == pytest.approx(sum(hits) / sum(map(len, prompts)))
    assert [host.use(each) for each in requests] == [
        min(n, len(p) - 1) for n, p in zip(hits, prompts, strict=True)
    ]


def caches(tokens, block, **more):
    sizes = {"tokens": tokens, "context": 128, **more}
    return [
        VllmCache(**sizes, block=block, batch_tokens=32, batch_requests=6),
        VllmCache(**sizes, block=block, batch_tokens=512, batch_requests=99, reuses_empty_blocks=False),
        SglangCache(**sizes, page=block, chunk=16),
    ]


@pytest.mark.parametrize("block", [1, 4, 16])
@pytest.mark.parametrize("clients", [1, 9])
def test_a_large_cache_finds_every_whole_block_and_a_small_one_fewer(block, clients):
    prompts, requests = drawn(block)
    endless = zip(token_by_token(prompts, 10**6), prompts, strict=True)
    best = [min(hit, len(prompt) - 1) // block * block for hit, prompt in endless]
    for cache in caches(2**16, block) + caches(128, block, host_tokens=2**16):
        assert cache.simulate(requests, clients).cached == best
    for cache in caches(128, block):
        cached = cache.simulate(requests, clients).cached
        assert all(0 <= ours <= most for ours, most in zip(cached, best, strict=True))
        assert 0 < sum(cached) < sum(best)
    for cache in caches(128, block, reuses=False):
        assert not any(cache.simulate(requests, clients).cached)


def test_vllm_preempts_the_newest_when_answers_outgrow_the_pool():
    requests = requests_of([[first] * 16 for first in range(2)], [33, 33])
    for tokens, preemptions in ((96, 0), (80, 1)):
        cache = VllmCache(tokens=tokens, context=64, block=16, batch_tokens=512, batch_requests=8)
        assert cache.simulate(requests, 2).preemptions == preemptions


@pytest.mark.parametrize(("is_reworked", "cached"), [(False, 99), (True, 0)])
def test_only_older_llama_servers_keep_a_prompt_larger_than_their_ram(is_reworked, cached):
    requests = requests_of([[1] * 100, [2] * 100, [1] * 100], [2] * 3)
    cache = LlamaCache(
        tokens=256, context=256, host_tokens=50, slots=1, shares_pool=False, is_reworked=is_reworked
    )
    assert cache.simulate(requests, 1).cached == [0, 0, cached]


def test_a_sample_keeps_conversations_whole():
    prompts = [[0] * 4 + [1 + talk] * 20 * turn for turn in (1, 2, 3, 4) for talk in range(100)]
    requests = requests_of(prompts, [1] * 400)
    assert best_hit_rate(sample(requests, 40)) == pytest.approx(best_hit_rate(requests), abs=0.01)


def test_recorded_runs_of_vllm_and_sglang(tmp_path):
    """The engines counted these in test_on_vllm_and_sglang.py, where an endless cache would hit 64%."""
    rows = conversations(5, 30, 32, longest=330, outputs=(1, 2, 12))
    requests = read_trace(write_lines(tmp_path / "trace.jsonl", rows)).requests
    cache = VllmCache(tokens=640, context=384, block=128, batch_tokens=2048, batch_requests=128)
    outcome = cache.simulate(requests, 4)
    assert (outcome.hit_rate(requests), outcome.preemptions) == (pytest.approx(0.2006, abs=0.0001), 1)
    outcome = SglangCache(tokens=768, context=384, page=1, chunk=2048).simulate(requests, 1)
    assert outcome.hit_rate(requests) == pytest.approx(0.4665, abs=0.0001)
