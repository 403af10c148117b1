"""Rendered commands and support rules against SGLang 1.0.1 itself. All cases share one process."""

import json
import random
import re

import pytest

from kvserve.backends import get_backend
from kvserve.backends.sglang.flags import KEY_FILE, TABLE
from kvserve.core.releases import release
from kvserve.core.units import MIB
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests.corpus import recorded
from tests.sglang.configs import CONFIGS
from tests.sglang.real_parser import Case, validate
from tests.sglang.retelling import ARGS, BACKEND, card, differences, model, refusals
from tests.support import ROOT, codes, facts_for, planned

SHIPPED = {
    "agents-sglang": "qwen3-8b",
    "deepseek-v2-lite": "deepseek-v2-lite",
    "gpt-oss-20b": "gpt-oss",
    "llama8b-fp8": "llama-8b",
    "quickstart": "smollm2",
    "qwen32b-24gb": "qwen-32b",
}
EVERY_KEY = [
    ("llama-8b", "h100", {"model.revision": "v2", "model.served_name": "mine", "server.api_key_env": "KEY"}),
    ("llama-8b", "h100", {"server.host": "0.0.0.0", "server.port": 9000, "flash_attention": "off"}),
    ("llama-8b", "l40s", {"memory_fraction": 0.9, "max_requests": 32, "chunked_prefill": 1024}),
    ("llama-8b", "h100", {"chunked_prefill": "off", "kv_cache.prefix_caching": False, "context": "max"}),
    (
        "llama-8b",
        "h100",
        {"kv_cache.precision": "fp8", "kv_cache.scales": "/scales.json", BACKEND: "FLASHINFER"},
    ),
    ("llama-8b", "h100", {"kv_cache.size": "8GiB", "kv_cache.offload": "32GiB", "kv_cache.block_size": 16}),
    ("llama-8b", "4xh100", {"parallel.tensor": 2, "parallel.pipeline": 2, "concurrency": 4}),
    ("llama-8b", "2xh100", {"parallel.tensor": 2, "parallel.pipeline": 2, "parallel.nodes": 2}),
    ("llama-8b", "rtx5090", {"kv_cache.precision": "4bit"}),
    ("qwen-32b", "h200", {"model.rope_scaling": {"type": "yarn", "factor": 4}, "context": "128k"}),
    ("qwen-32b", "h200", {"model.rope_scaling": {"type": "linear", "factor": 2}, "context": "64k"}),
    ("qwen3.5", "h200", {"model.rope_scaling": {"factor": 2}, "context": "512k", "kv_cache.size": "needed"}),
    ("gpt-oss", "h100", {"kv_cache.full_window": True, "kv_cache.precision": "8bit"}),
    ("deepseek-v32", "16xb200", {"parallel.tensor": 16, "kv_cache.precision": "16bit"}),
    ("qwen3.5", "h200", {"speculation": {"method": "mtp", "tokens": 2}, "model.vision": "off"}),
    ("qwen3-8b", "h100", {"speculation.model": {"hf": "org/small", "revision": "v2"}}),
    ("llama-8b", "b200", {"speculation": {"method": "eagle3", "model": "org/head"}}),
    ("llama-8b", "h100", {"speculation": {"method": "ngram", "tokens": 5}, "model.adapters": {"a": "org/a"}}),
    ("gemma4", "h200", {"model.vision": "off"}),
    ("qwen3.5", "4xh200", {"model.vision": "on", "parallel": {"tensor": 2, "data": 2}}),
    ("deepseek-v2-lite", "4xh100", {"parallel": {"tensor": 4, "expert": True, "context": 2}}),
    ("deepseek-v2-lite", "4xh100", {"parallel.tensor": 4, "max_requests": 64, ARGS: ["--attn-dp-size", "4"]}),
    ("llama-8b", "mi300x", {"kv_cache.precision": "8bit", "kv_cache.block_size": 16, "context": "8k"}),
    ("gemma4", "mi300x", {}),
    ("deepseek-v2-lite", "mi300x", {"context": "8k"}),
    ("deepseek-v2-lite", "2xmi300x", {"parallel.tensor": 2}),
]
CARDS = [("7.5", 15360), ("8.0", 40960), ("8.6", 24576), ("8.9", 46068), ("9.0", 81559), ("10.0", 183359)]
CARDS += [("10.3", 275040), ("12.0", 32607)]
CHOICES = {
    BACKEND: ["fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "trtllm_mla", "flashmla", "torch_native"],
    "kv_cache.precision": ["fp8_e4m3", "fp8_e5m2", "nvfp4", "fp4_mx_block16", "mxfp8", "auto"],
    "kv_cache.block_size": [8, 16, 48, 64, 128, 512],
}
RARE_CHOICES = {
    "kv_cache.prefix_caching": [False],
    "chunked_prefill": ["off", 1000, 2048],
    "max_requests": [16, 600],
    "kv_cache.size": ["needed"],
    "context": [2048],
    ARGS: [["--enable-deterministic-inference"], ["--disable-decode-cuda-graph"], ["--dtype", "float16"]],
}
FEATURES = {
    "speculation": [
        {"method": "ngram"},
        {"method": "eagle3", "model": "org/head"},
        {"method": "eagle3", "model": "org/head", "tokens": 4},
        {"model": "org/small"},
    ],
    "model.adapters": [{}, {"a": "org/a"}],
    "model.vision": ["on", "off"],
    "parallel": [{"tensor": 4, "context": 2}, {"tensor": 2, "context": 4}, {"pipeline": 2}, {"data": 2}],
}
# SGLang refuses these only in its workers, which the simulation does not start.
LATE = {"sglang-backend-gpu", "sglang-backend-model", "sglang-triton-e4m3", "sglang-cache-type-model"}


def shipped_plan(name, version=None):
    path = ROOT / "profiles" / f"{name}.yaml"
    meant = re.search(r"# Meant for: --gpu (\S+)", path.read_text())
    profile = load_profile(path, {"backend": "sglang"})
    facts = facts_for(profile, "sglang", gpu=meant[1] if meant else "none", version=version)
    return make_plan(profile, get_backend("sglang"), facts)


def keyed_plans(version=None):
    return [
        (name, planned("sglang", changes, gpu=gpu, model=model(name), version=version))
        for name, gpu, changes in EVERY_KEY
        if ARGS not in changes or version in (None, "1.0.1")
    ]


def random_plans(count, seed, features=()):
    dice = random.Random(seed)
    for _ in range(count):
        name = dice.choice(list(CONFIGS))
        changes = {key: dice.choice(values) for key, values in CHOICES.items() if dice.random() < 0.4}
        changes |= {key: dice.choice(values) for key, values in RARE_CHOICES.items() if dice.random() < 0.15}
        changes |= {key: dice.choice(values) for key, values in features if dice.random() < 0.5}
        gpu = ("4x" if features else "") + card(*dice.choice(CARDS))
        yield name, planned("sglang", changes, gpu=gpu, model=model(name, weights=None))


def as_case(name, plan):
    gpus = plan.decision.request.gpus
    device = (gpus[0].capability_text or gpus[0].arch, gpus[0].nominal_bytes // MIB) if gpus else (None, 0)
    files = {path: text.replace("${KEY}", "s3cret: #1") for path, text in plan.launch.files.items()}
    return Case(list(plan.launch.argv[2:]), *device, name, files, dict(plan.launch.env))


def resolve_all(groups):
    results = iter(validate([as_case(*each) for group in groups.values() for each in group]))
    return {title: [(plan, next(results)) for _, plan in group] for title, group in groups.items()}


@pytest.fixture(scope="module")
def resolved():
    shipped = [(config, shipped_plan(name)) for name, config in SHIPPED.items()]
    drawn = [*random_plans(150, 1), *random_plans(60, 2, FEATURES.items())]
    return resolve_all({"shipped": shipped, "keys": keyed_plans(), "random": drawn})


def disagreement(plan, result):
    errors = {error.code for error in refusals(plan)}
    if result.error:
        return None if errors else result.error
    return errors - LATE or (not errors and differences(plan, result.resolved))


def test_every_shipped_profile_is_listed():
    paths = (ROOT / "profiles").glob("*.yaml")
    assert {path.stem for path in paths if load_profile(path).options().model.hf} == set(SHIPPED)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["shipped", "keys"])
def test_sglang_takes_the_rendered_command_and_resolves_it_as_planned(resolved, group):
    for plan, result in resolved[group]:
        assert (codes(plan, "error"), result.error) == ([], None), plan.launch.argv
        assert result.resolved["context_length"] == plan.settings.context
        if plan.decision.request.gpus:
            assert not differences(plan, result.resolved), plan.launch.argv


@pytest.mark.slow
def test_the_cases_use_every_flag_of_the_newest_release(resolved):
    written = {word for plan, _ in resolved["keys"] + resolved["shipped"] for word in plan.launch.argv}
    assert {flag.name for flag in TABLE if release("1.0.1") in flag.releases} <= written


@pytest.mark.slow
def test_the_key_arrives_through_its_file(resolved):
    ((plan, result),) = [each for each in resolved["keys"] if KEY_FILE in each[0].launch.files]
    assert result.resolved["api_key"] in ("s3cret: #1", "<redacted>")
    assert "s3cret" not in " ".join(plan.launch.argv)


@pytest.mark.slow
def test_the_rules_agree_with_sglang_on_random_combinations(resolved):
    found = [
        (plan.launch.argv, why) for plan, result in resolved["random"] if (why := disagreement(plan, result))
    ]
    assert not found
    assert 40 < sum(result.error is None for _, result in resolved["random"]) < 170


@pytest.mark.sampled(1)
@pytest.mark.parametrize("version", ["0.5.9", "0.5.16", "0.5.23", "1.0.1"])
def test_each_release_has_the_flags_and_values_rendered_for_it(version):
    listed = json.loads(recorded(f"sglang/flags-{version}.json").read_text())["flags"]
    flags = {name: flag for flag in listed for name in (flag["flag"], *(flag.get("aliases") or ()))}
    for plan in rendered_for(version):
        for each in plan.backend.grammar(plan.facts.engine).split(plan.launch.argv[2:]):
            flag = flags[each.words[0]]
            assert flag.get("status") not in ("removed", "deprecated")
            assert bool(each.values) == flag["takes_value"]
            assert not flag["choices"] or each.value in flag["choices"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("version", ["0.5.9", "0.5.16", "0.5.23"])
def test_the_catalogue_of_each_older_release_has_the_flags_rendered_for_it(version):
    for plan in rendered_for(version):
        grammar = plan.backend.grammar(plan.facts.engine)
        assert all(
            each.words[0] in grammar and not each.lacks_value for each in grammar.split(plan.launch.argv[2:])
        )


def rendered_for(version):
    return [shipped_plan(name, version) for name in SHIPPED] + [plan for _, plan in keyed_plans(version)]
