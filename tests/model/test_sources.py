"""Models in folders, in GGUF files and on a stand-in hub."""

import json
import random
import socket
import struct
import time

import gguf
import numpy as np
import pytest

from kvserve import load_profile
from kvserve.backends import get_backend
from kvserve.core.errors import ModelError
from kvserve.model import hub, source
from kvserve.model.gguf import describe_gguf
from kvserve.model.gguf_header import read_header
from kvserve.model.source import read_model
from kvserve.planning.facts import Gatherer
from kvserve.profile.schema import ModelOptions, Shape
from tests.hub import serving
from tests.support import LLAMA_8B, few_then_all, free_port, kvserve

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
TENSOR_BYTES = 512 * 1024 * 4


def write_gguf(path, **splitting):
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_block_count(2)
    writer.add_embedding_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_token_list([f"token{number}" for number in range(100_000)])
    for name in ("token_embd", "blk.0.attn_q", "blk.1.attn_q"):
        writer.add_tensor(f"{name}.weight", np.zeros((512, 1024), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    write_gguf(folder / "one-Q8_0.gguf")
    write_gguf(folder / "split-Q4_K_M.gguf", split_max_tensors=1)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def safetensors(size):
    table = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(table)) + table + bytes(size)


def read(**keys):
    return read_model(
        ModelOptions(**{key: str(v) if key != "shape" else Shape(**v) for key, v in keys.items()}),
        prefers_gguf=True,
    )


def test_a_split_gguf_is_read_from_any_part(ggufs, tmp_path):
    for name, content in ggufs.items():
        (tmp_path / name).write_bytes(content)
    facts = read(gguf=tmp_path / "split-Q4_K_M-00002-of-00003.gguf")
    assert facts.model == read(gguf=tmp_path / "one-Q8_0.gguf").model
    assert (facts.model.vocab_size, facts.model.weights.total_bytes) == (100_000, 3 * TENSOR_BYTES)
    assert facts.source.files[0].endswith("00001-of-00003.gguf")
    (tmp_path / "split-Q4_K_M-00003-of-00003.gguf").unlink()
    assert "part of the split model" in str(read(gguf=facts.source.files[0]).problem)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[:-100], "cut short"),
        (lambda whole: whole[:5000], "cut short"),
        (lambda whole: POINTER, "git-lfs pointer"),
        (lambda whole: b"<html>", "not a GGUF"),
        (lambda whole: b"", "not a GGUF"),
        (lambda whole: whole[:8] + struct.pack("<Q", 2**40) + whole[16:], "where the limit is"),
    ],
)
def test_each_damage_to_a_gguf_has_its_message(ggufs, tmp_path, damage, words):
    (tmp_path / "m.gguf").write_bytes(ggufs["one-Q8_0.gguf"])
    assert read(gguf=tmp_path / "m.gguf").problem is None
    (tmp_path / "m.gguf").write_bytes(damage(ggufs["one-Q8_0.gguf"]))
    assert words in str(read(gguf=tmp_path / "m.gguf").problem)


@pytest.mark.parametrize("cases", few_then_all(100, 700))
def test_a_fuzzed_gguf_is_described_or_refused(tmp_path, cases):
    from tests.tiny_models import tiny_model

    outcomes, chance = set(), random.Random(1)
    for kind in ("dense", "swa", "hybrid"):
        whole = tiny_model(kind, tmp_path).read_bytes()
        tokens, table = whole.index(b"tokenizer.ggml.tokens"), whole.index(b"token_embd.weight")
        for _ in range(cases):
            content = bytearray(whole[: table + 8000])
            for _ in range(chance.randint(1, 3)):
                at = chance.choice([chance.randrange(tokens + 60), table + chance.randrange(600)])
                content[at] = chance.choice([0, 1, 2, 8, 9, 127, 255])
            try:
                header = read_header(
                    lambda at, size, got=content: bytes(got[at : at + size]), len(whole), "m"
                )
                outcomes.add(bool(describe_gguf([header]).layers))
            except ModelError:
                outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"model.safetensors": safetensors(100)[:-1]}, "cut short"),
        ({"model.safetensors": POINTER}, "git-lfs pointer"),
        ({"config.json": b"{oops"}, "not valid JSON"),
        (
            {"model.safetensors.index.json": b'{"weight_map": {"a": "two.safetensors"}}'},
            "lacks two.safetensors",
        ),
    ],
)
def test_each_damage_to_a_folder_has_its_message(tmp_path, files, words):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "model.safetensors").write_bytes(safetensors(100))
    (tmp_path / "consolidated.safetensors").write_bytes(safetensors(100))
    assert read(hf=tmp_path).model.weights.total_bytes == len(safetensors(100))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert words in str(read(hf=tmp_path).problem)


