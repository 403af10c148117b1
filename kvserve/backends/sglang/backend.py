"""SGLang behind the backend contract."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from kvserve.backends import hf_engine
from kvserve.backends.base import Backend, device_environment
from kvserve.backends.records import Decision, Engine, Request
from kvserve.backends.sglang.flags import KEY_FILE, TABLE
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options


class Sglang(Backend):
    name = "sglang"
    title = "SGLang"
    oldest = release("0.5.9")
    newest = release("1.0.1")
    command = ("sglang", "serve")
    install_advice = "Install kvserve's sglang extra"
    reads_gguf = False
    table = TABLE
    rules = ()
    classes: ClassVar = {"16bit": ("bf16", "f16"), "8bit": ("fp8_e4m3",), "4bit": ("nvfp4",)}
    unsupported: ClassVar = {
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "gpu_layers": "it keeps every layer on the GPU",
    }

    def find(self, options: Options) -> Engine | None:
        module = ("-m", "sglang.launch_server")
        return hf_engine.find_engine(options.command, "sglang", module, self.newest)

    def cache_types(self, request: Request) -> Sequence[str]:
        return (self.automatic_type(request), "fp8_e4m3", "fp8_e5m2")

    def automatic_type(self, request: Request) -> str:
        return "f16" if request.model.dtype == "f16" else "bf16"

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return None

    def settle(self, request: Request, k: str, v: str, context: int) -> Settings:
        options = request.options
        return Settings(context, options.concurrency, k, v, None, options.kv_cache.prefix_caching)

    def memory(self, request: Request, settings: Settings) -> Memory:
        return Memory()

    def review(self, decision: Decision) -> Iterable[Finding]:
        return ()

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        return Launch(
            argv=(*request.engine.command, *self._flags(decision)),
            env=device_environment(request) | decision.options.env,
            files={KEY_FILE: f"api-key: |-\n  ${{{key}}}\n"} if key else {},
        )


BACKEND = Sglang()
