"""vLLM's attention backends on NVIDIA GPUs: what each takes, and the order in which they are tried.

The facts are those of platforms/cuda.py and v1/attention/backends/, in the last patch of each minor release.
Cache types stand here as vLLM spells them, since its backends tell `fp8` from `fp8_e4m3`.
"""

from collections.abc import Container, Iterator
from functools import lru_cache

from kvserve.backends.vllm import history
from kvserve.core.records import record
from kvserve.core.releases import ALL_RELEASES, Change, Release, Releases

FLASH, FLASHINFER, TRITON, TRITON_MLA = "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "TRITON_MLA"
FLASHMLA_SPARSE, SPARSE_SM120 = "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM120"
DENSE, MLA, SPARSE = "ordinary attention", "MLA", "sparse MLA"

ANY = range(10**4)
AMPERE_ON, HOPPER, BLACKWELL, BLACKWELL_12 = (
    range(80, 10**4),
    range(90, 100),
    range(100, 110),
    range(120, 130),
)
FLASH_4 = range(90, 120)
"""Compute capabilities, times ten."""

E4M3 = ("fp8", "fp8_e4m3")
FP8 = (*E4M3, "fp8_e5m2")
PER_TOKEN = ("int8_per_token_head", "fp8_per_token_head", "int4_per_token_head")
TURBOQUANT = ("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc")
PLAIN = ("auto", "bfloat16", "float16")


@record
class Case:
    """One kind of layer on one kind of GPU."""

    release: Release
    gpu: int
    attention: str
    head: int
    cache: str
    dtype: str = "bf16"
    sinks: bool = False
    block: int | None = None
    query_heads: int = 128
    image_prefix: bool = False
    """Image tokens attend in both directions, as in Gemma 3."""
    diffusion: bool = False
    preferred: str | None = None
    """The backend that the model's own code takes wherever it is valid."""


@record
class Grant:
    """Where and when a backend takes something."""

    caches: Container[str] | None = None
    gpus: Container[int] = ANY
    releases: Releases = ALL_RELEASES
    heads: Container[int] = ANY

    def covers(self, case: Case) -> bool:
        return (
            (self.caches is None or case.cache in self.caches)
            and case.gpu in self.gpus
            and case.head in self.heads
            and case.release in self.releases
        )


@record
class Kernel:
    attention: str
    runs: tuple[Grant, ...]
    caches: tuple[Grant, ...]
    heads: tuple[Grant, ...]
    sinks: tuple[Grant, ...] = ()
    image_prefix: tuple[Grant, ...] = ()
    block: int = 16
    """Block sizes are multiples of this."""
    dtypes: tuple[str, ...] = ("bf16", "f16")


def _during(since: str | None = None, before: str | None = None) -> Change:
    return Change(since, before, evidence="platforms/cuda.py and v1/attention/backends/")


_ALWAYS = (Grant(),)
_LATENTS = (Grant(heads=(576,)), Grant(heads=(320, 512), releases=_during("0.18")))
_SPARSE_LATENTS = (Grant(heads=(576,)), Grant(heads=(512,), releases=_during("0.20")))
_UP_TO_256 = range(8, 257, 8)


def _on(gpus: Container[int], since: str | None = None) -> tuple[Grant, ...]:
    return (Grant(gpus=gpus, releases=_during(since)),)


def _taking(*caches: str) -> tuple[Grant, ...]:
    return (Grant(caches),)


