"""The walk-through's own commands, apart from those that install something or start the agent."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import corpus
from tests.support import ROOT, SMOLLM2, free_port, kvserve, program

PAGE = (ROOT / "docs/walkthrough.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)^```bash\n(.*?)^```", PAGE)
STATUS = "kvserve status coder"


def steps(variant):
    other = "# On a CPU" if variant == "GPU" else "# On a GPU"
    return [block for block in BLOCKS if not block.startswith(other) and not re.search("install|mini", block)]


def run(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path}
    result = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.usefixtures("smollm2")
def test_the_cpu_variant_gives_a_tool_call_and_reuses_its_prefix(tmp_path):
    program("llama-server"), program("curl")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    port, blocks = free_port(), steps("CPU")
    (request,) = [block for block in blocks if block.startswith("curl ")]
    # The repeated request stands in for the agent's second turn.
    script = "".join(blocks).replace(request, f"{{\n{request}}} > answer.json\n" * 2)
    script = script.replace(":8000", f":{port}").replace(SMOLLM2, f"{SMOLLM2} --set server.port={port}")
    # The figures are those of the last health check.
    script = script.replace(
        STATUS, f"timeout 60 sh -c 'until {STATUS} | grep -E \"^  requests +2\"; do sleep 1; done'\n{STATUS}"
    )
    try:
        output = run(script, tmp_path)
    finally:
        kvserve("down", "coder")

    (call,) = json.loads((tmp_path / "answer.json").read_text())["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "bash"
    assert json.loads(call["function"]["arguments"]) == {"command": "ls"}
    assert re.search(r"prefix hit rate +[45]\d%", output), output
    assert "Stopped coder." in output


@pytest.mark.slow
def test_the_gpu_variant_fits_a_card_of_24_gb(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(corpus.model_figures()["gpt-oss-20b"]["config"]))
    (init,) = [block for block in steps("GPU") if "kvserve init" in block]
    output = run(init.replace("openai/gpt-oss-20b", "./model --gpu rtx4090"), tmp_path)
    assert output.startswith("YES: coder works with vLLM")
    assert "--tool-call-parser openai" in run("kvserve render coder.yaml --gpu rtx4090", tmp_path)
