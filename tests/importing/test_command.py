"""`kvserve import`, as a user runs it."""

import json
import shlex

import pytest

from tests.support import LLAMA_8B, kvserve

COMMAND = "vllm serve org/m --max-model-len 32k --kv-cache-dtype fp8 --enforce-eager"
SHAPE = f"model.shape={json.dumps(LLAMA_8B)}"


@pytest.mark.slow
def test_one_pipe_moves_a_command_to_another_engine():
    profile = kvserve("import", "--", *COMMAND.split())
    assert profile.returncode == 0
    assert "vLLM listens on every interface" in profile.stdout
    moving = ("--backend", "llamacpp", "--set", "model.gguf=/m.gguf", "--set", SHAPE, "--gpu", "h100")
    rendered = kvserve("render", "-", *moving, input=profile.stdout)
    assert rendered.returncode == 0, rendered.stderr
    words = shlex.split(rendered.stdout)
    assert words[words.index("--ctx-size") + 1] == "32000"
    assert "--enforce-eager" in rendered.stderr
    assert "--enforce-eager" not in words


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_the_words(tmp_path, encoding):
    path = tmp_path / "my start.bat"
    path.write_text(COMMAND.replace(" --", " ^\r\n --"), encoding=encoding, newline="")
    assert kvserve("import", path).stdout == kvserve("import", COMMAND).stdout != ""


def test_json_and_strict():
    result = kvserve("import", "--json", "--strict", input=f"{COMMAND} --port $PORT")
    document = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (1, "")
    assert document["profile"]["context"] == 32000
    assert document["notes"][0]["severity"] == "warning"


@pytest.mark.slow
def test_several_servers_need_a_choice():
    text = "vllm serve org/a &\nvllm serve org/b"
    listed = kvserve("import", "-", input=text)
    assert (listed.returncode, listed.stdout) == (2, "")
    assert "2  line 2: vLLM, org/b" in listed.stderr
    assert "hf: org/b" in kvserve("import", "--server", "2", input=text).stdout
