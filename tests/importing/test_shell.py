"""One command in the forms that people paste it in."""

# ruff: noqa: E501 (a pasted command reads best on one line)

import pytest

from kvserve.core.errors import UsageError
from tests.importing.support import imported, messages, options_of

FLAGS = "--max-model-len 8192 --port 8001"
PLAIN = f"vllm serve org/m {FLAGS}"
SAME = {
    "prompt": f"$ {PLAIN}",
    "root prompt": f"# {PLAIN}",
    "long prompt": f"(venv) ada@box:~/work$ {PLAIN}",
    "bracketed prompt": f"[root@box work]# {PLAIN}",
    "second prompt": "$ vllm serve org/m \\\n> --max-model-len 8192 \\\n> --port 8001",
    "notebook": f"!{PLAIN}",
    "markdown": f"Here's what I ran:\n\n```bash\n{PLAIN}\n```\nIt didn't work.",
    "inline code": f"`{PLAIN}`",
    "heading": f"Command:\n{PLAIN}",
    "prose": f"Here's my command\n{PLAIN}",
    "log after it": f"{PLAIN}\nINFO 12-25 [api_server.py:1] args: {{'model': 'x'}}\n",
    "sudo": f"sudo -E -u vllm {PLAIN}",
    "nohup": f"nohup {PLAIN} > vllm.log 2>&1 &",
    "pipe": f"{PLAIN} 2>&1 | tee -a log",
    "uv": f"uv run --with vllm {PLAIN}",
    "conda": f"conda run -n vllm {PLAIN}",
    "numactl": f"numactl --cpunodebind=0 {PLAIN}",
    "tmux": f"tmux new -d -s llm '{PLAIN}'",
    "bash -lc": f'bash -lc "exec {PLAIN}"',
    "eval": f'CMD="{PLAIN}"\neval "$CMD"',
    "command in a variable": f'CMD="vllm serve org/m"\nCMD+=" {FLAGS}"\n$CMD',
    "module": f"python3 -u -m vllm.entrypoints.openai.api_server --model org/m {FLAGS}",
    "model last": f"vllm serve {FLAGS} org/m",
    "equals": "vllm serve --model=org/m --max-model-len=8192 --port=8001",
    "underscores": "vllm serve org/m --max_model_len 8192 --port 8001",
    "abbreviation": "vllm serve org/m --max-model-l 8K --port 8001",
    "repeated": f"vllm serve org/m --port 1 {FLAGS}",
    "continued": "vllm serve org/m \\\n  --max-model-len 8192 \\  \n  --port 8001 \\\n",
    "glued mark": "vllm serve org/m\\\n--max-model-len 8192\\\n  --port 8001",
    "flattened": "vllm serve org/m \\ --max-model-len 8192 \\ --port 8001",
    "no marks": "vllm serve org/m\n  --max-model-len 8192\n\n  --port 8001",
    "comments": "vllm serve org/m \\ # it's\n # --seed 1 \\\n --max-model-len 8192 \\\n # x\n --port 8001 # y",
    "typography": "vllm\xa0serve \u201corg/m\u201d \u2014max-model-len\u200b 8192 \u2013port \u20188001\u2019",
    "variables": 'M=org/m; L="${LEN:-8192}"\n: "${P:=8001}"\nvllm serve "$M" --max-model-len ${L} --port $P',
    "argument default": f'vllm serve "${{1:-org/m}}" {FLAGS}',
    "optional flag": f"vllm serve org/m {FLAGS} ${{EAGER:+--enforce-eager}} ${{EXTRA:-}}",
    "array": 'A=(\n  --max-model-len 8192 # long\n)\nA+=(--port "8001")\nvllm serve org/m "${A[@]}"',
    "function": f'start() {{\n  local m=org/m\n  vllm serve "$m" {FLAGS}\n}}\nstart',
    "loop": f"while true; do {PLAIN}; sleep 5; done",
    "mentions": f"pip install vllm\npkill -f 'vllm serve'\necho vllm serve x\nvllm serve --help\n{PLAIN}",
    "here document": f"cat <<EOF\nvllm serve other/model\nEOF\n{PLAIN}",
    "config in a here document": "cat > c.yaml <<E\nmax-model-len: 8192\nport: 1\nE\nvllm serve org/m --config c.yaml --port 8001",
    "cmd": '@echo off\nREM it\'s\nvllm.exe serve "org/m" ^\n  --max-model-len 8192 ^\n  --port 8001\npause',
    "powershell": 'PS C:\\> $m = "org/m"\n& vllm serve $m `\n  --max-model-len 8192 `\n  --port 8001',
    "list": '["vllm", "serve", "org/m", "--max-model-len", "8192", "--port", "8001"]',
    "unit": "[Service]\nEnvironment=\nExecStart=/bin/sh -c 'vllm serve org/m \\\n --max-model-len 8192 --port 8001'",
    "dockerfile": f"FROM vllm/vllm-openai\nARG M=org/m\nENTRYPOINT {PLAIN}",
}  # fmt: skip


