"""Findings on the flags and variables that reach vLLM past the profile's own keys."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import choices, kernels, rules
from kvserve.backends.vllm.refusals import ARGS, dropping, unforcing
from kvserve.core.findings import Finding
from kvserve.core.names import did_you_mean
from kvserve.core.releases import Releases

KEY_VARIABLE, CPU_CACHE_VARIABLE = "VLLM_API_KEY", "VLLM_CPU_KVCACHE_SPACE"

_RETIRED = {
    choices.BACKEND_VARIABLE: ("0.15", "backends.vllm.attention_backend"),
    "VLLM_FLASH_ATTN_VERSION": ("0.15", "--attention-config.flash_attn_version"),
    "VLLM_USE_TRTLLM_ATTENTION": ("0.15", "--attention-config.use_trtllm_attention"),
    "VLLM_USE_V1": ("0", None),
}
"""Variables, each with the first release that ignores it, and what took its place."""
_FLAG_RELEASES = {
    "--disable-log-requests": Releases(before="0.17"),
    "--swap-space": Releases(before="0.18"),
    "--calculate-kv-scales": Releases(before="0.28"),
    "--mamba-cache-mode": Releases("0.15", "0.35"),
    "--language-model-only": Releases("0.17"),
    "--performance-mode": Releases("0.17"),
    "--shutdown-timeout": Releases("0.18"),
    "--kv-cache-dtype-skip-layers": Releases("0.19"),
    "--prefix-match-unit": Releases("0.26"),
    "--prefix-cache-retention-interval": Releases("0.29"),
    "--enable-extensible-kv-cache": Releases("0.34"),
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


def neutralised(request: Request) -> dict[str, str]:
    """The inherited variables that would overrule the profile, each with the key to use in its place."""
    rivals = {choices.BACKEND_VARIABLE: "backends.vllm.attention_backend"}
    if not request.options.server.api_key_env:
        rivals[KEY_VARIABLE] = "server.api_key_env"
    if not request.gpus:
        rivals[CPU_CACHE_VARIABLE] = "kv_cache.size"
    return {
        name: key
        for name, key in rivals.items()
        if name in request.environment and name not in request.options.env
    }


def review_passed(request: Request) -> Iterator[Finding]:
    yield from _review_variables(request)
    yield from _review_backend_name(request)
    yield from _review_flag_releases(request)
    passed = request.passed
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
    if (flag := passed.last("--kv-cache-dtype")) and flag.value not in choices.type_names(request):
        yield rules.TYPE_NAME.found(
            f"vLLM {request.release} has no cache type named {flag.value}.",
            field=ARGS,
            fix="Drop the flag, and use kv_cache.precision.",
            set=dropping(request, flag),
        )


def _review_flag_releases(request: Request) -> Iterator[Finding]:
    for name, releases in _FLAG_RELEASES.items():
        if (flag := request.passed.last(name)) and flag.known and request.release not in releases:
            yield rules.FLAG_ABSENT.found(
                f"vLLM {request.release} has no {name}; it exists {releases}.",
                field=ARGS,
                fix="Drop the flag.",
                set=dropping(request, flag),
            )


def _review_variables(request: Request) -> Iterator[Finding]:
    env = request.options.env
    for name, key in neutralised(request).items():
        yield rules.VARIABLE.found(f"{name} is set here, and is not passed on.", fix=f"Use {key}.")
    for name, (since, successor) in _RETIRED.items():
        if name in env and request.release.at_least(since):
            field = f"backends.vllm.env.{name}"
            moved = {successor: env[name]} if successor and name == choices.BACKEND_VARIABLE else {}
            yield rules.VARIABLE.found(
                f"vLLM {request.release} does not read {name}.",
                field=field,
                fix=f"Use {successor}." if successor else "Remove it.",
                set={field: None, **moved},
            )
    if CPU_CACHE_VARIABLE in env and not request.gpus:
        field = f"backends.vllm.env.{CPU_CACHE_VARIABLE}"
        yield rules.NOT_COUNTED.found(
            f"{CPU_CACHE_VARIABLE} overrules the cache size that was checked.",
            field=field,
            fix="Use kv_cache.size.",
            set={field: None},
        )


def _review_backend_name(request: Request) -> Iterator[Finding]:
    name, field = choices.forced_backend(request), "attention_backend"
    fix = "Let vLLM choose the attention backend."
    if name is None:
        return
    if name not in kernels.KERNELS and not name.startswith(_OTHER_BACKENDS):
        message = f"vLLM has no attention backend {name}{did_you_mean(name, kernels.KERNELS)}."
        if request.release.at_least("0.36"):
            yield rules.BACKEND_UNKNOWN.found(message, field=field, fix=fix, set=unforcing(request))
        else:
            yield rules.FORCED_BACKEND.found(message, field=field, fix=fix, set=unforcing(request))
    elif not request.gpus and not name.startswith(("CPU_", "AMX_")):
        message = f"{name} has no effect: the CPU build has its own backend."
        yield rules.IGNORED.found(message, field=field, fix=fix, set=unforcing(request))
    elif name not in kernels.KERNELS and choices.capabilities(request):
        yield rules.BACKEND_UNKNOWN.found(f"kvserve has no rules for {name}.", field=field)
