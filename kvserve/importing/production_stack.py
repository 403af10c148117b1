"""The values of vLLM's production-stack chart, as the commands that its templates write.

The templates are helm/templates/deployment-vllm-multi.yaml and ray-cluster.yaml.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from kvserve.importing.documents import UnknownKindError, mapping, mappings, yaml_documents
from kvserve.importing.fields import Fields
from kvserve.importing.kubernetes import Workload, secret_variable
from kvserve.importing.records import Note, Reading, Server, info, warning

_ENGINES = "servingEngineSpec"
_SWITCHES = {"enableLoRA": "--enable-lora", "enableTool": "--enable-auto-tool-choice"}
_OPTIONS = {
    "toolCallParser": "--tool-call-parser",
    "vllmConfig.maxModelLen": "--max-model-len",
    "vllmConfig.dtype": "--dtype",
    "vllmConfig.tensorParallelSize": "--tensor-parallel-size",
    "vllmConfig.maxNumSeqs": "--max-num-seqs",
    "vllmConfig.gpuMemoryUtilization": "--gpu-memory-utilization",
    "vllmConfig.maxLoras": "--max-loras",
    "vllmConfig.runner": "--runner",
    "vllmConfig.convert": "--convert",
    "vllmConfig.revision": "--revision",
}
_LMCACHE_VARIABLES = {
    "cpuOffloadingBufferSize": "LMCACHE_MAX_LOCAL_CPU_SIZE",
    "diskOffloadingBufferSize": "LMCACHE_MAX_LOCAL_DISK_SIZE",
    "logLevel": "LMCACHE_LOG_LEVEL",
    "cudaVisibleDevices": "CUDA_VISIBLE_DEVICES",
}


def stack_values(data: Any) -> dict[str, Any] | None:
    """They may lie under a parent chart's key, or in a resource of Flux or Argo CD, there also as text."""
    if _ENGINES in mapping(data):
        return mapping(data)
    if isinstance(text := mapping(data, "helm").get("values"), str) and _ENGINES in text:
        return stack_values(next(yaml_documents(text, "helm.values"), None))
    children = [*mapping(data).values(), *mappings(mapping(data).get("sources"))]
    return next(filter(None, map(stack_values, children)), None)


def stack_servers(values: dict[str, Any], reading: Reading) -> Iterator[Server]:
    shared = mapping(values, _ENGINES)
    models = [
        each for each in mappings(shared.get("modelSpec")) if Fields(each).switch("enabled") is not False
    ]
    if not models or Fields(shared).switch("enableEngine") is False:
        raise UnknownKindError(
            f"{reading.source} enables no model under {_ENGINES}.modelSpec; import the values that do"
        )
    for model in models:
        notes = _beside_the_engine(values, model.get("name"))
        yield from _workload(Fields(model), Fields(shared), notes).servers(reading)


def _beside_the_engine(values: dict[str, Any], name: object) -> list[Note]:
    notes = []
    if mapping(values, "cacheserverSpec") and Fields(values).switch("cacheserverSpec.enabled") is not False:
        notes.append(warning("The LMCache server of cacheserverSpec is not imported."))
    if any(adapter.get("baseModel") == name for adapter in mappings(values.get("loraAdapters"))):
        notes.append(warning("The loraAdapters are not imported; name them in model.adapters."))
    return notes


def _workload(model: Fields, shared: Fields, notes: list[Note]) -> Workload:
    model.mark("enabled")
    shared.mark("modelSpec", "enableEngine")
    port = shared.text("containerPort") or "8000"
    words = ["vllm", "serve", *model.words("modelURL"), "--host", "0.0.0.0", "--port", port]
    words += _engine_flags(model, notes)
    lmcache: dict[str, str] = {}
    if model.switch("lmcacheConfig.enabled"):
        role = model.text("lmcacheConfig.kvRole") or "kv_both"
        words += ["--kv-transfer-config", json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": role})]
        lmcache = _lmcache_variables(model)
    env = _entries(mapping(shared.take("configs")))
    if model.take("hf_token"):
        env.append(secret_variable("HF_TOKEN"))
    if shared.take("vllmApiKey"):
        env.append(secret_variable("VLLM_API_KEY"))
    container = {
        "image": ":".join(filter(None, (model.text("repository"), model.text("tag")))),
        "command": words,
        "env": [*env, *shared.entries("env"), *model.entries("env"), *_entries(lmcache)],
        "volumeMounts": model.entries("extraVolumeMounts"),
    }
    replicas = "" if _uses_ray(model) else model.text("replicaCount")
    workload = Workload("model", model.text("name"), container, model.entries("extraVolumes"), replicas)
    workload.notes += [*notes, *model.left_behind(), *shared.left_behind()]
    return workload


def _lmcache_variables(model: Fields) -> dict[str, str]:
    variables = {name: model.text(f"lmcacheConfig.{key}") for key, name in _LMCACHE_VARIABLES.items()}
    if variables["LMCACHE_MAX_LOCAL_CPU_SIZE"] in ("", "0"):
        del variables["LMCACHE_MAX_LOCAL_CPU_SIZE"]
    else:
        variables["LMCACHE_LOCAL_CPU"] = "True"
    return {name: value for name, value in variables.items() if value}


def _entries(variables: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _uses_ray(model: Fields) -> bool:
    return bool(model.peek("raySpec")) and model.switch("raySpec.enabled") is not False


def _engine_flags(model: Fields, notes: list[Note]) -> list[str]:
    words = [*model.switches(_SWITCHES), *model.options(_OPTIONS)]
    if (chunks := model.switch("vllmConfig.enableChunkedPrefill")) is not None:
        words.append("--enable-chunked-prefill" if chunks else "--no-enable-chunked-prefill")
    caches = model.switch("vllmConfig.enablePrefixCaching")
    if _uses_ray(model):
        model.mark("raySpec")
        words += model.options({"vllmConfig.pipelineParallelSize": "--pipeline-parallel-size"})
        if re.fullmatch("[0-9]{1,4}", workers := model.text("replicaCount")):
            words += ["--nnodes", str(int(workers) + 1)]  # and the head
        notes.append(
            warning("The chart runs this model on a Ray cluster; kvserve does not.", "parallel.nodes")
        )
    elif model.peek("vllmConfig") and not caches:
        words.append("--no-enable-prefix-caching")
        if caches is None:
            reason = "Without enablePrefixCaching in vllmConfig, the chart turns prefix caching off."
            notes.append(info(reason, "kv_cache.prefix_caching"))
    words += model.words("vllmConfig.extraArgs")
    if template := model.text("chatTemplate"):
        words += ["--chat-template", f"/templates/{template}"]
    return words