@pytest.mark.parametrize("form", SAME)
def test_the_form_does_not_change_the_profile(form):
    assert imported(SAME[form]).tree == imported(PLAIN).tree


def test_the_plain_command():
    result = imported(PLAIN)
    assert result.tree == {
        "backend": "vllm",
        "model": {"hf": "org/m"},
        "context": 8192,
        "kv_cache": {"precision": "auto"},
        "server": {"host": "0.0.0.0", "port": 8001},
    }
    assert not messages(result, "warning")


def test_only_exported_variables_reach_the_engine():
    text = f"LOCAL=1\nexport A=1 B\nB='x y'\nC=3; export C\nunset C\nD=4 env E=5 {PLAIN}"
    assert options_of(text).env == {"A": "1", "B": "x y", "D": "4", "E": "5"}


def test_cmd_exports_every_variable():
    options = options_of('set M=org/m\nset "N=a b"\nvllm serve %M%')
    assert (options.model.hf, options.env) == ("org/m", {"M": "org/m", "N": "a b"})


def test_nothing_is_run_and_the_own_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "9999")
    mark = tmp_path / "ran"
    result = imported(
        f"touch {mark}\nvllm serve org/m --port $PORT --seed $(touch {mark}) --dtype `touch {mark}`"
    )
    assert not mark.exists()
    assert "port" not in result.tree["server"]
    assert "backends" not in result.tree
    assert "$PORT, $(touch ...) have no value in the text. Left out: --port, --seed, --dtype." in messages(
        result
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SAME["no marks"], "A shell would end the command before line 2"),
        (f"source venv/bin/activate\n{PLAIN}", "not imported: source venv/bin/activate"),
        ("set L=1\nif exist x (\nset L=2\n)\nvllm serve org/m --seed %L%", "check what comes from L"),
        (f"{PLAIN} $EXTRA", "$EXTRA has no value"),
        (f"{PLAIN} --seed", "--seed is left out: its value is missing"),
        (f"{PLAIN} --enforce-eagre", "has --enforce-eagre (did you mean --enforce-eager?)"),
        (f"{PLAIN} --swap-space 4", "no longer has --swap-space"),
        (f"{PLAIN} --gpu-memory-utilization 95", "is above 1"),
        (f"{PLAIN} --chat-template $HOME/t.jinja", "the ~ in --chat-template"),
        (f"{PLAIN} --config absent.yaml", "absent.yaml is not here"),
        (f"{PLAIN}\necho 'oops", "The rest of the text was not read"),
        ("vllm serve <your model> --port 1", "<your model> has no value"),
        ("vllm serve --port 1", "names no model"),
        ("llama-server -m m.gguf -c 32k", "llama-server reads that as 32"),
        ("llama-server -m m.gguf -c --jinja", "-c is left out: its value is missing"),
        ("$BIN -m m.gguf -ngl 99 -ctk q8_0", "its flags are those of llama-server"),
        ("python -m llama_cpp.server --model m.gguf --type_k 4", "not a bit count"),
    ],
)
def test_what_is_lost_or_wrong_is_reported(text, words):
    result = imported(text)
    assert words in messages(result, "warning")
    assert "# Warning:" in result.text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n", "is empty"),
        (
            "pip install vllm\nwhich llama-server\ncmake --build b --target llama-server -j 8",
            "starts no vLLM",
        ),
        ("docker run vllm/vllm-openai bash", "starts no vLLM"),
        ("\nvllm serve org/m --x '{", "line 2: a quote is opened and never closed"),
        ("A=x\n" + "A=$A$A\n" * 40, "grows too large"),
        ("vllm serve " + "${A:-" * 100 + "}" * 100, "nested more than"),
        ("model: org/m\ncontext: 8k\nkv_cache: {}", "already a profile"),
    ],
)
def test_a_text_with_no_server_is_refused_with_its_cause(text, words):
    with pytest.raises(UsageError, match=words):
        imported(text)


