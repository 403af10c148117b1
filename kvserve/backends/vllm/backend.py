"""vLLM behind the backend contract."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import ClassVar

from kvserve.backends.contract.arguments import Grammar, KnownFlag, Passed, PassedFlag
from kvserve.backends.contract.backend import Backend, device_environment
from kvserve.backends.contract.effects import Effect, Kind
from kvserve.backends.contract.records import Decision, Engine, Request, Workers
from kvserve.backends.shared.checkpoints import checkpoint_loading
from kvserve.backends.vllm import (
    build,
    cache_types,
    history,
    kernels,
    memory,
    refusals,
    resolve,
    rules,
    selection,
    speculation,
)
from kvserve.backends.vllm.answer import VllmAnswer
from kvserve.backends.vllm.arguments import review_arguments
from kvserve.backends.vllm.flags import TABLE
from kvserve.backends.vllm.layout import layout_of
from kvserve.backends.vllm.resolve import Run
from kvserve.backends.vllm.review import computes_in_fp8, review_settings
from kvserve.backends.vllm.review_features import review_features
from kvserve.backends.vllm.review_memory import review_memory
from kvserve.backends.vllm.review_split import review_split
from kvserve.backends.vllm.variables import CPU_CACHE_VARIABLE, KEY_VARIABLE, neutralised, review_variables
from kvserve.core.findings import Finding, rules_in
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Span, Unlogged
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.settings import Settings
from kvserve.core.units import GIB, ceil_div
from kvserve.model.description import Attention, Layer, Model
from kvserve.model.loading import Loading
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk
from kvserve.profile.schema import Options

# vLLM rewrites these before its parser sees them, so flags.json lacks them.
_OPTIMIZATION_SHORTHANDS = (KnownFlag(("-O",), "1"), KnownFlag(("-O0", "-O1", "-O2", "-O3"), "0"))
_BALANCING_MODES = ("external", "hybrid", "multi-port-external")
_DISTRIBUTED_FLAGS = (
    "--data-parallel",
    "--distributed-executor",
    "--kv-transfer",
    "--ec-transfer",
    "--master",
)


class Vllm(Backend[Run]):
    name = "vllm"
    title = "vLLM"
    oldest = history.OLDEST
    newest = history.NEWEST
    command = ("vllm", "serve")
    install_advice = "Install kvserve's vllm extra"
    splits_by_layer = False
    fills_share = True
    table = TABLE
    answer_type = VllmAnswer
    unsized_rule = rules.NOT_COUNTED
    wrong_build_rule = rules.WRONG_BUILD
    copies_rule = rules.DATA_PARALLEL
    memory_rules = (rules.OVERRUN, rules.STATE_BLOCKS)
    path_flags = ("--chat-template", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--config")
    rules = rules_in(rules)
    classes: ClassVar = {
        "16bit": ("bf16", "f16"),
        "8bit": ("fp8_e4m3", "int8_per_token_head", "fp8_ds_mla"),
        "4bit": ("nvfp4", "int4_per_token_head", "turboquant_4bit_nc", "nvfp4_ds_mla"),
    }
    unsupported: ClassVar = {
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.persist": "its disk tier lies behind the host tier, and kvserve has not verified it",
        "kv_cache.keep_tokens": "it never shifts the context",
        "gpu_layers": "it keeps every layer on the GPU",
        "cpu_experts": "it offloads weights by size, with --cpu-offload-gb in args",
    }

    def loading(self, options: Options, passed: Passed) -> Loading:
        plain = super().loading(options, passed)
        return checkpoint_loading(
            plain, passed, modelscope_switch="VLLM_USE_MODELSCOPE", takes_consolidated=True
        )

    def find(self, options: Options) -> Engine | None:
        return build.find(options)

    def grammar(self, engine: Engine) -> Grammar:
        listed = super().grammar(engine)
        return replace(listed, flags=(*_OPTIMIZATION_SHORTHANDS, *listed.flags))

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        switch = passed.last("--no-enable-chunked-prefill")
        combined = dict(read)
        if switch and switch.is_negated and "chunked_prefill" in read:
            combined["chunked_prefill"] = "off"
        if keys := speculation.as_keys(speculation.passed_config(passed)):
            combined["speculation"] = keys
        return combined

    def effect(self, flag: PassedFlag) -> Effect | None:
        """A JSON --attention-config does what its fields would do as dotted flags."""
        classify = super().effect
        if speculation.carriers(Passed([flag])):
            return Effect(Kind.MODELLED) if speculation.is_sized(flag) else speculation.UNSIZED
        if flag.is_called("--attention-config") and "." not in flag.name:
            with suppress(ValueError, RecursionError, AttributeError):
                names = (f"--attention-config.{name}" for name, _ in json.loads(flag.value).items())
                effects = (classify(replace(flag, name=name)) for name in names)
                return next((each for each in effects if each is None or each.does), Effect(Kind.MODELLED))
        return classify(flag)

    def view(self, model: Model) -> Model:
        if model.scheme_omits_kv:
            model = replace(model, checkpoint_kv=None)  # vLLM reads no further than config.json
        if not (model.is_mla and model.config and model.has(Quirk.VLLM_EXPANDS_LATENTS)):
            return super().view(model)
        config, heads = Metadata(model.config), model.attentions[0].heads
        size = sum(config.optional(f"qk_{part}_head_dim") or 0 for part in ("nope", "rope"))
        return replace(model, layers=(Layer(Attention(heads, heads, size, size)),) * len(model.layers))

    def names_path(self, flag: PassedFlag) -> bool:
        """A chat template may also be given inline, or be one of vLLM's own."""
        is_other = {*"{}\n"} & {*flag.value} or flag.value.startswith("template_")
        return not (flag.is_called("--chat-template") and is_other)

    def checks_value(self, flag: PassedFlag, passed: Passed) -> bool:
        """A plugin's file can register parsers of both kinds."""
        if flag.is_called("--tool-call-parser") and not passed.is_on("--enable-auto-tool-choice"):
            return False
        plugins = passed.called("--tool-parser-plugin", "--reasoning-parser-plugin", "--config")
        return not (plugins and flag.is_called("--tool-call-parser", "--reasoning-parser"))

    def workers(self, options: Options, passed: Passed) -> Workers:
        """After engine/arg_utils.py. An address or a port alone leaves every copy on this machine."""
        name = "--data-parallel-size"
        copies, local = options.parallel.data, passed.number(f"{name}-local")
        is_placed = (
            local not in (None, copies)
            or passed.value("--data-parallel-backend") == "ray"
            or bool(passed.last("--data-parallel-rank"))
            or any(passed.is_on(f"--data-parallel-{mode}-lb") for mode in _BALANCING_MODES)
        )
        return Workers(copies, is_placed, flags=(name,))

    def cache_types(self, request: Request) -> Sequence[str]:
        return (cache_types.model_dtype(request), *cache_types.quantized_types(request))

    def automatic_type(self, request: Request) -> str:
        return cache_types.automatic_type(request)

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return refusals.refusal(request, k)

    def remark(self, request: Request, kind: str) -> str:
        backend = selection.attention_backend(request, kind)
        if backend is None or NOMINAL_BITS[kind] >= 16:
            return backend or ""
        is_native = kind in kernels.FP8 or (
            kind.startswith("nvfp4") and cache_types.capabilities(request)[:1] >= [100]
        )
        return f"{'native' if is_native and computes_in_fp8(request, backend) else 'storage only'}, {backend}"

    def resolve(self, request: Request, k: str, v: str) -> Run:
        return memory.completed(resolve.resolve(request, k, v))

    def settle(self, resolved: Run, context: int) -> Settings:
        request, k, v = resolved.request, resolved.k, resolved.v
        layout = layout_of(resolved)
        return Settings(
            context=context,
            concurrency=request.options.concurrency,
            k=k,
            v=v,
            flash_attention=True,
            prefix_caching=resolved.caches_prefixes,
            attention_backend=resolved.backend,
            block_size=layout.block_size if layout else selection.given_block(request),
            offload_bytes=resolved.offload_bytes,
            speculation=resolved.drafting.method if resolved.drafting else None,
            adapters=tuple(request.adapters) if resolved.lora else (),
        )

    def memory(self, resolved: Run, settings: Settings) -> Memory:
        return memory.forecast(resolved, settings).memory

    def unlogged(self, decision: Decision[Run]) -> Unlogged | None:
        overhead = decision.memory.overhead
        return Unlogged(overhead.high, overhead.high - overhead.likely) if overhead else None

    def held(self, decision: Decision[Run]) -> Sequence[Span]:
        """The budget of a cache that fills its share leaves out the CUDA context, and may count a margin."""
        planned, taken = decision.memory, memory.forecast(decision.resolved, decision.settings).overheads
        if planned.kv_is_fixed or not (taken and planned.overhead):
            return super().held(decision)
        beyond = taken.context + (taken.resident.likely + taken.transient.likely - planned.overhead.likely)
        return [size + beyond for size in super().held(decision)]

    def review(self, decision: Decision[Run]) -> Iterable[Finding]:
        return chain(
            review_settings(decision),
            review_memory(decision),
            review_variables(decision.request),
            review_arguments(decision.resolved),
            review_features(decision.resolved),
            review_split(decision.resolved),
        )

    def launch(self, decision: Decision[Run]) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        env = device_environment(request)
        if resolve.sizes_cpu_cache_by_variable(request) and decision.cache_size:
            env[CPU_CACHE_VARIABLE] = str(ceil_div(decision.cache_size, GIB))
        return Launch(
            argv=(*request.engine.command, request.source.text, *self._flags(decision)),
            env=env | decision.options.env,
            unset_env=tuple(sorted(neutralised(request).keys() - env.keys())),
            env_from={KEY_VARIABLE: key} if key else {},
            local_env=_loopback_variables(request),
        )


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
