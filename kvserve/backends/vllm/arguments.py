"""Findings on the flags and backend names that reach vLLM as the user wrote them."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history, kernels, resolve, rules
from kvserve.backends.vllm.resolve import ARGS, Run, dropping, unforcing
from kvserve.core.findings import Finding
from kvserve.core.names import did_you_mean
from kvserve.core.releases import Change

_PARSER = "engine/arg_utils.py and the parser of `vllm serve`"
_FLAG_RELEASES = {
    "--disable-log-requests": Change(before="0.17", evidence=_PARSER),
    "--swap-space": Change(before="0.18", evidence=_PARSER),
    "--calculate-kv-scales": history.CALCULATES_SCALES,
    "--mamba-cache-mode": Change("0.15", "0.35", evidence=_PARSER),
    "--language-model-only": Change("0.17", evidence=_PARSER),
    "--performance-mode": Change("0.17", evidence=_PARSER),
    "--shutdown-timeout": Change("0.18", evidence=_PARSER),
    "--kv-cache-dtype-skip-layers": history.SKIP_LAYERS,
    "--prefix-match-unit": Change("0.26", evidence=_PARSER),
    "--prefix-cache-retention-interval": Change("0.29", evidence=_PARSER),
    "--enable-extensible-kv-cache": history.EXTENSIBLE_CACHE,
}
"""flags.json has six releases. Between two of them, it lets the flags of both pass."""
_OTHER_BACKENDS = (
    *("ROCM_", "XPU_", "CPU_", "AMX_", "IPEX", "PALLAS", "TORCH_SDPA", "TREE_ATTN", "NO_ATTENTION", "CUSTOM"),
    *(
        "ULTRAQUANT",
        "HPC_ATTN",
        "B12X",
        "MINIMAX_",
        "STEP5_",
        "NEMOTRON_",
        "KIMI_",
        "FLASHINFER_TS",
        "TRITON_FLASH",
    ),
    *("TRITON_MSA", "CUTLASS_MSA", "FLASHMLA_SPARSE_", "FLASHMLA_MEGA", "FLASHINFER_MLA_SPARSE_"),
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"),
)
"""How the names begin that vLLM has, and that kernels.py has no rules for."""


def review_arguments(run: Run) -> Iterator[Finding]:
    request, passed = run.request, run.flags
    yield from _review_backend_name(request)
    yield from _review_flag_releases(run)
    if passed.last("--api-key"):
        fix = "Put the key in a variable, and name that in server.api_key_env."
        yield rules.KEY_IN_ARGS.found(
            "--api-key shows the key to every user of the machine.", field=ARGS, fix=fix
        )
    if (flag := passed.last("--disable-log-stats")) and passed.is_on(flag.name):
        yield rules.NO_STATS.found(
            "--disable-log-stats hides the counters that tell a busy server from a hung one.",
            field=ARGS,
            fix="Drop the flag.",
            set=dropping(request, flag),
        )
    if (flag := passed.last("--kv-cache-dtype")) and flag.value not in resolve.type_names(request):
        yield rules.TYPE_NAME.found(
            f"vLLM {request.release} has no cache type named {flag.value}.",
            field=ARGS,
            fix="Drop the flag, and use kv_cache.precision.",
            set=dropping(request, flag),
        )


def _review_flag_releases(run: Run) -> Iterator[Finding]:
    request = run.request
    for name, releases in _FLAG_RELEASES.items():
        if (flag := run.flags.last(name)) and flag.known and request.release not in releases:
            yield rules.FLAG_ABSENT.found(
                f"vLLM {request.release} has no {name}; it exists {releases}.",
                field=ARGS,
                fix="Drop the flag.",
                set=dropping(request, flag),
            )


def _review_backend_name(request: Request) -> Iterator[Finding]:
    name, field = resolve.forced_backend(request), "attention_backend"
    fix = "Let vLLM choose the attention backend."
    if name is None:
        return
    if name not in kernels.KERNELS and not name.startswith(_OTHER_BACKENDS):
        message = f"vLLM has no attention backend {name}{did_you_mean(name, kernels.KERNELS)}."
        if request.release.series > history.NEWEST.series:
            yield rules.BACKEND_UNKNOWN.found(message, field=field, fix=fix, set=unforcing(request))
        else:
            yield rules.FORCED_BACKEND.found(message, field=field, fix=fix, set=unforcing(request))
    elif not request.gpus and not name.startswith(("CPU_", "AMX_")):
        message = f"{name} has no effect: the CPU build has its own backend."
        yield rules.IGNORED.found(message, field=field, fix=fix, set=unforcing(request))
    elif resolve.devices(request, None) and not resolve.devices(request, name):
        yield rules.BACKEND_UNKNOWN.found(f"kvserve has no rules for {name}.", field=field)
