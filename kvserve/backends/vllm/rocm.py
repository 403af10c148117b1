"""vLLM's attention backends on AMD GPUs: platforms/rocm.py and v1/attention/backends/ in 0.35."""

from collections.abc import Container, Iterator

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history, rules
from kvserve.backends.vllm.build import build_of, is_true
from kvserve.backends.vllm.kernels import (
    ANY,
    DENSE,
    E4M3,
    FP8,
    MLA,
    PER_TOKEN,
    PLAIN,
    SPARSE,
    TRITON,
    TRITON_MLA,
    TURBOQUANT,
    Case,
)
from kvserve.core.findings import Finding
from kvserve.core.records import record
from kvserve.hardware.amd import AMD, arch_under

ROCM, AITER_FLASH, UNIFIED = "ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"
AITER_MLA, AITER_SPARSE, OCTAVE = "ROCM_AITER_MLA", "ROCM_AITER_MLA_SPARSE", "ROCM_OCTAVE"
AITER_SWITCH = "VLLM_ROCM_USE_AITER"

# Each stands for the gfx targets whose names begin so.
_RDNA_4, _AITER_CDNA = ("gfx1200", "gfx1201"), ("gfx942", "gfx950", "gfx1250")
_RDNA = ("gfx11", *_RDNA_4)
_WITHOUT_FP8 = ("gfx90a", "gfx11")
_SUPPORTED = ("gfx90a", *_AITER_CDNA, *_RDNA)

_FROM_32 = range(32, 10**4)
_ROCM_HEADS = (32, 64, 80, 96, 128, 160, 192, 224, 256)
_OCTAVE_TYPES = ("octave_k3v4", "octave_k3v3", "octave_k3v3_compact")
_PACKED = (*TURBOQUANT, "ultraquant_4bit")


@record
class Target:
    """One kind of AMD GPU, and what else the selector looks at."""

    arch: str
    has_aiter: bool
    uses_aiter: bool
    uses_aiter_mha: bool
    uses_aiter_mla: bool
    has_connector: bool

    def is_any(self, *archs: str) -> bool:
        return self.arch.startswith(archs)


@record
class Kernel:
    attention: str
    caches: Container[str]
    heads: Container[int] = ANY
    archs: tuple[str, ...] = ("gfx",)
    sinks: tuple[str, ...] = ()
    """The targets on which it takes them."""
    image_prefix: bool = False
    connector: bool = True
    block: int = 16
    default_block: int = 64
    dtypes: tuple[str, ...] = ("bf16", "f16")


_EVERY, _WITH_F32 = ("gfx",), ("bf16", "f16", "f32")
KERNELS = {
    ROCM: Kernel(DENSE, (*PLAIN, *FP8), _ROCM_HEADS, connector=False, default_block=16, dtypes=_WITH_F32),
    AITER_FLASH: Kernel(DENSE, (*PLAIN, *FP8), (64, 128, 256), _AITER_CDNA, sinks=_EVERY),
    UNIFIED: Kernel(DENSE, (*PLAIN, *FP8), _FROM_32, sinks=_EVERY),
    TRITON: Kernel(
        DENSE, (*PLAIN, *FP8, *PER_TOKEN), _FROM_32, sinks=_EVERY, image_prefix=True, dtypes=_WITH_F32
    ),
    "TURBOQUANT": Kernel(DENSE, TURBOQUANT),
    OCTAVE: Kernel(DENSE, _OCTAVE_TYPES, (256,), ("gfx942", *_RDNA)),
    "ULTRAQUANT": Kernel(DENSE, ("ultraquant_4bit",), dtypes=("bf16",)),
    AITER_MLA: Kernel(MLA, (*PLAIN, *FP8), block=1),
    TRITON_MLA: Kernel(MLA, (*PLAIN, *E4M3)),
    "ROCM_AITER_TRITON_MLA": Kernel(MLA, (*PLAIN, *FP8), block=1),
    AITER_SPARSE: Kernel(
        SPARSE, (*PLAIN, *E4M3, "mxfp4_mla", "fp8_ds_mla"), sinks=("gfx942", "gfx950"), block=1
    ),
}


def is_used(request: Request) -> bool:
    return any(gpu.vendor == AMD.name for gpu in request.gpus)


def archs(request: Request) -> list[str]:
    named = (gpu.arch for gpu in request.gpus if gpu.vendor == AMD.name)
    return sorted(set(filter(None, (arch_under(request.options.env, arch) for arch in named))))


def lacks_fp8(request: Request) -> bool:
    return any(arch.startswith(_WITHOUT_FP8) for arch in archs(request))


def targets(request: Request, *, has_connector: bool) -> list[Target]:
    """None in a release whose selector was not examined."""
    if request.release not in history.ROCM_SELECTOR or not is_used(request):
        return []
    build = build_of(request.engine)
    given = {name: is_true(value) for name, value in request.options.env.items()}
    switches = {**build.aiter_switches, **given}
    is_on = build.has_aiter and switches.get(AITER_SWITCH, False)
    mha, mla = (is_on and switches.get(f"{AITER_SWITCH}_{part}", True) for part in ("MHA", "MLA"))
    return [Target(arch, build.has_aiter, is_on, mha, mla, has_connector) for arch in archs(request)]


