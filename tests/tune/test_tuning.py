import json
from xml.etree import ElementTree

import pytest

from kvserve.backends.contract.monitor import Reply
from kvserve.runstate.record import Record, State
from kvserve.tune import live
from kvserve.tune.chart import as_svg, as_text
from kvserve.tune.reading import read_trace
from kvserve.tune.tuning import tune
from tests.support import LLAMA_8B, kvserve, planned
from tests.tune.made_up import conversations, write_lines


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("tune") / "t.jsonl", conversations(3, 120, 512, longest=4000))


@pytest.fixture(scope="module")
def traffic(trace):
    return read_trace(trace)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", ["vllm", "sglang", "llamacpp"])
def test_the_recommendation_fits_and_does_what_it_says(backend, traffic):
    small = {"kv_cache.offload": 0} | ({} if backend == "llamacpp" else {"kv_cache.size": "640MiB"})
    tuning = tune(planned(backend, {"context": 2048, **small}), traffic)
    chosen = tuning.recommended
    assert tuning.current.refused > 0.1
    assert (chosen.figures.refused, chosen.bits) == (0, 16)
    assert 0.9 * tuning.best_hit_rate < chosen.figures.hit_rate <= tuning.best_hit_rate
    assert all(each.plan.ok and each.plan.memory.fits for each in tuning.candidates)
    again = tune(planned(backend, {"context": 2048, **small, **chosen.changes}), traffic)
    assert (again.current, again.recommended.changes) == (chosen.figures, {})


def test_quality_is_traded_only_when_asked(traffic):
    plan = planned("llamacpp", {"context": 2048, "concurrency": 24}, gpu="rtx4090")
    unasked, asked = (tune(plan, traffic, least_bits=bits) for bits in (16, 8))
    assert unasked.recommended.bits == 16
    assert "--min-precision 8bit" in unasked.advice
    assert asked.recommended.bits == 8
    assert asked.recommended.figures.refused < unasked.recommended.figures.refused


@pytest.mark.parametrize(
    ("backend", "changes", "shape"),
    [
        ("vllm", {}, {"groups": [{"layers": "0-15", "sliding_window": 1024}]}),
        ("llamacpp-python", {}, {}),
        ("sglang", {"backends.sglang.args": ["--radix-eviction-policy", "lfu"]}, {}),
    ],
)
def test_what_is_not_simulated_has_lengths_and_no_hit_rate(backend, changes, shape, traffic):
    report = tune(planned(backend, {"context": 2048, **changes}, shape=LLAMA_8B | shape), traffic).as_json()
    assert {each["hit_rate"] for each in (report["current"], *report["candidates"])} == {None}
    assert report["curve"] is None
    assert report["recommended"]["set"] == {"context": 4096}
    assert any(note.startswith("The hit rate is unknown") for note in report["notes"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
def test_both_charts_mark_the_ceiling_and_the_present_setting(backend, traffic):
    tuning = tune(planned(backend, {"context": 4096}), traffic)
    marks = (f"ceiling {tuning.best_hit_rate:.1%}", f"now {tuning.current.hit_rate:.1%}")
    drawn = "".join(ElementTree.fromstring(as_svg(tuning.curve, "a <b> & c")).itertext())
    assert all(mark in drawn for mark in (*marks, "a <b> & c"))
    for width in (50, 80):
        lines = as_text(tuning.curve, width)
        assert max(map(len, lines)) <= width
        assert all(mark in lines[-1] for mark in marks)
        assert "".join(lines[:-1]).count("O") == 1


@pytest.mark.parametrize(
    ("backend", "prompts", "outputs"),
    [
        ("vllm", "request_prompt_tokens", "request_generation_tokens"),
        ("sglang", "prompt_tokens_histogram", "generation_tokens_histogram"),
    ],
)
def test_histograms_give_bounds_without_our_own_probes(backend, prompts, outputs, monkeypatch):
    counts = {prompts: (900, 950, 999, 1000), outputs: (990, 1000, 1000, 1000)}
    text = "".join(
        f'{backend}:{name}_bucket{{engine="0",le="{edge}"}} {count}\n'
        for name in counts
        for edge, count in zip(("100.0", "2000.0", "5000.0", "+Inf"), counts[name], strict=True)
    )
    monkeypatch.setattr(live, "Client", lambda url, seconds: lambda path: Reply(200, text))
    metrics = {"requests_total": 100, "prefix_hit_rate": 0.25}
    traffic, figures = live.observe(Record("a", State.READY, backend=backend, url="unused", metrics=metrics))
    assert traffic.lengths["prompt"] == {"p50": 2000, "p95": 5000, "p99": 5000, "max": None}
    assert traffic.lengths["output"]["p95"] == 2000
    assert (traffic.count, figures.hit_rate, figures.refused) == (100, 0.25, None)


@pytest.mark.slow
def test_the_command_writes_a_profile_and_a_chart_and_no_prompt(tmp_path):
    rows = [{"prompt": f"private {at % 7} " * 900, "max_tokens": 5} for at in range(30)]
    trace, profile = write_lines(tmp_path / "log.jsonl", rows), tmp_path / "p.yaml"
    profile.write_text(json.dumps({"model": {"hf": "org/model", "shape": LLAMA_8B}, "context": 1024}))
    question = ("tune", profile, "--trace", trace, "--gpu", "h100", "--backend", "vllm")
    refused = kvserve(*question, "--write", profile)
    assert (refused.returncode, "would replace" in refused.stderr) == (2, True)
    first = kvserve(*question, "--write", tmp_path / "out.yaml")
    assert "Set context to 3072" in first.stdout
    second = kvserve("tune", tmp_path / "out.yaml", *question[2:], "--chart", tmp_path / "c.svg")
    assert "Keep the profile" in second.stdout
    assert max(map(len, (first.stdout + second.stdout).splitlines())) <= 80
    written = [(tmp_path / name).read_text() for name in ("out.yaml", "c.svg")]
    assert "private" not in "".join([first.stdout, first.stderr, second.stdout, *written])
