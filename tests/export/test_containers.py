"""What the Docker, Compose and Kubernetes exports share, each read back by its own tool."""

import json
import os
import ssl
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from kvserve.core.engines import BACKENDS
from kvserve.core.errors import UsageError
from kvserve.export.container import label
from kvserve.hardware import detect
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Holder, Machine
from tests import support
from tests.export import readers
from tests.export.readers import AWKWARD, CONTAINER_FORMATS, KEY, exported, process_in, render, write_profile

WITH_KEY = {"server": {"api_key_env": "MY_KEY"}}
# All but a manifest are read back by Docker's own tools.
each_format = pytest.mark.parametrize(
    "form",
    [pytest.param(form, marks=() if form == "k8s" else pytest.mark.slow) for form in CONTAINER_FORMATS],
)


def service(folder, backend="vllm", changes=None, **options):
    (found,) = yaml.safe_load(exported(folder, backend, "compose", changes, **options))["services"].values()
    return found


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.fixture
def no_gpu_here(monkeypatch):
    monkeypatch.setattr(detect, "local_machine", lambda: Machine(is_local=True, in_container=True))


@each_format
def test_awkward_text_stays_text(tmp_path, form):
    values = {f"V{at}": text for at, text in enumerate(AWKWARD)}
    passed = [word for text in AWKWARD for word in ("--chat-template", text)]
    text = exported(tmp_path, "vllm", form, {"backends": {"vllm": {"args": passed, "env": values}}})
    words, environment = process_in(form, text)
    assert words[-len(passed) :] == passed
    assert values.items() <= environment.items()


@each_format
@pytest.mark.parametrize(("backend", "variable"), [("vllm", "VLLM_API_KEY"), ("llamacpp", "LLAMA_API_KEY")])
def test_secrets_go_by_reference(tmp_path, monkeypatch, form, backend, variable):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("HF_TOKEN", "hf_here")
    text = exported(tmp_path, backend, form, WITH_KEY)
    assert KEY not in text
    assert "hf_here" not in text
    words, environment = process_in(form, text, {"HF_TOKEN": "hf_there"})
    assert (environment[variable], environment["HF_TOKEN"]) == (KEY, "hf_there")
    assert KEY not in " ".join(words)


@each_format
def test_sglang_key_file_is_written_inside_the_container(tmp_path, form):
    words, environment = process_in(form, exported(tmp_path, "sglang", form, WITH_KEY))
    engine = tmp_path / "sglang"
    engine.write_text('#!/bin/sh\nwhile [ "$1" != --config ]; do shift; done\nls -l "$2"; cat "$2"\n')
    engine.chmod(0o755)
    moved = [word.replace("/dev/shm", str(tmp_path)) for word in words]
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    listing, _, content = subprocess.check_output(moved, env=environment, text=True).partition("\n")
    assert listing.startswith("-rw-------")
    assert yaml.safe_load(content) == {"api-key": KEY}


@pytest.mark.parametrize("form", [*CONTAINER_FORMATS, "shell", "json"])
def test_secrets_spelt_out_in_the_profile_never_reach_the_export(tmp_path, form):
    in_env = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"env": {"HF_TOKEN": KEY}}}})
    result = render(in_env, form, gpu="h100")
    assert (result.code, "HF_TOKEN" in result.text) == (0, True)
    assert KEY not in result.text + result.findings
    in_args = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"args": [f"--hf-token={KEY}"]}}})
    result = render(in_args, form, gpu="h100")
    assert (result.code, result.text) == (1, "")
    assert "export-secret-exposed" in result.findings
    assert KEY not in result.findings


@each_format
def test_nothing_of_this_machine_leaks(tmp_path, monkeypatch, form):
    """Not its GPU's UUID, the memory that others hold, its engine or its variables."""
    (card,) = named_machine("h100").gpus
    busy = replace(card, free_bytes=2**30, holders=(Holder(7, "trainer", 2**36),))
    gpus = (replace(busy, handle="GPU-aaaa"), replace(busy, handle="GPU-bbbb"))
    monkeypatch.setattr(detect, "local_machine", lambda: Machine(gpus, is_local=True, in_container=True))
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "7")
    profile = write_profile(
        tmp_path, "llamacpp", {"backends": {"llamacpp": {"command": ["/opt/mine/server"]}}}
    )
    here = render(profile, form)
    assert (here.code, here.text) == (0, render(profile, form, gpu="2xh100").text)
    assert not [
        word for word in ("GPU-", "VISIBLE_DEVICES", "LLAMA_ARG_CTX", "/opt/mine") if word in here.text
    ]
    assert "loopback-in-container" not in here.findings


