"""SGLang's own start of one worker, with a model that has no data and nobody to talk to."""

import argparse
import os
import traceback
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from sglang.srt import models, runtime_context
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.managers import scheduler, tp_worker
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components import attention_backend_setup, load_model_utils
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative import ngram_worker
from sglang.srt.utils import get_device_memory_capacity

from kvserve.backends.sglang.probe.pools import allocate_pools, measure_pools
from kvserve.backends.shared.probing.described_gpu import GPU, describe, join_imaginary_ranks, storages_of
from kvserve.backends.shared.probing.replies import Json, RefusalError, refusals_by, refuse
from kvserve.backends.shared.probing.stand_ins import GUESSES, constant, stand_in

_LEFT_OUT = (
    (scheduler.Scheduler, "init_soft_watchdog init_metrics_collector init_ipc_channels init_idle_sleeper"),
    (scheduler.Scheduler, "init_tokenizer"),
    (tp_worker, "get_tokenizer get_processor get_tokenizer_from_processor"),
    (bootstrap, "_prewarm_nccl _prewarm_lm_head_all_to_all _prewarm_tp_lm_head_all_to_all"),
    (bootstrap, "maybe_wait_for_gated_launch"),
    (ModelRunner, "maybe_precompile_model_kernels_after_loading maybe_warmup_bf16_gemms init_lora_manager"),
    (attention_backend_setup, "init_cublas"),
    (ngram_worker, "NgramCorpus"),
    (triton.JITFunction, "run"),
)
"""Steps that need a GPU, a socket or more files, and have no bearing on the pools. No release has all."""


class _Loaded(Exception):
    """Ends the scheduler's constructor once the models are built."""


class _ShapesOnly(loader.DummyModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any, **_: object) -> None:
        loader.BaseModelLoader.__init__(self, load_config)

    def load_model(self, *, model_config: Any, **_: object) -> Any:
        _forget_values()
        with loader.set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            quantization = loader._get_quantization_config(model_config, self.load_config)
            model = loader._initialize_model(model_config, self.load_config, quantization)
        _MODELS.append(model)
        return model.eval()


_MODELS: list[Any] = []


def _forget_values() -> None:
    """Those that were read so far are the experts' places and the like, on which no later check rests."""
    GUESSES[:] = [guess for guess in GUESSES if guess != "the value of a tensor"]


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # a release without it is not one that this probe knows
    setattr(owner, name, replacement)


def _isolate(nominal_bytes: int) -> None:
    for owner, names in _LEFT_OUT:
        for name in names.split():
            setattr(owner, name, constant(None))
    join = parallel_state.GroupCoordinator.__init__

    def join_without_transport(*args: object, **kwargs: object) -> None:
        join(*args, **{name: not name.startswith("use_") and value for name, value in kwargs.items()})

    def stop(built: object) -> None:
        raise _Loaded(built)

    _replace(parallel_state.GroupCoordinator, "__init__", join_without_transport)
    _replace(scheduler.Scheduler, "init_memory_pools", stop)
    _replace(tp_worker, "broadcast_pyobj", lambda data, *_, **__: data)
    _replace(load_model_utils, "get_model_loader", _ShapesOnly)
    devices = import_module(get_device_memory_capacity.__module__)
    _replace(devices, "get_nvgpu_memory_capacity", constant(nominal_bytes / 2**20))
    _replace(import_module("deep_gemm"), "get_num_sms", constant(GPU.multi_processor_count))
    scheduler.Scheduler.ipc_channels = stand_in("sockets")
    _replace(argparse.ArgumentParser, "error", lambda _, words: refuse(words))


def _require_own_code(architectures: list[str]) -> None:
    """SGLang skips a model's module that a stand-in has broken, and would fall back on Transformers."""
    for name in set(architectures) - set(ModelRegistry.get_supported_archs()):
        if any(f"class {name}(" in path.read_text() for path in Path(models.__path__[0]).glob("*.py")):
            raise ImportError(f"SGLang's code for {name} cannot be imported without its kernels")


def _start(question: Json) -> Any:
    # Weights without data cannot be moved to the host.
    arguments = prepare_server_args([*question["arguments"], "--cpu-offload-gb", "0"])
    arguments.resolve_once()
    arguments.check_server_args()
    _require_own_code(scheduler.ModelConfig.from_server_args(arguments).hf_config.architectures)
    rank = runtime_context.spawn_world_rank(arguments, tp_rank=0, pp_rank=question["stage"])
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    join_imaginary_ranks(rank, runtime_context.get_parallel().launch_world_size)
    try:
        scheduler.Scheduler(arguments, SimpleNamespace(nccl_port=1))
    except _Loaded as loaded:
        return loaded.args[0]


def _bytes_of(built: list[Any]) -> int:
    tensors = [each for model in built for each in (*model.parameters(), *model.buffers())]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise TypeError("the sizes of these weights are only in their files")
    return sum(storages_of(tensors).values())


def _check_attention(started: Any) -> None:
    """Its checks come first. What follows them may want real kernels, and takes nothing from the pools."""
    _forget_values()
    try:
        with refusals_by("sglang"):
            started.init_all_attention_backends()
    except RefusalError:
        raise
    except Exception:
        traceback.print_exc()


def answer(question: Json) -> Json:
    os.environ.update(question["variables"])
    allocate = scheduler.Scheduler.init_memory_pools
    describe(**question["gpu"])
    _isolate(question["nominal_bytes"])
    with refusals_by("sglang"):
        started = _start(question)
    runner, fraction = started.tp_worker.model_runner, runtime_context.get_schedule().mem_fraction_static
    weights, with_draft = _bytes_of(_MODELS[:1]), _bytes_of(_MODELS)
    pools = measure_pools(
        started, int(fraction * question["free_bytes"]) - with_draft - question["leftovers"]
    )
    beyond = allocate_pools(started, allocate)
    _check_attention(started)
    label = runner.kv_cache_dtype_str
    return {
        "weights": weights,
        "draft": with_draft - weights,
        "draft_beyond": beyond if with_draft > weights else 0,
        "fraction": fraction,
        "cache_type": str(runner.kv_cache_dtype).removeprefix("torch.") if label == "auto" else label,
        "backends": [
            runtime_context.get_exec().kernel.attention_backend,
            *runtime_context.attention_backends(),
        ],
        "page": runner.page_size,
        "prefix_caching": not runtime_context.get_memory().disable_radix_cache,
        "pools": pools,
    }
