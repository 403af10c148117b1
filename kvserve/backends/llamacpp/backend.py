"""llama-server behind the backend contract, and what llama-cpp-python's server shares with it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.backend import Backend, device_environment
from kvserve.backends.contract.effects import Effect, Kind
from kvserve.backends.contract.records import Decision, Engine, Request
from kvserve.backends.contract.table import Flag, write_flags
from kvserve.backends.llamacpp import (
    build,
    flags,
    history,
    kernels,
    layout,
    memory,
    overheads,
    refusals,
    review,
    rules,
)
from kvserve.backends.llamacpp.answer import Sizes
from kvserve.backends.llamacpp.companion_flags import scaled_adapters
from kvserve.backends.llamacpp.resolve import LATER_FLAGS, Runtime, Server, has_flag, resolve_server
from kvserve.backends.llamacpp.review_companions import review_speculation
from kvserve.backends.llamacpp.review_persistence import review_persistence
from kvserve.backends.llamacpp.values import PATH_FLAGS, review_values
from kvserve.core.findings import Finding, rules_in
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Span, Unlogged
from kvserve.core.releases import ALL_RELEASES
from kvserve.core.settings import Settings
from kvserve.model.loading import Loading
from kvserve.profile.schema import ModelFiles, Options

R = TypeVar("R", bound=Runtime)


class LlamaEngine(Backend[R]):
    splits_by_layer = True
    fills_share = False
    wrong_build_rule = rules.CPU_BUILD
    answer_type = Sizes
    unsized_rule = rules.MEMORY_UNCOUNTED
    rules = rules_in(rules)
    classes: ClassVar = {"16bit": ("f16",), "8bit": ("q8_0", "fp8_e4m3"), "4bit": ("q4_0",)}
    unsupported: ClassVar[Mapping[str, str]] = {
        "parallel.data": "it runs one copy of the model",
        "parallel.expert": "it keeps a layer's experts together",
        "parallel.context": "it keeps a layer's cache with the layer",
        "kv_cache.block_size": "its cache has no blocks",
        "kv_cache.skip_layers": "it keeps one cache type for all layers",
        "kv_cache.scales": "it computes a scale for each block of 32 values",
        "parallel.nodes": "it runs on one machine",
        "attention_backend": "it has one attention backend for each device",
    }

    def cache_types(self, request: Request) -> Sequence[str]:
        runtime = self.resolve(request, "f16", "f16")
        if listed := runtime.build.cache_types:
            return [kind for kind in layout.BLOCK_BYTES if layout.ggml_name(kind) in listed]
        return [
            kind for kind in layout.BLOCK_BYTES if kind != "fp8_e4m3" or runtime.release in history.FP8_CACHE
        ]

    def automatic_type(self, request: Request) -> str:
        return "f16"

    def keeps_pair(self, request: Request, k: str, v: str) -> bool:
        return k == v or kernels.keeps_mixed_pair(self.resolve(request, k, v))

    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        return next(refusals.refusals(self.resolve(request, k, v)), None)

    def remark(self, request: Request, kind: str) -> str:
        return kernels.remark(self.resolve(request, kind, kind))

    def settle(self, resolved: R, context: int) -> Settings:
        options, is_fused = resolved.request.options, kernels.flash_attention(resolved)
        caches, offload = options.kv_cache.prefix_caching, resolved.offload_bytes
        settings = Settings(context, options.concurrency, resolved.k, resolved.v, is_fused, caches)
        layers = resolved.request.placed.gpu_layers if resolved.request.gpus else 0
        settings = replace(settings, speculation=options.speculation.chosen)
        return replace(settings, offload_bytes=offload, gpu_layers=layers, cpu_experts=resolved.cpu_experts)

    def memory(self, resolved: R, settings: Settings) -> Memory:
        return memory.predict(resolved, settings)

    def unlogged(self, decision: Decision[R]) -> Unlogged:
        return overheads.unlogged(decision.resolved, decision.settings)

    def held(self, decision: Decision[R]) -> Sequence[Span]:
        if len(decision.request.gpus) < 2:
            return super().held(decision)
        return memory.held_on_gpus(decision.resolved, decision.settings)

    def _launch(self, decision: Decision[R], rows: Iterable[Flag], key_variable: str, *unset: str) -> Launch:
        request, key, env = decision.request, decision.options.server.api_key_env, decision.options.env
        secrets = {key_variable: key} if key else {}
        withheld = tuple(sorted({*decision.resolved.inherited, *unset} - secrets.keys() - env.keys()))
        argv = (*request.engine.command, *write_flags(rows, decision), *decision.options.args)
        return Launch(argv, env=device_environment(request) | env, unset_env=withheld, env_from=secrets)


class LlamaCpp(LlamaEngine[Server]):
    name = "llamacpp"
    title = "llama-server"
    oldest, newest = history.OLDEST, history.NEWEST
    command: ClassVar[tuple[str, ...]] = ("llama-server",)
    install_advice = "Install llama.cpp from conda-forge or Homebrew"
    gpu_build_advice = "Install a GPU build of llama.cpp, such as conda-forge's CUDA build"
    table = flags.TABLE
    path_flags = PATH_FLAGS

    def loading(self, options: Options, passed: Passed) -> Loading:
        plain = super().loading(options, passed)
        folder = plain.environment.get("LLAMA_CACHE")
        return replace(plain, download_dir=folder, takes_projector=flags.finds_projector(options.env, passed))

    def find(self, options: Options) -> Engine | None:
        return build.find_server(options.command, self.catalogue, options.env)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        return flags.combine(read, passed, concurrency)

    def passed_adapters(self, passed: Passed) -> list[ModelFiles]:
        return [ModelFiles(gguf=path) for path in scaled_adapters(passed)]

    def effect(self, flag: PassedFlag) -> Effect | None:
        return Effect(Kind.MODELLED) if flags.leaves_sizes_alone(flag) else super().effect(flag)

    def resolve(self, request: Request, k: str, v: str) -> Server:
        return resolve_server(request, k, v)

    def review(self, decision: Decision[Server]) -> Iterable[Finding]:
        yield from review.review_engine(decision, self.name)
        yield from review.review_server(decision)
        yield from review_speculation(decision.resolved)
        yield from review_persistence(decision.resolved, decision.request.passed)
        yield from review_values(decision.resolved, decision.request.passed)

    def launch(self, decision: Decision[Server]) -> Launch:
        # Whether the build has a flag outranks the release that it is taken for.
        rows = [
            replace(row, releases=ALL_RELEASES) if row.name in LATER_FLAGS else row
            for row in self.table
            if has_flag(decision.request, row.name)
        ]
        launch = self._launch(decision, rows, "LLAMA_API_KEY")
        has_config = decision.resolved.build.user_config and decision.resolved.release in history.CONFIG_FILES
        env = device_environment(decision.request) | {"XDG_CONFIG_HOME": os.devnull} | decision.options.env
        return replace(launch, env=env) if has_config else launch


BACKEND = LlamaCpp()
