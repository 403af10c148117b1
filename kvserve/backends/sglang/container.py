"""SGLang's images (its docker/ folder and installation guide). ROCm tags differ from card to card."""

from kvserve.backends.contract.container import Images, Variant
from kvserve.backends.contract.records import Request
from kvserve.core.units import GIB


def _copies(request: Request) -> int:
    # Data-parallel attention divides the tensor-parallel GPUs, and takes no more.
    if request.passed.is_on("--enable-dp-attention"):
        return 1
    return request.passed.number("--dp-size") or 1


IMAGES = Images(
    variants={
        "nvidia": Variant("lmsysorg/sglang:{}"),
        "cpu": Variant("lmsysorg/sglang:{}-xeon", caveat="It is built for Intel Xeon CPUs with AMX."),
    },
    command=("sglang", "serve"),
    # /health waits up to 20 s for any output of the scheduler before it reports a failure.
    probe_seconds=25,
    shared_memory=lambda _: 32 * GIB,
    copies=_copies,
)
