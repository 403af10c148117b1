"""SGLang behind the backend contract."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Request, Workers
from kvserve.backends.sglang import history, kernels, refusals, rules, variables
from kvserve.backends.sglang.answer import Sizes
from kvserve.backends.sglang.build import find_build
from kvserve.backends.sglang.flags import KEY_FILE, TABLE
from kvserve.backends.sglang.memory import size_up
from kvserve.backends.sglang.resolve import Run, automatic_type, plain_type, resolve, workers_of
from kvserve.backends.sglang.review import review
from kvserve.backends.shared.checkpoints import checkpoint_loading
from kvserve.core.findings import Finding, rules_in
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.network import Address
from kvserve.core.settings import Settings
from kvserve.model.loading import Loading
from kvserve.profile.schema import Options

# SGLang 1.0.1 tells these by name (hf_transformers/mistral_utils.py).
_CONSOLIDATED = ("mistral-large-3", "mistral-small-4", "leanstral")
_DERIVED_PORT_OFFSET, _DERIVED_PORTS = 233, 6


class Sglang(Backend[Run]):
    name = "sglang"
    title = "SGLang"
    oldest, newest = history.OLDEST, history.NEWEST
    command = ("sglang", "serve")
    install_advice = "Install kvserve's sglang extra"
    splits_by_layer = False
    fills_share = True
    table = TABLE
    answer_type = Sizes
    unsized_rule = rules.NOT_MODELLED
    memory_rules = (rules.OFFLOAD_SMALL, rules.NO_HEADROOM)
    rules = rules_in(rules)
    classes = kernels.CLASSES
    unsupported: ClassVar = {
        "cpu_experts": "it offloads weights only by size, with --cpu-offload-gb in args",
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.persist": "its disk tier lies behind the host tier, and kvserve has not verified it",
        "kv_cache.keep_tokens": "it never shifts the context",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "gpu_layers": "it keeps every layer on the GPU",
    }
    find = staticmethod(find_build)
    automatic_type = staticmethod(automatic_type)
    remark = staticmethod(refusals.remark)
    resolve = staticmethod(resolve)
    review = staticmethod(review)

    def loading(self, options: Options, passed: Passed) -> Loading:
        return checkpoint_loading(
            super().loading(options, passed),
            passed,
            modelscope_switch="SGLANG_USE_MODELSCOPE",
            takes_consolidated=any(part in (options.model.hf or "").lower() for part in _CONSOLIDATED),
        )

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        combined = dict(read)
        if passed.value("--device") == "cpu":
            combined["gpus"] = "none"
        experts = passed.last("--ep-size")
        if experts and experts.name == "--ep-size" and experts.value == passed.value("--tp-size") != "1":
            combined["parallel.expert"] = True
        if combined.pop("kv_cache.offload", None) and passed.is_on("--enable-hierarchical-cache"):
            each, tensor, pipeline, nodes = (
                passed.number(name) for name in ("--hicache-size", "--tp-size", "--pp-size", "--nnodes")
            )
            workers = max(1, (tensor or 1) * (pipeline or 1) // (nodes or 1))
            combined |= {"kv_cache.offload": f"{each * workers}GB"} if each else {}
        return combined

    def workers(self, options: Options, passed: Passed) -> Workers:
        return workers_of(options, passed)

    def cache_types(self, request: Request) -> Sequence[str]:
        return (plain_type(request), *kernels.quantized_types(request))

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return refusals.refusal(request, k)

    def settle(self, run: Run, context: int) -> Settings:
        main, concurrency = run.kernels.main, run.request.options.concurrency
        is_fused = main != kernels.PLAIN if main or run.request.gpus else None
        # A multiple of the cache is known only once the server runs.
        offload = run.offload_gb * 10**9 * run.local_workers or (None if run.offload_ratio else 0)
        radix, page = run.kernels.prefix_caching, run.kernels.page
        kind = kernels.stored_type(run.request, run.k)
        settings = Settings(context, concurrency, kind, kind, is_fused, radix, main, page, offload)
        method = run.drafting.method if run.drafting else None
        return replace(settings, speculation=method, adapters=tuple(run.request.adapters))

    def memory(self, run: Run, settings: Settings) -> Memory:
        return size_up(run, settings.context).memory

    def inner_addresses(self, decision: Decision[Run]) -> Sequence[Address]:
        """After PortArgs.init_new. Without data-parallel attention, its processes talk through files."""
        passed, server = decision.request.passed, decision.options.server
        named = (passed.value("--dist-init-addr") or "").rpartition(":")[2]
        store = int(named) if named.isdecimal() else None
        derived: Sequence[int] = ()
        if decision.resolved.replicas > 1 and (store or server.port != "auto"):
            store = store or server.port_number + _DERIVED_PORT_OFFSET
            derived = range(store + 1, store + 1 + _DERIVED_PORTS)
        store = store or passed.number("--nccl-port")
        uses_store = variables.STORE_OVERRIDE not in variables.loopback_variables(decision.resolved)
        addresses = [Address("127.0.0.1", port) for port in derived]
        return [*addresses, Address("::", store)] if store and uses_store else addresses

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        # A forced launch must fail on two config files rather than serve without the key.
        displaced = ("--config", KEY_FILE) if key and request.passed.last("--config") else ()
        return Launch(
            argv=(*request.engine.command, *self._flags(decision), *displaced),
            env=variables.launch_variables(decision),
            unset_env=variables.cleared(request),
            files={KEY_FILE: f"api-key: |-\n  ${{{key}}}\n"} if key else {},
            local_env=variables.loopback_variables(decision.resolved),
        )


BACKEND = Sglang()
