"""Find llama-server, and learn what the build can do."""

import mmap
import os
import platform
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kvserve.backends.contract.arguments import Catalogue, Grammar, known_flag
from kvserve.backends.contract.records import Engine
from kvserve.backends.llamacpp import helptext
from kvserve.core.pythons import find_program
from kvserve.core.records import record
from kvserve.core.releases import Release, release
from kvserve.core.storage import fingerprint, recall, remember
from kvserve.hardware.listed import VISIBILITY
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import CHOOSERS
from kvserve.model.gguf import ARCHITECTURES

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

_ASK_SECONDS = 30
# Which devices a build sees depends on these too. A driver that is loaded anew makes new device files.
_DEVICE_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dri"))
_DRIVER_VARIABLES = ("HSA_OVERRIDE_GFX_VERSION", "VK_ICD_FILENAMES", "VK_DRIVER_FILES", *VISIBILITY)
_DEVICE_VARIABLES = (*CHOOSERS, "ROCR_VISIBLE_DEVICES", "LD_LIBRARY_PATH", *_DRIVER_VARIABLES)
_ACCELERATORS = {
    "cuda": Accelerator.CUDA,
    "hip": Accelerator.ROCM,
    "metal": Accelerator.METAL,
    "vulkan": Accelerator.VULKAN,
    "sycl": Accelerator.SYCL,
}
_PAIR = rb"(?:b?f16|f32|f8_e4m3|q[458]_[01])-(?:b?f16|f32|f8_e4m3|q[458]_[01])"
_NEAR = 2**16
_USUAL_NATIVE_PAIRS = tuple(f"{kind}-{kind}" for kind in ("f16", "q8_0", "q4_0", "bf16", "f8_e4m3"))


@record
class Build(Engine):
    cache_types: Sequence[str] = ()
    """As --help lists them."""
    cuda_pairs: str | None = None
    """The pairs of K and V types that stay on the GPU: any, all-quants or equal."""
    native_pairs: Sequence[str] | None = _USUAL_NATIVE_PAIRS
    """Those with a decode kernel of their own. None where the library does not list them."""
    absent_architectures: Sequence[str] = ()
    user_config: Sequence[str] = ()
    system_config: Sequence[str] = ()
    """The flags that each config.ini sets."""

    def list_devices(self, variables: Mapping[str, str]) -> str | None:
        if not (self.grammar and "--list-devices" in self.grammar):
            return None
        return "" if self.accelerator == Accelerator.CPU else _ask(self.command, "--list-devices", variables)


def installed(named: Release, command: tuple[str, ...], cuda_major: int = 0, **found: Any) -> Build:
    return Build(named, command, is_installed=True, cuda=(cuda_major, 0) if cuda_major else None, **found)


def find_server(
    command: Sequence[str], catalogue: Catalogue, env: Mapping[str, str] | None = None
) -> Engine | None:
    """Of the profile's variables, those count that decide whether the build finds a device."""
    chosen = {name: value for name, value in (env or {}).items() if name in _DRIVER_VARIABLES}
    program = shutil.which(command[0]) if command else find_program("llama-server")
    if program is None:
        return None
    words, real = (program, *command[1:]), Path(program).resolve()
    prefix = real.parent.parent
    elsewhere = [prefix / "lib", prefix / "lib64", prefix / "lib/ggml"]
    libraries = libraries_in([real.parent]) or libraries_in(elsewhere)
    # Behind a wrapper, the files nearby may be another build's.
    own_files = libraries if _is_binary(real) and len(words) == 1 else None
    key = " ".join([*words, *((os.environ | chosen).get(name, "-") for name in _DEVICE_VARIABLES)])
    stamp = fingerprint([*map(Path, words), *libraries, *_DEVICE_FILES]) + " ".join(ARCHITECTURES)
    build = recall("llama-server", key, stamp)
    if build is None:
        build = _examine(words, own_files, catalogue, chosen)
        if build is None:
            return Engine(catalogue.releases[-1], words, is_installed=True, release_is_known=False)
        if build["accelerator"]:
            remember("llama-server", key, build, stamp)
    return installed(
        release(build["release"]),
        words,
        accelerator=build["accelerator"] and Accelerator(build["accelerator"]),
        grammar=Grammar(tuple(map(known_flag, build["flags"])), is_argparse=False),
        user_config=_config_keys(user_config()),
        system_config=_config_keys(SYSTEM_CONFIG),
        has_plain_cpu_kernels=_has_plain_cpu_kernels(prefix, own_files or []),
        fingerprint=fingerprint([*map(Path, words), *libraries]),
        **build["traits"],
    )


def _has_plain_cpu_kernels(prefix: Path, libraries: list[Path]) -> bool:
    """A build that picks its kernels as it starts has a library for each kind of processor."""
    kinds = [path.name.partition(".")[0] for path in libraries if path.name.startswith("libggml-cpu")]
    is_conda = any((prefix / "conda-meta").glob("llama.cpp-*.json"))
    return kinds == ["libggml-cpu"] and is_conda and platform.machine() == "x86_64"


def user_config() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return Path(os.path.expanduser(folder), "llama.cpp/config.ini")  # noqa: PTH111 (Path's raises with no home)


