"""llama-cpp-python's server behind the backend contract."""

import shutil
import sys
from typing import ClassVar

from kvserve.backends import python_engine
from kvserve.backends.arguments import Passed
from kvserve.backends.base import device_environment
from kvserve.backends.llamacpp.backend import LlamaCpp
from kvserve.backends.llamacpp_python.flags import TABLE
from kvserve.backends.records import Decision, Engine
from kvserve.core.launch import Launch
from kvserve.core.releases import release
from kvserve.profile.schema import Options

_MODULE = ("-m", "llama_cpp.server")
_BEAT_THE_FLAGS = {"CONFIG_FILE", "HOST", "PORT"}


class LlamaCppPython(LlamaCpp):
    name = "llamacpp-python"
    title = "llama-cpp-python"
    oldest = release("0.3.0")
    newest = release("0.3.38")
    command = ("python3", *_MODULE)
    install_advice = "Install kvserve's llamacpp extra"
    table = TABLE  # type: ignore[assignment]
    unsupported: ClassVar = LlamaCpp.unsupported | {
        "concurrency": "it serves one request at a time",
        "max_requests": "it serves one request at a time",
        "kv_cache.prefix_caching": "it always reuses the previous prompt's prefix",
        "kv_cache.overflow": "it ends a request at the end of its context",
        "kv_cache.keep_tokens": "it never shifts the context",
    }

    def find(self, options: Options) -> Engine | None:
        program = shutil.which(options.command[0]) if options.command else sys.executable
        if program is None:
            return None
        words = (program, *options.command[1:])
        package = python_engine.find_package("llama_cpp_python", python_engine.folders_of(program))
        if python_engine.is_python(program) and len(words) == 1:
            return package and Engine(package.release, words + _MODULE, is_installed=True)
        return Engine(
            package.release if package else self.newest, words, True, release_is_known=bool(package)
        )

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        return read

    def launch(self, decision: Decision) -> Launch:
        request, key = decision.request, decision.options.server.api_key_env
        # Any variable named like a setting, in either case, fills that setting.
        grammar = self.grammar(request.engine)
        settings = {name for name in request.environment if f"--{name.lower()}" in grammar}
        return Launch(
            argv=(*request.engine.command, *self._flags(decision)),
            env=device_environment(request) | decision.options.env,
            unset_env=tuple(sorted(settings | _BEAT_THE_FLAGS)),
            env_from={"API_KEY": key} if key else {},
        )


BACKEND = LlamaCppPython()
