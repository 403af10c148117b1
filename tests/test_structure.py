"""The shape of the engines' packages, as docs/architecture.md describes it."""

import ast
import re

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from tests.support import ROOT

EVERY_ENGINE_HAS = {"__init__", "backend", "history", "build", "flags", "resolve", "monitor", "commandline"}
EVERY_ENGINE_HAS |= {"container", "logprobs"}
EVERY_CORE_HAS = {"kernels", "layout", "overheads", "memory", "rules", "review"}
RESOLVING = {"resolve", "cache_types", "selection", "prefixes"}
READ_PASSED_FLAGS = RESOLVING | {"flags", "commandline", "backend"}
_RELEASE = re.compile(r"[01]\.\d+(\.\d+)?|b\d{4,5}")


def modules(folder):
    return {path: ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))}


@pytest.mark.parametrize("engine", BACKENDS)
def test_each_engine_has_the_same_files(engine):
    """llama-cpp-python is a second front on llama.cpp, and uses that package's rules and memory model."""
    names = {path.stem for path in get_backend(engine).folder.glob("*.py")}
    assert (EVERY_ENGINE_HAS | (set() if engine == "llamacpp-python" else EVERY_CORE_HAS)) - names == set()


@pytest.mark.parametrize("package", [*BACKENDS, "the rest"])
def test_no_release_number_stands_inside_a_function(package):
    own = [get_backend(engine).folder for engine in BACKENDS]
    folder = get_backend(package).folder if package in BACKENDS else ROOT / "kvserve"
    found = {
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, tree in modules(folder).items()
        if package in BACKENDS or path.parent not in own
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.Lambda)
        for node in ast.walk(function)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _RELEASE.fullmatch(node.value)
    }
    assert found == set()


@pytest.mark.parametrize("engine", BACKENDS)
def test_every_boundary_is_a_change_with_its_evidence(engine):
    """A bare range would be a boundary that nobody can trace."""
    calls = (
        (path, node)
        for path, tree in modules(get_backend(engine).folder).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    )
    bare = [f"{path.name}:{call.lineno}" for path, call in calls if ast.unparse(call.func) == "Releases"]
    assert bare == []


@pytest.mark.parametrize("engine", BACKENDS)
def test_passed_flags_are_read_where_the_request_is_resolved(engine):
    found = {
        f"{path.name}:{node.lineno}"
        for path, tree in modules(get_backend(engine).folder).items()
        if path.stem not in READ_PASSED_FLAGS
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == "passed"
    }
    assert found == set()
