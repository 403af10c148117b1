"""A chart's values, an operator's resources, and the documents that are refused."""

import json
import re

import pytest

from kvserve.backends import get_backend
from kvserve.core.errors import KvserveError
from kvserve.importing import llmkube, ollama, production_stack
from tests.importing.support import imported, messages, options_of

CHART_VALUES = """
servingEngineSpec:
  containerPort: 81
  vllmApiKey: plain-words-as-a-key
  modelSpec:
  - name: chat
    repository: vllm/vllm-openai
    tag: v0.26.0
    modelURL: org/chat
    requestGPU: 2
    hf_token: another-few-words
    enableTool: true
    toolCallParser: hermes
    env: [{name: GREETING, value: hello}]
    vllmConfig:
      maxModelLen: 1024
      tensorParallelSize: 2
      gpuMemoryUtilization: 0.8
      enableChunkedPrefill: false
      extraArgs: [--kv-cache-dtype, fp8, --max-model-len=4096]
  - {name: unused, enabled: false, modelURL: org/unused}
"""
MODEL = """
apiVersion: inference.llmkube.dev/v1alpha1
kind: Model
metadata: {name: weights}
spec:
  source: https://huggingface.co/org/m-GGUF/resolve/main/m-Q8_0.gguf?download=true
  hardware: {gpu: {count: 2, sharding: {layerSplit: [0-9, 10-39]}}}
"""
SERVICE = """
apiVersion: inference.llmkube.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  modelRef: weights
  contextSize: 16384
  parallelSlots: 2
  cacheTypeK: f16
  cacheTypeCustomK: q8_0
  cacheTypeV: q4_0
  flashAttention: true
  speculativeDecoding: {type: mtp, nDraftMax: 3}
  endpoint: {port: 81}
  extraArgs: [--host, 127.0.0.1]
"""


def resources(service, source="hf://org/m@v2", **model):
    objects = [("Model", {"source": source, **model}), ("InferenceService", {"modelRef": "m", **service})]
    head = {"apiVersion": "inference.llmkube.dev/v1alpha1", "metadata": {"name": "m"}}
    return "\n---\n".join(json.dumps({**head, "kind": kind, "spec": spec}) for kind, spec in objects)


def values(**model):
    return json.dumps({"servingEngineSpec": {"modelSpec": [{"name": "m", "modelURL": "org/m", **model}]}})


@pytest.mark.parametrize("parent", ["", "vllm-stack:\n", "kind: HelmRelease\nspec:\n values:\n"])
def test_values_give_the_command_that_the_chart_writes(parent):
    result = imported(parent + CHART_VALUES.replace("\n", "\n  "))
    command = """VLLM_API_KEY=$VLLM_API_KEY GREETING=hello vllm serve org/chat --host 0.0.0.0 --port 81 \\
        --enable-auto-tool-choice --tool-call-parser hermes --no-enable-chunked-prefill -tp 2 \\
        --no-enable-prefix-caching --gpu-memory-utilization 0.8 --kv-cache-dtype fp8 --max-model-len 4096"""
    assert result.tree == {"name": "chat", **imported(command).tree}
    assert str(result.release) == "0.26.0"
    assert "words" not in result.text()
    assert "HF_TOKEN is a secret" in messages(result)
    assert "requestGPU" in messages(result, "info")
    assert not messages(result, "warning")


@pytest.mark.parametrize(
    ("model", "is_cached"),
    [
        ({}, True),
        ({"vllmConfig": {"dtype": "half"}}, False),
        ({"vllmConfig": {"enablePrefixCaching": True}}, True),
        ({"vllmConfig": {"dtype": "half"}, "raySpec": {"enabled": True}}, True),
    ],
)
def test_prefix_caching_is_as_the_chart_sets_it(model, is_cached):
    assert options_of(values(**model)).kv_cache.prefix_caching is is_cached


