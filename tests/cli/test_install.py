import os
import subprocess
import sys

import pytest

from tests.support import ROOT, program


@pytest.mark.slow
def test_a_git_url_installs_a_command_that_runs_anywhere(tmp_path):
    """pip builds a wheel from the URL and installs that, so this covers both ways."""
    program("git")
    if os.environ.get("KVSERVE_TEST_DOWNLOAD") != "1" or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout, and KVSERVE_TEST_DOWNLOAD=1 to fetch the dependencies")

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "venv", "fresh")
    run("fresh/bin/pip", "install", "--no-compile", f"git+{ROOT.as_uri()}")
    installed = {line.split("==")[0].lower() for line in run("fresh/bin/pip", "freeze").splitlines()}
    assert "typer" in installed
    assert not installed & {"torch", "vllm", "sglang", "llama_cpp_python", "numpy"}
    assert run("fresh/bin/kvserve", "check", "profiles/llama8b-fp8.yaml", "--gpu", "h100").startswith("YES")
