"""One self-contained HTML page. It holds no script, and loads nothing."""

from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files

from kvserve.compare import tables, texts
from kvserve.compare.charts import Bar, Series, bar_chart, line_chart
from kvserve.compare.markup import Content, Markup, element
from kvserve.compare.results import Answer, Comparison, Drift, Outcome, Verdict
from kvserve.compare.verdict import format_kl
from kvserve.core.units import format_size

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_TONES = 6
_MOODS = {Verdict.WITHIN_NOISE: "good", Verdict.DRIFT: "warn", Verdict.DEGRADED: "bad"}


def render_page(comparison: Comparison) -> str:
    title = f"Cache settings for {comparison.name}"
    style = element("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8")))
    about = [text for name, text in tables.describe_run(comparison) if name != "control"]
    notes = tables.remarks(comparison)
    sections = [_memory, _quality, _speed, _answers] if comparison.reference else []
    main = element(
        "main",
        element("h1", title),
        element("p", " · ".join(about), class_="soft"),
        element("div", comparison.recommendation, class_="advice"),
        _grid(_verdict(comparison, variant) for variant in comparison.variants),
        element("ul", (element("li", note) for note in notes), class_="soft") if notes else None,
        (section(comparison) for section in sections),
        _provenance(comparison),
    )
    head = element("head", _HEAD, element("title", title), style)
    return f"<!doctype html>\n{element('html', head, element('body', main), lang='en')}\n"


def _grid(cells: Iterable[Content], kind: str = "") -> Markup:
    return element("div", cells, class_=f"grid {kind}".strip())


def _heading(title: str, explanation: str) -> Content:
    return element("h2", title), element("p", explanation, class_="soft")


def _tone(comparison: Comparison, variant: Outcome) -> str:
    return f"t{[each.label for each in comparison.variants].index(variant.label) % _TONES}"


def _card(
    comparison: Comparison, variant: Outcome, status: str, mood: str, body: Content, kind: str = ""
) -> Markup:
    label = element("span", element("i", class_=_tone(comparison, variant)), variant.label)
    header = element("header", label, element("span", status, class_=mood))
    return element("div", header, body, class_=f"card {kind}".strip())


def _verdict(comparison: Comparison, variant: Outcome) -> Markup:
    mood = "bad" if variant.cause else _MOODS.get(variant.verdict, "soft")
    return _card(comparison, variant, tables.verdict_of(variant), mood, element("p", variant.reason))


def _table(table: tables.Table) -> Markup | None:
    if not table.rows:
        return None
    head = element("tr", (element("th", column) for column in (table.title, *table.columns)))
    rows = (element("tr", (element("td", cell) for cell in row)) for row in table.rows)
    return element("div", element("table", head, rows), class_="scroll")


def _bars(comparison: Comparison, title: str, name: str, words: Callable[[float], str]) -> Markup | None:
    known = [(each, value) for each in comparison.variants if (value := getattr(each, name)) is not None]
    return bar_chart(
        title, [Bar(each.label, value, words(value), _tone(comparison, each)) for each, value in known]
    )


def _memory(comparison: Comparison) -> Content:
    charts = (
        _bars(comparison, "Cache per token, against the baseline", "cache_share", "{:.0%}".format),
        _bars(comparison, "Peak memory of the server", "peak_memory_bytes", format_size),
    )
    explanation = (
        "The cache as the engine reports it (~ marks a prediction), and the peak while it was measured."
    )
    return _heading("Memory", explanation), _grid(charts, "charts"), _table(tables.memory_table(comparison))


def _quality(comparison: Comparison) -> Content:
    floor = comparison.noise_floor
    drifts: list[tuple[str, Drift, str]] = [(tables.FLOOR, floor, "floor")]
    drifts += [
        (variant.label, variant, _tone(comparison, variant))
        for variant in comparison.variants
        if variant is not comparison.reference
    ]
    bars = [
        Bar(name, d.kl, format_kl(d.kl), tone, d.kl_interval) for name, d, tone in drifts if d.kl is not None
    ]
    lines = [
        Series(name, prompt.kl, tone)
        for name, drift, tone in drifts
        for prompt in drift.drift_by_prompt[-2:-1]
        if prompt.name == texts.LONG_ANSWER.name
    ]
    charts = (
        bar_chart("KL divergence in nats, with its 95% interval", bars),
        line_chart("KL along one long generation", "tokens generated", lines),
    )
    explanation = (
        "Each variant is led along the baseline's own tokens. KL is how far its probabilities for the next "
        "token are from the baseline's, and top-1 is how often both would pick the same one."
    )
    if floor.control:
        explanation += f" The noise floor is the baseline with a harmless change: {floor.control}."
    return _heading("Quality", explanation), _grid(charts, "charts"), _table(tables.quality_table(comparison))