KERNELS = {
    FLASH: Kernel(
        DENSE,
        _on(AMPERE_ON),
        caches=(
            Grant(PLAIN),
            Grant(E4M3, HOPPER, heads=_UP_TO_256),
            Grant(E4M3, HOPPER, releases=_during(before="0.27")),
            Grant(E4M3, HOPPER, releases=_during("0.31"), heads=(512,)),
            Grant(E4M3, BLACKWELL, releases=_during("0.27"), heads=(*range(8, 129, 8), 256)),
            # These releases wave every quantized name through on Hopper.
            Grant(("fp8_e5m2", "fp8_inc", "fp8_ds_mla"), HOPPER, releases=_during(before="0.22")),
            Grant((*PER_TOKEN, "nvfp4"), HOPPER, releases=_during(before="0.22")),
        ),
        heads=(
            Grant(heads=_UP_TO_256),
            Grant(gpus=FLASH_4, releases=_during("0.20"), heads=range(8, 513, 8)),
        ),
        sinks=(Grant(gpus=HOPPER), Grant(gpus=BLACKWELL, releases=_during("0.20"))),
        image_prefix=_on(FLASH_4, "0.24"),
    ),
    FLASHINFER: Kernel(
        DENSE,
        (Grant(gpus=range(80, 122)), Grant(gpus=(75,), releases=_during(before="0.24"))),
        caches=(
            Grant((*PLAIN, *FP8)),
            Grant(("nvfp4", "nvfp4_4over6"), BLACKWELL, releases=_during("0.21")),
            Grant(
                ("nvfp4",), (*range(80, 100), *BLACKWELL_12), releases=_during("0.32"), heads=(128, 256, 512)
            ),
        ),
        heads=(Grant(heads=(64, 128, 256)), Grant(heads=(512,), releases=_during("0.22"))),
        sinks=(
            Grant(gpus=BLACKWELL),
            Grant((*PLAIN, *FP8), BLACKWELL_12, releases=_during("0.28")),
            Grant((*PLAIN, *FP8), HOPPER, releases=_during("0.30")),
        ),
        image_prefix=(
            Grant((*PLAIN, *E4M3, "nvfp4"), releases=_during("0.35")),
            Grant(gpus=BLACKWELL, releases=_during("0.30")),
        ),
    ),
    TRITON: Kernel(
        DENSE,
        _ALWAYS,
        _taking(*PLAIN, *FP8, *PER_TOKEN),
        heads=(Grant(heads=range(32, 10**4)),),
        sinks=_ALWAYS,
        image_prefix=_ALWAYS,
        dtypes=("bf16", "f16", "f32"),
    ),
    "FLEX_ATTENTION": Kernel(
        DENSE, _ALWAYS, _taking(*PLAIN), _ALWAYS, image_prefix=_ALWAYS, dtypes=("bf16", "f16", "f32")
    ),
    "TURBOQUANT": Kernel(DENSE, _on(ANY, "0.20"), _taking(*TURBOQUANT), _ALWAYS),
    "FLASH_ATTN_MLA": Kernel(MLA, _on(HOPPER), _taking(*PLAIN), _LATENTS),
    "FLASHMLA": Kernel(MLA, _on(HOPPER), _taking(*PLAIN, *E4M3), _LATENTS, block=64),
    "FLASHINFER_MLA": Kernel(MLA, _on(BLACKWELL), _taking(*PLAIN, *E4M3), _LATENTS, block=32),
    "TOKENSPEED_MLA": Kernel(MLA, _on(BLACKWELL, "0.21"), _taking(*E4M3), _LATENTS, block=32),
    "CUTLASS_MLA": Kernel(MLA, _on(BLACKWELL), _taking(*PLAIN, *E4M3), _LATENTS, block=128),
    TRITON_MLA: Kernel(
        MLA,
        _ALWAYS,
        (Grant(PLAIN), Grant(E4M3, releases=_during("0.18"))),
        (*_LATENTS, Grant(releases=_during("0.18"))),
    ),
    "FLASH_ATTN_MLA_SPARSE": Kernel(SPARSE, _on(HOPPER, "0.25"), _taking(*PLAIN), _ALWAYS, block=64),
    FLASHMLA_SPARSE: Kernel(
        SPARSE,
        _on(range(90, 110)),
        caches=(
            Grant(("auto", "bfloat16", "fp8_ds_mla")),
            Grant(("fp8",), releases=_during("0.18")),
            Grant(("nvfp4_ds_mla",), BLACKWELL),
        ),
        heads=_SPARSE_LATENTS,
        block=64,
        dtypes=("bf16",),
    ),
    "FLASH_ATTN_MLA_SPARSE_FA4": Kernel(
        SPARSE, _on(BLACKWELL, "0.33"), _taking("auto", "bfloat16"), _LATENTS[:1], block=64, dtypes=("bf16",)
    ),
    "FLASHINFER_MLA_SPARSE": Kernel(
        SPARSE,
        _on(BLACKWELL, "0.17"),
        (Grant((*PLAIN, *E4M3)), Grant(("nvfp4_ds_mla",), releases=_during("0.35"))),
        _SPARSE_LATENTS,
        block=32,
    ),
    "FLASHINFER_MLA_SPARSE_SM90": Kernel(
        SPARSE,
        _on(HOPPER, "0.30"),
        _taking("auto", "bfloat16", *E4M3),
        _SPARSE_LATENTS,
        block=64,
        dtypes=("bf16",),
    ),
    SPARSE_SM120: Kernel(
        SPARSE,
        _on(BLACKWELL_12, "0.24"),
        _taking("auto", *E4M3, "fp8_ds_mla"),
        _SPARSE_LATENTS,
        block=64,
        dtypes=("bf16",),
    ),
}
"""In the order of preference on most GPUs; `_order` has the exceptions."""

