"""Pass command lines through vLLM's own parser and config validation, on a GPU that is only pretended."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests import support

LLAMA_8B_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}


@dataclass(frozen=True)
class Result:
    error: str | None
    """Why vLLM would not start; None where it takes the command."""
    config: dict = field(default_factory=dict)
    """What it understood: see `_summary` in parser_process.py."""


def validate(commands, capability="9.0", configs=None):
    """One Result for each command: the words after `vllm serve`, the model first.

    Starting vLLM takes 15 s or more and each command 0.1 s, so pass all commands at once. `capability`
    is one for all, or a list. The model is replaced by a folder that holds only a config.json: the one
    that `configs` has under the model's name, or else one with the figures of Llama-3.1-8B.
    """
    python = support.environment("vllm-parser") / "bin/python"
    capabilities = [capability] * len(commands) if isinstance(capability, str) else capability
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for model in dict.fromkeys(command[0] for command in commands):
            folders[model] = Path(scratch, f"model{len(folders)}")
            folders[model].mkdir()
            (folders[model] / "config.json").write_text(
                json.dumps((configs or {}).get(model, LLAMA_8B_CONFIG))
            )
        cases = [
            {"words": [str(folders[command[0]]), *command[1:]], "capability": each}
            for command, each in zip(commands, capabilities, strict=True)
        ]
        answers = Path(scratch, "answers.json")
        private = {"VLLM_CACHE_ROOT": scratch, "VLLM_CONFIG_ROOT": scratch, "VLLM_HOST_IP": "127.0.0.1"}
        quiet = dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1")
        run = subprocess.run(
            [python, "-P", Path(__file__).with_name("parser_process.py"), answers],
            input=json.dumps(cases),
            env=os.environ | private | quiet,
            capture_output=True,
            text=True,
        )
        assert answers.exists(), run.stderr[-4000:]
        return [Result(**answer) for answer in json.loads(answers.read_text())]
