"""Commands from public threads, against the settings that each was found to have."""

import re

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.commandline import command_line
from kvserve.core.engines import parse_backend
from kvserve.core.names import parse_precision
from kvserve.planning.passed_args import absorb
from kvserve.planning.planner import make_plan
from tests.corpus import recorded_rows
from tests.importing.support import imported, messages, profile_of
from tests.support import LLAMA_8B, facts_for

MUST_REPORT = {
    "vllm-broken-paste": ["8111--gpu-memory-utilization", "0.95 is left out: it is a stray value"],
    "vllm-compose-secret": ["HUGGING_FACE_HUB_TOKEN is a secret"],
    "sglang-compose-script": ["not imported: python3 /patches/prepare.py"],
    "llama-fork-types": ["turbo3 is not a cache type of mainline"],
    "lcp-unresolved-vars": ["$MODEL, $HOST, $PORT, $N_CTX have no value"],
}
# Flags that the corpus leaves over, and that a profile has a key for.
MODELLED = {
    "vllm-dp-short": {"--enable-expert-parallel": ("parallel.expert", True)},
    "llama-windows-carets": {"--cache-ram": ("kv_cache.offload", 0)},
    "llama-ctx-zero": {"--alias": ("model.served_name", "full")},
    "llama-fork-types": {
        "--alias": ("model.served_name", "m"),
        "--kv-unified": ("max_requests", 4),
        "--swa-full": ("kv_cache.full_window", True),
    },
    "llama-docker-hf": {"-ngl": ("gpu_layers", "all"), "-ub": ("chunked_prefill", 1024)},
    "llama-script-vars": {"-ngl": ("gpu_layers", 20)},
    "llama-swap-macro-comment": {"--kv-unified": ("max_requests", 4)},
    "llama-swap-draft": {
        "--model-draft": ("speculation.model.gguf", "/models/Qwen2.5-Coder-1.5B-Instruct-Q8_0.gguf"),
        "-ngl": ("gpu_layers", "all"),
    },
    "lcp-unresolved-vars": {"--n_gpu_layers": ("gpu_layers", "all")},
    "sglang-uv-json": {"--json-model-override-args": ("model.rope_scaling.factor", 4)},
}


def value_at(options, key):
    for part in key.split("."):
        options = getattr(options, part)
    return options


def check_settings(expected, result, options, passed):
    if expected["model"]:
        assert expected["model"] in result.tree["model"].values()
    context = expected.get("context_per_request", expected["context"])
    if context:
        assert options.context == {"auto": "max", "model_max": "model", "model_max/6": "model"}.get(
            context, context
        )
    for wanted, got in zip((expected["k"], expected["v"]), options.wanted_types, strict=True):
        assert got in (("auto", "16bit") if wanted in (None, "turbo3") else (parse_precision(wanted),))
    if expected["flash_attention"]:
        assert options.flash_attention == "on" or options.attention_backend == expected["attention_backend"]
    assert options.kv_cache.prefix_caching is (expected["prefix_caching"] is not False)
    own_fraction = passed.value("--mem-fraction-static")
    assert (float(own_fraction) if own_fraction else options.memory_fraction) == expected["memory_fraction"]
    split = expected["parallelism"]
    assert (options.parallel.tensor, options.parallel.pipeline) == (
        split.get("tensor", 1),
        split.get("pipeline", 1),
    )
    assert options.parallel.data == split.get("data", 1)
    if "sequences" in split:
        assert (options.max_requests or options.concurrency) == split["sequences"]
    if host := expected.get("published_host", expected["host"]):
        assert options.server.host == host
    if port := expected.get("published_port", expected["port"]):
        assert options.server.port == port
    assert (result.release and str(result.release)) == expected.get("engine_version")


def check_rest(row, result, options, passed):
    expected, modelled = row["expected"], MODELLED.get(row["id"], {})
    env = dict(expected["env"])
    if "CUDA_VISIBLE_DEVICES" in env:
        assert ",".join(map(str, options.gpus)) == env.pop("CUDA_VISIBLE_DEVICES")
    env.pop("LLAMA_ARG_ENDPOINT_METRICS", None)  # kvserve always passes --metrics
    assert options.env == env
    for key, value in modelled.values():
        assert value_at(options, key) == value
    leftover = command_line(result.backend).grammar.split(expected["leftover"])
    wanted = [flag.words for flag in leftover if flag.words[0] not in modelled]
    wanted = [(("--enable-chunked-prefill",) if words[0].endswith("=True") else words) for words in wanted]
    kept = [flag.words for flag in passed if not flag.is_called("--mem-fraction-static")]
    assert kept == wanted
    assert ("must_report" in expected) == (row["id"] in MUST_REPORT)
    for words in MUST_REPORT.get(row["id"], ()):
        assert words in messages(result, "warning")
    assert not re.search("placeholder", result.text())


def test_every_command_imports_with_its_settings_and_plans():
    for row in recorded_rows("field/commands.jsonl"):
        result = imported(row["text"])
        profile, backend = profile_of(result), get_backend(result.backend)
        options = profile.options(backend.name)
        passed = command_line(backend.name).grammar.split(options.args)
        try:
            assert backend.name == parse_backend(row["expected"]["engine"])
            check_settings(row["expected"], result, options, passed)
            check_rest(row, result, options, passed)
            findings = absorb(backend, backend.assume(backend.newest), profile).findings
            assert {finding.code for finding in findings} <= {"args-unknown-flag"}
            shaped = profile.with_changes({"model.shape": LLAMA_8B})
            assert make_plan(
                shaped, backend, facts_for(shaped, backend.name, "8xh100"), thorough=False
            ).launch.argv
        except AssertionError as error:
            pytest.fail(f"{row['id']}: {error}\n{result.text()}")
