"""vLLM behind the backend contract."""

import platform
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import ClassVar

from kvserve.backends.contract.arguments import Grammar, KnownFlag, Passed
from kvserve.backends.contract.backend import Backend, device_environment
from kvserve.backends.contract.records import Decision, Engine, Request, Resolved, Workers
from kvserve.backends.shared import hf_engine
from kvserve.backends.vllm import choices, kernels, memory, refusals, rules
from kvserve.backends.vllm.flags import TABLE
from kvserve.backends.vllm.pages import layout_of
from kvserve.backends.vllm.review import computes_in_fp8, review_settings
from kvserve.backends.vllm.review_memory import review_memory
from kvserve.backends.vllm.review_passed import CPU_CACHE_VARIABLE, KEY_VARIABLE, neutralised, review_passed
from kvserve.core.findings import Finding, rules_in
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.core.units import GIB, ceil_div
from kvserve.profile.schema import Options

# vLLM rewrites these before its parser sees them, so flags.json lacks them.
_OPTIMIZATION_SHORTHANDS = (KnownFlag(("-O",), "1"), KnownFlag(("-O0", "-O1", "-O2", "-O3"), "0"))
_DISTRIBUTED_FLAGS = (
    "--data-parallel",
    "--distributed-executor",
    "--kv-transfer",
    "--ec-transfer",
    "--master",
)


class Vllm(Backend[Resolved]):
    name = "vllm"
    title = "vLLM"
    oldest = release("0.13.0")
    newest = release("0.35.0")
    command = ("vllm", "serve")
    install_advice = "Install kvserve's vllm extra"
    splits_by_layer = False
    fills_share = True
    table = TABLE
    unsized_rule = rules.NOT_COUNTED
    wrong_build_rule = rules.WRONG_BUILD
    copies_rule = rules.DATA_PARALLEL
    memory_rules = (rules.OVERRUN, rules.STATE_BLOCKS)
    rules = rules_in(rules)
    classes: ClassVar = {
        "16bit": ("bf16", "f16"),
        "8bit": ("fp8_e4m3", "int8_per_token_head", "fp8_ds_mla"),
        "4bit": ("nvfp4", "int4_per_token_head", "turboquant_4bit_nc", "nvfp4_ds_mla"),
    }
    unsupported: ClassVar = {
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
        "gpu_layers": "it keeps every layer on the GPU",
    }

    def find(self, options: Options) -> Engine | None:
        module = ("-m", "vllm.entrypoints.cli.main", "serve")
        engine = hf_engine.find_engine(options, "vllm", module, self.newest)
        return replace(engine, traits=_cpu_traits()) if engine and engine.accelerator == "cpu" else engine

    def grammar(self, engine: Engine) -> Grammar:
        listed = super().grammar(engine)
        return replace(listed, flags=(*_OPTIMIZATION_SHORTHANDS, *listed.flags))

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        switch = passed.last("--no-enable-chunked-prefill")
        return (
            {**read, "chunked_prefill": "off"}
            if switch and switch.is_negated and "chunked_prefill" in read
            else read
        )

    def workers(self, options: Options, passed: Passed) -> Workers:
        name = "--data-parallel-size"
        is_placed = any(
            flag.name.startswith("--data-parallel-") and not flag.is_called(name) for flag in passed
        )
        return Workers(max(1, passed.number(name) or 1), is_placed, flags=(name,))

    def cache_types(self, request: Request) -> Sequence[str]:
        return (choices.model_dtype(request), *choices.quantized_types(request))

    def automatic_type(self, request: Request) -> str:
        return choices.automatic_type(request)

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return refusals.refusal(request, k)

    def remark(self, request: Request, kind: str) -> str:
        backend = choices.attention_backend(request, kind)
        if backend is None or NOMINAL_BITS[kind] >= 16:
            return backend or ""
        is_native = kind in kernels.FP8 or (
            kind.startswith("nvfp4") and choices.capabilities(request)[:1] >= [100]
        )
        return f"{'native' if is_native and computes_in_fp8(request, backend) else 'storage only'}, {backend}"

    def resolve(self, request: Request, k: str, v: str) -> Resolved:
        return Resolved(request, k, v)

    def settle(self, resolved: Resolved, context: int) -> Settings:
        request, k, v = resolved.request, resolved.k, resolved.v
        backend = choices.attention_backend(request, k)
        layout = layout_of(request, k, backend)
        return Settings(
            context=context,
            concurrency=request.options.concurrency,
            k=k,
            v=v,
            flash_attention=True,
            prefix_caching=choices.caches_prefixes(request),
            attention_backend=backend,
            block_size=layout.block_size if layout else choices.given_block(request),
            offload_bytes=choices.offload_bytes(request),
        )

    def memory(self, resolved: Resolved, settings: Settings) -> Memory:
        return memory.forecast(resolved.request, settings).memory

    def review(self, decision: Decision) -> Iterable[Finding]:
        return chain(review_settings(decision), review_memory(decision), review_passed(decision.request))

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        env = device_environment(request)
        if memory.sizes_cpu_cache_by_variable(request) and decision.cache_size:
            env[CPU_CACHE_VARIABLE] = str(ceil_div(decision.cache_size, GIB))
        return Launch(
            argv=(*request.engine.command, request.source.text, *self._flags(decision)),
            env=env | decision.options.env,
            unset_env=tuple(sorted(neutralised(request).keys() - env.keys())),
            env_from={KEY_VARIABLE: key} if key else {},
            local_env=_loopback_variables(request),
        )


def _cpu_traits() -> dict[str, object]:
    """Whether this CPU can run an FP8 cache. Left out where that cannot be told."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return {"avx512": False}
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line.split() for line in lines if line.startswith("flags")), [])
        return {"avx512": "avx512f" in flags}
    return {}


def _loopback_variables(request: Request) -> dict[str, str]:
    """vLLM's own processes find each other at the host's outer address, unless they are told otherwise."""
    reaches_out = request.options.parallel.nodes > 1 or any(
        flag.name.startswith(_DISTRIBUTED_FLAGS) for flag in request.passed
    )
    if reaches_out:
        return {}
    wanted = {"VLLM_HOST_IP": "127.0.0.1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    return {name: wanted[name] for name in wanted.keys() - request.environment - request.options.env.keys()}


BACKEND = Vllm()
