"""Predictions against the real llama-server's own count, on seeded traces and settings."""

import json
import random

import httpx
import pytest

from kvserve.planning.api import plan
from kvserve.tune.reading import read_trace
from kvserve.tune.replay import replay
from kvserve.tune.traffic import quiet
from tests.supervise.harness import llama_profile, running, write_profile
from tests.support import kvserve
from tests.tiny_models import tiny_model
from tests.tune.made_up import conversations, write_lines

pytestmark = pytest.mark.slow


def drawn_settings(seed):
    draw = random.Random(seed)
    slots = draw.choice((1, 2, 3, 4))
    cache = {
        "precision": draw.choice(("f16", "q8_0")),
        "offload": ("0", "1MiB", "2MiB", "auto")[seed % 4],
    }
    pool = {"max_requests": slots + draw.choice((1, 3))} if seed // 4 % 2 else {}
    return {"context": draw.choice((512, 700, 1024)), "concurrency": slots, "kv_cache": cache, **pool}


@pytest.mark.parametrize("seed", range(8))
def test_the_prediction_is_within_two_points(seed, tmp_path):
    profile = write_profile(tmp_path, llama_profile(tiny_model("dense", tmp_path)), **drawn_settings(seed))
    rows = conversations(seed, 100, block=(16, 64, 7)[seed % 3], outputs=(1, 2, 6))
    run = replay(plan(profile), read_trace(write_lines(tmp_path / "trace.jsonl", rows)), 100, 1, quiet)
    assert run.requests > 60
    assert run.predicted_hit_rate == pytest.approx(run.hit_rate, abs=0.02)


def test_a_sliding_model_is_replayed_with_no_prediction(tmp_path):
    profile = write_profile(tmp_path, llama_profile(tiny_model("swa", tmp_path)))
    trace = write_lines(tmp_path / "trace.jsonl", conversations(1, 30, outputs=(1,)))
    report = json.loads(
        kvserve("tune", profile, "--trace", trace, "--replay", "--sample", 20, "--json").stdout
    )
    assert (report["current"]["hit_rate"], report["replay"]["predicted_hit_rate"]) == (None, None)
    assert report["replay"]["requests"] == 20
    assert report["replay"]["hit_rate"] > 0
    assert json.loads(kvserve("status", "--all", "--json").stdout) == []


def test_a_running_server_tells_its_lengths_and_gets_a_longer_context(tmp_path):
    profile = write_profile(tmp_path, llama_profile(tiny_model("dense", tmp_path)), context=256)
    with running(profile, "--set=context=512") as up:
        url, cached = up.ready().url, []
        for length in (200, 300, 400, 1500):
            body = {"prompt": [300] * length, "max_tokens": 5, "ignore_eos": True}
            reply = httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=60).json()
            cached += [reply["usage"]["prompt_tokens_details"]["cached_tokens"]] if "usage" in reply else []
        report = json.loads(kvserve("tune", "test", "--write", tmp_path / "better.yaml", "--json").stdout)
    with running(profile) as up:
        up.ready()
        assert "has reported no request" in kvserve("tune", "test").stderr
    assert report["requests"] == 4
    assert report["lengths"]["prompt"] == {"p50": 300, "p95": 1500, "p99": 1500, "max": 1500}
    assert report["current"]["hit_rate"] == sum(cached) / 900 > 0
    assert (report["current"]["context"], report["current"]["refused"]) == (512, 0.25)
    assert (report["recommended"]["set"], report["recommended"]["hit_rate"]) == ({"context": 2048}, None)
    assert plan(tmp_path / "better.yaml").settings.context == 2048
