"""llama.cpp from conda-forge, through py-rattler. Run as a program, it unpacks a list of packages."""

import asyncio
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import rattler
from rattler import exceptions

from kvserve.core.errors import UsageError
from kvserve.core.releases import release
from kvserve.core.storage import cache_dir
from kvserve.hardware.vendor import Accelerator
from kvserve.installs.failures import failure
from kvserve.installs.offer import Cuda, Job, NoBuild, Offer, Package, Wanted, usable_toolkits
from kvserve.installs.store import Install
from kvserve.installs.tools import run_tool

SOURCE = "conda-forge"

_PACKAGE = "llama.cpp"
_CHANNEL_VARIABLE = "KVSERVE_CONDA_CHANNEL"
_BUILD_PREFIXES = {"cpu": "cpu", "vulkan": "cpu", "cuda": "cuda", "metal": "mps"}
_FIELDS = ("name", "version", "build", "build_number", "subdir", "size", "depends", "noarch")


def offer(wanted: Wanted) -> Offer:
    try:
        chosen, records = asyncio.run(_solve(wanted))
    except (exceptions.InvalidChannelError, exceptions.InvalidUrlError, exceptions.ConfigError) as error:
        raise UsageError(f"{error}; correct {_CHANNEL_VARIABLE} or rattler's config.toml") from error
    except exceptions.GatewayError as error:
        raise failure(f"Reading the index of {SOURCE}", str(error)) from error
    except exceptions.SolverError as error:
        raise NoBuild(f"The {wanted} from {SOURCE} does not suit this system: {error}") from error
    if unhashed := [record.file_name for record in records if not record.sha256]:
        raise NoBuild(f"{SOURCE} gives no SHA-256 for {unhashed[0]}, so it cannot be checked.")
    return Offer(
        Install(wanted.engine, release(str(chosen.version)), wanted.variant, SOURCE, "bin/llama-server"),
        str(chosen.build),
        tuple(Package(each.file_name, each.size, (each.sha256 or b"").hex()) for each in records),
        partial(_unpack, records),
    )


def _client(retries: int) -> rattler.Client:
    """With the mirrors, proxies and credentials of rattler's own config.toml."""
    return rattler.Client.from_config(rattler.Config.load_from_default_locations("kvserve"), retries)


async def _solve(wanted: Wanted) -> tuple[rattler.RepoDataRecord, list[rattler.RepoDataRecord]]:
    channel = rattler.Channel(os.environ.get(_CHANNEL_VARIABLE) or SOURCE)
    gateway = rattler.Gateway(cache_dir() / "conda-index", client=_client(retries=0))
    found = await gateway.query([channel], [rattler.Subdir.current()], [_PACKAGE], recursive=False)
    chosen = _choose([record for records in found for record in records], wanted)
    system = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    system = [each for each in system if each.name.normalized != "__cuda"]
    # The driver was judged when the build was chosen.
    if toolkit := _toolkit(chosen):
        version = rattler.Version("{}.{}".format(*toolkit))
        system.append(
            rattler.GenericVirtualPackage(rattler.PackageName("__cuda"), version, rattler.BuildString("0"))
        )
    exact = f"{_PACKAGE} =={chosen.version} {chosen.build}"
    return chosen, await rattler.solve([channel], [exact], gateway=gateway, virtual_packages=system)


def _choose(records: list[rattler.RepoDataRecord], wanted: Wanted) -> rattler.RepoDataRecord:
    """Left to itself, the solver takes the newest release even where that has only a CPU build."""
    prefix = _BUILD_PREFIXES.get(wanted.variant)
    builds = [each for each in records if prefix and str(each.build).startswith(prefix)]
    if wanted.variant == Accelerator.VULKAN:
        builds = [each for each in builds if any("vulkan" in needed for needed in each.depends)]
    releases = sorted({release(str(each.version)) for each in builds})
    builds = [each for each in builds if wanted.release in (None, release(str(each.version)))]
    if wanted.variant == Accelerator.CUDA:
        usable = usable_toolkits(filter(None, map(_toolkit, builds)), wanted, SOURCE)
        builds = [each for each in builds if _toolkit(each) in usable]
    if not builds:
        newest = f" Its newest are {', '.join(map(str, releases[-3:]))}." if releases else ""
        raise NoBuild(f"{SOURCE} has no {wanted} for {rattler.Subdir.current()}.{newest}")
    return max(builds, key=lambda each: (release(str(each.version)), _toolkit(each) or (), each.build_number))


def _toolkit(record: rattler.RepoDataRecord) -> Cuda | None:
    named = re.match(r"cuda(\d\d)(\d)", str(record.build))
    return (int(named[1]), int(named[2])) if named else None


def _unpack(records: list[rattler.RepoDataRecord], job: Job) -> None:
    def takes_line(line: str) -> bool:
        if is_count := line.strip().isdecimal():
            job.on_progress(int(line))
        return is_count

    listing = job.downloads / "packages.json"
    # A mirror's address may hold a password.
    listing.touch(0o600)
    try:
        listing.write_text(f"[{','.join(record.to_json() for record in records)}]", "utf-8")
        command = [sys.executable, "-P", "-m", __name__, str(listing), str(job.folder)]
        run_tool(command, f"Installing from {SOURCE}", takes_line=takes_line)
    finally:
        listing.unlink()


class _Counter(rattler.InstallerReporter):
    """Prints the bytes downloaded so far, for the parent."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._done[download_idx] = progress
        os.write(1, b"%d\n" % sum(self._done.values()))


def _record(noted: dict[str, Any]) -> rattler.RepoDataRecord:
    fields: dict[str, Any] = {key: noted.get(key) for key in _FIELDS}
    fields |= {"build": rattler.BuildString(noted["build"]), "sha256": bytes.fromhex(noted["sha256"])}
    return rattler.RepoDataRecord(
        rattler.PackageRecord(**fields), noted["fn"], noted["url"], noted["channel"]
    )


def _main(listing: Path, folder: Path) -> None:
    records = [_record(noted) for noted in json.loads(listing.read_bytes())]
    counter = _Counter()  # type: ignore[abstract]  # the events that it leaves out do nothing
    cache, client = listing.with_name("conda"), _client(retries=2)
    try:
        asyncio.run(
            rattler.install(
                records, folder, cache, execute_link_scripts=False, client=client, reporter=counter
            )
        )
    except (exceptions.InstallerError, exceptions.IoError) as error:
        print(error, flush=True)
        os._exit(1)
    # rattler's threads may call back into an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
