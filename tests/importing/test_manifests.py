"""Containers, manifests and config files."""

# ruff: noqa: E501 (a pasted command reads best on one line)

import pytest

from kvserve.core.errors import KvserveError
from tests.importing.support import imported, messages, options_of

IMAGE = "vllm/vllm-openai:v0.26.0"
COMPOSE = f"""
x-base: &base
  image: {IMAGE}
services:
  web:
    image: nginx
  chat:
    <<: *base
    env_file: engine.env
    environment: {{B: "$${{literal}}", HF_TOKEN: null}}
    command: >
      /models/m --max-model-len ${{LEN:-1}}
      --chat-template /models/t.jinja --override-generation-config '{{"top_k": 1}}'
    volumes: [{{type: bind, source: ./weights, target: /models}}]
    ports: [{{host_ip: 127.0.0.1, published: "9000", target: 8000}}]
    deploy: {{resources: {{reservations: {{devices: [{{device_ids: ["3"]}}]}}}}}}
  code:
    extends: chat
    command: org/code
"""
KUBERNETES = f"""
kind: ConfigMap
metadata: {{name: settings}}
data:
  MODEL: org/m
  engine.yaml: |
    max-model-len: 4096
    enable-prefix-caching: false
    compilation-config: {{level: 3}}
---
kind: StatefulSet
metadata: {{name: chat}}
spec:
  replicas: 3
  template:
    spec:
      containers:
      - {{name: proxy, image: envoy}}
      - name: engine
        image: {IMAGE}
        command: [/bin/sh, -c]
        args: ["vllm serve $(MODEL) --config /etc/e/engine.yaml --api-key $KEY --port ${{PORT}}"]
        env:
        - {{name: MODEL, valueFrom: {{configMapKeyRef: {{name: settings, key: MODEL}}}}}}
        - {{name: KEY, valueFrom: {{secretKeyRef: {{name: s, key: key}}}}}}
        - {{name: PORT, value: "81"}}
        volumeMounts: [{{name: v, mountPath: /etc/e}}]
      volumes: [{{name: v, configMap: {{name: settings}}}}]
"""


@pytest.mark.parametrize(
    ("options", "host", "port"),
    [
        ("-p 9000:8000", "0.0.0.0", 9000),
        ("-p127.0.0.1:9000:8000/tcp -p 1:2", "127.0.0.1", 9000),
        ("--publish=[::1]:8000:8000", "::1", 8000),
        ("--net host", "0.0.0.0", 8000),
        ("-p 9000:9000", "127.0.0.1", 8000),
        ("-dit --rm $OPTIONS", "127.0.0.1", 8000),
    ],
)
def test_clients_keep_their_address_and_nothing_more_is_exposed(options, host, port):
    server = options_of(f"docker run {options} {IMAGE} org/m").server
    assert (server.host, server.port) == (host, port)


def test_docker_mounts_gpus_and_entry_point():
    text = f"""OUTER=1 podman run --gpus '"device=4,6"' -e CUDA_VISIBLE_DEVICES=1 -e OUTER -v $(pwd)/w:/w:ro \\
        --entrypoint bash {IMAGE} -c 'vllm serve /w/m'"""
    result = imported(text)
    assert result.tree["model"] == {"hf": "./w/m", "served_name": "/w/m"}
    assert result.tree["gpus"] == [6]
    assert result.tree["backends"] == {"vllm": {"env": {"OUTER": "1"}}}
    assert str(result.release) == "0.26.0"


@pytest.mark.parametrize(
    ("image", "release"),
    [
        ("example/llama.cpp:server-cuda-b7700", "b7700"),
        ("example/llama.cpp:full --server", None),
        ("example/own:1.2.3 llama-server", None),
    ],
)
def test_only_an_engines_own_tag_is_a_release(image, release):
    result = imported(f"docker run {image} -m /m.gguf")
    assert (result.backend, result.release and str(result.release)) == ("llamacpp", release)


def test_compose(tmp_path):
    (tmp_path / ".env").write_text("LEN=4096\n")
    (tmp_path / "engine.env").write_text("# comment\nA='x y'\n")
    with pytest.raises(
        KvserveError, match="1  service chat: vLLM, /models/m\n  2  service code: vLLM, org/code"
    ):
        imported(COMPOSE, folder=tmp_path)
    options = options_of(COMPOSE, "chat", folder=tmp_path)
    assert (options.name, options.context, options.gpus) == ("chat", 4096, (3,))
    assert (options.server.host, options.server.port) == ("127.0.0.1", 9000)
    assert options.model.hf == str(tmp_path / "weights/m")
    assert options.env == {"A": "x y", "B": "${literal}"}
    template = str(tmp_path / "weights/t.jinja")
    assert options.args == ("--chat-template", template, "--override-generation-config", '{"top_k": 1}')
    assert options_of(COMPOSE, "code", folder=tmp_path).server.port == 9000
    assert "engine.env is not here" in messages(imported(COMPOSE, "chat"), "warning")


def test_kubernetes():
    options = options_of(KUBERNETES)
    assert (options.name, options.model.hf, options.context) == ("chat", "org/m", 4096)
    assert (options.server.port, options.server.api_key_env) == (81, "KEY")
    assert not options.kv_cache.prefix_caching
    assert options.args == ("--compilation-config", '{"level": 3}')
    assert "--replicas 3" in messages(imported(KUBERNETES))