@pytest.mark.usefixtures("no_gpu_here")
@pytest.mark.parametrize("backend", ["vllm", "sglang", "llamacpp"])
def test_machine_without_a_gpu_exports_for_one_and_says_so(tmp_path, backend):
    changes = {"kv_cache": {"precision": "8bit"}, "gpus": [1]}
    result = render(write_profile(tmp_path, backend, changes), "docker")
    assert "--gpus '\"device=1\"'" in result.text
    assert "export-gpu-assumed" in result.findings
    on_cpu = render(write_profile(tmp_path, backend, {"gpus": "none"}), "docker")
    assert on_cpu.code == 0
    assert "--gpus" not in on_cpu.text
    assert "export-gpu-assumed" not in on_cpu.findings


@pytest.mark.parametrize(
    ("backend", "gpu", "version", "image"),
    [
        ("vllm", "h100", "0.26", "vllm/vllm-openai:v0.26.0"),
        ("vllm", "none", "0.32.0+cpu", "vllm/vllm-openai-cpu:v0.32.0"),
        ("sglang", "mi355x", "0.5.20", "lmsysorg/sglang:v0.5.20-rocm10-mi35x"),
        ("llamacpp", "arc-pro-b70", "b9222", "ghcr.io/ggml-org/llama.cpp:server-intel-b9222"),
        ("vllm", "amd:192GiB", "0.20.2", "vllm/vllm-openai-rocm:v0.20.2"),
        ("sglang", "h100", "0.5.10.post1", "lmsysorg/sglang:v0.5.10.post1"),
        ("llamacpp", "h100", "1.0.0", "ghcr.io/ggml-org/llama.cpp:server-cuda-v1.0.0-b12359-b1b770d"),
        ("llamacpp", "none", "b9222", "ghcr.io/ggml-org/llama.cpp:server-b9222"),
        ("llamacpp-python", "none", "0.3.38", "ghcr.io/abetlen/llama-cpp-python:v0.3.38"),
    ],
)
def test_image_is_pinned_to_the_planned_release(tmp_path, backend, gpu, version, image):
    assert service(tmp_path, backend, gpu=gpu, engine_version=version)["image"] == image


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("sglang", {"gpu": "amd:192GiB"}),
        ("llamacpp-python", {"gpu": "h100"}),
        ("vllm", {"gpu": "none", "engine_version": "0.13.0"}),
    ],
)
def test_without_an_official_image_one_must_be_named(tmp_path, backend, options):
    profile = write_profile(tmp_path, backend)
    refused = render(profile, "docker", **options)
    assert (refused.code, refused.text, "export-no-image" in refused.findings) == (1, "", True)
    assert "team/engine:7" in render(profile, "docker", image="team/engine:7", **options).text


def test_release_and_engine_are_read_from_an_official_tag(tmp_path):
    image = "mirror.example:5000/ggml-org/llama.cpp:server-cuda-b6191"
    result = render(write_profile(tmp_path, "auto"), "docker", gpu="h100", image=image)
    assert "llama-server b6191" in result.findings
    assert "export-image-release" not in result.findings
    assert "--fit" not in result.text
    untold = render(write_profile(tmp_path, "vllm"), "docker", gpu="h100", image="vllm/vllm-openai:latest")
    assert "export-image-release" in untold.findings
    with pytest.raises(UsageError, match="--backend llamacpp"):
        render(write_profile(tmp_path, "vllm"), "docker", gpu="h100", image=image)


def test_own_image_keeps_the_profiles_command(tmp_path):
    changes = {"backends": {"vllm": {"command": ["/opt/env/bin/vllm"]}}}
    assert service(tmp_path, changes=changes)["entrypoint"] == ["vllm", "serve"]
    own = service(tmp_path, changes=changes, image="team/engine:7")
    assert own["entrypoint"] == ["/opt/env/bin/vllm", "serve"]