def _order(target: Target, case: Case) -> list[str]:
    is_cdna = target.is_any(*_AITER_CDNA)
    if case.attention == SPARSE:
        return [AITER_SPARSE]
    if case.attention == MLA:
        return [AITER_MLA, TRITON_MLA] if target.uses_aiter_mla and is_cdna else [TRITON_MLA]
    present = {
        ROCM: not target.has_connector,
        AITER_FLASH: target.uses_aiter_mha and is_cdna,
        UNIFIED: target.has_aiter if is_cdna else target.uses_aiter and target.is_any(*_RDNA),
    }
    names = [
        name for name, kernel in KERNELS.items() if kernel.attention == DENSE and present.get(name, True)
    ]
    if target.is_any("gfx1100", "gfx1201") and ROCM in names and case.cache != "fp8_e5m2":
        first, second = names.index(ROCM), names.index(TRITON)
        names[first], names[second] = TRITON, ROCM
    return sorted(names, key=lambda name: not (name == UNIFIED and target.is_any(*_RDNA_4)))


def _objections(name: str, target: Target, case: Case) -> list[str]:
    kernel = KERNELS[name]
    lacks = {
        case.attention: kernel.attention != case.attention,
        "this GPU": not target.is_any(*kernel.archs),
        "an install without AITER": "AITER" in name and name != AITER_SPARSE and not target.has_aiter,
        f"a cache of {case.cache}": case.cache not in kernel.caches,
        f"a head size of {case.head}": case.head not in kernel.heads,
        "attention sinks": case.sinks and not target.is_any(*kernel.sinks),
        "two-way attention over images": case.image_prefix and not kernel.image_prefix,
        "a KV connector": target.has_connector and not kernel.connector,
        f"a model in {case.dtype}": case.dtype not in kernel.dtypes,
        f"a block size of {case.block}": case.block and case.block % kernel.block,
    }
    return [what for what, is_lacking in lacks.items() if is_lacking]


def select(target: Target, case: Case, forced: str | None) -> str | None:
    tried = [forced] if forced else _order(target, case)
    return next((name for name in tried if not _objections(name, target, case)), None)


def binding(forced: str | None, cache: str) -> str | None:
    """With a packed cache, each layer that a forced backend does not suit gets another."""
    return None if cache in _PACKED and forced in KERNELS and KERNELS[forced].attention == DENSE else forced


def error(target: Target, case: Case, forced: str | None) -> Finding | None:
    backend, where = select(target, case, forced), f"On {target.arch}"
    if backend is None:
        misses = {
            name: _objections(name, target, case) for name in ([forced] if forced else _order(target, case))
        }
        name = min(misses, key=lambda name: (case.cache not in KERNELS[name].caches, len(misses[name])))
        reasons = f"{name} does not take {' or '.join(misses[name])}"
        if forced:
            return rules.FORCED_BACKEND.found(f"{where}, {reasons}.")
        return rules.NO_BACKEND.found(f"{where}, vLLM {case.release} has no backend for this: {reasons}.")
    without_fp8_queries = {TRITON: _WITHOUT_FP8, UNIFIED: ("gfx11",)}.get(backend, _EVERY)
    if case.cache == "fp8_e5m2" and not target.is_any(*without_fp8_queries):
        return rules.E5M2_CRASH.found(f"{where}, {backend} accepts an fp8_e5m2 cache and then crashes.")
    if backend == AITER_SPARSE and case.cache == "fp8_ds_mla" and not target.is_any("gfx950"):
        return rules.ROCM_LATE_STOP.found(f"{where}, {backend} has no fp8_ds_mla, which needs gfx950.")
    return None


def doubts(request: Request, cache: str, forced: str | None, *, has_connector: bool) -> Iterator[str]:
    model = request.model
    for arch in archs(request):
        if not arch.startswith(_SUPPORTED):
            yield f"vLLM's ROCm builds are not made for {arch}."
    if model.is_compressed:
        yield "The kernels of a compressed cache were not examined on ROCm."
    if request.release not in history.ROCM_SELECTOR:
        # Triton takes these in every release, and the selector ends with it.
        is_usual = cache in PLAIN or (cache in E4M3 and not model.is_mla)
        uses_aiter = model.is_mla and is_true(request.options.env.get(AITER_SWITCH, ""))
        if not is_usual or uses_aiter or model.is_sparse or forced not in (None, TRITON, TRITON_MLA):
            yield f"The ROCm backends of vLLM {request.release} were not examined for this model and cache."
    for target in targets(request, has_connector=has_connector):
        if (
            model.is_sparse
            and not target.is_any("gfx950")
            and not (target.uses_aiter and target.is_any("gfx942"))
        ):
            yield f"On {target.arch}, the indexer of sparse MLA may stop the start: it needs AITER or gfx950."
    if cache in _OCTAVE_TYPES:
        yield f"{OCTAVE} needs 64 rotary dimensions in each head, which kvserve does not read."


def review(request: Request, kind: str) -> Iterator[Finding]:
    if not is_used(request):
        return
    is_fnuz = kind == "fp8_e4m3" and any(arch.startswith("gfx94") for arch in archs(request))
    yield rules.ON_ROCM.found(
        "vLLM's overheads were never measured on an AMD GPU, so they are wide ranges."
        + " FP8 is e4m3fnuz on this GPU, which ends at 240 and not at 448." * is_fnuz
    )
    if kind in FP8 and any(arch.startswith("gfx11") for arch in archs(request)):
        yield rules.FP8_IN_SOFTWARE.found(
            f"{request.gpus[0].name} converts an FP8 cache in software, which may slow decoding.",
            field="kv_cache.precision",
            fix="Use a 16-bit cache, or measure both with `kvserve compare`.",
            set={"kv_cache.precision": "16bit"},
        )
