"""vLLM behind the backend contract."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from kvserve.backends import hf_engine
from kvserve.backends.base import Backend, device_environment
from kvserve.backends.records import Decision, Engine, Request
from kvserve.backends.vllm.flags import TABLE
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options


class Vllm(Backend):
    name = "vllm"
    title = "vLLM"
    oldest = release("0.13.0")
    newest = release("0.35.0")
    command = ("vllm", "serve")
    install_advice = "Install kvserve's vllm extra"
    reads_gguf = False
    table = TABLE
    rules = ()
    classes: ClassVar = {"16bit": ("bf16", "f16"), "8bit": ("fp8_e4m3",), "4bit": ("nvfp4",)}
    unsupported: ClassVar = {
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
        "gpu_layers": "it keeps every layer on the GPU",
    }

    def find(self, options: Options) -> Engine | None:
        module = ("-m", "vllm.entrypoints.cli.main", "serve")
        return hf_engine.find_engine(options.command, "vllm", module, self.newest)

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
            argv=(*request.engine.command, request.source.text, *self._flags(decision)),
            env=device_environment(request) | decision.options.env,
            unset_env=tuple(sorted({"VLLM_ATTENTION_BACKEND"} & request.environment)),
            env_from={"VLLM_API_KEY": key} if key else {},
        )


BACKEND = Vllm()
