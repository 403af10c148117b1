"""`kvserve check` with no profile: the machine, its engines, and the cache types that work."""

from typing import Any

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.cli.output import paint, print_json, print_table, wrap
from kvserve.core.engines import BACKENDS
from kvserve.core.findings import Changes
from kvserve.core.units import format_size
from kvserve.hardware.machine import Gpu, Machine
from kvserve.planning.devices import describe_holders
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import SCHEMA_VERSION, gpu_json
from kvserve.planning.support import NO_SUCH_TYPE, USUAL_TYPES, Support, probe, probe_model, probe_profile

Engines = dict[Backend, Engine]
Grid = dict[str, dict[Backend, Support]]


def report_machine(
    changes: Changes, gpu: str | None, engine_version: str | None, required: str | None, *, as_json: bool
) -> str:
    """Print the report, and give the verdict on `required`."""
    profile, gatherer = probe_profile().with_changes(changes), Gatherer(gpu, engine_version)
    machine, chosen = gatherer.machine, profile.options().backend
    backends = gatherer.backends(BACKENDS if chosen == "auto" else [chosen])
    engines = {backend: gatherer.engine(backend, profile.options(backend.name)) for backend in backends}
    seen = {
        each: gatherer.machine_for(engine, profile.options(each.name)) for each, engine in engines.items()
    }
    machine = next((each for each in (machine, *seen.values()) if each.gpus), machine)
    grid = {
        kind: {
            each: probe(profile, each, engine, seen[each], probe_model(), kind)
            for each, engine in engines.items()
        }
        for kind in ([required] if required else USUAL_TYPES)
    }
    verdict, why = _gate(grid[required], engines, machine) if required else ("yes", "")
    if as_json:
        print_json(
            _document(machine, engines, grid)
            | {"ok": verdict != "no", "verdict": verdict, "required": required}
        )
        return verdict
    if required:
        print(wrap(f"{verdict.upper()}: {required} {why}"), end="\n\n")
    _print_machine(machine, engines)
    _print_grid(grid, engines)
    return verdict


def _gate(row: dict[Backend, Support], engines: Engines, machine: Machine) -> tuple[str, str]:
    """Any installed engine may say yes. With none, the first engine that has the type decides."""
    installed = [backend for backend, engine in engines.items() if engine.is_installed]
    usual = sorted(
        engines, key=lambda each: (row[each] is NO_SUCH_TYPE, each.loads_gguf == bool(machine.gpus))
    )
    counted = {backend: row[backend].verdict for backend in installed or usual[:1]}
    working = [backend.title for backend, verdict in counted.items() if verdict == "yes"]
    if working and machine.is_local and not (installed or machine.gpus):
        return "unknown", "cannot be judged: there is no GPU and no engine here."
    if working:
        return "yes", f"works with {', '.join(working)}."
    if "unknown" in counted.values():
        return "unknown", "may work, but no rule says so."
    return "no", f"does not work with {', '.join(backend.title for backend in counted)}."


def _document(machine: Machine, engines: Engines, grid: Grid) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "gpus": [gpu_json(gpu) for gpu in machine.gpus],
        "driver": machine.driver,
        "cuda": machine.cuda and "{}.{}".format(*machine.cuda),
        "engines": [
            {"backend": backend.name, "engine_version": str(engine.release), "installed": engine.is_installed}
            for backend, engine in engines.items()
        ],
        "support": [
            {
                "precision": kind,
                "backend": backend.name,
                "verdict": cell.verdict,
                "reason": cell.reason,
                "code": cell.finding and cell.finding.code,
            }
            for kind, row in grid.items()
            for backend, cell in row.items()
        ],
    }


def _describe(gpu: Gpu, *, with_free: bool) -> str:
    parts = [gpu.name + (" (MIG)" if gpu.mig else "")]
    parts += [f"compute capability {gpu.capability_text}"] if gpu.capability else []
    parts += (
        [gpu.arch] if gpu.arch and gpu.arch.startswith("gfx") and gpu.arch not in gpu.name.lower() else []
    )
    parts += [format_size(gpu.total_bytes) + (" shared" if gpu.unified else "")] if gpu.total_bytes else []
    parts += [f"{format_size(gpu.free_bytes)} free"] if with_free and gpu.free_bytes is not None else []
    return ", ".join(parts) + (f"; {describe_holders(gpu)}" if gpu.holders else "")


def _print_machine(machine: Machine, engines: Engines) -> None:
    rows = [(f"GPU {at}", _describe(gpu, with_free=machine.is_local)) for at, gpu in enumerate(machine.gpus)]
    rows = rows or [("GPU", f"none ({machine.gpu_fault})" if machine.gpu_fault else "none")]
    if machine.driver:
        rows.append(
            ("Driver", machine.driver + (", CUDA {}.{}".format(*machine.cuda) if machine.cuda else ""))
        )
    if machine.ram_bytes:
        rows.append(
            ("RAM", f"{format_size(machine.ram_bytes)}, {format_size(machine.free_ram_bytes or 0)} free")
        )
    for label, is_installed in (("Installed", True), ("Assumed", False)):
        names = [
            f"{each.title} {engine.release}"
            for each, engine in engines.items()
            if engine.is_installed == is_installed
        ]
        rows += [(label, ", ".join(names))] if names else []
    for label, text in rows:
        print(wrap(text, f"{label:<10} "))


def _print_grid(grid: Grid, engines: Engines) -> None:
    from kvserve.cli.rulebook import rules_by_code

    rules = rules_by_code()
    notes: dict[tuple[str, str], int] = {}

    def text(cell: Support) -> str:
        if cell.finding is None:
            return cell.reason if cell.verdict == "no" else f"yes: {cell.reason}".removesuffix(": ")
        number = notes.setdefault((cell.reason, cell.finding.code), len(notes) + 1)
        return f"{cell.verdict}: {rules[cell.finding.code].title} [{number}]"

    print(f"\n{paint('For a dense model with head size 128:', 'bold')}")
    rows = [[kind, *map(text, row.values())] for kind, row in grid.items()]
    print_table(["cache", *(backend.title.replace("-python", "-\npython") for backend in engines)], rows)
    if notes:
        print()
    for (reason, code), number in notes.items():
        print(wrap(f"{reason} ({code})", f"[{number}] "))
