"""The variables that SGLang is started with, and without."""

import sys

from kvserve.backends.contract.backend import device_environment
from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.sglang import history
from kvserve.backends.sglang.kernels import is_on_amd
from kvserve.backends.sglang.memory import honours_fraction
from kvserve.backends.sglang.resolve import Run
from kvserve.core.network import is_loopback

OVERRIDING = (
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
    "SGLANG_MAMBA_CONV_DTYPE",
    "SGLANG_MAMBA_SSM_DTYPE",
    "SGLANG_MAX_NEW_TOKENS_LIMIT",
    "SGLANG_PP_LAYER_PARTITION",
)
REMOVED = (
    "SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP",
    "SGLANG_ENABLE_CP_V2",
    "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW",
    "SGLANG_PREFILL_DELAYER_MAX_DELAY_PASSES",
    "SGLANG_PREFILL_DELAYER_TOKEN_USAGE_LOW_WATERMARK",
    "SGLANG_SCHEDULER_DECREASE_PREFILL_IDLE",
    "SGLANG_USE_CUDA_IPC_TRANSPORT",
    "SGL_ENABLE_JIT_DEEPGEMM",
    "SYNC_TOKEN_IDS_ACROSS_TP",
)
"""Those of general use, among the many that 1.0 stops on."""
STORE_OVERRIDE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def is_set(request: Request, name: str) -> bool:
    return name in request.environment or name in request.options.env


def removed(request: Request) -> tuple[str, ...]:
    return REMOVED if request.release in history.STOPS_ON_REMOVED_VARIABLES else ()


def cleared(request: Request) -> tuple[str, ...]:
    names = (*OVERRIDING, *removed(request))
    return tuple(name for name in names if name in request.environment and name not in request.options.env)


def launch_variables(decision: Decision) -> dict[str, str]:
    request = decision.request
    found = device_environment(request)
    if _is_beyond_config(decision) or _is_beyond_draft(decision):
        found["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if is_on_amd(request) and honours_fraction(request):
        found["SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION"] = "1"
    return found | request.options.env


def loopback_variables(run: Run) -> dict[str, str]:
    """PyTorch's TCP store listens on every address, whatever `--host` says. A file does its job."""
    request, options = run.request, run.request.options
    is_private = is_loopback(options.server.host) and options.parallel.nodes == 1
    if not is_private or sys.platform != "linux" or run.needs_tcp_store:
        return {}
    wanted = {
        STORE_OVERRIDE: "file://{scratch}/sglang-store",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return {name: value for name, value in wanted.items() if not is_set(request, name)}


def _is_beyond_config(decision: Decision) -> bool:
    """SGLang does not count YaRN's factor into the model's limit."""
    request = decision.request
    stated = request.model.config.get("max_position_embeddings")
    limit = stated if isinstance(stated, int) else request.model.max_context
    if limit is None:
        return request.options.model.rope_scaling is not None
    return limit < decision.settings.context <= (request.context_limit or 0)


def _is_beyond_draft(decision: Decision) -> bool:
    """SGLang holds the draft to its own limit, and many EAGLE heads state only 2,048."""
    draft = decision.request.draft
    return draft is not None and (draft.model.max_context or 0) < decision.settings.context