def _speed(comparison: Comparison) -> Content:
    first_token = [
        Bar(
            f"{variant.label}, {name}",
            spread.median,
            tables.format_seconds(spread.median),
            tone,
            (spread.low, spread.high),
        )
        for variant in comparison.variants
        for latency in variant.latency[-1:]
        for name, spread, tone in (
            ("fresh", latency.ttft_cold_s, _tone(comparison, variant)),
            ("reused", latency.ttft_cached_s, _tone(comparison, variant)),
        )
        if spread
    ]
    charts = (
        bar_chart("Time to the first token, at the longest input", first_token),
        _bars(comparison, "Time for each further token", "inter_token_s", tables.format_seconds),
    )
    explanation = (
        f"Medians of {comparison.workload['repeats']} runs after a warm-up, ± half their range. A gain is "
        "confirmed by the engine's count of cached tokens, unless it has a question mark."
    )
    shown = (*tables.latency_tables(comparison), tables.load_table(comparison))
    return _heading("Speed", explanation), _grid(charts, "charts"), map(_table, shown)


def _answers(comparison: Comparison) -> Content:
    variants = [variant for variant in comparison.variants if variant.answers]
    if not variants:
        return None
    by_question: dict[tuple[str, str, str], dict[str, Answer]] = {}
    for variant in variants:
        for answer in variant.answers:
            by_question.setdefault((answer.kind, answer.name, answer.prompt), {})[variant.label] = answer
    recalled = [
        answers for (kind, _, _), answers in by_question.items() if kind in ("needle", "conversation")
    ]
    written = [answers for (kind, _, _), answers in by_question.items() if kind in ("prompt", "question")]
    return (
        _heading("Recall", "Codes hidden in a long document, and facts from the start of a conversation."),
        _recall_table(variants, recalled),
        _heading("Answers", "Greedy, and cut at a fixed length. Even a harmless change alters the wording."),
        (_side_by_side(comparison, variants, answers) for answers in written),
    )


def _recall_table(variants: Sequence[Outcome], questions: Sequence[dict[str, Answer]]) -> Markup:
    def cell(answer: Answer | None) -> Markup:
        if answer is None:
            return element("td", tables.MISSING)
        said = " ".join(answer.text.split())
        words = "✓" if answer.correct else f"✗ {said[:24]}{'…' * (len(said) > 24)}"
        return element("td", words, class_="good" if answer.correct else "bad", title=answer.text)

    head = element(
        "tr", (element("th", name) for name in ("Asked", "Expected", *(v.label for v in variants)))
    )
    rows = []
    for answers in questions:
        first = next(iter(answers.values()))
        asked = element("td", f"Code {first.name}" if first.kind == "needle" else first.name)
        cells = (cell(answers.get(variant.label)) for variant in variants)
        rows.append(element("tr", asked, element("td", ", ".join(first.expected)), cells))
    return element("div", element("table", head, rows, class_="text"), class_="scroll")


def _side_by_side(comparison: Comparison, variants: Sequence[Outcome], answers: dict[str, Answer]) -> Content:
    first = next(iter(answers.values()))
    original = answers.get(comparison.baseline or "")
    cards = []
    for variant in variants:
        if answer := answers.get(variant.label):
            same = original is not None and answer is not original and answer.text == original.text
            plain = ("same as the baseline" if same else "", "soft")
            status = {True: ("✓ as expected", "good"), False: ("✗ not as expected", "bad"), None: plain}
            cards.append(_card(comparison, variant, *status[answer.correct], element("pre", answer.text)))
    expected = f"\n\nExpected: {', '.join(first.expected)}" if first.expected else ""
    title = first.name if first.kind == "prompt" else first.name.capitalize()
    return element("h3", title), element("pre", first.prompt + expected, class_="prompt"), _grid(cards)


def _facts(rows: Iterable[tuple[str, object]]) -> Markup:
    return element("dl", ((element("dt", name), element("dd", str(value))) for name, value in rows if value))


def _provenance(comparison: Comparison) -> Content:
    environment, floor = comparison.environment, comparison.noise_floor
    run = (
        ("Command", environment.command),
        ("Started", environment.started_at),
        ("kvserve", f"{environment.kvserve_version} on {environment.system}"),
        ("Hardware", tables.describe_hardware(comparison)),
    )
    cards = []
    for variant in comparison.variants:
        if setup := variant.setup:
            source = "read back from the engine" if setup.types_verified else "as planned; unverified"
            facts = (
                ("Engine", tables.describe_engine(setup)),
                ("Model", setup.model),
                ("Revision", setup.model_revision),
                ("Cache", f"K {setup.k}, V {setup.v} ({source})"),
                ("Context", f"{setup.context:,} tokens"),
            )
            commands = [
                element("pre", command) for command in (setup.command, setup.scoring_command) if command
            ]
            cards.append(_card(comparison, variant, "", "soft", (_facts(facts), commands), "wide"))
    if floor.command:
        header = element(
            "header", element("span", element("i", class_="floor"), f"{tables.FLOOR}: {floor.control}")
        )
        cards.append(element("div", header, element("pre", floor.command), class_="card wide"))
    return element("h2", "How it was run"), _facts(run), cards
