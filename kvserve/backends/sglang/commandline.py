"""Other people's SGLang commands (SGLang 0.5.9 to 1.0.1, cli/serve.py and srt/server_args.py)."""

from collections.abc import Iterable

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.commandline import CommandLine, Default
from kvserve.core.releases import Release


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
        yield Default(
            "context", "model", "Without --context-length, SGLang serves the model's whole context."
        )
        yield Default("kv_cache.precision", "auto", "Without --kv-cache-dtype, the checkpoint decides.")
        yield Default("server.port", 30000, "Without --port, SGLang listens on 30000.")
        if passed.value("--device") == "cpu":
            yield Default("gpus", "none", "The command runs on the CPU.")


COMMAND_LINE = SglangCommandLine
