"""The names of an engine's official images: from a release to a name, and back."""

import re

from packaging.version import Version

from kvserve.backends.contract.container import Images
from kvserve.core.releases import Release, release


def official_image(images: Images, hardware: str, wanted: Release) -> str | None:
    variant = images.variants.get(hardware)
    if variant is None or wanted not in variant.releases:
        return None
    tag = _usual_tag(wanted)
    return variant.pattern.format(images.tags.get(tag, tag))


def is_official(images: Images, name: str) -> bool:
    """Whether the name is that of an official repository, or of a mirror of one."""
    return _repository(name) in {_repository(variant.pattern) for variant in images.variants.values()}


def release_of(images: Images, name: str) -> Release | None:
    tag = name.partition("@")[0].rpartition("/")[2].partition(":")[2]
    found = re.search(r"(?:^|-)(?:v(\d+\.\d+\.\d+(?:\.post\d+)?)|(b\d{4,6}))(?:-|$)", tag)
    return release(found[1] or found[2]) if found and is_official(images, name) else None


def _usual_tag(wanted: Release) -> str:
    if wanted.is_build:
        return wanted.text
    post = Version(wanted.text).post
    return "v" + ".".join(map(str, wanted.order[1:])) + (f".post{post}" if post else "")


def _repository(name: str) -> tuple[str, ...]:
    *folders, last = name.partition("@")[0].split("/")
    return (*folders[-1:], last.partition(":")[0])
