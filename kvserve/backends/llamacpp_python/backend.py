"""llama-cpp-python's server behind the backend contract."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.records import Decision, Engine, Request
from kvserve.backends.llamacpp import layout, review, rules
from kvserve.backends.llamacpp.backend import LlamaEngine
from kvserve.backends.llamacpp_python import build, flags, history
from kvserve.backends.llamacpp_python.resolve import PythonServer, resolve_server
from kvserve.core.findings import Finding, Severity
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Role, Span
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options


class LlamaCppPython(LlamaEngine[PythonServer]):
    name = "llamacpp-python"
    title = "llama-cpp-python"
    oldest, newest = history.OLDEST, history.NEWEST
    command = ("python3", *build.MODULE)
    install_advice = "Install kvserve's llamacpp extra"
    gpu_build_advice = "Reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on"
    table = flags.TABLE
    unsupported: ClassVar = {
        **LlamaEngine.unsupported,
        "cpu_experts": "its server cannot place single tensors",
        "concurrency": "it serves one request at a time",
        "kv_cache.prefix_caching": "it always reuses the previous prompt's prefix",
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.persist": "its server has no route that saves the cache",
        "kv_cache.keep_tokens": "it never shifts the context",
        "max_requests": "it serves one request at a time",
    }

    def find(self, options: Options) -> Engine | None:
        return build.find_server(options.command)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        return flags.combine(read, passed)

    def resolve(self, request: Request, k: str, v: str) -> PythonServer:
        return resolve_server(request, k, v, self.grammar(request.engine))

    def settle(self, resolved: PythonServer, context: int) -> Settings:
        return replace(super().settle(resolved, context), concurrency=1, prefix_caching=True)

    def memory(self, resolved: PythonServer, settings: Settings) -> Memory:
        memory = super().memory(resolved, settings)
        if not resolved.keeps_logits:
            return memory
        # They are touched only as the context fills.
        logits = 4 * settings.context * (resolved.model.vocab_size or 0)
        if resolved.gpus:
            return memory.with_host_part("logits", Role.OVERHEAD, logits)
        return memory.with_part("logits", Role.OVERHEAD, Span(0, 0, logits))

    def review(self, decision: Decision[PythonServer]) -> Iterable[Finding]:
        request, options = decision.request, decision.options
        yield from review.review_engine(decision, self.name)
        if layout.window_of(request.model) and not options.kv_cache.full_window:
            yield rules.WINDOW_ALWAYS_FULL.found(
                "Sliding-window layers take as much memory as full ones here.",
                field="kv_cache.full_window",
                fix="Accept that, or use llama-server, which trims them.",
                set={"kv_cache.full_window": True},
                severity=None if options.sets("kv_cache.full_window") else Severity.INFO,
            )
        if not request.source.is_local and request.source.is_gguf and len(request.source.files) > 1:
            yield rules.WEIGHTS_NOT_PINNED.found(
                f"`up` fetches all {len(request.source.files)} files, but a rendered command only the first.",
                field="model.gguf",
                fix="Use `up`, or download the files and name the first as model.gguf.",
            )
        yield from _review_companions(decision.resolved)
        if not (request.passed.last("--logits_all") or decision.resolved.keeps_logits):
            message = "Requests for logprobs fail, since the logits of the context are not kept."
            yield rules.NO_LOGPROBS.found(message, fix="If clients need them, add --logits_all true to args.")
        yield from self._review_outside_settings(decision.resolved)

    def launch(self, decision: Decision[PythonServer]) -> Launch:
        return self._launch(decision, self.table, "API_KEY", *flags.BEAT_THE_FLAGS)

    def _review_outside_settings(self, server: PythonServer) -> Iterator[Finding]:
        request, section = server.request, f"backends.{self.name}"
        for name in sorted(flags.BEAT_THE_FLAGS & request.options.env.keys()):
            yield rules.FLAGS_OVERRIDDEN.found(
                f"{name} in env would beat the profile's own keys.",
                field=f"{section}.env",
                fix="Remove it, and write the setting as a profile key.",
                set={f"{section}.env.{name}": None},
            )
        if flag := request.passed.last("--config_file"):
            yield rules.FLAGS_OVERRIDDEN.found(
                "--config_file would replace every setting of the profile.",
                field=f"{section}.args",
                fix="Drop it, and write its settings into the profile.",
                set={f"{section}.args": request.passed.words_without(flag)},
            )
        if names := [name for name in server.env_settings if name not in flags.BEAT_THE_FLAGS]:
            yield review.unchecked(names, self.name)
        yield from review.withheld(server, "API_KEY")


def _review_companions(server: PythonServer) -> Iterator[Finding]:
    request, method = server.request, server.request.options.speculation.chosen
    lacks: dict[str, str] = {}
    if method not in (None, "ngram"):
        lacks["speculation"] = f"speculates only with ngram, not with {method}"
    for name in list(request.adapters)[1:]:
        lacks[f"model.adapters.{name}"] = "takes one adapter"
    has_format = server.names_chat_format or request.release in history.GENERIC_VISION
    if "model.vision" in request.companions and not has_format:
        lacks["model.vision"] = "loads a projector only with the model's --chat_format in args"
    for key, limit in lacks.items():
        fix = f"Use llama-server, or remove {key}."
        yield rules.COMPANION_UNUSABLE.found(
            f"llama-cpp-python {limit}.", field=key, fix=fix, set={key: None}
        )


BACKEND = LlamaCppPython()
