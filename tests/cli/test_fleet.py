"""`check` of several profiles, and across an upgrade."""

import json

import pytest

from kvserve.core.errors import UsageError
from kvserve.planning.fleet.upgrade import Upgrade, engine_to_upgrade, read_upgrade
from tests.support import LLAMA_8B, kvserve, planned

BASE = {"backend": "vllm", "target": "h100", "context": "8k", "model": {"hf": "org/model", "shape": LLAMA_8B}}
PROFILES = {
    "a": {"memory_fraction": 0.6},
    "b": {"memory_fraction": 0.6, "server": {"port": 8001}},
    "big": {"context": "128k", "target": "rtx4090"},
    "open": {"server": {"host": "0.0.0.0"}},
    "broken": {"contxt": 1},
    "sglang": {"backend": "sglang"},
    "old": {"backends": {"vllm": {"release": "0.15.0", "args": ["--swap-space", "4"]}}},
}


@pytest.fixture
def check(tmp_path):
    for name, keys in PROFILES.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(BASE | keys))

    def run(words):
        arguments = [f"{word}.yaml" if word in PROFILES else word for word in words.split()]
        return kvserve("check", *arguments, cwd=tmp_path)

    return run


def test_an_invalid_profile_hides_no_other(check):
    result = check("broken a big")
    assert [line.split()[:2] for line in result.stdout.splitlines()[:3]] == [
        ["INVALID:", "broken.yaml:"],
        ["YES:", "a.yaml:"],
        ["NO:", "big.yaml:"],
    ]
    assert (result.returncode, "did you mean" in result.stdout, "does-not-fit" in result.stdout) == (
        2,
        True,
        True,
    )


@pytest.mark.slow
def test_the_json_lists_the_usual_documents(check):
    answer, single = (json.loads(check(f"{words} --json").stdout) for words in ("a broken", "a"))
    assert (answer["ok"], answer["verdict"], "contxt" in answer["profiles"][1]["error"]) == (
        False,
        "no",
        True,
    )
    assert answer["profiles"][0] == single | {"source": "a.yaml", "name": "a"}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("a b --together", 1),
        ("a b --together --set memory_fraction=0.45 --strict", 0),
        ("a open", 0),
        ("a open --strict", 1),
        ("a big", 1),
        ("a sglang --require fp8", 0),
        ("a sglang --require fp8 --gpu amd:96GiB", 5),
        ("a b --ask", 0),
        ("a sglang --engine-version 0.26.0 --strict", 0),
        ("old", 0),
        ("old --upgrade 0.35.0", 1),
        ("sglang --upgrade 0.35.0", 2),
        ("--together", 2),
        ("a b --gpu h1000", 2),
    ],
)
def test_exit_codes(check, words, code):
    result = check(words)
    assert result.returncode == code, result.stdout + result.stderr


@pytest.mark.slow
def test_an_upgrade_concerns_the_profiles_of_its_engine(check):
    old, other = json.loads(check("old sglang --upgrade 0.35.0 --json").stdout)["profiles"]
    assert (old["upgrade"]["before"]["engine_version"], old["engine_version"]) == ("0.15.0", "0.35.0")
    assert {"name": "verdict", "before": "yes", "after": "no"} in old["upgrade"]["changes"]
    assert ("args-unknown-flag" in old["upgrade"]["findings"]["added"], "upgrade" in other) == (True, False)
    assert "yes -> no" in check("old --upgrade 0.35.0").stdout


def test_an_upgrade_tells_the_blocks_the_capacity_and_the_flags():
    def upgrade(keys, gpu):
        return Upgrade(*(planned("vllm", keys, version=each, gpu=gpu) for each in ("0.15.0", "0.35.0")))

    added, removed = upgrade({"kv_cache.size": "4GiB"}, "none").flags
    assert f"--kv-cache-memory-bytes {4 * 2**30}" in added
    assert "VLLM_CPU_KVCACHE_SPACE=4" in removed
    free = upgrade({"kv_cache.precision": "fp8"}, "l40s")
    block, capacity = free.differences
    assert (block, capacity.name) == (("block_size", 16, 64), "capacity_tokens")
    same = Upgrade(free.after, free.after)
    assert (same.differences, same.flags, same.findings) == ([], ([], []), ([], []))


@pytest.mark.parametrize(
    ("text", "engine"),
    [
        ("0.26.0", "vllm"),
        ("0.99.0", "vllm"),
        ("0.5.16", "sglang"),
        ("b9222", "llamacpp"),
        ("llama.cpp@1.0.0", "llamacpp"),
    ],
)
def test_a_release_tells_its_engine(text, engine):
    assert engine_to_upgrade(*read_upgrade(text), {"vllm", "sglang", "llamacpp"}) == engine


def test_a_release_of_two_engines_must_be_named():
    with pytest.raises(UsageError, match=r"sglang@1\.0\.1"):
        engine_to_upgrade(*read_upgrade("1.0.1"), {"sglang", "llamacpp"})
