"""Every flag has a class, and one that is not sized leaves no answer that it could make wrong."""

import tomllib
from collections import Counter

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.effects import Kind
from kvserve.core.engines import BACKENDS
from tests.support import LLAMA_8B, codes, planned

TOO_LARGE = LLAMA_8B | {"weights": "60GiB"}


def known_flags(backend):
    return [PassedFlag(flag.names[0], (), (), flag) for flag in backend.catalogue.presence]


def with_args(engine, args, context="8k", **facts):
    return planned(
        engine, {"context": context, f"backends.{engine}.args": args}, **{"gpu": "rtx4090"} | facts
    )


@pytest.mark.parametrize("engine", BACKENDS)
def test_every_flag_of_every_known_release_is_classified(engine):
    backend = get_backend(engine)
    assert [flag.name for flag in known_flags(backend) if backend.effect(flag) is None] == []


@pytest.mark.parametrize("engine", BACKENDS)
def test_only_flags_that_exist_are_listed_and_each_once(engine):
    backend = get_backend(engine)
    stored = tomllib.loads((backend.folder / "effects.toml").read_text())
    idle = stored.pop("idle", {})
    assert set(stored) <= set(Kind)
    listed = Counter(
        name
        for each in stored.values()
        for name in (each if isinstance(each, str) else " ".join(each)).split()
    )
    existing = {
        *backend.catalogue.any_release().by_name,
        *backend.grammar(backend.assume(backend.newest)).by_name,
    }
    assert [name for name, count in listed.items() if count > 1] == []
    assert [name for name in listed if not {name, name.partition(".")[0]} & existing] == []
    assert set(idle) <= set(listed)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("engine", BACKENDS)
def test_no_unsized_flag_leaves_a_yes_or_a_false_no(engine):
    backend = get_backend(engine)
    assert with_args(engine, [], gpu="l40s").verdict == "yes"
    assert with_args(engine, [], shape=TOO_LARGE).memory.fits is False
    newest, seen = backend.grammar(backend.assume(backend.newest)), set()
    for flag in known_flags(backend):
        effect = backend.effect(flag)
        if (
            not effect.does
            or effect in seen
            or flag.known not in newest.flags
            or flag.name == "--hf-overrides"
        ):
            continue
        seen.add(effect)
        args = [
            flag.name,
            *["{}" if "json" in flag.name else "7"] * {"0": 0, "2": 2}.get(flag.known.arity, 1),
        ]
        plan = with_args(engine, args, gpu="l40s")
        assert plan.verdict != "yes", args
        if effect.kind is not Kind.ADDS_HOST and "args-clash" not in codes(plan):
            assert (plan.max_context, plan.memory.fits) == (None, None), args
            assert not (backend.fills_share and plan.memory.capacity_tokens), args
        if effect.kind in (Kind.FREES, Kind.CHANGES, Kind.REDEFINES) and plan.ok:
            assert with_args(engine, args, shape=TOO_LARGE).verdict == "unknown", args
    assert seen


def test_a_second_model_on_a_full_card_is_no_yes():
    plan = with_args("vllm", ["--spec-model", "org/another-8b"])
    assert (plan.verdict, plan.memory.capacity_tokens, plan.max_context) == ("unknown", None, None)
    assert {"name": "draft", "place": "gpu", "bytes": None} in plan.as_json()["memory"]["parts"]


def test_what_does_not_fit_without_an_adapter_does_not_fit_with_it():
    assert "does-not-fit" in codes(with_args("vllm", ["--enable-lora"], shape=TOO_LARGE), "error")


@pytest.mark.parametrize(
    "args", ["--no-enable-lora", "--decode-context-parallel-size 1", "--trust-remote-code"]
)
def test_a_flag_that_does_nothing_to_memory_changes_no_figure(args):
    assert with_args("vllm", args).as_json() == with_args("vllm", []).as_json()


def test_an_unsized_flag_never_lengthens_the_automatic_context():
    shape = LLAMA_8B | {"weights": "17GiB"}
    plain = with_args("vllm", [], "auto", shape=shape).settings.context
    assert 4096 < plain < 32768
    for args in (["--enable-dbo"], ["--mm-processor-kwargs", "{}"]):
        assert with_args("vllm", args, "auto", shape=shape).settings.context == plain


def test_an_override_of_the_config_may_raise_the_limit():
    assert with_args("vllm", [], "256k", gpu="h200").verdict == "no"
    override = ["--hf-overrides", '{"max_position_embeddings": 262144}']
    assert with_args("vllm", override, "256k", gpu="h200").verdict == "unknown"


def test_a_flag_of_a_newer_release_is_unknown():
    assert with_args("vllm", ["--brand-new"], version="0.37.0").verdict == "unknown"


@pytest.mark.parametrize("gpu", ["rtx4090", "none"])
@pytest.mark.parametrize("engine", BACKENDS)
def test_the_figures_are_sums_of_the_parts(engine, gpu):
    memory = planned(engine, {"context": "8k", "kv_cache.offload": "30GiB"}, gpu=gpu).as_json()["memory"]
    total = Counter()
    for part in memory["parts"]:
        total[part["place"]] += part["bytes"] or 0
    assert total["host"] == memory["host_bytes"] > 0
    here = total["host" if gpu == "none" else "gpu"]
    assert here == sum(memory[f"{term}_bytes"] or 0 for term in ("weights", "kv", "overhead"))
