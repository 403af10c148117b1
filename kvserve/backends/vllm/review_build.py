"""Findings on whether this build of vLLM can run on this machine."""

from collections.abc import Iterator

from kvserve.backends.contract.backend import device_environment
from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.shared.cuda_tools import SAMPLER_SWITCH, review_missing, tools_of
from kvserve.backends.vllm import choices, kernels, rules
from kvserve.core.findings import Finding

_BUILT_KERNELS = "Or install flashinfer-jit-cache beside vLLM"


def review_build(decision: Decision) -> Iterator[Finding]:
    request = decision.request
    yield from _review_generation(request)
    yield from _review_accelerator(request)
    yield from _review_compiler(decision)
    has_uuid = "-" in device_environment(request).get("CUDA_VISIBLE_DEVICES", "")
    if has_uuid and request.machine.cards and request.release in rules.UUID_REFUSED.releases:
        yield rules.UUID_REFUSED.found(
            f"{request.gpus[0].name} can be named only by its UUID, on which vLLM {request.release} stops.",
            fix="Use vLLM 0.24 or later, or a container that is given only this GPU.",
        )


def _review_generation(request: Request) -> Iterator[Finding]:
    cuda = request.engine.cuda
    is_own_build = cuda < (12, 8) if cuda else request.engine.traits.get("is_own_build")
    lacks_volta = (cuda and cuda[0] >= 13) or (request.release.at_least("0.20") and not is_own_build)
    oldest = 75 if lacks_volta else 70
    if too_old := [gpu for gpu in choices.capabilities(request) if gpu < oldest]:
        yield rules.GPU_TOO_OLD.found(
            f"This vLLM needs compute capability {oldest / 10}, and the GPU has {too_old[0] / 10}.",
            fix="Use llama.cpp, or vLLM 0.19 for CUDA 12." if too_old[0] >= 70 else "Use llama.cpp.",
        )


def _review_compiler(decision: Decision) -> Iterator[Finding]:
    request, backend = decision.request, decision.settings.attention_backend or ""
    tools = tools_of(request)
    if backend.startswith(kernels.FLASHINFER):
        yield from review_missing(tools.missing_for_flashinfer, backend, f"{_BUILT_KERNELS}.")
        return
    # Newer releases fall back on another sampler, unless the cubins make FlashInfer look complete.
    falls_back = request.release.at_least("0.34") and not tools.has_flashinfer_cubins
    by_default = request.release.at_least("0.21") and not falls_back
    if tools.switches.get(SAMPLER_SWITCH, by_default):
        yield from review_missing(
            tools.missing_for_flashinfer,
            "FlashInfer's sampler",
            f"{_BUILT_KERNELS}, or turn that sampler off.",
            {f"backends.vllm.env.{SAMPLER_SWITCH}": "0"},
        )


def _review_accelerator(request: Request) -> Iterator[Finding]:
    built_for, on_cpu = request.engine.accelerator, {"gpus": "none"}
    if request.gpus:
        return
    if built_for not in (None, "cpu"):
        has_gpu = bool(request.machine.gpus)
        yield rules.WRONG_BUILD.found(
            f"This vLLM is built for {built_for.upper()}, and cannot run on the CPU.",
            field="gpus",
            fix="Use the GPU." if has_gpu else "Use llama.cpp, or install vLLM's CPU build.",
            set={"gpus": None} if has_gpu else None,
        )
    elif built_for is None and request.options.gpus == ():
        fix = "Install the CPU build, or use llama.cpp."
        yield rules.CPU_BUILD_ASSUMED.found(
            "vLLM runs on the CPU only in its CPU build.", field="gpus", fix=fix
        )
    elif built_for is None:
        yield rules.WRONG_BUILD.found(
            "There is no GPU, and vLLM's usual build needs one.",
            field="gpus",
            fix="Ask about another machine with --gpu, use llama.cpp, or say that this is the CPU build.",
            set=on_cpu,
        )
