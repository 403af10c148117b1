"""`kvserve check` with no profile: the machine, its engines, and the cache types that work."""

from dataclasses import replace
from typing import Any

from kvserve.backends.contract.backend import Backend
from kvserve.cli.cache_support import Engines, Grid, Reasons, fp8_answer, listed, print_grid
from kvserve.cli.output import paint, print_json, wrap
from kvserve.cli.summary import describe_gpus, headline
from kvserve.core.engines import BACKENDS
from kvserve.core.findings import Changes
from kvserve.core.units import format_size
from kvserve.hardware.machine import Gpu, Machine
from kvserve.planning.devices import describe_holders
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import SCHEMA_VERSION, gpu_json
from kvserve.planning.support import NO_SUCH_TYPE, USUAL_TYPES, Support, probe, probe_model, probe_profile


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

    def grid_for(name: str | None) -> Grid:
        return {
            kind: {
                each: probe(profile, each, engine, _with_only(name, seen[each]), probe_model(), kind)
                for each, engine in engines.items()
            }
            for kind in ([required] if required else USUAL_TYPES)
        }

    grid = grid_for(None)
    verdict, why = _gate(grid[required], engines, machine) if required else ("yes", "")
    if as_json:
        print_json(
            _document(machine, engines, grid)
            | {"ok": verdict != "no", "verdict": verdict, "required": required}
        )
        return verdict
    names = list(dict.fromkeys(each.name for each in machine.gpus))
    if len(names) > 1 and profile.options().gpus is None:
        grids: dict[str | None, Grid] = {name: grid_for(name) for name in names}
    else:
        grids = {_place(grid, machine): grid}
    if required:
        able = [name for name, each in grids.items() if _gate(each[required], engines, machine)[0] == "yes"]
        hint = f" It works on {able[0]}, if `gpus` names it." if able and verdict != "yes" else ""
        print(headline(verdict, f"{required} {why}{hint}"), end="\n\n")
    else:
        for name, each in grids.items():
            print(paint(wrap(fp8_answer(each, engines, name, is_local=machine.is_local)), "bold"), end="\n\n")
    _print_machine(machine, engines)
    _print_grids(grids, engines)
    return verdict


def _with_only(name: str | None, machine: Machine) -> Machine:
    gpus = tuple(gpu for gpu in machine.gpus if gpu.name == name)
    return replace(machine, gpus=gpus) if gpus else machine


def _place(grid: Grid, machine: Machine) -> str | None:
    """The GPUs that the table is about, or None for the CPU."""
    used = [gpu for row in grid.values() for cell in row.values() for gpu in cell.gpus]
    return " + ".join(dict.fromkeys(gpu.name for gpu in used or machine.gpus)) or None


def _gate(row: dict[Backend, Support], engines: Engines, machine: Machine) -> tuple[str, str]:
    """Any installed engine may say yes. With none, the first engine that has the type decides."""
    installed = [backend for backend, engine in engines.items() if engine.is_installed]
    usual = sorted(
        engines, key=lambda each: (row[each] is NO_SUCH_TYPE, each.loads_gguf == bool(machine.gpus))
    )
    counted = installed or usual[:1]
    verdicts = {row[backend].verdict for backend in counted}
    if "yes" in verdicts and machine.is_local and not (installed or machine.gpus):
        return "unknown", "cannot be judged: there is no GPU and no engine here."
    verdict = next(each for each in ("yes", "unknown", "no") if each in verdicts)
    places: dict[str, list[str]] = {}
    for backend in counted:
        if (cell := row[backend]).verdict == verdict:
            place = "" if cell is NO_SUCH_TYPE else f" on {describe_gpus(cell.gpus)}"
            places.setdefault(place, []).append(backend.title)
    word = "or" if verdict == "no" else "and"
    setups = f", {word} with ".join(listed(titles, word) + place for place, titles in places.items())
    others = [each.title for each in engines if each not in counted and row[each].verdict == "yes"]
    also = f" It would work with {listed(others, 'or')}." if others and verdict != "yes" else ""
    verb = {"yes": "works", "unknown": "may work", "no": "does not work"}[verdict]
    return verdict, f"{verb} with {setups}.{also}"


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


def _print_grids(grids: dict[str | None, Grid], engines: Engines) -> None:
    reasons = Reasons()
    for name, grid in grids.items():
        print(
            "",
            paint(wrap(f"On {name or 'the CPU'}, for a dense model with head size 128:"), "bold"),
            sep="\n",
        )
        print_grid(grid, engines, reasons, has_gpu=name is not None)
    lacks_types = any(NO_SUCH_TYPE in row.values() for grid in grids.values() for row in grid.values())
    print("", *reasons.lines(), *[" -  The engine has no such type."] * lacks_types, sep="\n")
    print(paint(wrap("The model matters too: `kvserve check MODEL` answers for yours."), "dim"))
