import json
from html.parser import HTMLParser

from kvserve.cli.compare_output import print_comparison
from kvserve.compare import saving
from kvserve.compare.page import render_page
from kvserve.compare.results import Answer, Latency, Load, Spread
from tests.compare.made_up import judged, variant

MARKUP = '"><script>alert(1)</script><img src=x>&amp; </pre>\x1b[2J'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def timed(confirmed=True):
    slow, fast = Spread(12.5, 11.0, 14.0, 3), Spread(0.125, 0.1, 0.15, 3)
    return {
        "latency": [Latency(8192, slow, fast, fast, slow, 0, 8000, confirmed)],
        "load": [Load(8192, 8, slow, slow, 24, 2, "HTTP 500")],
    }


def test_prompts_and_answers_stay_text_in_a_page_that_loads_nothing():
    answers = [Answer(kind, MARKUP, MARKUP, MARKUP, [MARKUP], False) for kind in ("prompt", "needle")]
    comparison = judged(variant(MARKUP, 0.01, answers=answers, notes=[MARKUP], **timed()))
    comparison.name = MARKUP
    page = Page(render_page(comparison))
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert "url(" not in page.text
    assert page.text.count(MARKUP) >= 10


def test_the_terminal_report_fits_80_columns_and_keeps_every_figure(capsys):
    label = "fp8_e4m3 skip=sliding context=32k"
    comparison = judged(variant(label, 0.01, **timed()), variant("\x1b[2Jx", started=False, cause="No room."))
    print_comparison(comparison)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    for expected in ("12.5 ±1.5 s", "125 ±25 ms", "100.0x", "2/24", "HTTP 500", "did not start. No room."):
        assert expected in text


def test_a_gain_is_claimed_only_with_a_hit(capsys):
    print_comparison(judged(variant("off", **timed(False)), variant("mute", **timed(None))))
    text = capsys.readouterr().out
    assert "no hit" in text
    assert text.count("100.0x") == text.count("100.0x?") == 1


def test_a_missing_measure_is_shown_as_unavailable(capsys):
    print_comparison(judged(variant("other", unavailable={"kl": "its tokenizer is not the baseline's"})))
    assert "other: KL is unavailable: its tokenizer is not the baseline's." in capsys.readouterr().out


def test_the_stored_format_keeps_its_fields(tmp_path):
    saving.save(
        judged(variant("x", 0.01, answers=[Answer("prompt", "a", "b", "\ud83d", [], None)])), tmp_path
    )
    stored = json.loads((tmp_path / "results.json").read_text())
    assert stored["schema_version"] == 1
    assert stored.keys() >= {
        "ok",
        "complete",
        "environment",
        "workload",
        "baseline",
        "best",
        "recommendation",
    }
    assert stored["environment"].keys() >= {"command", "gpus", "driver", "cuda"}
    assert stored["noise_floor"].keys() >= {"kl", "kl_interval", "control", "command"}
    fields = (
        "label started cause kv_bytes capacity_tokens peak_memory_bytes ttft_cold_s ttft_cached_s "
        "inter_token_s total_s kl kl_interval top1_agreement recall verdict passed unavailable latency load"
    )
    assert stored["variants"][1].keys() >= set(fields.split())
    setup = {"engine_version", "attention_backend", "k", "v", "model_revision", "command"}
    assert stored["variants"][1]["setup"].keys() >= setup


def test_an_earlier_run_in_the_folder_is_kept(tmp_path):
    (tmp_path / "results.json").write_text("earlier")
    saving.save(judged(), saving.prepare_folder(str(tmp_path), "name"))
    assert (tmp_path / "results.previous.json").read_text() == "earlier"
