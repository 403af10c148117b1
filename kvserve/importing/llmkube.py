"""LLMKube's resources, as the commands that its controller writes (internal/controller/runtime_*.go)."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kvserve.core.errors import KvserveError
from kvserve.importing.documents import UnknownKindError, mapping, text_of, yaml_documents
from kvserve.importing.fields import Fields
from kvserve.importing.kubernetes import Workload, name_of, objects_in, secret_variable
from kvserve.importing.records import Note, Reading, Server, info, warning

_GROUP = "inference.llmkube.dev/"
_MOST_NEIGHBOURS = 200
_ON_HUB = re.compile(
    r"(?:hf://|https://(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/(?:resolve|blob|tree)/)(?P<revision>[\w.-]+))?(?:/(?P<file>[\w./-]*))?(?:\?.*)?"
)

# A later flag wins, as a custom cache type does over the plain one.
_LLAMACPP_OPTIONS = {
    "contextSize": "--ctx-size",
    "parallelSlots": "--parallel",
    "ropeScaling.type": "--rope-scaling",
    "ropeScaling.factor": "--rope-scale",
    "ropeScaling.originalContext": "--yarn-orig-ctx",
    "cacheTypeK": "--cache-type-k",
    "cacheTypeV": "--cache-type-v",
    "cacheTypeCustomK": "--cache-type-k",
    "cacheTypeCustomV": "--cache-type-v",
    "moeCPULayers": "--n-cpu-moe",
    "tensorOverrides": "--override-tensor",
    "batchSize": "--batch-size",
    "uBatchSize": "--ubatch-size",
    "reasoningBudget": "--reasoning-budget",
    "reasoningBudgetMessage": "--reasoning-budget-message",
    "metadataOverrides": "--override-kv",
}
_LLAMACPP_SWITCHES = {
    "jinja": "--jinja",
    "moeCPUOffload": "--cpu-moe",
    "noKvOffload": "--no-kv-offload",
    "noWarmup": "--no-warmup",
}
_LLAMACPP_MODES = {
    "embedding": "--embedding --pooling last --cache-ram 0",
    "rerank": "--reranking --embedding --pooling rank --cache-ram 0",
}
_DRAFT_TYPES = {"mtp": "draft-mtp", "draft": "draft-simple"}
_SHARED_OPTIONS = {
    "tensorParallelSize": "--tensor-parallel-size",
    "quantization": "--quantization",
    "kvCacheDtype": "--kv-cache-dtype",
    "kvCacheCustomDtype": "--kv-cache-dtype",
    "attentionBackend": "--attention-backend",
    "toolCallParser": "--tool-call-parser",
    "reasoningParser": "--reasoning-parser",
}
_VLLM_OPTIONS = _SHARED_OPTIONS | {
    "pipelineParallelSize": "--pipeline-parallel-size",
    "maxModelLen": "--max-model-len",
    "dtype": "--dtype",
    "maxNumBatchedTokens": "--max-num-batched-tokens",
    "cpuOffloadGB": "--cpu-offload-gb",
    "gpuMemoryUtilization": "--gpu-memory-utilization",
}
_VLLM_SWITCHES = {
    "enablePrefixCaching": "--enable-prefix-caching",
    "enableChunkedPrefill": "--enable-chunked-prefill",
    "enableExpertParallel": "--enable-expert-parallel",
}
_SGLANG_OPTIONS = _SHARED_OPTIONS | {
    "expertParallelSize": "--ep-size",
    "dataParallelSize": "--dp-size",
    "contextLength": "--context-length",
    "memFractionStatic": "--mem-fraction-static",
    "chunkedPrefillSize": "--chunked-prefill-size",
    "maxRunningRequests": "--max-running-requests",
    "chatTemplate": "--chat-template",
    "logLevel": "--log-level",
    "maxLoraRank": "--max-lora-rank",
}
_SGLANG_SWITCHES = {"trustRemoteCode": "--trust-remote-code", "skipTokenizerInit": "--skip-tokenizer-init"}
_SGLANG_SPECULATION = {
    "algorithm": "--speculative-algorithm",
    "draftModelPath": "--speculative-draft-model-path",
    "numSteps": "--speculative-num-steps",
    "eagleTopK": "--speculative-eagle-topk",
    "numDraftTokens": "--speculative-num-draft-tokens",
}
# The controller writes these only when they are true, though the engines have them on by default.
_ONLY_TURN_ON = (
    "flashAttention",
    "vllmConfig.enablePrefixCaching",
    "vllmConfig.enableChunkedPrefill",
    "sglangConfig.enablePrefixCaching",
)
_METAL_CONTEXT = "2048"
_PORTS = {"llamacpp": "8080", "vllm": "8000", "sglang": "30000"}


def is_llmkube(resource: dict[str, Any]) -> bool:
    return text_of(resource.get("apiVersion")).startswith(_GROUP)


def llmkube_servers(resources: Sequence[dict[str, Any]], reading: Reading) -> Iterator[Server]:
    services, models = _of_kind("InferenceService", resources), dict(_of_kind("Model", resources))
    notes = []
    if not services:
        beside = _of_kind("InferenceService", _beside(reading))
        services = [(name, spec) for name, spec in beside if _model_name(spec) in models]
        notes.append(info("The InferenceService was read from the input's folder."))
    elif missing := {name for _, spec in services for name in _model_names(spec)} - {"", *models}:
        beside = [(name, spec) for name, spec in _of_kind("Model", _beside(reading)) if name in missing]
        models |= dict(beside)
        for name, spec in beside:
            if spec == models[name]:
                notes.append(info(f"The Model {name} was read from the input's folder."))
            else:
                notes.append(warning(f"Several Models in the folder are called {name}; the last was taken."))
    if not services:
        raise UnknownKindError(
            f"{reading.source} holds no InferenceService, which is where LLMKube keeps a server's settings; "
            "put it in the same file or folder as its Model"
        )
    known = []
    for name, spec in services:
        service = _Service(Fields(spec), Fields(models.get(_model_name(spec), {})), models, list(notes))
        if service.runtime in (*_PORTS, "generic"):
            known.append(service.workload(name))
    if not known:
        raise UnknownKindError(
            f"{reading.source} uses LLMKube's runtime {service.runtime}; "
            f"kvserve imports {', '.join(_PORTS)} and generic"
        )
    for workload in known:
        yield from workload.servers(reading)


def _of_kind(kind: str, resources: Iterable[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    return [(name_of(each), mapping(each, "spec")) for each in resources if each.get("kind") == kind]


def _model_name(service: dict[str, Any]) -> str:
    return text_of(service.get("modelRef"))


def _model_names(service: dict[str, Any]) -> tuple[str, str]:
    return _model_name(service), text_of(mapping(service, "speculativeDecoding").get("draftModelRef"))


def _beside(reading: Reading) -> Iterator[dict[str, Any]]:
    """A broken or huge file in the same folder is no fault of the input."""
    for path in sorted(reading.folder.glob("*.y*ml"))[:_MOST_NEIGHBOURS]:
        with suppress(KvserveError):
            if _GROUP in (text := replace(reading).neighbour(path.name) or ""):
                yield from filter(is_llmkube, objects_in(list(yaml_documents(text, path.name))))


@dataclass
class _Service:
    spec: Fields
    model: Fields
    models: dict[str, dict[str, Any]]
    notes: list[Note]

    @property
    def runtime(self) -> str:
        """Unless the resource names one, the agent on a Mac has its own for models in Apple's format."""
        default = "for MLX models" if self.model.peek("format") == "mlx" else "llamacpp"
        return self.spec.text("runtime") or default

    @property
    def is_metal(self) -> bool:
        """An agent on the Mac starts it, with defaults of its own (pkg/agent/executor.go)."""
        return self.model.text("hardware.accelerator") == "metal"

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus or self.is_metal or self.model.peek("hardware.gpu.resourceClaims"))

    @property
    def gpus(self) -> int:
        counts = (self.model.text("hardware.gpu.count"), self.spec.text("resources.gpu"))
        return next((int(count) for count in counts if re.fullmatch("[1-9][0-9]?", count)), 0)

    def workload(self, name: str) -> Workload:
        spec, runtime = self.spec, self.runtime
        spec.mark("modelRef")
        container: dict[str, Any] = {"image": spec.text("image"), "env": list(spec.entries("env"))}
        container |= {"envFrom": spec.entries("envFrom"), "volumeMounts": spec.entries("extraVolumeMounts")}
        if runtime == "generic" or (spec.peek("command") and spec.peek("args")):
            container |= {"command": spec.words("command"), "args": spec.words("args")}
        else:
            words = {"llamacpp": self._llamacpp, "vllm": self._vllm, "sglang": self._sglang}[runtime]()
            port = spec.text("containerPort") or spec.text("endpoint.port") or _PORTS[runtime]
            address = ["--host", spec.text("bindAddress") or "::", "--port", port]
            container["command"] = [*words, *address, *spec.words("extraArgs")]
        if spec.take(f"{runtime}Config.hfTokenSecretRef"):
            container["env"].append(secret_variable("HF_TOKEN"))
        if self._is_on_cpu():
            container["env"].append({"name": "CUDA_VISIBLE_DEVICES", "value": ""})
            self.notes.append(info("Neither resource asks for a GPU, so the pod has none.", "gpus"))
        for path in _ONLY_TURN_ON:
            if spec.switch(path) is False:
                self.notes.append(info(f"LLMKube writes no flag for {path}: false, so the default holds."))
        if unread := ", ".join(self.model.unread()):
            self.notes.append(info(f"These settings of the Model are LLMKube's own: {unread}."))
        workload = Workload(
            "InferenceService", name, container, spec.entries("extraVolumes"), spec.text("replicas")
        )
        workload.notes += [*self.notes, *spec.left_behind()]
        return workload

    def _is_on_cpu(self) -> bool:
        """An image or an accelerator of the user's choice may reach a GPU in another way."""
        is_plain = not self.spec.peek("image") and self.model.peek("hardware.accelerator") in (None, "cpu")
        return (
            self.runtime == "llamacpp" and is_plain and bool(self.model.peek("source")) and not self.has_gpu
        )

    def _weights(self, name: str, flag: str, *, is_gguf: bool = False) -> list[str]:
        """`flag` and a Model's source, as a profile names it."""
        model = self.model if name == self.spec.peek("modelRef") else Fields(self.models.get(name, {}))
        source, file = model.text("source"), next(iter(model.words("files")), "")
        if source.startswith(("/", "file://")):
            folder = source.removeprefix("file://")
            return [flag, f"{folder.rstrip('/')}/{file}" if is_gguf and file else folder]
        if not (on_hub := _ON_HUB.fullmatch(source)):
            where = "is in neither this file nor its folder"
            if name in self.models:
                where = "has a source that is neither on the Hugging Face Hub nor a path"
            self.notes.append(warning(f"The Model {name} {where}, so its weights are not imported."))
            return []
        revision = on_hub["revision"] if on_hub["revision"] != "main" else None
        if revision and is_gguf:
            self.notes.append(warning(f"The Model {name} is pinned; set its revision to {revision}."))
        if on_hub["file"] and not is_gguf:
            self.notes.append(warning(f"The profile names the whole repository, and not {on_hub['file']}."))
        if not is_gguf:
            return [flag, on_hub["repo"], *(["--revision", revision] if revision else [])]
        file = on_hub["file"] or file or model.text("quantization")
        return [flag, f"{on_hub['repo']}:{file}" if file else on_hub["repo"]]

    def _llamacpp(self) -> list[str]:
        spec, model = self.spec, self.model
        weights = self._weights(spec.text("modelRef"), "--model", is_gguf=True)
        if weights and not weights[1].startswith("/"):
            weights[0] = "--hf-repo"
        words = ["llama-server", *weights, *self._placement()]
        if weights and (projector := model.text("mmproj")):
            is_local = weights[0] == "--model"
            home = weights[1].rpartition("/")[0] + "/" if is_local else weights[1].partition(":")[0] + ":"
            words += ["--mmproj", home + projector]
        is_fused, options = spec.switch("flashAttention"), dict(_LLAMACPP_OPTIONS)
        if self.is_metal:
            words += ["--ctx-size", _METAL_CONTEXT]
            is_fused = is_fused is not False
            if spec.text("parallelSlots") == "1":
                del options["parallelSlots"]  # the agent passes only a higher number
        words += [*spec.switches(_LLAMACPP_SWITCHES), *spec.options(options)]
        words += ["--flash-attn", "on"] if is_fused else []
        if (method := spec.text("speculativeDecoding.type")) not in ("", "disabled"):
            words += ["--spec-type", _DRAFT_TYPES.get(method, method)]
            words += spec.options(
                {"nDraftMax": "--spec-draft-n-max", "pMin": "--spec-draft-p-min"}, "speculativeDecoding."
            )
            if draft := spec.text("speculativeDecoding.draftModelRef"):
                words += self._weights(draft, "--model-draft", is_gguf=True)
        return [*words, *_LLAMACPP_MODES.get(spec.text("mode"), "").split()]

    def _placement(self) -> list[str]:
        model = self.model
        if not self.has_gpu:
            return []
        layers = model.text("hardware.gpu.layers")
        words = ["--n-gpu-layers", "99" if layers in ("", "0", "-1") else layers]
        mode = {"row": "row", "tensor": "row", "none": "none"}.get(
            model.text("hardware.gpu.sharding.strategy"), "layer"
        )
        if self.gpus > 1:
            words += ["--split-mode", mode]
        if self.gpus > 1 and mode != "none":
            spans = (
                re.fullmatch(r"(\d{1,4}) *- *(\d{1,4})", each)
                for each in model.words("hardware.gpu.sharding.layerSplit")
            )
            shares = [str(int(span[2]) - int(span[1]) + 1) for span in spans if span]
            words += ["--tensor-split", ",".join(shares if len(shares) == self.gpus else "1" * self.gpus)]
        return words

    def _all_gpus(self) -> list[str]:
        """The resource's own tensorParallelSize comes later, and wins."""
        return ["--tensor-parallel-size", str(self.gpus)] if self.gpus > 1 else []

    def _vllm(self) -> list[str]:
        spec, section = self.spec, "vllmConfig."
        words = ["vllm", "serve", *self._weights(spec.text("modelRef"), "--model"), *self._all_gpus()]
        words += [*spec.options(_VLLM_OPTIONS, section), *spec.switches(_VLLM_SWITCHES, section)]
        words += spec.options({"parallelSlots": "--max-num-seqs"})
        words += ["--enable-auto-tool-choice"] if "--tool-call-parser" in words else []
        if members := spec.entries("multiNode.members"):
            words += ["--nnodes", str(len(members))]
        if spec.switch("vllmConfig.speculative.enabled"):
            draft, method, tokens = (
                spec.text(f"vllmConfig.speculative.{key}")
                for key in ("model", "method", "numSpeculativeTokens")
            )
            draft = Fields(self.models.get(draft, {})).text("source").removeprefix("hf://") or draft
            count = int(tokens) if re.fullmatch("[0-9]{1,4}", tokens) else tokens or 4
            config = {"method": method, "model": draft, "num_speculative_tokens": count}
            words += ["--speculative-config", json.dumps({key: each for key, each in config.items() if each})]
        return words

    def _sglang(self) -> list[str]:
        spec, section, name = self.spec, "sglangConfig.", self.spec.text("modelRef")
        words = ["sglang", "serve", *self._weights(name, "--model-path"), *self._all_gpus()]
        words += ["--served-model-name", name] if name else []
        words += [*spec.options(_SGLANG_OPTIONS, section), *spec.switches(_SGLANG_SWITCHES, section)]
        if spec.switch("sglangConfig.speculative.enabled"):
            words += spec.options(_SGLANG_SPECULATION, "sglangConfig.speculative.")
        return [*words, *(["--is-embedding"] if spec.text("mode") == "embedding" else [])]