def test_lmcache():
    text = values(lmcacheConfig={"enabled": True, "cpuOffloadingBufferSize": 20, "enablePD": True})
    options = options_of(text)
    assert options.env == {"LMCACHE_MAX_LOCAL_CPU_SIZE": "20", "LMCACHE_LOCAL_CPU": "True"}
    assert json.loads(options.args[1]) == {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
    assert "lmcacheConfig.enablePD" in messages(imported(text), "warning")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (values(vllmConfig={"kvCacheDtype": "fp8"}), "vllmConfig.kvCacheDtype"),
        (values(vllmConfig={"enablePrefixCaching": "ture"}), "vllmConfig.enablePrefixCaching"),
        (values(vllmConfig={"maxModelLen": {"value": 9}}), "vllmConfig.maxModelLen"),
        (values(raySpec={"headNode": {"requestGPU": 1}}), "Ray cluster"),
        (CHART_VALUES + "loraAdapters: [{baseModel: chat}]", "loraAdapters are not imported"),
        (resources({"runtime": "vllm", "cacheTypeK": "q8_0"}), "cacheTypeK"),
        (resources({"runtime": "sglang", "sglangConfig": {"pageSize": 4}}), "sglangConfig.pageSize"),
        (resources({}, "pvc://claim/m.gguf"), "neither on the Hugging Face Hub nor a path"),
        (resources({}), "revision to v2"),
        (resources({"runtime": "vllm"}, "hf://org/m/fp8"), "whole repository, and not fp8"),
        (SERVICE, "weights is in neither this file nor its folder"),
    ],
)
def test_what_is_dropped_is_a_warning(text, words):
    assert words in messages(imported(text), "warning")


def test_llmkube_in_one_file_or_apart(tmp_path):
    command = """llama-server -hf org/m-GGUF:m-Q8_0.gguf -ngl 99 --split-mode layer --tensor-split 10,30 \\
        -c 16384 -np 2 -ctk q8_0 -ctv q4_0 -fa on --spec-type draft-mtp --spec-draft-n-max 3 \\
        --host 127.0.0.1 --port 81"""
    for name, text in {"model.yaml": MODEL, "service.yml": SERVICE, "bad.yaml": MODEL + "\t["}.items():
        (tmp_path / name).write_text(text)
    for result in (
        imported(f"{SERVICE}---{MODEL}"),
        *(imported(one, folder=tmp_path) for one in (MODEL, SERVICE)),
    ):
        assert result.tree == {"name": "chat", **imported(command).tree}
        assert not messages(result, "warning")


@pytest.mark.parametrize(
    ("service", "command"),
    [
        (
            {
                "runtime": "vllm",
                "parallelSlots": 3,
                "resources": {"gpu": 2},
                "vllmConfig": {"maxModelLen": 99, "kvCacheDtype": "fp8", "enablePrefixCaching": False},
            },
            "vllm serve org/m --revision v2 -tp 2 --max-model-len 99 --kv-cache-dtype fp8 --max-num-seqs 3 "
            "--host :: --port 8000",
        ),
        (
            {
                "runtime": "sglang",
                "resources": {"gpu": 4},
                "sglangConfig": {"contextLength": 99, "tensorParallelSize": 2, "memFractionStatic": 0.7},
            },
            "sglang serve --model-path org/m --revision v2 --served-model-name m --tp 2 --context-length 99 "
            "--mem-fraction-static 0.7 --host :: --port 30000",
        ),
        (
            {"runtime": "generic", "command": ["vllm", "serve"], "args": ["org/x", "--max-model-len", 99]},
            "vllm serve org/x --max-model-len 99",
        ),
    ],
)
def test_each_runtime_of_llmkube(service, command):
    result = imported(resources(service))
    assert result.tree == {"name": "m", **imported(command).tree}
    assert not messages(result, "warning")


@pytest.mark.parametrize(
    ("backend", "tables"),
    [
        ("llamacpp", [llmkube._LLAMACPP_OPTIONS, llmkube._LLAMACPP_SWITCHES, llmkube._LLAMACPP_MODES]),
        ("llamacpp", [ollama._PARAMETERS]),
        ("vllm", [llmkube._VLLM_OPTIONS, llmkube._VLLM_SWITCHES]),
        ("vllm", [production_stack._OPTIONS, production_stack._SWITCHES]),
        ("sglang", [llmkube._SGLANG_OPTIONS, llmkube._SGLANG_SWITCHES, llmkube._SGLANG_SPECULATION]),
    ],
)
def test_every_field_stands_for_a_flag_of_the_engine(backend, tables):
    engine = get_backend(backend)
    flags = re.findall(r"--\S+", " ".join(words for table in tables for words in table.values()))
    assert [flag for flag in flags if flag not in engine.catalogue.grammar(engine.newest)] == []


