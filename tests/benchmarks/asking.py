"""What `check --ask` costs on each engine, and what its remembered answer adds to a later `check`."""

import json

from tests.benchmarks import measuring as m
from tests.benchmarks.measuring import KVSERVE
from tests.cli.test_commands import QWEN
from tests.support import tool
from tests.tiny_models import sparse_32b

# The modules that each engine's own server loads before it reads a model.
_IMPORTS = {
    "vllm": "vllm.entrypoints.common.cli_args, vllm.v1.engine.core, vllm.v1.worker.gpu_worker",
    "sglang": "sglang.srt.entrypoints.http_server",
}


def _asked(check, rounds):
    ask, without = m.side_by_side([[*check, "--ask"], [*check, "--no-ask"]], rounds)
    assert m.kvserve_json(*check[1:])["memory"]["basis"] == "engine"
    return ask.cpu - without.cpu


def _remembered(name, check):
    without, remembered = m.side_by_side([[*check, "--no-ask"], check], 61)
    result = f"{remembered.cpu:.3f} CPU s, against {without.cpu:.3f} with --no-ask"
    return (
        f"`check` with {name}'s remembered answer",
        "within 5%",
        result,
        remembered.cpu <= without.cpu * 1.05,
    )


def asking(folder):
    check = [KVSERVE, "check", m.write_profile(folder, sparse_32b(folder))[0], "--gpu", "h100"]
    cost = _asked(check, 7)
    yield "`--ask` of llama.cpp, for a 32B GGUF", "1 CPU s", f"{cost:.2f} CPU s", cost <= 1
    yield _remembered("llama.cpp", check)
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(QWEN | {"architectures": ["Qwen3ForCausalLM"]}))
    for engine, name, installed in (("vllm", "vLLM", "vllm-parser"), ("sglang", "SGLang", "sglang-cpu")):
        python = str(tool(installed, "python"))
        own = {engine: {"command": [python], "args": ["--skip-tokenizer-init"]}}
        profile, _ = m.write_profile(folder, model, backend=engine, backends=own)
        check = [KVSERVE, "check", profile, "--gpu", "h100"]
        cost = _asked(check, 1)
        (imported,) = m.side_by_side([[python, "-c", f"import {_IMPORTS[engine]}"]], 1)
        result = f"{cost:.1f} CPU s: {cost / imported.cpu:.2f}x its {imported.cpu:.1f}"
        yield f"`--ask` of {name}", "1.5x the engine's import", result, cost <= 1.5 * imported.cpu
        yield _remembered(name, check)
