"""llama-server behind the backend contract."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import device_environment
from kvserve.backends.contract.records import Decision, Engine, Request
from kvserve.backends.contract.table import write_flags
from kvserve.backends.llamacpp import flags, server, server_review
from kvserve.backends.llamacpp.build import find_server
from kvserve.backends.llamacpp.engine import LlamaEngine
from kvserve.backends.llamacpp.review import review_engine
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.releases import ALL_RELEASES, release
from kvserve.profile.schema import Options


class LlamaCpp(LlamaEngine):
    name = "llamacpp"
    title = "llama-server"
    oldest = release("b5649")
    newest = release("1.0.0")
    command: ClassVar[tuple[str, ...]] = ("llama-server",)
    install_advice = "Install llama.cpp from conda-forge or Homebrew"
    gpu_build_advice = "Install a GPU build of llama.cpp, such as conda-forge's CUDA build"
    table = flags.TABLE

    def find(self, options: Options) -> Engine | None:
        return find_server(options.command, self.catalogue)

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        return flags.combine(read, passed, concurrency)

    def runtime(self, request: Request) -> Runtime:
        return server.server_runtime(request)

    def offload_bytes(self, request: Request) -> int | None:
        return server.offload_bytes(request)

    def review(self, decision: Decision) -> Iterable[Finding]:
        runtime = self.runtime(decision.request)
        yield from review_engine(runtime, decision, self.name)
        yield from server_review.review_server(runtime, decision)

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        has_config = server_review.config_keys(self.runtime(request), "user")
        secrets = {"LLAMA_API_KEY": key} if key else {}
        return Launch(
            argv=(*request.engine.command, *self._flags(decision)),
            env=device_environment(request)
            | ({"XDG_CONFIG_HOME": os.devnull} if has_config else {})
            | decision.options.env,
            unset_env=tuple(
                name for name in server_review.overriding_variables(request) if name not in secrets
            ),
            env_from=secrets,
        )

    def _flags(self, decision: Decision) -> list[str]:
        # Whether the build has a flag outranks the release that it is taken for.
        rows = [
            replace(row, releases=ALL_RELEASES) if row.name in server.FIRST_BUILDS else row
            for row in self.table
            if server.has_flag(decision.request, row.name)
        ]
        return [*write_flags(rows, decision), *decision.options.args]


BACKEND = LlamaCpp()