def test_llama_cpp_pythons_image_needs_a_local_file_and_loses_its_port_variable(tmp_path):
    words = service(tmp_path, "llamacpp-python")["entrypoint"]
    assert words == ["env", "-u", "HOST", "-u", "PORT", "python3", "-m", "llama_cpp.server"]
    profile = write_profile(tmp_path, "llamacpp-python")
    result = render(profile, "docker", gpu="none", assignments=["model.gguf=org/model-GGUF:Q4_K_M"])
    assert (result.code, "export-image-cannot-download" in result.findings) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "address"),
    [
        ({"server": {"port": 9000}}, "127.0.0.1"),
        ({"server": {"port": 9000, "host": "localhost"}}, "127.0.0.1"),
        ({"server": {"port": 9000, "host": "::1"}}, "::1"),
        ({"backends": {"vllm": {"args": ["--host", "192.0.2.7", "--port=9000"]}}}, "192.0.2.7"),
    ],
)
def test_engine_binds_every_address_and_docker_publishes_the_profiles(tmp_path, changes, address):
    created = readers.read_docker(exported(tmp_path, "vllm", "docker", changes), {})
    assert created["HostConfig"]["PortBindings"] == {"9000/tcp": [{"HostIp": address, "HostPort": "9000"}]}
    assert (created["Cmd"].count("--host"), after(created["Cmd"], "--host")) == (1, "0.0.0.0")
    (port,) = readers.read_compose(exported(tmp_path, "vllm", "compose", changes), {})["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == (address, "9000", 9000)


def test_host_name_cannot_be_published(tmp_path):
    result = render(
        write_profile(tmp_path, "vllm", {"server": {"host": "box.example"}}), "docker", gpu="h100"
    )
    assert (result.code, "export-host-name" in result.findings) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "count", "ids"),
    [
        ({}, 1, None),
        ({"parallel": {"tensor": 2}}, 2, None),
        ({"parallel": {"tensor": 2}, "gpus": [3, 1]}, 0, ["3", "1"]),
        ({"parallel": {"tensor": 2}, "backends": {"vllm": {"args": ["-dp", "2"]}}}, 4, None),
    ],
)
def test_container_gets_the_gpus_of_the_split(tmp_path, changes, count, ids):
    created = readers.read_docker(exported(tmp_path, "vllm", "docker", changes, gpu="4xh100"), {})
    (asked,) = created["HostConfig"]["DeviceRequests"]
    assert (asked["Count"], asked["DeviceIDs"]) == (count, ids)
    assert not [entry for entry in created["Env"] if "VISIBLE_DEVICES" in entry]
    assert created["HostConfig"]["ShmSize"] == 16 * 2**30
    assert created["HostConfig"]["Binds"] == ["kvserve-huggingface:/root/.cache/huggingface"]
    composed = readers.read_compose(exported(tmp_path, "vllm", "compose", changes, gpu="4xh100"), {})
    (device,) = composed["deploy"]["resources"]["reservations"]["devices"]
    assert (device.get("count", 0), device.get("device_ids")) == (count, ids)


@pytest.mark.slow
def test_an_intel_card_needs_only_its_render_node(tmp_path):
    docker = exported(tmp_path, "llamacpp", "docker", gpu="arc-pro-b70")
    assert ("--device /dev/dri" in docker, "kfd" in docker, "--gpus" in docker) == (True, False, False)
    assert "gpu.intel.com/xe: 1" in exported(tmp_path, "llamacpp", "k8s", gpu="arc-pro-b70")


def test_amd_cards_come_as_device_files(tmp_path):
    options = {"gpu": "2xamd:192GiB", "changes": {"gpus": [1]}}
    created = readers.read_docker(exported(tmp_path, "vllm", "docker", **options), {})
    assert [device["PathOnHost"] for device in created["HostConfig"]["Devices"]] == ["/dev/kfd", "/dev/dri"]
    assert "HIP_VISIBLE_DEVICES=1" in created["Env"]
    assert len(readers.read_compose(exported(tmp_path, "vllm", "compose", **options), {})["devices"]) == 2
    assert "amd.com/gpu: 1" in exported(tmp_path, "vllm", "k8s", **options)


@pytest.mark.slow
def test_local_files_are_mounted_read_only(tmp_path):
    folder = tmp_path / 'my "models", $HOME: 100%'
    folder.mkdir()
    template = folder / "chat.jinja"
    template.touch()
    changes = {
        "model": {"hf": str(folder), "shape": support.LLAMA_8B},
        "backends": {"vllm": {"args": ["--chat-template", str(template)]}},
    }
    wanted = [(str(folder), f"/models/{folder.name}", True), (str(template), str(template), True)]
    created = readers.read_docker(exported(tmp_path, "vllm", "docker", changes), {})
    assert [(m["Source"], m["Target"], m["ReadOnly"]) for m in created["HostConfig"]["Mounts"]] == wanted
    assert created["Cmd"][1] == wanted[0][1]
    assert after(created["Cmd"], "--served-model-name") == folder.name
    volumes = readers.read_compose(exported(tmp_path, "vllm", "compose", changes), {})["volumes"]
    assert [(v["source"], v["target"], v["read_only"]) for v in volumes if v["type"] == "bind"] == wanted


