"""Runs in vLLM 0.35's own Python, for real_parser.py: cases on stdin, answers into the named file."""

import contextlib
import io
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

GPU = SimpleNamespace(
    name="Pretended GPU", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=128
)


class HollowKernels:
    """vLLM's compiled modules link against a driver. No kernel is run here, so empty ones will do."""

    def find_spec(self, name, *_):
        last = name.rpartition(".")[2]
        is_compiled = name.startswith("vllm.") and last.startswith("_") and "C" in last.split("_")
        return ModuleSpec(name, self) if is_compiled else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        return None


def _refuse_connections(event, _arguments):
    if event == "socket.connect":
        raise OSError("the parser check uses no network")


def pretend_gpu():
    sys.addaudithook(_refuse_connections)
    sys.meta_path.insert(0, HollowKernels())
    import torch

    torch.cuda.get_device_properties = lambda *_: GPU
    for kernel in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp4"):
        setattr(torch.ops._C, f"cutlass_{kernel}", lambda _: False)
    torch.ops._C.cutlass_group_gemm_supported = lambda _: False

    from vllm import platforms
    from vllm.platforms.interface import DeviceCapability

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    platforms._current_platform = None
    cuda = type(platforms.current_platform)
    cuda.device_count = classmethod(lambda _: 8)
    cuda.get_device_name = classmethod(lambda *_, **__: GPU.name)
    cuda.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(GPU.major, GPU.minor))

    from vllm.model_executor.models import registry

    # A child process would not see the pretended GPU.
    registry._run_in_subprocess = lambda inspect: inspect()


def _summary(arguments, config):
    cache, scheduler, split = config.cache_config, config.scheduler_config, config.parallel_config
    drafts = config.speculative_config
    return {
        "host": arguments.host,
        "port": arguments.port,
        "served_name": config.model_config.served_model_name,
        "context": config.model_config.max_model_len,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "rope": getattr(config.model_config.hf_text_config, "rope_parameters", None),
        "cache_dtype": cache.cache_dtype,
        "prefix_caching": cache.enable_prefix_caching,
        "block_size": cache.block_size,
        "cache_bytes": cache.kv_cache_memory_bytes,
        "skip_layers": cache.kv_cache_dtype_skip_layers,
        "fraction": cache.gpu_memory_utilization,
        "offload_gib": cache.kv_offloading_size,
        "full_window": scheduler.disable_hybrid_kv_cache_manager,
        "max_requests": scheduler.max_num_seqs,
        "chunked_prefill": scheduler.enable_chunked_prefill,
        "batched_tokens": scheduler.max_num_batched_tokens,
        "attention_backend": getattr(config.attention_config.backend, "name", None),
        "tensor": split.tensor_parallel_size,
        "pipeline": split.pipeline_parallel_size,
        "data": split.data_parallel_size,
        "expert": split.enable_expert_parallel,
        "shards": split.decode_context_parallel_size,
        "speculation": drafts and [drafts.method, drafts.num_speculative_tokens],
        "adapters": [each.name for each in arguments.lora_modules or ()],
        "rank": config.lora_config and config.lora_config.max_lora_rank,
        "text_only": arguments.language_model_only,
        "nodes": split.nnodes,
        "node_rank": split.node_rank,
    }


def main():
    pretend_gpu()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common import cli_args
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    answers = []
    for case in json.load(sys.stdin):
        GPU.major, GPU.minor = map(int, case["capability"].split("."))
        complaint = io.StringIO()
        try:
            with contextlib.redirect_stderr(complaint):
                arguments = parser.parse_args(case["words"])
            arguments.model = arguments.model_tag
            cli_args.validate_parsed_serve_args(arguments)
            config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
                UsageContext.OPENAI_API_SERVER, headless=arguments.headless
            )
            answers.append({"error": None, "config": _summary(arguments, config)})
        except SystemExit:
            answers.append({"error": complaint.getvalue().strip().rpartition("\n")[2] or "exit"})
        except Exception as error:
            answers.append({"error": f"{type(error).__name__}: {error}"})
    Path(sys.argv[1]).write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
