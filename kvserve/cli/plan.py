"""`kvserve plan`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import paint, print_findings, print_json, print_table, width, wrap
from kvserve.cli.summary import describe_gpus, memory_terms
from kvserve.core.errors import ExitCode, UsageError
from kvserve.core.units import format_size

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan
    from kvserve.planning.survey import PrecisionOption
    from kvserve.profile.loading import Profile

_SEGMENTS = {
    "weights": ("█#", "blue"),
    "cache": ("▓=", "green"),
    "overhead": ("▒+", "yellow"),
    "free": ("░.", "dim"),
}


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
    plan = shared.plan_from(_profile(subject, changes), gpu, engine_version)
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
            _print_options(options)
        print_findings([found for found in plan.findings if found.code != "context-chosen"], sys.stdout)
    if chart:
        _write_chart(chart, options, title)
    # That a precision does not fit is an answer; only having no figures at all is a failure.
    raise typer.Exit(
        ExitCode.OK if options and (not strict or shared.passes(plan, strict=True)) else ExitCode.NO
    )


def _profile(subject: str, changes: dict[str, object]) -> "Profile":
    from kvserve.profile.loading import load_profile, names_profile

    return (
        load_profile(subject, changes) if names_profile(subject) else shared.model_profile(subject, changes)
    )


def _print_bar(plan: "Plan") -> None:
    from kvserve.planning.cache_types import describe_pair

    settings, memory, terms = plan.settings, plan.memory, memory_terms(plan)
    if memory.fits is False and not memory.kv_is_fixed and memory.kv_needed_bytes:
        terms["cache"] = memory.kv_needed_bytes
    sizes = [gpu.total_bytes or 0 for gpu in plan.decision.request.gpus]
    whole, used = min(sizes, default=0) or memory.budget_bytes, sum(terms.values())
    if not used:
        return
    if whole and whole > used:
        terms["free"] = whole - used
    plain = not (sys.stdout.encoding or "").lower().startswith("utf")
    bar, legend, filled, drawn = "", [], 0, 0
    for name, size in terms.items():
        marks, style = _SEGMENTS[name]
        filled += size
        cells = round(filled / sum(terms.values()) * width()) - drawn
        drawn += cells
        bar += paint(marks[plain] * cells, style)
        legend.append(f"{paint(marks[plain], style)} {name} {format_size(size)}")
    over = f", {format_size(used - whole)} too much" if whole and used > whole else ""
    load = f"{describe_pair((settings.k, settings.v))}, {settings.concurrency} x {settings.context:,} tokens"
    print(f"{load}{f', in {format_size(whole)}' if whole else ''}{over}:\n{bar}\n{'  '.join(legend)}\n")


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
    print_table(headings, rows, numbers=True)
    print(paint("The last two columns count only what is sure to fit.", "dim"), end="\n\n")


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
        print(f"{path} is not written: the memory that the model needs is unknown.", file=sys.stderr)
        raise typer.Exit(ExitCode.NO)
    shared.write_file(path, svg if path.suffix.lower() == ".svg" else chart_page(svg, printable(title)))
    print(f"Wrote {path}", file=sys.stderr)
