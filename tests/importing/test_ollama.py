"""Ollama's Modelfiles and server variables."""

from pathlib import Path

import pytest

from kvserve.core.errors import KvserveError
from tests.importing.support import imported, messages, options_of

MODELFILE = '''# A helper
from hf.co/org/m-GGUF:Q8_0
Parameter num_ctx 8192  # enough
PARAMETER num_gpu 20
PARAMETER num_batch 256
PARAMETER num_keep 24
PARAMETER temperature "0.5"
PARAMETER stop "<|end|>"
ADAPTER tuned.gguf
TEMPLATE "{{ .System }}
PARAMETER num_ctx 1
"
SYSTEM """Answer like this:
```
vllm serve org/other
```
FROM elsewhere"""
'''
SERVERS = {
    "override.conf": '[Service]\nEnvironment="OLLAMA_KV_CACHE_TYPE=q8_0" OLLAMA_NUM_PARALLEL=3\n'
    "Environment=OLLAMA_FLASH_ATTENTION=1 OLLAMA_HOST=0.0.0.0:81 OLLAMA_CONTEXT_LENGTH=2048",
    "ollama.service": "[Service]\nExecStart=/usr/bin/ollama serve\nEnvironment=OLLAMA_KV_CACHE_TYPE=Q8_0 "
    "OLLAMA_NUM_PARALLEL=3 OLLAMA_FLASH_ATTENTION=true OLLAMA_HOST=http://:81 OLLAMA_CONTEXT_LENGTH=2048",
    "compose.yaml": "services:\n  llm:\n    image: ollama/ollama:0.12.0\n    ports: ['81:11434']\n"
    "    environment: [OLLAMA_KV_CACHE_TYPE=q8_0, OLLAMA_NUM_PARALLEL=3, OLLAMA_FLASH_ATTENTION=1,\n"
    "      OLLAMA_CONTEXT_LENGTH=2048]",
}


def test_a_modelfile(tmp_path):
    options = options_of(MODELFILE, folder=tmp_path)
    assert (options.backend, options.model.gguf) == ("llamacpp", "org/m-GGUF:Q8_0")
    assert (options.context, options.concurrency, options.gpu_layers) == (8192, 1, 20)
    assert (options.kv_cache.overflow, options.kv_cache.keep_tokens) == ("shift", 24)
    assert (options.chunked_prefill, options.args) == (256, ("--batch-size", "256", "--temp", "0.5"))
    result = imported(MODELFILE, folder=tmp_path)
    assert result.tree["model"]["adapters"] == {"tuned": str(tmp_path / "tuned.gguf")}
    assert "TEMPLATE, SYSTEM" in messages(result, "warning")
    assert "not imported: stop" in messages(result, "warning")


@pytest.mark.parametrize(
    ("source", "gguf"),
    [
        ("qwen3", "ollama:qwen3"),
        ("user/tuned:8b", "ollama:user/tuned:8b"),
        ("huggingface.co/org/m:latest", "org/m"),
        ('"/my models/m.gguf"', "/my models/m.gguf"),
        ("~/.ollama/models/blobs/sha256-01", "~/.ollama/models/blobs/sha256-01"),
    ],
)
def test_what_from_names(source, gguf):
    result = imported(f"FROM {source}\nPARAMETER num_ctx 512")
    assert result.tree["model"] == {"gguf": gguf}
    assert not messages(result, "warning")


