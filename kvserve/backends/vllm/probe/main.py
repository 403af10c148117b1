"""Puts one command line through vLLM's start-up, as far as the allocation of the cache."""

import importlib
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvserve.backends.shared.probing import described_gpu
from kvserve.backends.shared.probing.replies import Json, refusals_by, refuse
from kvserve.backends.shared.probing.stand_ins import GUESSES
from kvserve.backends.vllm.probe import device, pool, stages

_PARSER_HOMES = ("common", "launchers")
_NEEDED_BY_ALL = ("vllm.v1.worker.gpu_worker", "vllm.v1.engine.core", "vllm.v1.worker.gpu.model_runner")
_NO_HEADERS = "a look at the weights' headers"


def prepare() -> partial[Json]:
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    if "cpu" not in version("vllm"):
        device.install()
    _inspect_models_here()
    _note_absent_headers()
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    for name in _NEEDED_BY_ALL:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    parser = _arguments_module().make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    return partial(_answer, parser)


def _inspect_models_here() -> None:
    """vLLM would import itself again in another process, which has no described GPU."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def _note_absent_headers() -> None:
    """Some formats tell their quantized layers by the files' headers, and take none as quantized without."""
    from vllm.transformers_utils import config

    read = config.get_safetensors_params_metadata

    def read_and_note(*args: object, **kwargs: object) -> Any:
        headers = read(*args, **kwargs)
        if not headers and ".quantization." in sys._getframe(1).f_globals["__name__"]:
            GUESSES.append(_NO_HEADERS)
        return headers

    config.get_safetensors_params_metadata = read_and_note


def _arguments_module() -> Any:
    for home in _PARSER_HOMES:
        with suppress(ModuleNotFoundError):
            return importlib.import_module(f"vllm.entrypoints.{home}.cli_args")
    return importlib.import_module("vllm.entrypoints.openai.cli_args")


def _answer(parser: Any, question: Json) -> Json:
    if "gpu" in question:
        described_gpu.describe(**question["gpu"])
    config = _configure(parser, question["arguments"])
    limit = _limit(config.model_config)  # some models alter their config as they are built
    with stages.started(config) as started:
        measured = pool.measure(config, started, question["largest_batch"])
        built = [stage.call("describe") for stage in started]
    sizes = measured.pop("block_bytes")
    return measured | {
        "stages": [each | {"block_bytes": size} for each, size in zip(built, sizes, strict=True)],
        "backends": [name for each in built for name in each["backends"]],
        "knows_weights": _NO_HEADERS not in GUESSES,
        "max_context": limit,
    }


def _limit(model: Any) -> int | None:
    try:
        model.get_and_verify_max_len(pool.LONGEST)
    except ValueError:
        return int(model.get_and_verify_max_len(None))
    return None


def _check_parser_names(arguments: Any) -> None:
    """vLLM looks them up only as its API server starts. With a plugin's file, any name passes."""
    if arguments.tool_parser_plugin or arguments.reasoning_parser_plugin:
        return
    if arguments.enable_auto_tool_choice:
        from vllm.tool_parsers import ToolParserManager

        if arguments.tool_call_parser not in (names := ToolParserManager.list_registered()):
            refuse(f"invalid tool call parser: {arguments.tool_call_parser} (choose from {', '.join(names)})")
    if arguments.reasoning_parser:
        from vllm.reasoning import ReasoningParserManager

        if arguments.reasoning_parser not in (names := ReasoningParserManager.list_registered()):
            refuse(f"invalid reasoning parser: {arguments.reasoning_parser} (choose from {', '.join(names)})")


def _configure(parser: Any, words: list[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    with refusals_by("vllm", "transformers"):
        arguments = parser.parse_args(words)
        arguments.model = arguments.model_tag or arguments.model
        folder = Path(arguments.model)
        if (folder / "params.json").exists() and not any(folder.glob("*.safetensors")):
            GUESSES.append("a choice of format that the weights' names decide")
        _arguments_module().validate_parsed_serve_args(arguments)
        _check_parser_names(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    split = config.parallel_config
    if not getattr(config.model_config, "is_moe", True):
        # Copies of a dense model are separate engines.
        split.data_parallel_size = split.data_parallel_size_local = 1
    # These only decide how many blocks there are, which kvserve works out for each budget.
    config.cache_config.enable_extensible_kv_cache = False
    config.cache_config.num_gpu_blocks_override = None
    config.cache_config.kv_cache_memory_bytes = 1
    # There is nothing to move to the host, and kvserve subtracts what would go there.
    if offload := getattr(config, "offload_config", None):
        config.offload_config = type(offload)()
    config.cache_config.cpu_offload_gb = 0
    return config
