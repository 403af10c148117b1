"""SGLang behind the backend contract."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Engine, Request, Resolved, Workers
from kvserve.backends.sglang import cache_types, environment, limits, rules
from kvserve.backends.sglang.attention import PLAIN, choose_kernels
from kvserve.backends.sglang.flags import KEY_FILE, TABLE
from kvserve.backends.sglang.memory import offload_bytes, size_up
from kvserve.backends.sglang.review import review
from kvserve.backends.shared import hf_engine
from kvserve.core.findings import Finding, rules_in
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options


class Sglang(Backend[Resolved]):
    name = "sglang"
    title = "SGLang"
    oldest = release("0.5.9")
    newest = release("1.0.1")
    command = ("sglang", "serve")
    install_advice = "Install kvserve's sglang extra"
    splits_by_layer = False
    fills_share = True
    table = TABLE
    unsized_rule = rules.NOT_MODELLED
    memory_rules = (rules.OFFLOAD_SMALL, rules.NO_HEADROOM)
    rules = rules_in(rules)
    classes = cache_types.CLASSES
    unsupported: ClassVar = {
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "gpu_layers": "it keeps every layer on the GPU",
    }

    def find(self, options: Options) -> Engine | None:
        module = ("-m", "sglang.launch_server")
        return hf_engine.find_engine(options, "sglang", module, self.newest)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        combined = dict(read)
        if passed.value("--device") == "cpu":
            combined["gpus"] = "none"
        if combined.pop("kv_cache.offload", None) and passed.is_on("--enable-hierarchical-cache"):
            each, tensor, pipeline, nodes = (
                passed.number(name) for name in ("--hicache-size", "--tp-size", "--pp-size", "--nnodes")
            )
            workers = max(1, (tensor or 1) * (pipeline or 1) // (nodes or 1))
            combined |= {"kv_cache.offload": f"{each * workers}GB"} if each else {}
        return combined

    def workers(self, options: Options, passed: Passed) -> Workers:
        flags, grouping = ("--dp-size", "--base-gpu-id", "--gpu-id-step"), ["--attn-dp-size", "--ep-size"]
        copies, first, step = (max(0, passed.number(name) or 0) for name in flags)
        if passed.is_on("--enable-dp-attention"):
            copies, grouping = 1, ["--dp-size", *grouping]
        groups = {name: size for name in grouping if (size := passed.number(name) or 0) > 1}
        return Workers(copies or 1, first=first, step=step or 1, flags=flags, groups=groups)

    def cache_types(self, request: Request) -> Sequence[str]:
        return (cache_types.plain_type(request), *cache_types.quantized_types(request))

    def automatic_type(self, request: Request) -> str:
        return cache_types.automatic_type(request)

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return limits.refusal(request, k)

    def remark(self, request: Request, kind: str) -> str:
        return limits.remark(request, kind)

    def resolve(self, request: Request, k: str, v: str) -> Resolved:
        return Resolved(request, k, v)

    def settle(self, resolved: Resolved, context: int) -> Settings:
        request, k, v = resolved.request, resolved.k, resolved.v
        kernels = choose_kernels(request, k)
        is_fused = kernels.main != PLAIN if kernels.main or request.gpus else None
        concurrency, offload = request.options.concurrency, offload_bytes(request)
        return Settings(
            context, concurrency, k, v, is_fused, kernels.prefix_caching, kernels.main, kernels.page, offload
        )

    def memory(self, resolved: Resolved, settings: Settings) -> Memory:
        return size_up(resolved.request, settings).memory

    def review(self, decision: Decision) -> Iterable[Finding]:
        return review(decision)

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        # A forced launch must fail on two config files rather than serve without the key.
        displaced = ("--config", KEY_FILE) if key and request.passed.last("--config") else ()
        return Launch(
            argv=(*request.engine.command, *self._flags(decision), *displaced),
            env=environment.variables(decision),
            unset_env=environment.cleared(request),
            files={KEY_FILE: f"api-key: |-\n  ${{{key}}}\n"} if key else {},
            local_env=environment.loopback_variables(request),
        )


BACKEND = Sglang()
