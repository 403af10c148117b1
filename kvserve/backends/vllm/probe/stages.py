"""One worker for each pipeline stage. Each has its own process, since vLLM's process groups are global."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kvserve.backends.shared.probing import described_gpu
from kvserve.backends.shared.probing.described_gpu import storages_of
from kvserve.backends.shared.probing.replies import Json, answer_in, refusals_by, reply_of
from kvserve.backends.shared.probing.stand_ins import constant, stand_in


class Stage:
    """The first rank of a stage, with its model and any draft built on the meta device."""

    def __init__(self, config: Any, rank: int) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader
        from vllm.platforms import current_platform
        from vllm.utils.import_utils import resolve_obj_by_qualname

        self.config = config
        self.models: list[Any] = []
        BaseModelLoader.load_model = self._construct
        _work_alone(rank, config.parallel_config.world_size_across_dp)
        new_worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)
        with set_current_vllm_config(config), refusals_by("vllm"):
            self.worker = new_worker(config, local_rank=0, rank=rank, distributed_init_method="env://")
            self.worker.init_device()
            self.worker.load_model()
            if choose_block_size := getattr(current_platform, "update_block_size_for_backend", None):
                choose_block_size(config)

    def _construct(self, vllm_config: Any, model_config: Any, **options: object) -> Any:
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            self.models.append(initialize_model(vllm_config, model_config=model_config, **options).eval())
        return self.models[-1]

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.config), refusals_by("vllm"):
            return getattr(self if method == "describe" else self.worker, method)(*args, **kwargs)

    def describe(self) -> Json:
        own, *drafts = (storages_of([*model.parameters(), *model.buffers()]) for model in self.models)
        drafted = {at: size for draft in drafts for at, size in draft.items() if at not in own}
        members = (each for module in self.models[0].modules() for each in vars(module).items())
        slots = (value for name, value in members if name.startswith("lora_") and name.endswith("_stacked"))
        layers = self.config.compilation_config.static_forward_context.values()
        attending = (
            layer for layer in layers if hasattr(layer, "impl") and hasattr(layer, "get_attn_backend")
        )
        backends = Counter(_name(layer.get_attn_backend()) for layer in attending)
        return {
            "model_bytes": sum(own.values()),
            "draft_bytes": sum(drafted.values()),
            "adapter_bytes": sum(storages_of(tree_leaves(list(slots))).values()),
            "backends": [name for name, _ in backends.most_common()],
        }


def _name(backend: Any) -> str:
    with suppress(NotImplementedError):
        return str(backend.get_name())
    return str(backend.__name__)


def _work_alone(rank: int, world_size: int) -> None:
    """No other rank exists, and nothing is started that would reach for one."""
    from vllm.distributed import parallel_state
    from vllm.v1.worker import gpu_worker

    described_gpu.join_imaginary_ranks(rank, world_size)
    parallel_state._node_count = constant(1)
    parallel_state.in_the_same_node_as = lambda group, *_, **__: [True] * group.size()
    join = parallel_state.GroupCoordinator.__init__

    def join_without_transport(self: Any, *args: object, **kwargs: object) -> None:
        join(
            self, *args, **kwargs | {"use_device_communicator": False, "use_message_queue_broadcaster": False}
        )
        self.device_communicator = stand_in("communicator") if self.world_size > 1 else None

    parallel_state.GroupCoordinator.__init__ = join_without_transport
    for name in ("_scoped_allocator_max_split", "_maybe_get_memory_pool_context"):
        setattr(gpu_worker.Worker, name, constant(described_gpu.Idle()))
    for name in ("report_usage_stats", "ensure_ec_transfer_initialized", "ensure_kv_transfer_initialized"):
        setattr(gpu_worker, name, constant(None))


class LaterStage:
    def __init__(self, config: Any, rank: int) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        if not (child := os.fork()):
            try:
                self.pipe.close()
                stage = cache(lambda: Stage(config, rank))
                while True:
                    method, args, kwargs = other_end.recv()
                    other_end.send(reply_of(lambda: stage().call(method, *args, **kwargs)))  # noqa: B023
            finally:
                os._exit(0)
        self.child = child
        other_end.close()

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        self.pipe.send((method, args, kwargs))
        return answer_in(self.pipe.recv())


@contextmanager
def started(config: Any) -> Iterator[list[Stage | LaterStage]]:
    split = config.parallel_config
    ranks = range(0, split.world_size, split.world_size // split.pipeline_parallel_size)
    later = [LaterStage(config, rank) for rank in ranks[1:]]
    try:
        yield [Stage(config, 0), *later]
    finally:
        for stage in reversed(later):
            stage.pipe.close()
            os.waitpid(stage.child, 0)