def _config_keys(path: Path) -> list[str]:
    """The flags that the file sets for every run. Other sections are presets for a router."""
    keys, applies = [], True
    with suppress(OSError):
        for line in path.read_text("utf-8", "replace").splitlines() if path.is_file() else ():
            if section := re.match(r"\s*\[(.*)\]", line):
                applies = section[1].strip() in ("*", "default")
            elif applies and (setting := re.match(r"\s*([\w.-]+)\s*=", line)) and setting[1] != "version":
                keys.append(setting[1])
    return keys


def _is_binary(program: Path) -> bool:
    with suppress(OSError), program.open("rb") as file:
        return file.read(2) != b"#!"
    return False


def _examine(
    command: Sequence[str], libraries: list[Path] | None, catalogue: Catalogue, env: Mapping[str, str]
) -> dict[str, Any] | None:
    help_text = _ask(command, "--help")
    flags = helptext.flags_in(help_text)
    if not any("--ctx-size" in flag.names for flag in flags):
        return None
    traits: dict[str, Any] = {"cache_types": list(helptext.cache_types_in(help_text))}
    packaged = None
    if libraries is not None:
        program = Path(command[0]).resolve()
        traits |= read_traits(libraries, program)
        packaged = _packaged_release(program)
    return {
        "release": packaged or str(helptext.release_of(flags, _ask(command, "--version"), catalogue)),
        "accelerator": helptext.accelerator_in(_ask(command, "--list-devices", env)),
        "flags": [[*flag.names, flag.arity] for flag in flags],
        "traits": traits,
    }


def _ask(command: Sequence[str], flag: str, env: Mapping[str, str] | None = None) -> str:
    import subprocess

    # A bad value in one of the engine's variables would fail even --help.
    clean = {
        name: value for name, value in {**os.environ, **(env or {})}.items() if not name.startswith("LLAMA_")
    }
    try:
        asked = subprocess.run(
            [*command, flag],
            env=clean | {"XDG_CONFIG_HOME": os.devnull},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ASK_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return (asked.stdout + b"\n" + asked.stderr).decode(errors="replace")


def _packaged_release(program: Path) -> str | None:
    """conda and Homebrew record the true release."""
    prefix = program.parent.parent
    names = [record.name for record in (prefix / "conda-meta").glob("llama.cpp-*.json")]
    names.append(f"{prefix.parent.name}-{prefix.name}-")
    found = (re.match(r"llama\.cpp-(\d{4,5}|\d+\.\d+\.\d+)[-_]", name) for name in names)
    return next((match[1] for match in found if match), None)


def libraries_in(folders: Iterable[Path]) -> list[Path]:
    """llama.cpp's libraries, each once, whatever links lead to it."""
    found = (
        path.resolve()
        for folder in folders
        for pattern in ("libggml*", "libllama.*")
        for path in sorted(folder.glob(pattern))
        if path.suffix != ".a"
    )
    return list(dict.fromkeys(found))


def accelerator_of(libraries: Sequence[Path]) -> Accelerator | None:
    """The GPU library that is among them. None where the devices were not split into libraries."""
    present = (kind for name, kind in _ACCELERATORS.items() if _named(libraries, f"libggml-{name}"))
    return next(present, Accelerator.CPU if _named(libraries, "libggml-cpu") else None)


def read_traits(libraries: Sequence[Path], program: Path | None = None) -> dict[str, Any]:
    """What only the libraries' bytes tell. A static build holds everything in the program."""
    cuda = (
        _named(libraries, "libggml-cuda")
        or _named(libraries, "libggml-hip")
        or _named(libraries, "libggml.")
        or program
    )
    core = _named(libraries, "libllama.") or program
    traits: dict[str, Any] = {}
    with _mapped(cuda) as content:
        if content.find(b"ggml_cuda_init") >= 0:
            traits |= _cuda_traits(content)
    with _mapped(core) as content:
        # Without this old name, the file is not the one that holds the list of architectures.
        if content.find(b"gptneox\0") >= 0:
            absent = (name for name in ARCHITECTURES if content.find(f"{name}\0".encode()) < 0)
            traits["absent_architectures"] = sorted(absent)
    return traits


def _cuda_traits(content: "mmap.mmap | bytes") -> dict[str, Any]:
    traits: dict[str, Any] = {}
    if (at := content.find(b"FA_QUANTS\0")) >= 0:
        listed = re.search(rb"(?:%s,)+%s\0" % (_PAIR, _PAIR), content[max(0, at - _NEAR) : at + _NEAR])
        traits["cuda_pairs"] = "any"
        traits["native_pairs"] = listed[0][:-1].decode().split(",") if listed else None
    else:
        traits["cuda_pairs"] = "all-quants" if content.find(b"FA_ALL_QUANTS\0") >= 0 else "equal"
    at = content.find(b"libcudart.so.")
    if at >= 0 and (runtime := re.match(rb"libcudart\.so\.(\d+)", content[at : at + 20])):
        traits["cuda_major"] = int(runtime[1])
    return traits


def _named(libraries: Sequence[Path], start: str) -> Path | None:
    return next((path for path in libraries if path.name.startswith(start)), None)


@contextmanager
def _mapped(path: Path | None) -> Iterator["mmap.mmap | bytes"]:
    """A CUDA library can be a gigabyte. One that cannot be read tells nothing."""
    try:
        with (path or Path()).open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        yield b""
        return
    with content:
        yield content
