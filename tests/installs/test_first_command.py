"""The README's first command, from a fresh clone with empty caches, no engine and no compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import ROOT, free_port, program


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_first_command_gives_a_sound_answer(tmp_path):
    if os.environ.get("KVSERVE_TEST_DOWNLOAD") != "1" or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout, and KVSERVE_TEST_DOWNLOAD=1 to fetch an engine and a model")
    clone, tools, port = tmp_path / "clone", tmp_path / "tools", free_port()
    subprocess.run([program("git"), "clone", "--quiet", ROOT, clone], check=True)
    tools.mkdir()
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    command = re.search(r"```sh\n(.*)\n", (clone / "README.md").read_text("utf-8"))[1]
    env = os.environ | {"PATH": str(tools), "HF_HUB_OFFLINE": "0", "PIP_NO_CACHE_DIR": "1"}
    env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "KVSERVE_CACHE_DIR": str(tmp_path / "cache")}

    def run(line):
        return subprocess.run(["/bin/sh", "-c", line], cwd=clone, env=env, capture_output=True, text=True)

    try:
        started = run(f"{command} --detach --set server.port={port}")
        assert started.returncode == 0, started.stderr
        assert "It runs on the CPU" in started.stderr
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"model": "smollm2", "messages": [question], "temperature": 0, "max_tokens": 16}
        answer = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120).json()
        assert "Paris" in answer["choices"][0]["message"]["content"]
    finally:
        run(".venv/bin/kvserve down quickstart")
        shutil.rmtree(tmp_path / "engines", ignore_errors=True)
