"""llama-server behind the backend contract."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from kvserve.backends.arguments import Passed
from kvserve.backends.base import Backend, device_environment
from kvserve.backends.llamacpp.build import find_server
from kvserve.backends.llamacpp.flags import TABLE
from kvserve.backends.records import Decision, Engine, Request
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options


class LlamaCpp(Backend):
    name = "llamacpp"
    title = "llama-server"
    oldest = release("b5649")
    newest = release("1.0.0")
    command: ClassVar[tuple[str, ...]] = ("llama-server",)
    install_advice = "Install llama.cpp from conda-forge or Homebrew"
    reads_gguf = True
    table = TABLE
    rules = ()
    classes: ClassVar = {"16bit": ("f16",), "8bit": ("q8_0",), "4bit": ("q4_0",)}
    unsupported: ClassVar = {
        "kv_cache.block_size": "its cache has no blocks",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "kv_cache.scales": "it computes a scale for each block of 32 values",
        "parallel.nodes": "it runs on one machine",
        "attention_backend": "it has one attention backend for each device",
    }

    def find(self, options: Options) -> Engine | None:
        return find_server(options.command, self.catalogue)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        total, slots = read.get("context"), read.get("concurrency", concurrency)
        if isinstance(total, int) and isinstance(slots, int) and slots > 0:
            return read | {"context": total // slots}
        return read

    def cache_types(self, request: Request) -> Sequence[str]:
        return ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

    def automatic_type(self, request: Request) -> str:
        return "f16"

    def keeps_pair(self, request: Request, k: str, v: str) -> bool:
        return True

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return None

    def settle(self, request: Request, k: str, v: str, context: int) -> Settings:
        options = request.options
        fused = {"on": True, "off": False}.get(options.flash_attention, NOMINAL_BITS[v] < 16 or None)
        return Settings(context, options.concurrency, k, v, fused, options.kv_cache.prefix_caching)

    def memory(self, request: Request, settings: Settings) -> Memory:
        return Memory()

    def review(self, decision: Decision) -> Iterable[Finding]:
        return ()

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        return Launch(
            argv=(*request.engine.command, *self._flags(decision)),
            env=device_environment(request) | decision.options.env,
            unset_env=tuple(sorted(name for name in request.environment if name.startswith("LLAMA_ARG_"))),
            env_from={"LLAMA_API_KEY": key} if key else {},
        )


BACKEND = LlamaCpp()
