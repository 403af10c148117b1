"""The public traces, and what the real engines counted on samples of one. Both are other people's files."""

import gzip
import json
import random

import pytest

from kvserve.tune.curve import LruCurve, best_hit_rate
from kvserve.tune.policies.llamacpp import LlamaCache
from kvserve.tune.policies.sglang import SglangCache
from kvserve.tune.policies.vllm import VllmCache
from kvserve.tune.reading import read_trace
from tests.support import reference
from tests.tune.made_up import requests_of

pytestmark = pytest.mark.slow
MOONCAKE = "traffic/traces/mooncake-conversation.jsonl.gz"


def test_mooncakes_ceiling():
    traffic = read_trace(reference(MOONCAKE))
    assert traffic.count == 12031
    assert round(best_hit_rate(traffic.requests), 3) == 0.374
    assert LruCurve(traffic.requests).at(10**9) == pytest.approx(best_hit_rate(traffic.requests))


def test_azures_lengths():
    traffic = read_trace(reference("traffic/traces/azure-2023-conversation.csv.gz"))
    assert (traffic.count, traffic.lengths["prompt"]["p99"], traffic.has_prefixes) == (19366, 4142, False)


def as_it_was_sent(rows, count, keep, to, longest, output):
    """One conversation in `keep`, with `to` token ids for each hash, which seeds them."""
    prompts, outputs = [], []
    for row in rows:
        hashes, length = row["hash_ids"], -(-row["input_length"] * to // 512)
        if len(prompts) < count and length <= longest and random.Random(hashes[:2][-1]).randrange(keep) == 0:
            blocks = (random.Random(each).choices(range(260, 512), k=to) for each in hashes)
            prompts.append([token for block in blocks for token in block][:length])
            outputs.append(output or max(1, row["output_length"] * to // 512))
    return requests_of(prompts, outputs)


def cache_in(run):
    given = run["cache"]
    sizes = {"tokens": given["tokens"], "context": given["tokens"]}
    if run["engine"] == "vllm":
        return VllmCache(**sizes, block=given["block"], batch_tokens=2048, batch_requests=128)
    if run["engine"] == "sglang":
        return SglangCache(**sizes, page=1, chunk=512)
    on_host = given["ram_bytes"] // given["token_bytes"]
    return LlamaCache(**sizes, host_tokens=on_host, slots=given["slots"], shares_pool=given["unified"])


def test_recorded_runs_are_within_two_points():
    rows = list(map(json.loads, gzip.decompress(reference(MOONCAKE).read_bytes()).splitlines()))
    runs = map(json.loads, reference("traffic/tools/runs.jsonl").read_text().splitlines())
    for run in (run for run in runs if "sliding" not in run["title"]):
        requests = as_it_was_sent(rows, **run["shape"])
        outcome = cache_in(run).simulate(requests, run["clients"])
        real = sum(run["cached"]) / sum(request.prompt for request in requests)
        preempted = run["counters"].get("vllm:num_preemptions_total", 0)
        assert outcome.hit_rate(requests) == pytest.approx(real, abs=0.02), run["title"]
        assert outcome.preemptions == pytest.approx(preempted, rel=0.2, abs=2), run["title"]
        assert run["clients"] > 1 or outcome.cached == run["cached"], run["title"]
