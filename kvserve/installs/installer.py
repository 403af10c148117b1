"""Find a build, install it whole or not at all, and remove it."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from kvserve.core.errors import EngineFailed, UsageError
from kvserve.core.storage import cache_dir, engines_dir
from kvserve.core.units import format_size
from kvserve.hardware.machine import Machine
from kvserve.installs import store
from kvserve.installs.choice import INSTALLABLE
from kvserve.installs.failures import MAKE_ROOM, failure
from kvserve.installs.offer import Job, NoBuild, Offer, Unreachable, Wanted
from kvserve.installs.proof import prove

Report = Callable[[str], None]

# source -> its module here, and the library that this needs
_SOURCES = {
    "conda-forge": ("conda", "rattler"),
    "upstream": ("upstream", "httpx"),
    "wheels": ("wheels", "uv"),
}
_PROGRESS_STEPS = 10


def has_installer(engine: str, source: str | None = None) -> bool:
    """Whether the library of the `engines` extra is there."""
    return find_spec(_SOURCES[source or INSTALLABLE[engine].sources[0]][1]) is not None


def find_offer(wanted: Wanted, source: str | None = None) -> Offer:
    """From the first source that has such a build. Only indexes are downloaded."""
    reasons: list[str] = []
    for name in [source] if source else INSTALLABLE[wanted.engine].sources:
        try:
            offer: Offer = import_module(f"kvserve.installs.{_SOURCES[name][0]}").offer(wanted)
        except NoBuild as reason:
            reasons.append(str(reason))
        except EngineFailed as error:
            raise EngineFailed("\n".join([*reasons, str(error)])) from error
        else:
            return offer
    raise NoBuild("\n".join(reasons))


def describe(offer: Offer) -> str:
    install, is_exact = offer.install, all(package.size for package in offer.packages)
    size = f"{'' if is_exact else 'at least '}{format_size(offer.size)}" if offer.size else "an unknown size"
    return (
        f"{install.engine} {install.release} for {install.variant} ({offer.build}, from {install.source}): "
        f"{size} to download, into {install.folder}"
    )


def install(offer: Offer, machine: Machine, report: Report) -> str:
    """Says how the engine was proved. Whatever cuts it short, the engine is whole or absent."""
    wanted, downloads = offer.install, _downloads()
    try:
        with store.locked(report):
            if wanted in store.installed(wanted.engine):
                return "It was installed already."
            _require_room(offer)
            downloads.mkdir(parents=True, exist_ok=True)
            keeps_downloads = False
            try:
                with store.being_made(wanted, [package._asdict() for package in offer.packages]):
                    offer.unpack(Job(wanted.folder, downloads, _progress(offer.size, report)))
                    report("Unpacked; trying it")
                    return prove(wanted, machine)
            except Unreachable:
                keeps_downloads = True
                raise
            finally:
                if not keeps_downloads:
                    shutil.rmtree(downloads, ignore_errors=True)
    except OSError as error:
        raise failure(f"Installing into {engines_dir()}", str(error)) from error


def remove(install: store.Install, report: Report) -> None:
    with store.locked(report):
        if user := _process_using(install.folder):
            raise UsageError(f"process {user} is running from {install.folder}; stop it first")
        if install in store.installed(install.engine):
            store.remove(install)


def _downloads() -> Path:
    """One for each folder of engines, so that its lock covers them."""
    return cache_dir() / "downloads" / f"{crc32(os.fsencode(engines_dir())):08x}"


def _require_room(offer: Offer) -> None:
    if (free := shutil.disk_usage(engines_dir()).free) < offer.size:
        raise EngineFailed(
            f"{engines_dir()} has {format_size(free)} free, and the download alone is "
            f"{format_size(offer.size)}. {MAKE_ROOM}"
        )


def _progress(total: int, report: Report) -> Callable[[int], None]:
    shown = 0

    def on_progress(done: int) -> None:
        nonlocal shown
        if total and (step := min(done, total) * _PROGRESS_STEPS // total) > shown:
            shown = step
            report(f"Downloaded {format_size(min(done, total))} of {format_size(total)}")

    return on_progress


def _process_using(folder: Path) -> int | None:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(word.startswith(f"{folder}{os.sep}") for word in process.cmdline()[:1]):
                return process.pid
    return None
