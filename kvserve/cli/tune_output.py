"""A tuning on the terminal."""

from kvserve.cli.output import paint, print_table, width, wrap
from kvserve.planning.plan import Plan
from kvserve.tune.advice import percent
from kvserve.tune.candidates import Figures
from kvserve.tune.chart import TITLE, as_text
from kvserve.tune.traffic import SHARES
from kvserve.tune.tuning import Tuning


def print_tuning(tuning: Tuning, plan: Plan | None, *, is_measured: bool) -> None:
    traffic = tuning.traffic
    engine = f"{plan.backend.title} {plan.facts.engine.release}" if plan else tuning.backend
    at_once = f", {tuning.clients} at a time" if tuning.clients else ""
    print(wrap(f"{traffic.count:,} request{'s' * (traffic.count != 1)} on {engine}{at_once}"), end="\n\n")
    bound = "<= " if traffic.are_bounds else ""
    lengths = [
        (name, *("-" if value is None else f"{bound}{value:,}" for value in values.values()))
        for name, values in traffic.lengths.items()
    ]
    print_table(("tokens", *SHARES), lengths, numbers=True)
    if contexts := tuning.contexts():
        print()
        headings = ("context", *(f"{size:,}" for size in contexts))
        print_table(headings, [("refused", *map(percent, contexts.values()))], numbers=True)
    print()
    _print_settings(tuning, "measured" if is_measured else "present")
    if tuning.best_hit_rate is not None:
        best = percent(tuning.best_hit_rate)
        print(
            "", wrap(f"With an endless cache and no request refused, the hit rate would be {best}."), sep="\n"
        )
    if tuning.curve:
        print(
            "", paint(f"{TITLE}, at the present context", "bold"), *as_text(tuning.curve, width()), sep="\n"
        )
    if run := tuning.replay:
        print()
        rows = [
            ("hit rate", percent(run.predicted_hit_rate), percent(run.hit_rate)),
            ("preemptions", _count(run.predicted_preemptions), _count(run.preemptions)),
        ]
        print_table((f"replay of {run.requests:,} requests", "predicted", "real"), rows, numbers=True)
    if tuning.advice:
        print("", paint(wrap(tuning.advice), "bold"), sep="\n")
    if tuning.notes:
        print("", *(wrap(note, "note: ", "  ") for note in tuning.notes), sep="\n")


def _print_settings(tuning: Tuning, first: str) -> None:
    def row(label: str, figures: Figures, is_chosen: bool) -> tuple[str, ...]:
        rates = map(percent, (figures.refused, figures.hit_rate))
        return (
            ("> " if is_chosen else "  ") + label,
            _count(figures.capacity_tokens),
            *rates,
            _count(figures.preemptions),
        )

    chosen = tuning.recommended
    rows = [row(first, tuning.current, bool(chosen and not chosen.changes))]
    for each in tuning.candidates:
        words = " ".join(f"{key.removeprefix('kv_cache.')}={value}" for key, value in each.changes.items())
        # The other columns take about half of a narrow terminal.
        label = "\n    ".join(wrap(words, " " * 42).split("\n" + " " * 42)).lstrip()
        rows.append(row(label, each.figures, each is chosen))
    print_table(("  setting", "capacity", "refused", "hit rate", "preempted"), rows, numbers=True)


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"
