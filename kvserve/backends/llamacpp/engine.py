"""The part of the backend contract that is the same for both of llama.cpp's servers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request, Resolved
from kvserve.backends.llamacpp import attention, memory, rules
from kvserve.backends.llamacpp.cache import BLOCK_BYTES
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.findings import Finding, rules_in
from kvserve.core.memory import Memory
from kvserve.core.settings import Settings


class LlamaEngine(Backend[Resolved]):
    splits_by_layer = True
    fills_share = False
    wrong_build_rule = rules.CPU_BUILD
    unsized_rule = rules.MEMORY_UNCOUNTED
    rules = rules_in(rules)
    classes: ClassVar = {"16bit": ("f16",), "8bit": ("q8_0", "fp8_e4m3"), "4bit": ("q4_0",)}
    unsupported: ClassVar[Mapping[str, str]] = {
        "kv_cache.block_size": "its cache has no blocks",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "kv_cache.scales": "it computes a scale for each block of 32 values",
        "parallel.nodes": "it runs on one machine",
        "attention_backend": "it has one attention backend for each device",
    }

    @abstractmethod
    def runtime(self, request: Request) -> Runtime: ...

    def offload_bytes(self, request: Request) -> int | None:
        """Before the planner has held `auto` to the free RAM."""
        return request.options.kv_cache.given_offload

    def cache_types(self, request: Request) -> Sequence[str]:
        listed = request.engine.traits.get("cache_types")
        if isinstance(listed, list | tuple) and listed:
            return [kind for kind in BLOCK_BYTES if kind.replace("fp8", "f8") in listed]
        has_fp8 = self.runtime(request).since("1.0.0")
        return [kind for kind in BLOCK_BYTES if has_fp8 or kind != "fp8_e4m3"]

    def automatic_type(self, request: Request) -> str:
        return "f16"

    def keeps_pair(self, request: Request, k: str, v: str) -> bool:
        return attention.keeps_pair(self.runtime(request), k, v)

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return attention.refusal(self.runtime(request), k, v)

    def remark(self, request: Request, kind: str) -> str:
        return attention.remark(self.runtime(request), kind)

    def resolve(self, request: Request, k: str, v: str) -> Resolved:
        return Resolved(request, k, v)

    def settle(self, resolved: Resolved, context: int) -> Settings:
        request, k, v = resolved.request, resolved.k, resolved.v
        is_fused, options = attention.flash_attention(self.runtime(request), k, v), request.options
        return Settings(
            context,
            options.concurrency,
            k,
            v,
            is_fused,
            options.kv_cache.prefix_caching,
            offload_bytes=self.offload_bytes(request),
        )

    def memory(self, resolved: Resolved, settings: Settings) -> Memory:
        return memory.predict(self.runtime(resolved.request), settings)
