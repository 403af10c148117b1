"""What a CUDA context takes before a program allocates anything."""

from kvserve.core.memory import Span
from kvserve.core.units import KIB, MIB
from kvserve.hardware.catalogue import card_called
from kvserve.hardware.machine import Gpu

_THREADS = {(7, 5): 1024, (8, 0): 2048, (9, 0): 2048, (10, 0): 2048}
_USUAL_THREADS = 1536
"""That one multiprocessor holds at once."""
# The driver keeps a stack for every such thread. The line is fitted to the idle memory of eight cards.
_BASE, _PER_THREAD = 30 * MIB, 1.9 * KIB


def cuda_context(gpu: Gpu) -> Span | None:
    """None where the number of multiprocessors is not known."""
    card = None if gpu.mig else card_called(gpu.name)
    if not (card and card.multiprocessors and card.capability):
        return None
    threads = card.multiprocessors * _THREADS.get(card.capability, _USUAL_THREADS)
    size = _BASE + threads * _PER_THREAD
    # Variants of one name, such as the H100 PCIe, have fewer multiprocessors.
    return Span(round(size * 0.85), round(size), round(size * 1.06))
