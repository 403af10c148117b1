"""What `status` tells of a server's requests."""

import pytest

from kvserve.backends.contract.monitor import new_monitor
from kvserve.supervise.cache_health import metrics_from
from kvserve.supervise.tally import Tally
from tests.corpus import recorded
from tests.supervise.harness import llama_profile, running, write_profile
from tests.support import kvserve
from tests.tiny_models import tiny_model

SHOWN = ("requests_total", "too_long_requests_total", "prompt_tokens_total", "cached_tokens_total")


def tallied(lines):
    tally = Tally(new_monitor("llamacpp"))
    for line in lines:
        tally.read(line)
    return metrics_from(tally.added_to(None), None)


def log_of(build):
    return recorded(f"llamacpp/recordings/logs/{build}-cpu-ok-q8_0.log").read_text().splitlines()


@pytest.mark.parametrize(
    ("build", "counts", "longest"),
    [("b5649", (4, 0, 59, 34), 18), ("b9222", (4, 1, 122, 76), 3040), ("v1.0.0-dev", (4, 1, 122, 76), 3040)],
)
def test_every_release_of_llama_server_tells_its_hits_in_the_log(build, counts, longest):
    metrics = tallied(log_of(build))
    assert tuple(metrics[name] for name in SHOWN) == counts
    assert (metrics["prompt_p99_tokens"], metrics["output_p50_tokens"]) == (longest, 4)


@pytest.mark.parametrize("build", ["b5649", "b9222"])
def test_a_cancelled_request_does_not_lend_its_length_to_the_next(build):
    cancelled = "slot      release: id  0 | task 900 | stop processing: n_tokens = 777, truncated = 0"
    assert tallied([cancelled, *log_of(build)]) == tallied(log_of(build))


def test_a_log_without_requests_gives_no_figures():
    assert set(tallied(["main: model loaded"]).values()) == {None}


@pytest.mark.parametrize(("backend", "bound"), [("vllm", 10000), ("sglang", 7000)])
def test_histograms_bound_the_lengths_and_the_web_server_counts_refusals(backend, bound):
    """The run sent four prompts of about 6,000 tokens, and one that was too long."""
    page = recorded(f"gpu-runs/recordings/{backend}-h100-llama-auto/metrics.txt").read_text()
    metrics = metrics_from(new_monitor(backend).counters(page), None)
    assert (metrics["prompt_p99_tokens"], metrics["refused_requests_total"]) == (bound, 1)
    assert metrics["too_long_requests_total"] is None


def test_vllms_evictions_are_estimated_where_a_block_is_a_fixed_number_of_tokens():
    """25 prompts of two full blocks each went through a cache that can keep 30 blocks of 128 tokens."""
    page = recorded("vllm/recordings/cpu-0.32.0/metrics-evicting.txt").read_text()

    def evicted(capacity):
        monitor = new_monitor("vllm", ["--kv-cache-metrics", "--kv-cache-metrics-sample", "1"])
        monitor.read(f"GPU KV cache size: {capacity:,} tokens")
        return monitor.counters(page).evicted_tokens

    assert evicted(4096) == pytest.approx((50 - 30) * 128, abs=128)
    assert evicted(2048) is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_status_agrees_with_the_replies_of_llama_server(kind, tmp_path):
    with running(write_profile(tmp_path, llama_profile(tiny_model(kind, tmp_path)))) as up:
        up.ready()
        replies = [up.complete([7] * length, max_tokens=5, ignore_eos=True) for length in (200, 300, 900)]
        assert up.post("/v1/completions", prompt=[7] * 5000).status_code == 400
        metrics = up.until(lambda record: record.metrics["too_long_requests_total"]).metrics
        cached = 1400 - sum(reply["timings"]["prompt_n"] for reply in replies)
        assert cached > 0
        assert tuple(metrics[name] for name in SHOWN) == (3, 1, 1400, cached)
        assert (metrics["prompt_p50_tokens"], metrics["output_p99_tokens"]) == (300, 5)
        shown = " ".join(kvserve("status").stdout.split())
        assert "1 of 4 requests were refused as too long" in shown
        assert "`kvserve tune test`" in shown
        assert up.stop() == 0
