"""An engine's official container images, and how to run and probe them: `<engine>/container.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvserve.backends import load_part
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.releases import ALL_RELEASES, Releases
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
    """By the GPU's architecture, or else its vendor, or `cpu`."""
    command: tuple[str, ...]
    """What starts the server inside, whatever the image's own entry point is."""
    probe_path: Callable[[Request], str] = lambda _: "/health"
    """It must need no API key, answer while the engine is busy, and disturb no request."""
    probe_seconds: int = 1
    """The least time that the probe must be given."""
    metrics_path: Callable[[Request], str | None] = lambda _: "/metrics"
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


def images_of(backend: Backend) -> Images:
    images: Images = load_part(backend.name, "container", "IMAGES")
    return images
