"""Runs in SGLang's own environment: parse and resolve command lines on simulated GPUs. No kernel runs.

usage: python resolve.py CASES.json RESULTS.json
"""

import io
import json
import logging
import os
import sys
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from unittest import mock


def simulated(capability, mib):
    from sglang.srt.runtime_context import override_platform

    is_amd = capability.startswith("gfx")
    major, minor = (0, 0) if is_amd else map(int, capability.split("."))
    stack = ExitStack()
    platform = override_platform(
        is_cuda=not is_amd,
        is_hip=is_amd,
        is_sm90=major == 9,
        is_sm100=major == 10,
        is_sm100_or_sm110=major in (10, 11),
        is_sm120=major == 12,
        is_blackwell=major >= 10,
        is_hopper_with_cuda_12_3=major == 9,
        has_flashinfer=not is_amd,
        device_sm=10 * major + minor,
        device_capability=(major, minor),
    )
    stack.enter_context(platform)
    for target, value in {
        "torch.cuda.get_device_capability": (major, minor),
        "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity": mib,
        "sglang.srt.model_executor.cuda_graph_config.default_prefill_backend": "disabled"
        if is_amd
        else "breakable",
    }.items():
        stack.enter_context(mock.patch(target, return_value=value))
    return stack


def resolve(argv, capability, mib, env):
    from sglang.srt.server_args import prepare_server_args

    device = [] if "--device" in argv else ["--device", "cuda" if capability else "cpu"]
    printed = io.StringIO()
    try:
        with (
            simulated(capability, mib) if capability else ExitStack(),
            mock.patch.dict(os.environ, env),
            redirect_stderr(printed),
        ):
            arguments = prepare_server_args([*argv, *device])
            arguments.resolve_once()
            arguments.check_server_args()
            return {"error": None, "resolved": arguments.resolved_dict()}
    except SystemExit:
        return {"error": printed.getvalue().splitlines()[-1], "resolved": None}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "resolved": None}


def main(cases, results):
    import transformers  # noqa: F401 (it must see that torchvision is absent before the stand-in is there)

    for part in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".io"):
        sys.modules[f"torchvision{part}"] = mock.MagicMock(__spec__=mock.Mock())
    logging.disable(logging.WARNING)
    answers = [resolve(*case) for case in json.loads(Path(cases).read_text())]
    Path(results).write_text(json.dumps(answers, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
