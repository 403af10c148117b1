"""Adding a release touches that release alone. Each test works on a copy."""

import json
import shutil
import sys

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from tests import support
from tests.tools import releases


@pytest.fixture
def copy(tmp_path):
    root = tmp_path / "copy"
    for engine in BACKENDS:
        dumps = releases.stored_dumps(support.ROOT, engine).values()
        for path in (releases.catalogue_path(support.ROOT, engine), *dumps):
            target = root / path.relative_to(support.ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    return root


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("engine", BACKENDS)
def test_each_release_comes_back_byte_for_byte(engine, copy):
    before, catalogue = contents(copy), releases.catalogue_path(copy, engine)
    known, dumps = releases.read_catalogue(catalogue), releases.stored_dumps(support.ROOT, engine)
    assert set(dumps) == set(known)
    for release, dump in dumps.items():
        releases.main(["remove", engine, str(release)], copy)
        assert releases.read_catalogue(catalogue) == {each: known[each] for each in known if each != release}
        assert len(contents(copy)) == len(before) - 1
        typed = dump.with_suffix("").stem.removeprefix("flags-")
        releases.main(["add", engine, typed, "--dump", str(dump)], copy)
        assert contents(copy) == before


def test_a_new_release_lists_what_is_left_to_do(copy, tmp_path, capsys):
    catalogue = releases.catalogue_path(copy, "sglang")
    known = releases.read_catalogue(catalogue)
    dump = json.loads(releases.read_dump(releases.stored_dumps(copy, "sglang")[max(known)]))
    next(flag for flag in dump["flags"] if flag["flag"] == "--page-size")["flag"] = "--leaf-size"
    (tmp_path / "dump.json").write_text(json.dumps(dump))
    releases.main(["add", "sglang", "99.0.0", "--dump", str(tmp_path / "dump.json")], copy)
    classify, gone, newest, pin, _ = capsys.readouterr().out.split("\n- ")[1:]
    assert classify.endswith("effects.toml: --leaf-size")
    assert gone.endswith(": --page-size")
    assert f"NEWEST in history.py from {get_backend('sglang').newest} to 99.0.0" in newest
    assert ".ci/requirements/sglang" in pin
    assert known.items() < releases.read_catalogue(catalogue).items()
    assert (copy / "tests/corpus/sglang/flags-99.0.0.json.gz").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["remove", "vllm", "0.1.0"], "has no release 0.1.0"),
        (["remove", "vllm", "latest"], "is not a release"),
        (["add", "llamacpp", "b9222", "--dump", __file__], "lists no flags"),
        (["add", "llamacpp", "b9222", "--installed", "./absent"], "No such file"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(words, cause, copy):
    before = contents(copy)
    with pytest.raises(SystemExit, match=cause):
        releases.main(words, copy)
    assert contents(copy) == before


@pytest.mark.slow
@pytest.mark.parametrize("engine", BACKENDS)
def test_the_installed_release_is_as_recorded(engine, copy, capsys):
    release, program = str(get_backend(engine).newest), sys.executable
    if engine == "llamacpp":
        release, program = "b9222", support.tool("llama.cpp", "llama-server")
    elif engine == "llamacpp-python":
        support.needs_module("llama_cpp")
    else:
        program = support.tool(f"{engine}-parser", "python")
    before = contents(copy)
    releases.main(["add", engine, release, "--installed", str(program)], copy)
    assert capsys.readouterr().out.endswith("as already recorded.\nNothing is left to do.\n")
    assert contents(copy) == before
