"""What kvserve answers to a golden case. As a program: cases on stdin, answers on stdout, one on each line.

To compare two commits, each runs its own copy of this file, so it imports nothing of the tests.
"""

import io
import json
import os
import re
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from importlib import import_module
from unittest.mock import patch

import typer

from kvserve import KvserveError, load_profile
from kvserve.backends import get_backend
from kvserve.backends.llamacpp.build import Build as LlamaBuild
from kvserve.backends.vllm.build import Build as VllmBuild
from kvserve.core.releases import release
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.cuda_toolkit import CudaTools
from kvserve.model.config import describe_config
from kvserve.model.gguf import describe_gguf
from kvserve.model.shape import describe_shape
from kvserve.model.source import ModelFacts, source_for
from kvserve.planning.facts import Facts
from kvserve.planning.planner import make_plan

_MEMORY_FIELDS = "weights_bytes kv_bytes overhead_bytes budget_bytes capacity_tokens max_context fits"


def answer(case, thorough=True):
    if "argv" in case:
        return _run(case["argv"], case.get("stdin", ""))
    try:
        # Relative paths in a profile are made absolute.
        with chdir("/"):
            plan = _plan(case, thorough)
    except KvserveError as error:
        return {"error": str(error)}
    document, memory = plan.as_json(), plan.memory
    document["memory"] = {field: document["memory"][field] for field in _MEMORY_FIELDS.split()} | {
        "host_bytes": memory.host_bytes if document["gpus"] and plan.decision.options.gpu_layers else None,
        "required": memory.required and asdict(memory.required),
    }
    return document | {"launch": plan.launch.as_json() | {"local_env": sorted(plan.launch.local_env.items())}}


def _plan(case, thorough):
    backend, shape = get_backend(case["engine"]), case["model"].get("shape")
    model = {"hf": "org/model", "gguf": case.get("gguf", "/models/model.gguf"), "shape": shape}
    profile = load_profile({"backend": backend.name, "model": model}, case["set"])
    options = profile.options(backend.name).model
    source = replace(source_for(options, prefers_gguf="llama" in backend.name), files=("model.gguf",))
    facts = Facts(
        _machine(case),
        _engine(backend, case),
        ModelFacts(source, _model(case["model"], options)),
        environment=frozenset(case.get("environment", ())),
    )
    return make_plan(profile, backend, facts, thorough=thorough)


def _model(given, options):
    if "config" in given:
        return describe_config(given["config"], given.get("quant_config"))
    return describe_gguf([given["header"]]) if "header" in given else describe_shape(options.shape)


def _machine(case):
    machine, share = named_machine(case["gpu"]), case.get("free", 1)
    gpus = [replace(gpu, free_bytes=gpu.free_bytes and int(gpu.free_bytes * share)) for gpu in machine.gpus]
    machine = replace(machine, gpus=tuple(gpus))
    if case.get("named_by_uuid"):
        gpus = [replace(gpu, handle=f"MIG-{gpu.handle}") for gpu in gpus]
        machine = replace(machine, gpus=tuple(gpus), cards=(tuple(gpus),))
    if ram := case.get("ram_gib"):
        machine = replace(machine, is_local=True, ram_bytes=ram * 2**30, free_ram_bytes=ram * 3 * 2**28)
    if cuda := case.get("driver_cuda"):
        machine = replace(machine, driver="570.1", cuda=(cuda, 0))
    return machine


def _engine(backend, case):
    engine, build = backend.assume(release(case["release"])), case.get("build")
    if build is None:
        return engine
    if "llama" in backend.name:
        engine = LlamaBuild(engine.release, engine.command, **build.get("traits", {}))
    elif backend.name == "vllm":
        avx512, sampler = build.get("traits", {}).get("avx512"), build.get("flashinfer_sampler")
        engine = VllmBuild(engine.release, engine.command, has_avx512=avx512, flashinfer_sampler=sampler)
    return replace(
        engine,
        is_installed=True,
        release_is_known=build.get("release_is_known", True),
        accelerator=build.get("accelerator"),
        cuda=(build["cuda"], 0) if "cuda" in build else None,
        cuda_tools=CudaTools(**build.get("cuda_tools", {})),
    )


def _run(argv, stdin):
    """The command line, with nothing of this machine in reach."""
    out, errors, code = io.StringIO(), io.StringIO(), 0
    app = typer.Typer(add_completion=False)
    app.command()(import_module(f"kvserve.cli.{argv[0].replace('import', 'import_')}").run)
    with tempfile.TemporaryDirectory() as home, chdir(home):
        variables = {"HOME": home, "PATH": home, "HF_HUB_OFFLINE": "1", "COLUMNS": "80"}
        with (
            patch.dict(os.environ, variables, clear=True),
            patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
            redirect_stdout(out),
            redirect_stderr(errors),
        ):
            try:
                app(argv[1:], prog_name="kvserve")
            except SystemExit as end:
                code = int(end.code or 0)
            except KvserveError as error:
                code = error.exit_code
                print(error, file=errors)
    # Which lines of progress are shown depends on the clock.
    remarks = [line for line in errors.getvalue().splitlines() if not re.match(r" *\d+% ", line)]
    return {"exit": code, "stdout": out.getvalue().splitlines(), "stderr": remarks}


if __name__ == "__main__":
    for line in sys.stdin.readlines():
        try:
            result = answer(json.loads(line))
        except Exception as error:
            result = {"crash": repr(error)}
        print(json.dumps(result))
