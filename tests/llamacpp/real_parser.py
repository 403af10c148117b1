"""Arguments put to the real parsers of llama-server and llama-cpp-python, without loading a model."""

import json
import subprocess

from tests import support

_PARSE = """
import argparse, contextlib, io, json, sys
from llama_cpp.server.cli import add_args_from_model, parse_model_from_args
from llama_cpp.server.settings import ModelSettings, ServerSettings, Settings

parser = argparse.ArgumentParser()
add_args_from_model(parser, Settings)
problems = []
for argv in json.load(sys.stdin):
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            parsed = parser.parse_args(argv)
        parse_model_from_args(ModelSettings, parsed), parse_model_from_args(ServerSettings, parsed)
        problems.append(None)
    except SystemExit:
        problems.append(said.getvalue().splitlines()[-1])
    except ValueError as error:
        problems.append(str(error))
print(json.dumps(problems))
"""


def problems(backend_name, argvs):
    """For each list of arguments (what follows the program): the parser's complaint, or None."""
    if backend_name == "llamacpp":
        return [_server_problem(argv) for argv in argvs]
    support.needs_module("llama_cpp")
    asked = support.run_python("-c", _PARSE, input=json.dumps([list(argv) for argv in argvs]))
    assert asked.returncode == 0, asked.stderr
    return json.loads(asked.stdout.splitlines()[-1])


def validate(backend_name, argvs):
    """Fail unless the installed engine takes each list. Render for `installed_release`, as flags change."""
    refused = [pair for pair in zip(argvs, problems(backend_name, argvs), strict=True) if pair[1]]
    assert not refused, refused


def installed_release(backend_name):
    from kvserve.backends import get_backend
    from kvserve.profile.loading import load_profile

    engine = get_backend(backend_name).find(load_profile({"model": "org/model"}).options(backend_name))
    return str(engine.release) if engine else support.unavailable(f"{backend_name} is not installed")


def _server_problem(argv):
    # Flags are handled in order, so --version is reached, and exits with 0, only if all others were taken.
    command = [support.program("llama-server"), *argv, "--version"]
    asked = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return asked.stderr.strip() or f"exit {asked.returncode}" if asked.returncode else None
