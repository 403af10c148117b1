"""vLLM and SGLang from their wheels, each release in an environment of its own, through uv."""

import os
import re
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from uv import find_uv_bin

from kvserve.backends import get_backend
from kvserve.core.storage import cache_dir
from kvserve.installs.offer import Cuda, Job, NoBuild, Offer, Package, Wanted, cuda_obstacle
from kvserve.installs.store import Install
from kvserve.installs.tools import run_tool

SOURCE = "wheels"

_LOCK = "pylock.toml"
_NO_COMPILER = ("--only-binary", ":all:")


def offer(wanted: Wanted) -> Offer:
    # With no exact release, a solver falls back on an older one in silence.
    named = wanted.release or get_backend(wanted.engine).newest
    cache_dir().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_dir()) as scratch:
        Path(scratch, "wanted.txt").write_text(f"{wanted.engine}=={named}\n", "utf-8")
        arguments = ["pip", "compile", "wanted.txt", "--quiet", "--no-header", *_NO_COMPILER, "-o", _LOCK]
        _uv(arguments, f"Finding the wheels of {wanted.engine} {named}", Path(scratch), retries=1)
        lock = Path(scratch, _LOCK).read_text("utf-8")
    listed = tomllib.loads(lock)["packages"]
    toolkit = _toolkit(listed)
    if toolkit and (obstacle := cuda_obstacle(toolkit, wanted.machine)):
        raise NoBuild(
            f"{wanted.engine} {named} cannot run here: {obstacle}. "
            f"Update the driver, or name another release as {wanted.engine}@RELEASE."
        )
    packages = tuple(map(_package, listed))
    return Offer(
        Install(wanted.engine, named, wanted.variant, SOURCE, "bin/python"),
        "CUDA {}.{}".format(*toolkit) if toolkit else wanted.variant,
        packages,
        partial(_unpack, lock, packages),
    )


def _toolkit(listed: list[dict[str, Any]]) -> Cuda | None:
    """That of the CUDA runtime which comes along. Helper libraries may bring an older one too."""
    runtimes = (each["version"] for each in listed if each["name"].startswith("nvidia-cuda-runtime"))
    return max(((int(each.split(".")[0]), int(each.split(".")[1])) for each in runtimes), default=None)


def _package(listed: dict[str, Any]) -> Package:
    """Where several wheels suit this machine the lock holds each one's hash, and the largest stands here."""
    wheels = listed.get("wheels", [])
    if not wheels or not all(wheel.get("hashes", {}).get("sha256") for wheel in wheels):
        raise NoBuild(f"The package index gives no SHA-256 for {listed['name']}, so it cannot be checked.")
    largest = max(wheels, key=lambda wheel: wheel.get("size", 0))
    return Package(f"{listed['name']}=={listed['version']}", largest.get("size"), largest["hashes"]["sha256"])


def _unpack(lock: str, packages: tuple[Package, ...], job: Job) -> None:
    sizes = {package.name.partition("==")[0]: package.size or 0 for package in packages}
    done: dict[str, int] = {}

    def takes_line(line: str) -> bool:
        step = re.match(r"\s*Download(ing|ed) (\S+)", line)
        if step and step[1] == "ed":
            done[step[2]] = sizes.get(step[2], 0)
            job.on_progress(sum(done.values()))
        return bool(step)

    _uv(["venv", "--quiet", "--no-project", str(job.folder)], "Making a Python environment", job.downloads)
    (job.folder / _LOCK).write_text(lock, "utf-8")
    arguments = ["pip", "sync", str(job.folder / _LOCK), "--python", str(job.folder), *_NO_COMPILER]
    _uv([*arguments, "--require-hashes"], "Installing the wheels", job.downloads, takes_line=takes_line)


def _uv(
    arguments: list[str],
    doing: str,
    folder: Path,
    *,
    retries: int = 3,
    takes_line: Callable[[str], bool] = lambda line: False,
) -> None:
    """The user's own settings of uv come first, but not those of a project in the working folder."""
    defaults = {
        "UV_PYTHON": sys.executable,
        "UV_CACHE_DIR": str(folder / "uv"),
        "UV_SYSTEM_CERTS": "1",
        "UV_HTTP_RETRIES": str(retries),
    }
    if "PIP_INDEX_URL" in os.environ and "UV_INDEX_URL" not in os.environ:
        defaults["UV_DEFAULT_INDEX"] = os.environ["PIP_INDEX_URL"]
    # Links into the downloads would dangle once those are cleared.
    fixed = {"UV_LINK_MODE": "hardlink", "NO_COLOR": "1"}
    command = [find_uv_bin(), "--directory", str(folder), *arguments]
    run_tool(command, doing, env=defaults | dict(os.environ) | fixed, takes_line=takes_line)
