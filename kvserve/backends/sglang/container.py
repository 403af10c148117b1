"""SGLang's images (its docker/ folder and installation guide). ROCm tags differ from card to card."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.core.units import GIB

IMAGES = Images(
    variants={
        "nvidia": Variant("lmsysorg/sglang:{}"),
        "cpu": Variant("lmsysorg/sglang:{}-xeon", caveat="It is built for Intel Xeon CPUs with AMX."),
    },
    command=("sglang", "serve"),
    # /health waits up to 20 s for any output of the scheduler before it reports a failure.
    probe_seconds=25,
    shared_memory=lambda _: 32 * GIB,
)
