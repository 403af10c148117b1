"""Other people's SGLang commands (SGLang 0.5.9 to 1.0.1, cli/serve.py and srt/server_args.py)."""

from collections.abc import Iterable

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.commandline import CommandLine, Default
from kvserve.core.releases import Release

_READ_AS_KEYS = ("--speculative-algorithm", "--lora-paths", "--json-model-override-args")


class SglangCommandLine(CommandLine):
    program = r"sglang"
    subcommand = "serve"
    module = r"sglang\.launch_server"
    image = r"(.*-)?sglang(-.*)?"
    model_flags = ("--model-path", "--model")
    has_positional_model = True
    serves_under_path = True
    key_variable = "SGLANG_API_KEY"
    config_flag = "--config"

    def defaults(self, passed: Passed, release: Release | None) -> Iterable[Default]:
        # The longest that fits cannot be worked out beside a flag of unknown size.
        effects = (self.backend.effect(flag) for flag in passed if not flag.is_called(*_READ_AS_KEYS))
        is_sized = not any(effect and effect.does for effect in effects)
        reason = "Without --context-length, SGLang serves as much of the model's context as its cache holds."
        yield Default("context", "max" if is_sized else "model", reason)
        yield Default("kv_cache.precision", "auto", "Without --kv-cache-dtype, the checkpoint decides.")
        yield Default("server.port", 30000, "Without --port, SGLang listens on 30000.")
        if passed.value("--device") == "cpu":
            yield Default("gpus", "none", "The command runs on the CPU.")


COMMAND_LINE = SglangCommandLine
