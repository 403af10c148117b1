"""Findings on the flags and backend names that reach vLLM as the user wrote them."""

from collections.abc import Iterator

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import cache_types, history, kernels, rules, selection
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
    "--language-model-only": history.TEXT_ONLY_SWITCH,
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
_CHOICES = {
    "--dtype": "auto half float16 bfloat16 float float32",
    "--quantization": """
        None auto-round auto_awq auto_gptq awq awq_marlin bitblas bitsandbytes compressed-tensors cpu_awq
        cpu_gptq deepseek_v4_fp8 deepspeedfp experts_int8 fbgemm_fp8 fp8 fp8_per_block fp8_per_channel
        fp8_per_tensor fp_quant gguf gpt_oss_mxfp4 gptq gptq_bitblas gptq_marlin gptq_marlin_24 hqq humming
        inc inkling2 int8_per_channel_weight_only ipex lut_b_moe modelopt modelopt_fp4 modelopt_int8
        modelopt_mixed modelopt_mxfp8 moe_wna16 mxfp4 mxfp4_hadamard32 mxfp8 nvfp4_per_token
        nvfp4_weight_only online petit_nvfp4 ptpc_fp8 quark rtn torchao tpu_int8 w4afp8
    """,
}
"""The values that any release takes."""
_NEED_THEIR_CHECKPOINT = ("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16")
_NEEDS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--enable-log-outputs": "--enable-log-requests",
    "--enable-eplb": "--enable-expert-parallel",
}


def review_arguments(run: Run) -> Iterator[Finding]:
    request, passed = run.request, run.flags
    yield from _review_backend_name(request)
    yield from _review_flag_releases(run)
    yield from _review_values(run)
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
    if (flag := passed.last("--kv-cache-dtype")) and flag.value not in cache_types.type_names(request):
        yield rules.TYPE_NAME.found(
            f"vLLM {request.release} has no cache type named {flag.value}.",
            field=ARGS,
            fix="Drop the flag, and use kv_cache.precision.",
            set=dropping(request, flag),
        )


def _refusals(run: Run) -> Iterator[tuple[PassedFlag, str]]:
    request, flags, model = run.request, run.flags, run.request.model
    is_examined = request.release.series <= history.NEWEST.series
    for name, choices in _CHOICES.items():
        flag = flags.last(name)
        if flag and flag.value and flag.value not in choices.split() and is_examined:
            yield flag, f"vLLM has no {name} {flag.value}{did_you_mean(flag.value, choices.split())}"
    flag, is_plain = (
        flags.last("--quantization"),
        model.config and not (model.quantization or model.weight_type),
    )
    if flag and flag.value in _NEED_THEIR_CHECKPOINT and is_plain:
        yield flag, f"--quantization {flag.value} needs a checkpoint that is quantized so"
    given = {"--enable-expert-parallel"} if request.options.parallel.expert else set()
    for name, other in _NEEDS.items() if not flags.last("--config") else ():
        is_met = other in given or flags.is_on(other)
        if (flag := flags.last(name)) and not flag.is_negated and not is_met:
            yield flag, f"{name} needs {other}"


def _review_values(run: Run) -> Iterator[Finding]:
    for flag, message in _refusals(run):
        fix, changes = "Correct that, or drop the flag.", dropping(run.request, flag)
        yield rules.VALUE_REFUSED.found(f"{message}.", field=ARGS, fix=fix, set=changes)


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
    name, field = selection.forced_backend(request), "attention_backend"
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
    elif selection.devices(request, None) and not selection.devices(request, name):
        yield rules.BACKEND_UNKNOWN.found(f"kvserve has no rules for {name}.", field=field)
