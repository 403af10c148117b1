"""Other people's llama-cpp-python commands (0.3.38, server/__main__.py and settings.py)."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.commandline import CommandLine, Default, FromVariables
from kvserve.backends.llamacpp.companion_flags import as_path
from kvserve.backends.llamacpp_python.flags import BEAT_THE_FLAGS
from kvserve.core.releases import Release


class LlamaCppPythonCommandLine(CommandLine):
    program = r"llama_cpp\.server\.app:create_app"
    module = r"llama_cpp\.server"
    image = r"llama[._-]cpp[._-]python(-.*)?"
    image_env: ClassVar = {"HOST": "0.0.0.0"}
    model_flags = ("--model", "--hf_model_repo_id")
    key_flag = "--api_key"
    key_variable = "API_KEY"
    config_flag = "--config_file"
    config_replaces_flags = True

    def model(self, passed: Passed) -> str | None:
        repo, file = passed.value("--hf_model_repo_id"), passed.value("--model")
        if not (repo and file):
            return repo or (file and as_path(file))
        if "*" not in file:
            return f"{repo}:{file}"
        # A pattern for the file's name, in which a letter may be written as [Qq].
        pieces = re.sub(r"\[(\w)\w?\]", r"\1", file).removesuffix("gguf").split("*")
        quant = max(pieces, key=len).strip(".-_")
        return f"{repo}:{quant}" if quant else repo

    def from_variables(self, env: Mapping[str, str]) -> FromVariables:
        found = FromVariables()
        for name, value in env.items():
            if f"--{name.lower()}" in self.grammar:
                (found.strong if name in BEAT_THE_FLAGS else found.weak).extend((f"--{name.lower()}", value))
                found.names.add(name)
        return found

    def servers_in(self, config: Mapping[str, Any]) -> list[tuple[str | None, Mapping[str, Any]]]:
        models = config.get("models")
        if not isinstance(models, list):
            return [(None, config)]
        shared = {key: value for key, value in config.items() if key != "models"}
        return [
            (str(model.get("model_alias") or model.get("model")), shared | model)
            for model in models
            if isinstance(model, dict)
        ]

    def defaults(self, passed: Passed, release: Release | None) -> Iterable[Default]:
        yield Default("context", 2048, "Without --n_ctx, llama-cpp-python has 2048 tokens.")
        yield Default("gpu_layers", 0, "Without --n_gpu_layers, llama-cpp-python uses no GPU.")
        yield Default("flash_attention", "off", "Without --flash_attn, llama-cpp-python has it off.")

    def departures(self, passed: Passed) -> Iterable[str]:
        if not passed.last("--logits_all"):
            yield "kvserve turns --logits_all off to save memory; for logprobs, add it to args with true."
        if not passed.last("--interrupt_requests"):
            yield "kvserve turns --interrupt_requests off, so that a second client waits for the first."


COMMAND_LINE = LlamaCppPythonCommandLine