_NAMED_16_BITS = {"bfloat16": history.BFLOAT16_NAME, "float16": history.FLOAT16_NAME}
"""Before these releases no backend took the name, and `auto` was the only spelling."""


def takes_name(release: Release, cache: str) -> bool:
    return release in _NAMED_16_BITS.get(cache, ALL_RELEASES)


def _order(case: Case) -> list[str]:
    names = [name for name, kernel in KERNELS.items() if kernel.attention == case.attention]
    first: tuple[str, ...] = ()
    if case.gpu in BLACKWELL and case.attention == DENSE:
        first = (FLASHINFER,)
    elif case.gpu in BLACKWELL and case.attention == MLA and case.release not in history.FLASHINFER_MLA_FIRST:
        first = ("CUTLASS_MLA",)
    elif case.gpu in BLACKWELL and case.attention == SPARSE:
        few_heads = case.query_heads <= 16
        if few_heads or case.cache not in PLAIN:
            first = ("FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE")
        if not few_heads:
            names.remove("FLASH_ATTN_MLA_SPARSE_FA4")
    return sorted(names, key=lambda name: (name != case.preferred, name not in first))


def objections(name: str, case: Case) -> Iterator[str]:
    """What the backend does not take, gravest first."""
    kernel = KERNELS[name]

    def lacks(grants: tuple[Grant, ...]) -> bool:
        return not any(grant.covers(case) for grant in grants)

    if kernel.attention != case.attention:
        yield case.attention
    if lacks(kernel.runs):
        yield "this GPU"
    if lacks(kernel.caches) or not takes_name(case.release, case.cache):
        yield f"a cache of {case.cache}"
    if lacks(kernel.heads):
        yield f"a head size of {case.head}"
    if case.sinks and lacks(kernel.sinks):
        yield "attention sinks"
    if case.image_prefix and lacks(kernel.image_prefix):
        yield "two-way attention over images"
    if case.diffusion and name == FLASHINFER:
        yield "a diffusion model"
    if case.dtype not in kernel.dtypes:
        yield f"a model in {case.dtype}"
    takes_any_block = name == "FLEX_ATTENTION" and case.release not in history.FLEX_BLOCKS_OF_16
    if case.block and case.block % kernel.block and not takes_any_block:
        yield f"a block size of {case.block}"


@lru_cache(maxsize=256)
def select(case: Case, forced: str | None = None) -> str | None:
    """The backend that vLLM's selector picks. It may still fail later: see refusals.py."""
    tried = [forced] if forced else _order(case)
    return next((name for name in tried if next(objections(name, case), None) is None), None)


def nearest_misses(case: Case) -> list[tuple[str, list[str]]]:
    """The backends with the fewest objections, among those that run on this GPU."""
    misses = [(name, list(objections(name, case))) for name in _order(case)]
    present = [miss for miss in misses if "this GPU" not in miss[1]]
    fewest = min((len(reasons) for _, reasons in present), default=0)
    return [miss for miss in present if len(miss[1]) == fewest]