def test_links_of_the_hubs_cache_are_mounted_one_by_one(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blob")
    changes = {"model": {"hf": str(tmp_path / "snapshot"), "shape": support.LLAMA_8B}}
    (_, mount) = service(tmp_path, changes=changes)["volumes"]
    assert mount["source"] == str(tmp_path / "snapshot/model.safetensors")
    assert mount["target"] == "/models/snapshot/model.safetensors"


def test_scale_file_is_mounted(tmp_path):
    (tmp_path / "kv.json").write_text(json.dumps({}))
    found = service(tmp_path, "sglang", {"kv_cache": {"precision": "fp8", "scales": "kv.json"}}, force=True)
    assert after(found["command"], "--quantization-param-path") == found["volumes"][1]["target"]
    assert found["volumes"][1]["source"] == str(tmp_path / "kv.json")


def test_folder_in_args_is_reported_and_not_mounted(tmp_path):
    profile = write_profile(
        tmp_path, "vllm", {"backends": {"vllm": {"args": ["--download-dir", str(tmp_path)]}}}
    )
    result = render(profile, "docker", gpu="h100")
    assert "export-path-not-mounted" in result.findings
    assert "--mount" not in result.text


def test_checkpoint_that_needs_converting_names_the_file_to_bring(cache_folder):
    result = render("quickstart", "compose", backend="llamacpp")
    (found,) = yaml.safe_load(result.text)["services"].values()
    assert "export-needs-converted" in result.findings
    assert found["volumes"][1]["source"].startswith(str(cache_folder))
    assert after(found["command"], "--model") == found["volumes"][1]["target"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_probe_is_safe_for_the_engine(tmp_path, backend):
    check = service(tmp_path, backend)["healthcheck"]
    assert ("/openapi.json" if backend == "llamacpp-python" else "/health") in check["test"][-1]
    assert check["timeout"] == ("25s" if backend == "sglang" else "5s")
    # 20 minutes, and for weights on the hub the time to download them.
    assert (check["start_period"] == "1200s") == (backend == "llamacpp-python")


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("Qwen2.5_32B", "qwen2-5-32b"),
        ("8b", "kvserve-8b"),
        ("a", "kvserve-a"),
        ("_", "kvserve"),
        ("ab-", "ab"),
    ],
)
def test_names_become_dns_labels(name, wanted):
    assert label(name) == wanted


@pytest.mark.parametrize("stem", ["x" * 90, "模型"])
def test_shortened_names_stay_apart(stem):
    labels = {label(stem + end) for end in ("一", "二")}
    assert len(labels) == 2
    assert all(len(each) <= 40 and each.isascii() for each in labels)


def test_path_in_a_variable_is_reported(tmp_path):
    profile = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"env": {"HF_HOME": str(tmp_path)}}}})
    assert "export-path-not-mounted" in render(profile, "compose", gpu="h100").findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "args", "path"),
    [
        ("vllm", ["--ssl-certfile"], "/health"),
        ("llamacpp", ["--api-prefix", "/llm", "--ssl-cert-file"], "/llm/health"),
    ],
)
def test_probe_follows_tls_and_a_prefix(tmp_path, backend, args, path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status if self.path == path else 404)
            self.end_headers()

    pem = str(tmp_path / "tls.pem")
    make = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout", pem, "-out", pem]
    subprocess.run([support.program("openssl"), *make], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        changes = {"server": {"port": server.server_port}, "backends": {backend: {"args": [*args, pem]}}}
        check = service(tmp_path, backend, changes)["healthcheck"]["test"][1:]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        passes = []
        for server.status in (200, 503):
            passes.append(subprocess.run(check, capture_output=True).returncode == 0)
        server.shutdown()
    assert passes == [True, False]
    assert "scheme: HTTPS" in exported(tmp_path, backend, "k8s", changes)


@pytest.mark.usefixtures("no_gpu_here")
@pytest.mark.parametrize(
    ("backend", "section", "count"),
    [
        ("vllm", {"args": ["--data-parallel-size", "4"], "parallel": {"tensor": 2}}, 8),
        ("sglang", {"args": ["--dp-size", "2"]}, 2),
        ("sglang", {"args": ["--attn-dp-size", "8"], "parallel": {"tensor": 8}}, 8),
        ("llamacpp", {}, 1),
    ],
)
def test_assumed_machine_has_as_many_gpus_as_the_profile_needs(tmp_path, backend, section, count):
    text = exported(tmp_path, backend, "k8s", {"backends": {backend: section}}, gpu=None)
    assert f"nvidia.com/gpu: {count}\n" in text
    assert "VISIBLE_DEVICES" not in text
