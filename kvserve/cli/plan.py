"""`kvserve plan`."""

import sys
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import paint, print_json, print_table, width, wrap
from kvserve.cli.summary import describe_evidence, describe_gpus, print_other_findings
from kvserve.core.errors import ExitCode, UsageError
from kvserve.core.memory import Place, Role
from kvserve.core.parts import Sized, describe_parts, known_parts
from kvserve.core.units import MIB, format_size

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan
    from kvserve.planning.survey import PrecisionOption

# Each mark has a twin for terminals without Unicode.
_MARKS = {"weights": "█#", "cache": "▓=", "overhead": "▒+", "free": "░."}
_FURTHER_MARKS = ("▀%", "▄*", "▌@", "■&", "▐o", "●x", "◆~", "▲^")
_STYLES = {Role.WEIGHTS: "blue", Role.CACHE: "green", Role.OVERHEAD: "yellow", None: "dim"}


def run(
    subject: Annotated[
        str, typer.Argument(metavar="MODEL_OR_PROFILE", help="A profile, a hub id, a folder or a .gguf file.")
    ],
    context: shared.ContextOption = None,
    concurrency: shared.ConcurrencyOption = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw memory against context, as .svg or .html.")
    ] = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Show memory, context and concurrency for each precision."""
    from kvserve.planning.survey import survey

    if chart and chart.suffix.lower() not in (".svg", ".html", ".htm"):
        raise UsageError(f"--chart {chart}: name a file that ends in .svg or .html")
    changes = shared.changes_from(backend, assignments, context=context, concurrency=concurrency)
    plan = _plan(subject, changes, gpu, engine_version)
    request = plan.decision.request
    options = survey(plan) if request.model.layers else []
    title = (
        f"{request.served_name} with {plan.backend.title} {request.release} on {describe_gpus(request.gpus)}"
    )
    if as_json:
        print_json(plan.as_json() | {"precisions": [_document(option) for option in options]})
    else:
        print(paint(wrap(title), "bold"), end="\n\n")
        if options:
            _print_bar(plan)
            _print_idle_gpus(plan)
            _print_options(options)
        print(paint(wrap(f"Based on {describe_evidence(plan)}."), "dim"))
        print_other_findings(plan, sys.stdout)
    if chart:
        _write_chart(chart, options, title)
    raise typer.Exit(ExitCode.OK if shared.passes(plan, strict=strict) else ExitCode.NO)


def _plan(subject: str, changes: dict[str, object], gpu: str | None, engine_version: str | None) -> "Plan":
    from kvserve.planning.api import plan_with
    from kvserve.planning.facts import Gatherer
    from kvserve.planning.suggest import placed_as_suggested
    from kvserve.profile.loading import load_profile, names_profile

    if names_profile(subject):
        return shared.plan_from(load_profile(subject, changes), gpu, engine_version)
    gatherer = Gatherer(gpu, engine_version)
    return plan_with(placed_as_suggested(shared.model_profile(subject, changes), gatherer), gatherer)


def _print_bar(plan: "Plan") -> None:
    from kvserve.planning.cache_types import describe_pair

    settings, memory, gpus = plan.settings, plan.memory, plan.decision.request.gpus
    parts = known_parts(memory, memory.place)
    whole = min((gpu.total_bytes or 0 for gpu in gpus), default=0) or memory.budget_bytes
    used = sum(part.size for part in parts)
    if not used:
        return
    over = f", {format_size(used - whole)} too much" if whole and used > whole else ""
    room = f", in {format_size(whole)}{' on the fullest GPU' * (len(gpus) > 1)}" if whole else ""
    load = f"{describe_pair((settings.k, settings.v))}, {settings.concurrency} x {settings.context:,} tokens"
    print(wrap(f"{load}{room}{over}:"))
    free = (whole or 0) - used
    _draw([*parts, Sized("free", None, free)] if free >= MIB else parts)
    if gpus and (on_host := known_parts(memory, Place.HOST)):
        print(wrap(describe_parts(on_host), "In host RAM: "))
    print()


def _draw(parts: list[Sized]) -> None:
    plain = not (sys.stdout.encoding or "").lower().startswith("utf")
    further, total = cycle(_FURTHER_MARKS), sum(part.size for part in parts)
    cells = [max(1, round(part.size / total * width())) for part in parts]
    cells[cells.index(max(cells))] += width() - sum(cells)
    bar, legend, column = "", "", 0
    for part, count in zip(parts, cells, strict=True):
        mark, style = (_MARKS.get(part.name) or next(further))[plain], _STYLES[part.role]
        bar += paint(mark * count, style)
        label = f" {part.name} {format_size(part.size)}"
        starts_line = column == 0 or column + 3 + len(label) > width()
        legend += ("\n" if starts_line else "  ") + paint(mark, style) + label
        column = 1 + len(label) + (0 if starts_line else column + 2)
    print(bar + legend)


def _print_idle_gpus(plan: "Plan") -> None:
    used, present = len(plan.decision.request.gpus), len(plan.decision.request.machine.gpus)
    if 0 < used < present:
        key = "gpus" if plan.backend.splits_by_layer or plan.decision.options.gpus else "parallel.tensor"
        print(wrap(f"These figures are for {used} of the {present} GPUs; {key} takes more."), end="\n\n")


def _print_options(options: "list[PrecisionOption]") -> None:
    def size(value: float | None) -> str:
        return "?" if value is None else format_size(value)

    def count(value: int | None) -> str:
        return "?" if value is None else f"{value:,}"

    settings = options[0].plan.settings
    load = f"{settings.concurrency} x {settings.context:,}"
    headings = [
        "K/V",
        "per token",
        f"cache for\n{load}",
        "fits",
        "longest\ncontext",
        f"requests\nof {settings.context:,}",
    ]
    rows = [
        [
            "/".join(dict.fromkeys(option.pair)),
            size(memory.bytes_per_token),
            size(memory.kv_needed_bytes),
            {True: "yes", False: "no", None: "tight" if memory.is_tight else "unknown"}[memory.fits],
            count(option.max_context),
            count(option.max_concurrency),
        ]
        for option in options
        for memory in [option.plan.memory]
    ]
    asked = options[0].plan.decision.options
    for key, heading in (("cpu_experts", "CPU\nexperts"), ("gpu_layers", "GPU\nlayers")):
        if getattr(asked, key) == "auto":
            headings.insert(3, heading)
            for row, option in zip(rows, options, strict=True):
                row.insert(3, str(getattr(option.plan.decision.request.placed, key)))
    print_table(headings, rows, numbers=True)
    print(paint(wrap("The last two columns count only what is sure to fit."), "dim"))


def _document(option: "PrecisionOption") -> dict[str, object]:
    memory = option.plan.memory
    return {
        "k": option.pair[0],
        "v": option.pair[1],
        "context": option.plan.settings.context,
        "bytes_per_token": memory.bytes_per_token,
        "kv_needed_bytes": memory.kv_needed_bytes,
        "kv_bytes": memory.kv_bytes,
        "capacity_tokens": memory.capacity_tokens,
        "fits": memory.fits,
        "max_context": option.max_context,
        "max_concurrency": option.max_concurrency,
    }


def _write_chart(path: Path, options: "list[PrecisionOption]", title: str) -> None:
    from kvserve.cli.output import printable
    from kvserve.export.chart import chart_page, memory_chart

    svg = memory_chart(options, printable(title)) if options else None
    if svg is None:
        print(f"error: {path} is not written, as the memory that the model needs is unknown", file=sys.stderr)
        raise typer.Exit(ExitCode.NO)
    shared.write_file(path, svg if path.suffix.lower() == ".svg" else chart_page(svg, printable(title)))
    print(f"Wrote {path}", file=sys.stderr)
