"""llama-cpp-python's server behind the backend contract."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import device_environment
from kvserve.backends.contract.records import Decision, Engine, Request, Resolved
from kvserve.backends.llamacpp import cache, rules, runtime
from kvserve.backends.llamacpp.engine import LlamaEngine
from kvserve.backends.llamacpp.review import review_engine, withheld
from kvserve.backends.llamacpp_python import flags, package
from kvserve.core.findings import Finding, Severity
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Role, Span
from kvserve.core.releases import release
from kvserve.core.settings import Settings
from kvserve.profile.schema import Options

_BEAT_THE_FLAGS = {"CONFIG_FILE", "HOST", "PORT"}
_SPLIT_MODES = {0: "none", 2: "row", 3: "tensor"}


class LlamaCppPython(LlamaEngine):
    name = "llamacpp-python"
    title = "llama-cpp-python"
    oldest = release("0.3.0")
    newest = release("0.3.38")
    command = ("python3", *package.MODULE)
    install_advice = "Install kvserve's llamacpp extra"
    gpu_build_advice = "Reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on"
    table = flags.TABLE
    unsupported: ClassVar = {
        **LlamaEngine.unsupported,
        "concurrency": "it serves one request at a time",
        "kv_cache.prefix_caching": "it always reuses the previous prompt's prefix",
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
        "max_requests": "it serves one request at a time",
    }

    def find(self, options: Options) -> Engine | None:
        return package.find_server(options.command, self.newest)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        return flags.combine(read, passed)

    def runtime(self, request: Request) -> runtime.Runtime:
        passed, shares = request.passed, request.passed.last("--tensor_split")
        layers = runtime.passed_gpu_layers(request, "--n_gpu_layers")
        mode = passed.number("--split_mode")
        split_mode = _SPLIT_MODES.get(-1 if mode is None else mode, "layer")
        only = [passed.number("--main_gpu") or 0] if split_mode == "none" else None
        chunk, batch = runtime.wanted_chunk(request), passed.number("--n_batch") or 0
        return runtime.Runtime(
            request,
            package.vendored(request.release),
            gpus=runtime.gpus_with_layers(request, layers, only),
            gpu_layers=layers,
            chunk=min(chunk, batch) if batch > 0 else chunk,
            full_window=True,
            cache_on_gpu=flags.is_true(passed, "--offload_kqv", True),
            split_mode=split_mode,
            shares=runtime.read_shares(shares.values if shares else ()),
            maps_weights=flags.is_true(passed, "--use_mmap", True)
            and not flags.is_true(passed, "--use_mlock", False),
            moves_weights=runtime.first_passed(request, "--rpc_servers"),
        )

    def settle(self, resolved: Resolved, context: int) -> Settings:
        return replace(super().settle(resolved, context), concurrency=1, prefix_caching=True)

    def memory(self, resolved: Resolved, settings: Settings) -> Memory:
        request, memory = resolved.request, super().memory(resolved, settings)
        if not (flags.is_true(request.passed, "--logits_all", False) or request.passed.last("--draft_model")):
            return memory
        # They are touched only as the context fills.
        logits = 4 * settings.context * (request.model.vocab_size or 0)
        if self.runtime(request).gpus:
            return memory.with_host_part("logits", Role.OVERHEAD, logits)
        return memory.with_part("logits", Role.OVERHEAD, Span(0, 0, logits))

    def review(self, decision: Decision) -> Iterable[Finding]:
        request, options = decision.request, decision.options
        yield from review_engine(self.runtime(request), decision, self.name)
        if cache.window_of(request.model) and not options.kv_cache.full_window:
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
        if not request.passed.last("--logits_all", "--draft_model"):
            yield rules.NO_LOGPROBS.found(
                "Requests for logprobs fail, since the logits of the context are not kept.",
                fix="If clients need them, add --logits_all true to args.",
            )
        yield from self._review_outside_settings(request)

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        secrets = {"API_KEY": key} if key else {}
        unset = (self._settings_among(request, request.environment) | _BEAT_THE_FLAGS) - secrets.keys()
        return Launch(
            argv=(*request.engine.command, *self._flags(decision)),
            env=device_environment(request) | decision.options.env,
            unset_env=tuple(sorted(unset - decision.options.env.keys())),
            env_from=secrets,
        )

    def _settings_among(self, request: Request, variables: Iterable[str]) -> set[str]:
        """Any variable named like a setting, in either case, fills that setting."""
        grammar = self.grammar(request.engine)
        return {name for name in variables if f"--{name.lower()}" in grammar}

    def _review_outside_settings(self, request: Request) -> Iterator[Finding]:
        env, section = request.options.env, f"backends.{self.name}"
        for name in sorted(_BEAT_THE_FLAGS & env.keys()):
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
        if names := sorted(self._settings_among(request, env) - _BEAT_THE_FLAGS):
            yield rules.SETTINGS_UNCHECKED.found(
                f"env sets {', '.join(names)}, which kvserve's flags override or the check does not see.",
                field=f"{section}.env",
                fix="Write them as profile keys, or as flags in args.",
            )
        inherited = self._settings_among(request, request.environment) - env.keys()
        inherited -= {"API_KEY"} if request.options.server.api_key_env else set()
        if inherited and request.machine.is_local:
            yield withheld(sorted(inherited), "API_KEY")


BACKEND = LlamaCppPython()
