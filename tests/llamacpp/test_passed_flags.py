"""Flags in `args` that change the model's metadata, or where its weights are."""

import pytest

from kvserve.core.units import GIB
from kvserve.hardware.machine import Machine
from tests.llamacpp.test_rules import args
from tests.support import LLAMA_8B, codes, flag_value, planned

SHORT = LLAMA_8B | {"family": "llama", "max_context": 32768}
SCALED = {"context": "64k", "model.rope_scaling": {"factor": 2}}
EXPERTS = LLAMA_8B | {"weights": "60GiB", "experts": 128}
NO_BOS = "tokenizer.ggml.add_bos_token=bool:false"


@pytest.mark.parametrize(
    ("override", "changes", "verdict"),
    [
        (NO_BOS, {}, "yes"),
        ("llama.context_length=int:65536", SCALED, "yes"),
        (f"{NO_BOS},llama.context_length=int:65536", SCALED, "yes"),
        (NO_BOS, SCALED, "no"),
        ("qwen2.context_length=int:65536", SCALED, "no"),
        ("llama.context_length=int:4096", {"context": "8k"}, "no"),
        (f"{NO_BOS},llama.block_count=int:4", {}, "unknown"),
    ],
)
def test_an_override_is_unsized_only_where_it_can_change_a_layer(override, changes, verdict):
    plan = planned("llamacpp", changes | args(f"--override-kv {override}"), shape=SHORT, version="b9222")
    assert plan.verdict == verdict
    assert codes(plan, "error") == ["llamacpp-context-capped"] * (verdict == "no")


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("gpt_oss", "gpt-oss"), ("mistral", "llama"), ("qwen3_moe", "qwen3moe"), ("nemotron_h", "nemotron_h")],
)
def test_the_cap_is_lifted_under_the_name_that_the_gguf_has(family, architecture):
    plan = planned("llamacpp", SCALED, shape=SHORT | {"family": family}, version="b9222")
    assert flag_value(plan, "--override-kv") == f"{architecture}.context_length=int:65536"


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("llamacpp", "--gpt-oss-20b-default"),
        ("llamacpp", "--fim-qwen-1.5b-default"),
        ("llamacpp", "--docker-repo ai/other"),
        ("llamacpp-python", "--kv_overrides llama.context_length=int:65536"),
    ],
)
def test_a_flag_that_redefines_the_model_puts_its_limit_in_doubt(backend, words):
    plan = planned(backend, {"context": "64k"} | args(words, backend), shape=SHORT)
    assert (plan.verdict, plan.memory.capacity_tokens) == ("unknown", None)
    assert "args-unknown-flag" not in codes(plan)


@pytest.mark.parametrize(
    ("words", "version", "is_mapped"),
    [
        ("--load-mode auto", "1.0.0", True),
        ("-lm mmap", "1.0.0", True),
        ("-lm mmap+mlock", "1.0.0", False),
        ("-lm none", "1.0.0", False),
        ("--no-mmap --mmap", "b9222", True),
        ("--mmap --no-mmap", "b9222", False),
        ("--mlock --mmap", "b9222", False),
    ],
)
def test_only_mapped_experts_may_outgrow_the_ram(words, version, is_mapped):
    machine = Machine(ram_bytes=32 * GIB, free_ram_bytes=32 * GIB)
    plan = planned("llamacpp", {"context": "8k"} | args(words), shape=EXPERTS, gpu=machine, version=version)
    assert plan.memory.fits is (None if is_mapped else False)


@pytest.mark.parametrize(
    ("words", "is_known"),
    [("--cpu-moe", True), ("-ncmoe 4", True), ("-ot exps=CPU", False)],
)
def test_no_host_figure_is_given_for_weights_that_a_flag_moves_there(words, is_known):
    memory = planned(
        "llamacpp", {"gpu_layers": 4} | args(f"--no-mmap {words}"), shape=EXPERTS, version="b9222"
    ).as_json()["memory"]
    (weights,) = (part for part in memory["parts"] if (part["name"], part["place"]) == ("weights", "host"))
    assert (weights["bytes"] is not None, memory["host_bytes"] is not None) == (is_known, is_known)