@pytest.mark.parametrize("name", SERVERS)
def test_the_servers_variables_count_from_either_side(name, tmp_path):
    modelfile = "FROM m.gguf\nPARAMETER num_ctx 8192\n"
    (tmp_path / name).write_text(SERVERS[name])
    assert options_of(SERVERS[name], folder=tmp_path).context == 2048
    (tmp_path / "Modelfile").write_text(modelfile)
    for text in modelfile, SERVERS[name]:
        options = options_of(text, folder=tmp_path)
        assert (options.model.gguf, options.context, options.concurrency) == (
            str(tmp_path / "m.gguf"),
            8192,
            3,
        )
        assert (options.kv_cache.precision, options.flash_attention, options.env) == ("q8_0", "on", {})
        assert (options.server.host, options.server.port) == ("0.0.0.0", 81)
        assert not messages(imported(text, folder=tmp_path), "warning")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("FROM m", "Without num_ctx"),
        ("FROM m\nPARAMETER num_ctx many", "many is left out"),
        ("FROM m\nPARAMETER kv_cache_type q8_0", "not imported: kv_cache_type"),
        ("FROM a\nFROM b", "FROM b is left out"),
        ('FROM m\nSYSTEM "Hi".\nPARAMETER num_ctx 9\nPARAMETER stop "x"', "line 2 enclose PARAMETER lines"),
        ("FROM ./checkpoint", "loads only GGUF"),
        ("FROM m\nPARAMETER seed 1\nPARAMTER num_ctx 9", "are skipped: 3"),
        ("OLLAMA_FLASH_ATTENTION=0 OLLAMA_KV_CACHE_TYPE=q4_0 ollama serve", "needs flash attention"),
        ("OLLAMA_KV_CACHE_TYPE=$TYPE ollama serve", "$TYPE has no value"),
        ("OLLAMA_NUM_PARALLEL=few ollama serve", "few is not a number"),
    ],
)
def test_what_is_not_known_is_a_warning(text, words):
    assert words in messages(imported(text), "warning")


def test_open_quotes_are_refused():
    with pytest.raises(KvserveError, match="input:2: the quotes of SYSTEM never close"):
        imported('FROM m\nSYSTEM """Be brief.\nPARAMETER num_ctx 9')


def test_another_engine_beside_ollama_is_the_one_server():
    text = SERVERS["compose.yaml"] + "\n  chat: {image: vllm/vllm-openai, command: org/m}"
    assert options_of(text).backend == "vllm"


@pytest.mark.parametrize(
    ("lines", "model"),
    [
        ("FROM /m-00001-of-00002.gguf\nFROM /m-00002-of-00002.gguf", {"gguf": "/m-00001-of-00002.gguf"}),
        ("FROM /mmproj.gguf\nFROM /m.gguf", {"gguf": "/m.gguf", "vision": "/mmproj.gguf"}),
        ("FROM /m.gguf\nADAPTER /a.gguf\nADAPTER /b.gguf", {"gguf": "/m.gguf", "adapters": {"b": "/b.gguf"}}),
    ],
)
def test_several_files(lines, model):
    result = imported(f"{lines}\nPARAMETER num_ctx 512")
    assert result.tree["model"] == model
    assert not messages(result, "warning")


def test_a_name_that_is_on_the_disk_is_a_path_that_holds_anywhere(tmp_path, monkeypatch):
    (tmp_path / "work" / "merged").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert options_of("FROM merged", folder=Path("work")).model.gguf == str(tmp_path / "work" / "merged")


@pytest.mark.parametrize(
    ("lines", "speculation"),
    [
        ("PARAMETER draft_num_predict 2", {"method": "mtp", "tokens": 2}),
        ("DRAFT /d.gguf", {"method": "mtp", "tokens": 4, "model": {"gguf": "/d.gguf"}}),
        ("DRAFT /d.gguf\nPARAMETER draft_num_predict 0", None),
    ],
)
def test_speculation(lines, speculation):
    result = imported(f"FROM m\n{lines}")
    assert result.tree.get("speculation") == speculation
    assert ("assumes MTP" in messages(result, "warning")) is bool(speculation)


def test_parameters_that_ollama_passes_to_no_flag():
    lines = ["num_ctx 512", "num_thread 0", "num_batch 0", "f16_kv true", "use_mmap false"]
    result = imported("\nPARAMETER ".join(["FROM m", *lines]))
    assert result.tree["backends"] == {"llamacpp": {"args": ["--load-mode", "none"]}}
    assert "chunked_prefill" not in result.tree
    assert not messages(result, "warning")


def test_a_dockerfile_that_writes_a_modelfile_is_a_dockerfile():
    text = "FROM ollama/ollama\nENV OLLAMA_KV_CACHE_TYPE=q8_0\nRUN cat >M <<END\nPARAMETER seed 1\nEND"
    tree = imported(text).tree
    assert (tree["model"], tree["kv_cache"]) == ({"gguf": "$MODEL"}, {"precision": "q8_0"})
