"""Which media a server takes, after config/multimodal.py."""

import json
from contextlib import suppress
from typing import NamedTuple

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.records import Request
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

LIMITS = "--limit-mm-per-prompt"
NO_MEDIA = json.dumps(dict.fromkeys(("image", "video", "audio"), 0))
_IMAGE_TOKENS = 256
_GEMMA_FRAMES, _GEMMA_FRAME_TOKENS = 32, 78
"""model_executor/models/gemma4_mm.py: 70 tokens for a frame, and 8 for its marks and time."""


class Media(NamedTuple):
    has_tower: bool = False
    whole_item: int = 0
    """The tokens of the largest item that one batch must hold whole, as it attends in both directions."""


def attends_both_ways(request: Request) -> bool:
    model = request.model
    is_marked = model.config.get("use_bidirectional_attention") == "vision"
    return model.multimodal and (is_marked or model.has(Quirk.IMAGES_ATTEND_BOTH_WAYS))


def _limits(flags: Passed) -> Metadata:
    """Each is a count, or an object that holds one."""
    limits = Metadata()
    for flag in flags:
        stem, _, path = flag.name.partition(".")
        with suppress(ValueError, RecursionError, TypeError):
            if stem == LIMITS:
                value, (kind, _, field) = json.loads(flag.value), path.partition(".")
                value = limits.section(kind) | {field: value} if field else value
                limits |= {kind: value} if kind else value
    return limits


def media_of(request: Request, flags: Passed) -> Media:
    model, limits = request.model, _limits(flags)
    if not model.multimodal or request.options.model.vision == "off":
        return Media()
    images, videos = (
        0 not in (limits.get(kind), limits.section(kind).get("count")) for kind in ("image", "video")
    )
    is_gemma_4 = model.has(Quirk.TWO_HEAD_SIZES)
    reads_video = is_gemma_4 or "temporal_patch_size" in model.vision_config
    has_tower = images or (videos and reads_video) or not model.vision_config
    if not attends_both_ways(request):
        return Media(has_tower)
    frames = min(limits.section("video").optional("num_frames") or _GEMMA_FRAMES, _GEMMA_FRAMES)
    image = Metadata(model.vision_config).optional("default_output_length") or _IMAGE_TOKENS
    return Media(has_tower, max(image * images, frames * _GEMMA_FRAME_TOKENS * videos * is_gemma_4))
