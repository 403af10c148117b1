"""SGLang's images (its docker/ folder and installation guide). ROCm tags differ from card to card."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.core.units import GIB

_ROCM_TAG = "The tag has the form of 0.5.20, and this release may name another ROCm."

IMAGES = Images(
    variants={
        "nvidia": Variant("lmsysorg/sglang:{}"),
        "gfx942": Variant("lmsysorg/sglang:{}-rocm10-mi30x", caveat=_ROCM_TAG),
        "gfx950": Variant("lmsysorg/sglang:{}-rocm10-mi35x", caveat=_ROCM_TAG),
        "cpu": Variant("lmsysorg/sglang:{}-xeon", caveat="It is built for Intel Xeon CPUs with AMX."),
    },
    command=("sglang", "serve"),
    # /health waits up to 20 s for any output of the scheduler before it reports a failure.
    probe_seconds=25,
    shared_memory=lambda _: 32 * GIB,
)
