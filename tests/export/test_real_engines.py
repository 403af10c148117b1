"""The command inside each export, taken out by that format's tool and put to the engine itself."""

import os
import subprocess
import sys
import time

import pytest
import yaml

from tests import support
from tests.export import readers
from tests.export.readers import CONTAINER_FORMATS, KEY, exported, process_in
from tests.llamacpp import real_parser as llama_parser
from tests.sglang import real_parser as sglang_parser
from tests.vllm import real_parser as vllm_parser

pytestmark = pytest.mark.slow

SETTINGS = {"kv_cache": {"precision": "8bit"}, "server": {"api_key_env": "MY_KEY"}, "concurrency": 2}
SPLIT = {"parallel": {"tensor": 2, "pipeline": 2, "nodes": 2}}


def commands_of(folder, backend):
    """What follows `serve`: on one machine in each format, then ranks 0, 1, 0 and 1 of two machines."""
    commands = [process_in(form, exported(folder, backend, form, SETTINGS))[0] for form in CONTAINER_FORMATS]
    for rank, form in enumerate(("docker", "compose")):
        text = exported(folder, backend, form, SETTINGS | SPLIT, node_rank=rank, head="127.0.0.1:5000")
        commands.append(process_in(form, text)[0])
    pods = readers.pod_templates(yaml.safe_load_all(exported(folder, backend, "k8s", SETTINGS | SPLIT)))
    for rank, pod in enumerate(pods):
        variables = {"LWS_LEADER_ADDRESS": "localhost", "LWS_WORKER_INDEX": str(rank), "MY_KEY": KEY}
        commands.append(readers.pod_process(pod, variables)[0])
    return [words[words.index("serve") + 1 :] for words in commands]


def test_vllm_takes_every_exported_command(tmp_path):
    results = vllm_parser.validate(commands_of(tmp_path, "vllm"))
    assert [result.error for result in results] == [None] * 7
    places = [(result.config["nodes"], result.config["node_rank"]) for result in results]
    assert places == [(1, 0)] * 3 + [(2, 0), (2, 1)] * 2
    assert {(result.config["host"], result.config["cache_dtype"]) for result in results[:3]} == {
        ("0.0.0.0", "fp8")
    }


def test_sglang_takes_every_exported_command(tmp_path):
    commands = commands_of(tmp_path, "sglang")
    key_file = commands[0][commands[0].index("--config") + 1]
    renamed = [["key.yaml" if word == key_file else word for word in words] for words in commands]
    results = sglang_parser.validate(renamed, files={"key.yaml": f"api-key: {KEY}\n"})
    assert [result.error for result in results] == [None] * 7
    places = [(r.resolved["nnodes"], r.resolved["node_rank"], r.resolved["dist_init_addr"]) for r in results]
    heads = ["127.0.0.1:5000"] * 2 + ["localhost:20000"] * 2
    assert places == [(1, 0, None)] * 3 + [(2, at % 2, head) for at, head in enumerate(heads)]


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_llama_cpp_takes_every_exported_command(tmp_path, backend):
    changes = SETTINGS | {
        "concurrency": 1,
        "model": {"gguf": "/weights/model.gguf", "shape": support.LLAMA_8B},
    }
    version = llama_parser.installed_release(backend)
    texts = {
        form: exported(tmp_path, backend, form, changes, engine_version=version) for form in CONTAINER_FORMATS
    }
    commands = [process_in(form, text)[0] for form, text in texts.items()]
    llama_parser.validate(backend, [words[words.index("--model") :] for words in commands])


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_containers_command_serves_and_its_health_command_tells(tmp_path, smollm2_gguf, backend):
    """Without the container: mounts are undone, and the engine listens on loopback."""
    port, version = support.free_port(), llama_parser.installed_release(backend)
    server = {"port": port, "api_key_env": "MY_KEY"}
    changes = {"model": str(smollm2_gguf), "context": 256, "server": server}
    text = exported(tmp_path, backend, "docker", changes, gpu="none", engine_version=version)
    created = readers.read_docker(text, {"MY_KEY": KEY})
    (mount,) = created["HostConfig"]["Mounts"]
    here = {mount["Target"]: mount["Source"], "0.0.0.0": "127.0.0.1", "python3": sys.executable}
    here["/app/llama-server"] = support.program("llama-server")
    words = [here.get(word, word) for word in created["Entrypoint"] + created["Cmd"]]
    given = dict(entry.split("=", 1) for entry in created["Env"] if "=" in entry)
    # llama-cpp-python's image sets these two.
    environment = os.environ | {"HOST": "127.0.0.1", "PORT": str(support.free_port())} | given

    def is_healthy():
        proxy = {"http_proxy": f"http://127.0.0.1:{support.free_port()}", "no_proxy": "", "NO_PROXY": ""}
        check = ["sh", "-c", created["Healthcheck"]["Test"][1]]
        return subprocess.run(check, env=os.environ | proxy, capture_output=True).returncode == 0

    assert not is_healthy()
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(words, env=environment, stdout=output, stderr=output) as engine,
    ):
        try:
            while not is_healthy():
                assert engine.poll() is None, log.read_text()[-2000:]
                time.sleep(0.2)
            ask = [support.program("curl"), "-s", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}"]
            ask += [f"http://127.0.0.1:{port}/v1/completions", "--json", '{"prompt": "Hi", "max_tokens": 1}']
            assert subprocess.check_output(ask) == b"401"
            assert subprocess.check_output([*ask, "-H", f"Authorization: Bearer {KEY}"]) == b"200"
        finally:
            engine.kill()