def test_several_servers_are_listed_and_one_is_chosen():
    text = "vllm serve org/a &\nllama-server -m /b.gguf"
    with pytest.raises(UsageError, match=r"1  line 1: vLLM, org/a\n  2  line 2: llama-server, /b\.gguf"):
        imported(text)
    assert imported(text, "2").backend == imported(text, backend="llamacpp").backend == "llamacpp"
    assert imported(text, "org/a").backend == "vllm"


def test_paths_follow_cd_and_home():
    tree = imported('cd /opt/llama && ./bin/llama-server -m "$HOME/my models/m.gguf"').tree
    assert tree["model"] == {"gguf": "~/my models/m.gguf"}
    assert tree["backends"]["llamacpp"]["command"] == ["/opt/llama/bin/llama-server"]
    assert (
        imported(r'.\llama-server.exe -m "D:\my models\new.gguf"').tree["model"]["gguf"]
        == r"D:\my models\new.gguf"
    )


SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        (f"{PLAIN} --api-key {SECRET}", "VLLM_API_KEY"),
        (f"{PLAIN} --api_key={SECRET}", "VLLM_API_KEY"),
        (f"VLLM_API_KEY={SECRET} {PLAIN}", "VLLM_API_KEY"),
        (f'{PLAIN} --api-key "$MY_KEY"', "MY_KEY"),
        (f"export MY_KEY={SECRET}\n{PLAIN} --api-key $MY_KEY", "MY_KEY"),
        (f"export K={SECRET}\n{PLAIN} --api-key $K", "VLLM_API_KEY"),
        (f"sglang serve org/m --api-key {SECRET} --admin-api-key {SECRET}2", "SGLANG_API_KEY"),
        (f"LLAMA_API_KEY={SECRET} llama-server -m m.gguf -hft {SECRET}2", "LLAMA_API_KEY"),
        (f"API_KEY={SECRET} python -m llama_cpp.server --model m.gguf", "API_KEY"),
        (f"model: org/m\nmax-model-len: 1\napi-key: {SECRET}", "VLLM_API_KEY"),
        (f"HF_TOKEN={SECRET} AWS_SECRET_ACCESS_KEY={SECRET}2 {PLAIN} --hf-token {SECRET}3", None),
        (f"https_proxy=http://me:{SECRET}@proxy.example {PLAIN}", None),
        (f"hf auth login --token {SECRET}\n{PLAIN}", None),
        (f"""{PLAIN} --kv-transfer-config '{{"password": "{SECRET}"}}'""", None),
    ],
)
def test_a_secret_reaches_neither_the_profile_nor_a_message(text, variable):
    result = imported(text)
    assert SECRET not in result.text() + messages(result)
    assert options_of(text).server.api_key_env == variable
    assert result.notes[0].severity == "warning" or variable == "MY_KEY"
