"""`kvserve engines`: list, install and remove engines."""

import shlex
import shutil
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import columns, print_json, wrap
from kvserve.core.engines import BACKENDS, parse_backend
from kvserve.core.errors import EngineFailed, UsageError

if TYPE_CHECKING:
    from kvserve.core.releases import Release
    from kvserve.installs.store import Install


class Variant(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    VULKAN = "vulkan"
    ROCM = "rocm"
    METAL = "metal"


class Source(StrEnum):
    CONDA_FORGE = "conda-forge"
    UPSTREAM = "upstream"


NameArgument = Annotated[
    str, typer.Argument(metavar="NAME[@RELEASE]", help="llamacpp, vllm or sglang.", show_default=False)
]
VariantOption = Annotated[
    Variant | None, typer.Option(case_sensitive=False, help="The hardware that the build is for.")
]
SourceOption = Annotated[
    Source | None, typer.Option(case_sensitive=False, help="Where llama.cpp comes from.")
]

run = typer.Typer(rich_markup_mode=None)


@run.callback(invoke_without_command=True)
def list_engines(context: typer.Context, as_json: shared.JsonOption = False) -> None:
    """List, install and remove engines."""
    if context.invoked_subcommand:
        return
    from kvserve.backends import get_backend
    from kvserve.core.storage import engines_dir
    from kvserve.installs.store import installed

    profile = shared.model_profile("any/model", {})
    own = {name: get_backend(name).find(profile.options(name)) for name in BACKENDS}
    rows: list[tuple[str, str | None, str | None, str | None, str]] = [
        (
            name,
            str(found.release) if found.release_is_known else None,
            found.accelerator,
            None,
            found.command[0],
        )
        for name, found in own.items()
        if found
    ]
    rows += [
        (each.engine, str(each.release), each.variant, each.source, str(each.program)) for each in installed()
    ]
    if as_json:
        keys = ("backend", "engine_version", "variant", "source", "program")
        engines = [dict(zip(keys, row, strict=True)) | {"managed": bool(row[3])} for row in rows]
        print_json({"schema_version": 1, "folder": str(engines_dir()), "engines": engines})
    elif rows:
        cells = [[row[0], row[1] or "?", row[2] or "?", row[3] or "your own", row[4]] for row in rows]
        print(*columns([["engine", "release", "variant", "source", "program"], *cells], ""), sep="\n")
    else:
        print(f"No engine was found. Install one with:\n  {install_command('llamacpp')}")


@run.command()
def install(
    name: NameArgument,
    variant: VariantOption = None,
    source: SourceOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name the build and its size.")] = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Install an engine for this machine, with no root and no compiler."""
    from kvserve.hardware.detect import local_machine
    from kvserve.installs import installer, store
    from kvserve.installs.choice import INSTALLABLE, variant_for
    from kvserve.installs.offer import Wanted

    (engine, release), machine = _parse_name(name), local_machine()
    sources, variants = INSTALLABLE[engine]
    if source and source not in sources:
        raise UsageError(f"--source {source}: {engine} comes only from its wheels; leave the option out")
    if variant and variant not in variants:
        raise UsageError(f"--variant {variant}: kvserve installs {engine} only for {', '.join(variants)}")
    if machine.gpu_fault and not variant:
        raise EngineFailed(f"The GPU's driver fails ({machine.gpu_fault}). Repair it, or name a --variant.")
    chosen = variant.value if variant else variant_for(engine, machine)
    if chosen is None:
        raise EngineFailed(
            f"The wheels of {engine} need an NVIDIA GPU, and none is visible here. "
            "Install llamacpp, or pass --variant cuda to install them all the same."
        )
    present = (
        each
        for each in store.installed(engine)
        if (each.release, each.variant) == (release, chosen) and source in (None, each.source)
    )
    if not dry_run and (found := next(present, None)):
        _print_result(found, "It was installed already.", {}, as_json=as_json)
        return
    if not installer.has_installer(engine, source):
        raise UsageError(f"installing needs kvserve's engines extra; add it with: {_add_extra()}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    offer = installer.find_offer(Wanted(engine, release, chosen, machine), source)
    print(wrap(installer.describe(offer)), file=sys.stdout if dry_run and not as_json else sys.stderr)
    proof = None if dry_run else installer.install(offer, machine, _report)
    details = {"build": offer.build, "download_bytes": offer.size}
    _print_result(offer.install, proof, details, as_json=as_json)


@run.command()
def remove(name: NameArgument, variant: VariantOption = None, source: SourceOption = None) -> None:
    """Remove an engine that kvserve installed."""
    from kvserve.installs import installer, store

    engine, release = _parse_name(name)
    present = store.installed(engine)
    matches = [
        each
        for each in present
        if release in (None, each.release)
        and variant in (None, each.variant)
        and source in (None, each.source)
    ]
    if len(matches) != 1:
        listed = "; ".join(f"{engine}@{each.release} ({each.variant}, {each.source})" for each in present)
        problem = "choose one with @RELEASE, --variant or --source" if matches else f"none is that {name}"
        raise UsageError(
            f"kvserve has installed {listed}: {problem}" if present else f"kvserve has installed no {engine}"
        )
    installer.remove(matches[0], _report)
    print(f"Removed {matches[0].folder}")


def install_command(engine: str, release: "Release | None" = None, variant: str | None = None) -> str:
    """One line to paste, also where kvserve is not on PATH or lacks its extra."""
    from kvserve.installs.installer import has_installer

    script = Path(sys.executable).with_name("kvserve")
    on_path = shutil.which("kvserve") == str(script)
    program = (
        ["kvserve"] if on_path else [str(script)] if script.exists() else [sys.executable, "-m", "kvserve"]
    )
    words = [*program, "engines", "install", f"{engine}@{release}" if release else engine]
    command = shlex.join([*words, "--variant", variant] if variant else words)
    return command if has_installer(engine) else f"{_add_extra()} && {command}"


def _add_extra() -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", "kvserve[engines]"])


def _parse_name(text: str) -> "tuple[str, Release | None]":
    from kvserve.core.releases import release
    from kvserve.installs.choice import INSTALLABLE

    name, _, number = text.replace("==", "@").partition("@")
    try:
        engine, named = parse_backend(name), release(number) if number not in ("", "latest") else None
    except ValueError as error:
        raise UsageError(f"{text}: {error}") from None
    if engine not in INSTALLABLE:
        raise UsageError(f"{text}: kvserve installs {', '.join(INSTALLABLE)}; name one of them")
    return engine, named


def _report(step: str) -> None:
    print(wrap(step), file=sys.stderr, flush=True)


def _print_result(done: "Install", proof: str | None, details: dict[str, object], *, as_json: bool) -> None:
    if as_json:
        names = {"backend": done.engine, "engine_version": str(done.release), "variant": done.variant}
        place = {"source": done.source, "program": str(done.program), "proof": proof}
        print_json({"schema_version": 1, "ok": True, **names, **place, **details})
    elif proof:
        print(wrap(f"{done.engine} {done.release} is in {done.folder}. {proof}"))
