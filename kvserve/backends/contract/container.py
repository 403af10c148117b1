"""An engine's official container images, and how to run and probe them: `<engine>/container.py`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from packaging.version import Version

from kvserve.backends import load_part
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.releases import ALL_RELEASES, Release, Releases, release
from kvserve.core.units import GIB


@dataclass(frozen=True)
class Variant:
    """The image for one kind of hardware."""

    pattern: str
    """The image's name, with {} for the release's tag."""
    releases: Releases = ALL_RELEASES
    caveat: str = ""


@dataclass(frozen=True)
class Images:
    variants: Mapping[str, Variant]
    """By GPU vendor, or `cpu`."""
    command: tuple[str, ...]
    """What starts the server inside, whatever the image's own entry point is."""
    probe_path: Callable[[Request], str] = lambda _: "/health"
    """It must need no API key, answer while the engine is busy, and disturb no request."""
    probe_seconds: int = 1
    """The least time that the probe must be given."""
    has_python: bool = True
    """An image without Python has curl."""
    cache_folder: str = "/root/.cache/huggingface"
    can_download: bool = True
    shared_memory: Callable[[Request], int] = lambda _: GIB
    variables: frozenset[str] = frozenset()
    """Variables that the images set, and that would beat the flags."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Releases whose tag departs from the usual form."""
    build_caveat: str = ""
    """What to know about the images of numbered builds."""

    def official(self, hardware: str, wanted: Release) -> str | None:
        variant = self.variants.get(hardware)
        if variant is None or wanted not in variant.releases:
            return None
        return variant.pattern.format(self.tags.get(_usual_tag(wanted), _usual_tag(wanted)))

    def is_one(self, image: str) -> bool:
        """Whether the name is that of an official repository, or of a mirror of one."""
        return _repository(image) in {_repository(variant.pattern) for variant in self.variants.values()}

    def release_of(self, image: str) -> Release | None:
        tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
        found = re.search(r"(?:^|-)(?:v(\d+\.\d+\.\d+(?:\.post\d+)?)|(b\d{4,6}))(?:-|$)", tag)
        return release(found[1] or found[2]) if found and self.is_one(image) else None


def images_of(backend: Backend) -> Images:
    images: Images = load_part(backend.name, "container", "IMAGES")
    return images


def is_numbered_build(wanted: Release) -> bool:
    return wanted.text.startswith("b")


def _usual_tag(wanted: Release) -> str:
    if is_numbered_build(wanted):
        return wanted.text
    post = Version(wanted.text).post
    return "v" + ".".join(map(str, wanted.order[1:])) + (f".post{post}" if post else "")


def _repository(image: str) -> tuple[str, ...]:
    *folders, last = image.partition("@")[0].split("/")
    return (*folders[-1:], last.partition(":")[0])
