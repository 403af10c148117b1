"""Every key reaches each release as flags that it has, and reads back as it was written."""

import random
from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.arguments import Grammar
from kvserve.backends.llamacpp.helptext import flags_in
from kvserve.core.releases import release
from kvserve.core.units import GIB
from tests import support
from tests.corpus import recorded
from tests.llamacpp import real_parser
from tests.support import codes, flag_value, planned

RELEASES = [str(each) for each in get_backend("llamacpp").catalogue.releases]
CHOICES = {
    "context": [1000, "8k", "64k"],
    "concurrency": [1, 3],
    "max_requests": [None, 3, 16],
    "flash_attention": ["auto", "on", "off"],
    "chunked_prefill": ["auto", "off", 256, 4096],
    "kv_cache.k": ["16bit", "8bit", "bf16", "fp8", "q5_1"],
    "kv_cache.v": ["16bit", "8bit", "4bit"],
    "kv_cache.prefix_caching": [True, False],
    "kv_cache.offload": [0, "4GiB"],
    "kv_cache.full_window": [True, False],
    "kv_cache.overflow": ["error", "shift"],
    "gpu_layers": ["all", 0, 10, 99, 100],
    "model.rope_scaling": [None, {"type": "yarn", "factor": 3}, {"type": "linear", "factor": 2.5}],
}
SHAPE = support.LLAMA_8B | {"max_context": 32768}


def random_plans(backend, version, count=25):
    pick = random.Random(f"{backend} {version}")
    for _ in range(count):
        changes = {key: pick.choice(values) for key, values in CHOICES.items()}
        gpu = pick.choice(["h100", "none"])
        yield planned(backend, changes, shape=SHAPE, gpu=gpu, version=version), gpu


def arguments(plan):
    return list(plan.launch.argv[len(plan.facts.engine.command) :])


def assert_all_known(grammar, plan):
    for flag in grammar.split(arguments(plan)):
        assert flag.known, flag
        assert str(len(flag.values)) == flag.known.arity, flag


@pytest.mark.sampled(3)
@pytest.mark.parametrize("version", RELEASES)
def test_each_release_gets_only_its_own_flags(version):
    for plan, _ in random_plans("llamacpp", version):
        assert_all_known(plan.backend.catalogue.grammar(release(version)), plan)


def test_the_catalogue_is_that_of_the_recorded_help():
    catalogue = get_backend("llamacpp").catalogue
    for path in recorded("llamacpp/recordings/help").glob("*.txt"):
        assert set(flags_in(path.read_text())) == set(catalogue.grammar(release(path.stem)).flags)


def test_an_installed_builds_help_outranks_its_release():
    backend = get_backend("llamacpp")
    for taken_for, flags_of in (("b9222", "b5649"), ("b6191", "b9222")):
        grammar = Grammar(backend.catalogue.grammar(release(flags_of)).flags, is_argparse=False)
        engine = replace(backend.assume(release(taken_for)), grammar=grammar)
        plan = planned("llamacpp", {"kv_cache.prefix_caching": False, "max_requests": 4}, engine=engine)
        assert_all_known(grammar, plan)
        assert plan.ok == ("--no-cache-prompt" in plan.launch.argv) == (flags_of == "b9222")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_the_real_parser_takes_every_command(backend):
    plans = random_plans(backend, real_parser.installed_release(backend))
    real_parser.validate(backend, [arguments(plan) for plan, _ in plans])
    assert real_parser.problems(backend, [["--model", "m.gguf", "--absent"]]) != [None]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("backend", "version"), [*(("llamacpp", each) for each in RELEASES), ("llamacpp-python", "0.3.38")]
)
def test_written_flags_read_back_as_the_same_command(backend, version):
    for plan, gpu in random_plans(backend, version):
        if not plan.ok:
            continue
        passed = plan.backend.grammar(plan.facts.engine).split(arguments(plan))
        read = {
            row.key: value
            for flag in passed
            for row in plan.backend.table
            if row.read and flag.is_called(row.name) and (value := row.read(flag)) is not None
        }
        # What the oldest builds do when no flag says otherwise.
        changes = {"flash_attention": "off"} | ({"kv_cache.overflow": "shift"} if "b" in version else {})
        changes |= plan.backend.combine(read, passed, 1)
        scaling = {key.rpartition(".")[2]: changes.pop(key) for key in list(changes) if "rope_scaling" in key}
        changes["model.rope_scaling"] = scaling or None
        again = planned(backend, changes, shape=SHAPE, gpu=gpu, version=version)
        # Without --kv-unified-per-slot a pool does not say how it was counted, nor so which cap it needs.
        if again.settings.context == plan.settings.context or not plan.decision.options.model.rope_scaling:
            assert again.launch.argv == plan.launch.argv


@pytest.mark.parametrize(
    ("args", "context", "concurrency", "max_requests"),
    [
        ("-c 8192 -np 4", 2048, 4, None),
        ("-c 8192 -np 4 -kvu", 8192, 1, 4),
        ("-c 8192 -np 4 -no-kvu", 2048, 4, None),
        ("-c 8192 -np -1", 8192, 1, 4),
        ("-c 8192 -np 4 -kvu --kv-unified-per-slot 4096", 4096, 2, 4),
    ],
)
def test_passed_slots_are_taken_into_account(args, context, concurrency, max_requests):
    plan = planned("llamacpp", {"backends.llamacpp.args": args.split()})
    assert (plan.settings.context, plan.settings.concurrency) == (context, concurrency)
    assert (plan.decision.options.max_requests, plan.memory.capacity_tokens) == (max_requests, 8192)


@pytest.mark.parametrize(
    ("args", "offload"),
    [("--cache true", 2 * GIB), ("--cache true --cache_size 1000", 1000), ("--cache_size 1000", 0)],
)
def test_two_flags_carry_the_prompt_cache(args, offload):
    plan = planned("llamacpp-python", {"backends.llamacpp-python.args": args.split()})
    assert plan.decision.options.kv_cache.offload == offload


@pytest.mark.parametrize(
    ("version", "wanted", "words"),
    [("b6191", "auto", ["--flash-attn"]), ("b6191", "off", []), ("b6402", "off", ["--flash-attn", "off"])],
)
def test_flash_attention_is_spelt_as_the_release_wants(version, wanted, words):
    argv = planned("llamacpp", {"flash_attention": wanted}, version=version).launch.argv
    assert list(argv[argv.index("--cache-type-v") + 2 : argv.index("--n-gpu-layers")]) == words


def test_only_an_unknown_kernel_is_left_to_the_engine():
    assert flag_value(planned("llamacpp", gpu="rtx4090"), "--flash-attn") == "on"
    assert flag_value(planned("llamacpp", gpu="arc-pro-b70"), "--flash-attn") == "auto"
    assert "llamacpp-flash-attention-off" in codes(planned("llamacpp-python", gpu="arc-pro-b70"))
