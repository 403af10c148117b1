"""llama.cpp from its own release archives, as .github/workflows/release.yml of 1.0 names them."""

import hashlib
import os
import platform
import re
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import httpx

from kvserve.core.releases import Release, release
from kvserve.hardware.vendor import Accelerator
from kvserve.installs.failures import failure
from kvserve.installs.offer import Job, NoBuild, Offer, Package, Wanted, usable_toolkits
from kvserve.installs.store import Install

SOURCE = "upstream"

_RELEASES = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
_RELEASES_VARIABLE = "KVSERVE_LLAMACPP_RELEASES"
_PROCESSORS = {"x86_64": "x64", "aarch64": "arm64"}
_TOOLKIT = r"-(\d+)\.(\d+)"
_KINDS = {
    "linux": {
        "cpu": "ubuntu",
        "vulkan": "ubuntu-vulkan",
        "cuda": f"ubuntu-cuda{_TOOLKIT}",
        "rocm": f"ubuntu-rocm{_TOOLKIT}",
    },
    "darwin": {"cpu": "macos", "metal": "macos"},
}
_TIMEOUT = httpx.Timeout(60, connect=10)

Asset = dict[str, Any]


def offer(wanted: Wanted) -> Offer:
    refusal = NoBuild(
        f"llama.cpp's own releases have no {wanted} for {sys.platform} on {platform.machine()}."
    )
    with _session("Reading llama.cpp's releases") as client:
        # The newest release may still be waiting for some of its archives.
        for published in _published(client, wanted.release):
            if assets := _assets(published, wanted):
                break
        else:
            raise refusal
        if unhashed := [each["name"] for each in assets if not str(each.get("digest")).startswith("sha256:")]:
            raise NoBuild(f"llama.cpp gives no SHA-256 for {unhashed[0]}, so it cannot be checked.")
        named = wanted.release or release(published["tag_name"])
        return Offer(
            Install(wanted.engine, named, wanted.variant, SOURCE, "llama-server"),
            assets[0]["name"].partition("-bin-")[2].removesuffix(".tar.gz"),
            tuple(Package(each["name"], int(each["size"]), each["digest"][7:]) for each in assets),
            partial(_unpack, assets),
        )


@contextmanager
def _session(doing: str) -> Iterator[httpx.Client]:
    try:
        with httpx.Client(follow_redirects=True, timeout=_TIMEOUT) as client:
            yield client
    except httpx.TransportError as error:
        raise failure(doing, f"connection: {error!r}") from error
    except (httpx.HTTPError, httpx.InvalidURL, tarfile.TarError, EOFError) as error:
        raise failure(doing, str(error)) from error
    except (ValueError, LookupError, TypeError) as error:
        raise failure(
            doing, f"the answer is no list of releases ({error!r}); check {_RELEASES_VARIABLE}"
        ) from error


def _published(client: httpx.Client, wanted: Release | None) -> list[dict[str, Any]]:
    """The newest first. A dotted release has no archives, and names the build that has them."""
    address = (os.environ.get(_RELEASES_VARIABLE) or _RELEASES).rstrip("/")
    if wanted is None:
        return list(client.get(address, params={"per_page": 10}).raise_for_status().json())
    tag = wanted.text if wanted.is_build else "v" + ".".join(map(str, wanted.order[1:]))
    answer = client.get(f"{address}/tags/{tag}")
    if answer.status_code == httpx.codes.NOT_FOUND:
        return []
    published = answer.raise_for_status().json()
    for asset in () if wanted.is_build else published["assets"]:
        if asset["name"] == "nightly-tag.txt":
            build = client.get(asset["browser_download_url"]).raise_for_status().text
            return _published(client, release(build))
    return [published]


def _assets(published: dict[str, Any], wanted: Wanted) -> list[Asset]:
    """The engine's archive, and then that of the CUDA libraries which it needs."""
    kind = _KINDS.get(sys.platform, {}).get(wanted.variant)
    processor = _PROCESSORS.get(platform.machine(), platform.machine())
    by_name = {asset["name"]: asset for asset in published["assets"]}
    matches = (re.fullmatch(rf"llama-b\d+-bin-{kind}-{processor}\.tar\.gz", name) for name in by_name)
    names = {tuple(map(int, match.groups())): match[0] for match in matches if match}
    if not names:
        return []
    if wanted.variant != Accelerator.CUDA:
        return [by_name[names[max(names)]]]
    name = names[max(usable_toolkits(((major, minor) for major, minor in names), wanted, SOURCE))]
    return [by_name[name], by_name[f"cudart-{name}"]] if f"cudart-{name}" in by_name else []


def _unpack(assets: list[Asset], job: Job) -> None:
    done = 0
    for asset in assets:
        doing, digest = f"Downloading {asset['name']}", hashlib.sha256()
        with _session(doing) as client, TemporaryFile(dir=job.downloads) as file:
            with client.stream("GET", asset["browser_download_url"]) as answer:
                for piece in answer.raise_for_status().iter_bytes():
                    file.write(piece)
                    digest.update(piece)
                    job.on_progress(done := done + len(piece))
            if f"sha256:{digest.hexdigest()}" != asset["digest"]:
                raise failure(doing, f"hash mismatch: expected {asset['digest']}, got {digest.hexdigest()}")
            file.seek(0)
            with tarfile.open(fileobj=file) as archive:
                archive.extractall(job.folder, filter=_without_top_folder)


def _without_top_folder(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """The CUDA libraries must lie beside the program."""
    inner = Path(member.name).parts[1:]
    return tarfile.data_filter(member.replace(name=str(Path(*inner))), folder) if inner else None
