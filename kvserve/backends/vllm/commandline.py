"""Other people's vLLM commands (vLLM 0.13 to 0.35, entrypoints/cli/serve.py and envs.py)."""

import json
import re
from collections.abc import Iterable, Mapping

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.commandline import CommandLine, Default, FromVariables
from kvserve.backends.vllm import speculation
from kvserve.core.releases import Release

_BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"


class VllmCommandLine(CommandLine):
    program = r"vllm"
    subcommand = "serve"
    module = r"vllm\.entrypoints\.(cli\.main|(\w+\.)*api_server(\.\w+)?)"
    image = r"(.*-)?vllm(-.*)?"
    model_flags = ("--model",)
    has_positional_model = True
    serves_under_path = True
    key_variable = "VLLM_API_KEY"
    config_flag = "--config"

    def respelt(self, flag: PassedFlag, passed: Passed) -> list[str] | None:
        if flag.name.replace("_", "-") == "--rope-scaling" and not passed.last("--hf-overrides"):
            # Gone before 0.13, but many model cards still show it.
            return ["--hf-overrides", f'{{"rope_scaling": {flag.value}}}']
        if re.fullmatch(r"-O\d?", flag.name):
            return ["--optimization-level", *flag.name[2:], *flag.values]
        if flag.name == "--enable-chunked-prefill" and passed.last("--max-num-batched-tokens"):
            return []  # the chunk's size says it
        given = speculation.carriers(passed)
        if flag in given and any(not each.is_called(speculation.FLAG) for each in given):
            return [speculation.FLAG, json.dumps(speculation.passed_config(passed))] * (flag is given[0])
        return None

    def from_variables(self, env: Mapping[str, str]) -> FromVariables:
        if not env.get(_BACKEND_VARIABLE):
            return FromVariables()
        return FromVariables(["--attention-backend", env[_BACKEND_VARIABLE]], names={_BACKEND_VARIABLE})

    def defaults(self, passed: Passed, release: Release | None) -> Iterable[Default]:
        yield Default("context", "model", "Without --max-model-len, vLLM serves the model's whole context.")
        yield Default("kv_cache.precision", "auto", "Without --kv-cache-dtype, the checkpoint decides.")
        yield Default("server.host", "0.0.0.0", "Without --host, vLLM listens on every interface.")


COMMAND_LINE = VllmCommandLine