@pytest.fixture
def stand_in(monkeypatch, tmp_path, ggufs):
    files = ggufs | {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": bytes(4000)}
    with serving(files, monkeypatch, tmp_path) as server:
        yield server


def test_only_metadata_is_fetched_and_only_once(stand_in):
    facts = read(hf="org/model", revision="v2")
    assert (len(facts.model.layers), facts.model.weights.total_bytes) == (2, 4000)
    assert stand_in.requests == [
        ("/api/models/org/model/revision/v2?blobs=true", "Bearer hf_made_up"),
        ("/org/model/resolve/v2/config.json", "Bearer hf_made_up"),
    ]
    assert read(hf="org/model", revision="v2") == facts
    assert len(stand_in.requests) == 2


def test_a_remote_gguf_is_read_in_ranges(stand_in):
    assert read(gguf="org/model:q8_0").model.weights.total_bytes == 3 * TENSOR_BYTES
    assert stand_in.sent < len(stand_in.files["one-Q8_0.gguf"]) / 3
    assert len(read(gguf="org/model").source.files) == 3
    assert "one-Q8_0.gguf" in str(read(gguf="org/model:Q4_K").problem)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("failure", "words", "code"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated", "model-unavailable"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "check the spelling", "model-unavailable"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "no revision", "model-unavailable"),
        ((429, {}), "limits the rate", "hub-unreachable"),
        ((503, {}), "HTTP 503", "hub-unreachable"),
    ],
)
def test_each_refusal_of_the_hub_has_its_message(stand_in, failure, words, code):
    stand_in.failure = failure
    result = kvserve("check", "-", "--json", "--backend", "llamacpp", input="model: org/model:Q8_0")
    (finding,) = [finding for finding in json.loads(result.stdout)["findings"] if finding["code"] == code]
    assert words in finding["message"]
    assert result.returncode == (code == "model-unavailable")
    assert "hf_made_up" not in result.stdout + result.stderr


def test_without_the_hub_the_cache_and_then_the_shape_answer(stand_in, monkeypatch):
    cached = read(hf="org/model")
    monkeypatch.setattr(source, "_FRESH_SECONDS", 0)
    stand_in.failure = (503, {})
    assert read(hf="org/model") == cached
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stand_in.requests.clear()
    shaped = read(hf="org/other", shape=LLAMA_8B)
    assert (shaped.from_shape, len(shaped.model.layers), stand_in.requests) == (True, 32, [])


def test_a_hub_that_is_silent_or_down_is_given_up(stand_in, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert "cannot be reached" in str(read(hf="org/model").problem)
    monkeypatch.setattr(hub, "FIRST_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "did not answer" in str(read(hf="org/model").problem)


@pytest.mark.parametrize("limit", ["ANSWER_SECONDS", "ALL_ANSWERS_SECONDS"])
def test_a_hub_that_trickles_is_given_up(stand_in, monkeypatch, limit):
    stand_in.trickled = "config.json"
    monkeypatch.setattr(hub, limit, 0.3)
    assert "did not answer within 0.3 s" in str(read(hf="org/model").problem)


@pytest.mark.slow
def test_setting_up_the_client_is_not_the_hubs_time(stand_in, monkeypatch):
    import httpx

    make = httpx.Client
    monkeypatch.setattr(httpx, "Client", lambda **options: time.sleep(1.1) or make(**options))
    monkeypatch.setattr(hub, "FIRST_ANSWER_SECONDS", 1)
    assert read(hf="org/model").problem is None


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("TRANSFORMERS_OFFLINE", "1", "TRANSFORMERS_OFFLINE is set"),
        ("all_proxy", "socks5://me:hunter2@127.0.0.1:{port}", "cannot be reached"),
        ("all_proxy", "socks9://me:hunter2@127.0.0.1:{port}", "proxy"),
        ("HF_ENDPOINT", "http://me:hunter2@127.0.0.1:{port}", "cannot be reached"),
    ],
)
def test_surroundings_that_keep_the_hub_away_are_named(stand_in, monkeypatch, name, value, words):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv(name, value.format(port=free_port()))
    problem = read(hf="org/model").problem
    assert isinstance(problem, hub.HubUnreachable)
    assert words in str(problem)
    assert "hunter2" not in str(problem)


def test_no_home_is_no_error(stand_in, monkeypatch):
    for name in ("HOME", "HF_HOME", "XDG_CACHE_HOME", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    stand_in.failure = (503, {})
    assert "HTTP 503" in str(read(hf="org/model").problem)


def test_a_failing_hub_is_asked_once_for_all_engines(stand_in):
    stand_in.failure = (503, {})
    gatherer, profile = Gatherer("h100"), load_profile({"model": "org/model"})
    for name in ("vllm", "sglang", "llamacpp"):
        assert "HTTP 503" in str(gatherer.model(get_backend(name), profile.options(name)).problem)
    assert len(stand_in.requests) == 1