@pytest.mark.parametrize(
    "text",
    [
        f"  llm:\n    image: {IMAGE}\n    command: org/m --max-model-len 99",
        f"image: {IMAGE}\ncommand: [org/m, --max-model-len, 99]",
        f"- name: llm\n  image: {IMAGE}\n  args: [org/m, --max-model-len=99]",
        f'{{"kind": "Pod", "spec": {{"containers": [{{"image": "{IMAGE}", "args": ["org/m", "--max-model-len", "99"]}}]}}}}',
        "services:\n  llm:\n    build: .\n    command: --model org/m --max-model-len 99 --enforce-eager",
        "chat:\n  cmd: vllm serve org/m --max-model-len 99",
        "model: org/m\nmax_model_len: 99",
        "model-path: org/m\ncontext-length: 99",
    ],
)  # fmt: skip
def test_fragments_and_config_files(text):
    options = options_of(text)
    assert (options.model.hf, options.context) == ("org/m", 99)


def test_a_config_that_fits_two_engines_takes_a_choice():
    with pytest.raises(KvserveError, match="--backend vllm or --backend sglang"):
        imported("model: org/m\ntrust-remote-code: true\ntensor-parallel-size: 2\n")
    assert imported("model: org/m\ntensor-parallel-size: 2", backend="sglang").tree["parallel"] == {
        "tensor": 2
    }


def test_a_command_beats_its_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("model: org/old\nport: 1\nmax-num-seqs: 7\nlora-modules: [a=b, c=d]\n")
    options = options_of("vllm serve org/m --config c.yaml --port 2", folder=tmp_path)
    assert (options.model.hf, options.server.port, options.max_requests) == ("org/m", 2, 7)
    assert (list(options.model.adapters), options.args) == (["a", "c"], ())


def test_presets_of_llama_server(tmp_path):
    (tmp_path / "p.ini").write_text(
        "[*]\nc = 8192 ; all\n\n[org/a:Q8_0]\n[b]\nmodel = /b.gguf\njinja = true\n"
    )
    text = "llama-server --models-preset p.ini -np 2"
    assert options_of(text, "1", folder=tmp_path).model.gguf == "org/a:Q8_0"
    options = options_of(text, "b", folder=tmp_path)
    assert (options.model.gguf, options.model.served_name) == ("/b.gguf", "b")
    assert (options.context, options.concurrency, options.args) == (4096, 2, ("--jinja",))


def test_config_of_llama_cpp_python():
    text = '{"port": 81, "models": [{"model": "/a.gguf", "n_ctx": 512}, {"model": "/b.gguf", "model_alias": "b"}]}'
    options = options_of(text, "/a.gguf")
    assert (options.backend, options.context, options.server.port) == ("llamacpp-python", 512, 81)


def test_llama_swap():
    text = """
macros: {ctx: 1, run: "llama-server --port ${PORT} -c ${ctx}"}
models:
  a: {cmd: "${run} -m /m/${MODEL_ID}.gguf --api-key ${env.KEY}", macros: {ctx: 512}, ttl: 60}
"""
    options = options_of(text)
    assert (options.model.gguf, options.context, options.server.api_key_env) == ("/m/a.gguf", 512, "KEY")
    assert not messages(imported(text), "warning")
    assert "left out" not in messages(imported(text))
    assert "left out: speech." in messages(imported(text + "  speech: {cmd: whisper-server -m w.bin}"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kind: A\n---\nkind: B\nspec:\n\tx: vllm serve org/m", "input:5: indented with a tab"),
        ("macros: {a: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "macro a contains itself"),
        ("services: {a: {extends: a}}", "extends itself"),
        ("[m]\nctx-size", "input:2: expected"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(text, words):
    with pytest.raises(KvserveError, match=words):
        imported(text)


def test_paths_inside_a_value_are_those_of_the_host():
    text = f"""docker run -v /host:/in -e PYTHONPATH=/in/fix:/opt {IMAGE} org/m --lora-modules a=/in/a b=/in/b \\
        --speculative-config '{{"method": "eagle3", "model": "/in/draft"}}' --chat-template '{{{{ x }}}} /think'"""
    result = imported(text)
    assert result.tree["speculation"]["model"] == "/host/draft"
    assert result.tree["model"]["adapters"] == {"a": "/host/a", "b": "/host/b"}
    assert options_of(text).env == {"PYTHONPATH": "/host/fix:/opt"}
    assert not messages(result, "warning")


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ("", "--chat-template /app/t.jinja", "/app/t.jinja, in --chat-template, is inside the container"),
        ("", """--speculative-config '{"model": "/data/draft"}'""", "/data/draft, in --speculative-config"),
        ("-v ./fix.py:/usr/lib/dist-packages/vllm/a.py", "", "not imported: vllm/a.py"),
    ],
)
def test_what_only_the_container_has_is_a_warning(options, flags, words):
    assert words in messages(imported(f"docker run {options} {IMAGE} org/m {flags}"), "warning")


def test_a_router_that_is_named_after_its_engine_is_no_server():
    text = f"services:\n  a: {{image: org/vllm-router, command: --port 1}}\n  b: {{image: {IMAGE}, command: org/m}}"
    assert options_of(text).model.hf == "org/m"