def test_the_files_of_a_model():
    model = options_of(resources({}, "hf://org/m", files=["q/m.gguf"], mmproj="p.gguf")).model
    assert (model.gguf, model.vision) == ("org/m:q/m.gguf", "org/m:p.gguf")
    assert options_of(resources({}, "file:///w/m.gguf")).model.gguf == "/w/m.gguf"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MODEL, "holds no InferenceService"),
        (resources({"runtime": "tgi"}), "runtime tgi"),
        (resources({}, format="mlx"), "runtime for MLX models"),
        ("servingEngineSpec: {modelSpec: []}", "enables no model"),
        (
            "apiVersion: a.example/v1\nkind: Runner\nspec: {image: vllm/vllm-openai, args: [org/m], ctx: 9}",
            "kind Runner; import the running pod",
        ),
        ("kind: Runner\nspec: {containers: [{image: vllm/vllm-openai, args: [org/m]}]}", "kind Runner"),
        ("kind: HelmRelease\nspec: {values: {image: vllm/vllm-openai, args: [org/m]}}", "helm template"),
        ("image: vllm/vllm-openai\nargs: [org/m]\nmaxModelLen: 9", "helm template"),
        ("image: vllm/vllm-openai\ncommand: org/m\nreplicaCount: 1", "helm template"),
        ("engine: {image: vllm/vllm-openai, command: org/m, context: 9}", "helm template"),
        ("model: org/m\ndtype: half\nmaxModelLen: 9", "helm template"),
        ("envs: {LEN: 9}\nrun: |\n  vllm serve org/m --max-model-len $LEN", "paste the engine's command"),
        ("job:\n  run: x\n  run: |\n    vllm serve org/m", "run is already set on line 2"),
        ("name: job\nrun: vllm serve org/m", "paste the engine's command"),
        ("{{- if .Values.on }}\nkind: Pod\nrun: vllm serve org/m\n{{- end }}", "is a Helm template"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {run: vllm serve org/m}", "starts no vLLM"),
    ],
)
@pytest.mark.parametrize("backend", [None, "vllm"])
def test_an_unknown_kind_is_refused_with_what_to_do(text, words, backend):
    with pytest.raises(KvserveError, match=words):
        imported(text, backend=backend)


def test_an_unknown_block_does_not_spoil_a_page():
    assert options_of("```\nui: {theme: dark}\n```\n```\nvllm serve org/m\n```").model.hf == "org/m"


def test_values_as_text_in_a_source_of_argo():
    application = {"kind": "Application", "spec": {"sources": [{"helm": {"values": values()}}]}}
    assert imported(json.dumps(application)).tree == imported(values()).tree


def test_a_ray_cluster_is_its_head_and_its_workers():
    text = values(replicaCount=1, raySpec={"enabled": True}, vllmConfig={"pipelineParallelSize": 2})
    assert imported(text).tree["parallel"] == {"pipeline": 2, "nodes": 2}


@pytest.mark.parametrize(("size", "expected"), [(20, "20"), (0, "7")])
def test_the_charts_lmcache_variables_come_after_the_models(size, expected):
    env = [{"name": "LMCACHE_MAX_LOCAL_CPU_SIZE", "value": "7"}]
    text = values(env=env, lmcacheConfig={"enabled": True, "cpuOffloadingBufferSize": size})
    assert options_of(text).env["LMCACHE_MAX_LOCAL_CPU_SIZE"] == expected


@pytest.mark.parametrize(
    ("service", "flags"),
    [
        ({"parallelSlots": 1}, "-c 2048 -fa on"),
        ({"contextSize": 512, "parallelSlots": 2, "flashAttention": False}, "-c 512 -np 2"),
    ],
)
def test_llmkube_on_a_mac(service, flags):
    result = imported(resources(service, "/m.gguf", hardware={"accelerator": "metal"}))
    expected = imported(f"llama-server -m /m.gguf -ngl 99 --host :: --port 8080 {flags}")
    assert result.tree == {"name": "m", **expected.tree}


@pytest.mark.parametrize(
    ("service", "gpus"), [({}, "none"), ({"resources": {"gpu": 1}}, None), ({"image": "org/own"}, None)]
)
def test_a_pod_that_asks_for_no_gpu_has_none(service, gpus):
    assert imported(resources(service)).tree.get("gpus") == gpus


def test_two_models_of_one_name_in_the_folder(tmp_path):
    (tmp_path / "a.yaml").write_text(MODEL.replace("Q8_0", "Q4_0"))
    (tmp_path / "b.yaml").write_text(MODEL)
    result = imported(SERVICE, folder=tmp_path)
    assert result.tree["model"]["gguf"] == "org/m-GGUF:m-Q8_0.gguf"
    assert "Several Models in the folder are called weights" in messages(result, "warning")


def test_a_draft_model_in_the_folder(tmp_path):
    (tmp_path / "draft.yaml").write_text(MODEL)
    text = resources({"speculativeDecoding": {"type": "draft", "draftModelRef": "weights"}})
    assert imported(text, folder=tmp_path).tree["speculation"]["model"] == {"gguf": "org/m-GGUF:m-Q8_0.gguf"}
