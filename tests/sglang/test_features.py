"""Drafts, adapters, towers and split ranks: their memory beside SGLang's own, and what it refuses."""

import json
from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.monitor import Reply, new_monitor
from kvserve.core.units import GIB, MIB
from kvserve.model.config import describe_config
from kvserve.model.source import ModelFacts, source_for
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from kvserve.profile.schema import ModelFiles
from kvserve.supervise.job import Wanted
from kvserve.supervise.verify import verify
from tests.corpus import recorded
from tests.sglang.configs import CONFIGS
from tests.sglang.retelling import ARGS, BACKEND, model, refusals
from tests.support import codes, facts_for, flag_value, recorded_model

HEAD = CONFIGS["qwen3-8b"] | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 32000}
IN_BLOCKS = describe_config(
    recorded_model("Qwen3-30B-A3B").config
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
)
MTP, NGRAM = {"speculation.method": "mtp"}, {"speculation.method": "ngram"}
EAGLE3 = {"speculation": {"method": "eagle3", "model": "org/head"}}
SQL = {"model.adapters": {"sql": "org/sql"}}


def plan_for(described, changes=None, args="", gpu="8xh200", version=None):
    profile = load_profile({"model": "org/model", "context": "8k"}, {ARGS: args.split(), **(changes or {})})
    others = {
        "org/head": describe_config(HEAD | {"max_position_embeddings": 2048}),
        "org/small": recorded_model("Qwen3-0.6B"),
        "org/sql": describe_config({"r": 16, "target_modules": ["q_proj", "v_proj"]}),
    }
    files = {ModelFiles(hf=name): each for name, each in others.items()}
    companions = {key: ModelFacts(source_for(key, prefers_gguf=False), each) for key, each in files.items()}
    described = model(described) if isinstance(described, str) else described
    facts = replace(facts_for(profile, "sglang", gpu, version, described), companions=companions)
    return make_plan(profile, get_backend("sglang"), facts, thorough=False)


def parts(plan, place="gpu"):
    return {part.name: part.size and part.size.likely for part in plan.memory.parts if part.place == place}


@pytest.mark.parametrize(
    "row",
    [json.loads(line) for line in recorded("sglang/pools.jsonl").read_text().splitlines()],
    ids=lambda row: f"{row['model']} {row['args']}",
)
def test_pools_and_weights_are_those_of_sglang(row):
    plan = plan_for(recorded_model(row["model"]), args=row["args"])
    found, ranks = parts(plan), plan.decision.resolved.ranks
    assert (plan.errors, plan.settings.attention_backend) == ((), row["attention_backend"])
    # SGLang's figures lack what NCCL and loading take, which counts most where the pool is small.
    rows, cell = plan.memory.capacity_tokens / ranks.context, plan.memory.bytes_per_token * ranks.context
    slack = 1.01 * GIB if row["model"] == "DeepSeek-V3" else GIB
    assert rows == pytest.approx(row["capacity_tokens"], abs=slack / cell, rel=0.015)
    assert found["weights"] + found.get("tower", 0) == pytest.approx(row["model_bytes"], rel=0.03)
    assert found.get("draft", 0) == pytest.approx(row["draft_bytes"], rel=0.03)
    assert found.get("adapters", 0) == pytest.approx(row["lora_bytes"], rel=0.001)


def test_an_l4_kept_9951_tokens_beside_a_head_of_1_9_gib():
    plans = [
        plan_for("qwen3-8b", each, "--mem-fraction-static 0.85", "l4", "0.5.22") for each in ({}, EAGLE3)
    ]
    assert parts(plans[1])["draft"] == pytest.approx(1.9 * GIB, rel=0.01)
    lost = plans[0].memory.capacity_tokens - plans[1].memory.capacity_tokens
    assert lost == pytest.approx(24_094 - 9_951, rel=0.01)


def test_a_head_that_states_a_short_limit_is_let_through():
    assert plan_for("qwen3-8b", EAGLE3).launch.env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] == "1"


@pytest.mark.parametrize("version", ["0.5.13", "1.0.1"])
def test_a_share_holds_the_draft_and_its_pool_too(version):
    changes = {"speculation.model": "org/small", "memory_fraction": 0.8}
    plan = plan_for("qwen3-8b", changes, gpu="h100", version=version)
    found = parts(plan)
    assert plan.memory.fits is True
    assert sum(found.values()) == pytest.approx(0.8 * 81_079 * MIB, rel=0.001)
    pool = found.get("draft cache") or found["draft cache outside the fraction"]
    assert pool == pytest.approx(plan.memory.capacity_tokens * 28 * 4096, rel=0.001)


def test_an_old_release_loads_the_draft_on_top_of_its_fraction():
    changes, args = {"speculation.model": "org/small"}, "--mem-fraction-static 0.85"
    assert [plan_for("qwen3-8b", changes, args, "h100", each).ok for each in ("0.5.13", "0.5.14")] == [
        False,
        True,
    ]


def test_a_draft_that_was_not_read_leaves_no_capacity():
    plan = plan_for("qwen3-8b", {"speculation.model": "org/unread"})
    assert (plan.memory.fits, plan.memory.capacity_tokens) == (None, None)


def test_adapters_on_a_cpu_are_not_promised():
    doubts = [
        each.field for each in plan_for("qwen3-8b", SQL, gpu="none").findings if "pinned" in each.message
    ]
    assert doubts == ["model.adapters"]


def test_the_name_that_gets_an_adapter_is_told():
    (note,) = (each for each in plan_for("qwen3-8b", SQL).findings if each.code == "sglang-adapter-names")
    assert "org/model:sql" in note.message


def test_adapters_give_the_rank_and_the_modules():
    assert parts(plan_for("qwen3-8b", SQL))["adapters"] == 8 * 36 * 16 * (3 * 4096 + 6144) * 2


def test_offloaded_weights_are_layers_only():
    plan = plan_for("qwen3-8b", args="--cpu-offload-gb 100")
    ends = 2 * 151_936 * 4096 * 2
    assert parts(plan)["weights"] == pytest.approx(ends, rel=0.05)
    assert parts(plan, "host")["weights"] == plan.decision.request.model.weights.total_bytes - ends


def test_quantizing_on_loading_halves_the_layers_and_may_need_them_whole():
    assert parts(plan_for("qwen3-8b", args="--quantization fp8"))["weights"] == pytest.approx(
        9024 * MIB, rel=0.01
    )
    assert "sglang-feature-unknown" in codes(plan_for("qwen3-8b", args="--quantization fp8", gpu="3060"))


@pytest.mark.parametrize(
    ("name", "changes", "args", "version", "code"),
    [
        ("qwen3.5", MTP, "", "0.5.10", "sglang-speculation"),
        ("qwen3.5", MTP | {"speculation.tokens": 300}, "", None, "sglang-speculation"),
        ("llama-8b", {"speculation.model": "org/small"}, "", None, "sglang-speculation"),
        ("qwen3-8b", MTP, "", None, "sglang-speculation"),
        ("qwen3-8b", EAGLE3 | SQL, "", "0.5.18", "sglang-speculation"),
        ("qwen3-8b", NGRAM, "--tp 2 --attn-dp-size 2", None, "sglang-speculation"),
        ("qwen3-8b", NGRAM | {"kv_cache.block_size": 16}, "", None, "sglang-speculation"),
        ("llama-8b", EAGLE3 | {BACKEND: "trtllm_mha"}, "", None, "sglang-speculation"),
        ("qwen3-8b", SQL, "--max-lora-rank 8", None, "sglang-adapters"),
        ("qwen3-8b", {}, "--enable-lora", None, "sglang-adapters"),
        ("qwen3.5", {}, "--language-model-only", None, "sglang-tower"),
        ("gemma4", {}, "--language-model-only", "0.5.23", "sglang-tower"),
        ("qwen3-8b", {}, "--quantization awq", None, "sglang-quantization"),
        ("deepseek-v2-lite", {"parallel.context": 2}, "--tp 2", "0.5.14", "sglang-split"),
        ("qwen3-8b", {"parallel.data": 16}, "", None, "too-few-gpus"),
        (IN_BLOCKS, {}, "--tp 8", "0.5.23", "sglang-split"),
    ],
)
def test_a_refusal_has_a_fix_that_passes(name, changes, args, version, code):
    plan = plan_for(name, changes, args, version=version)
    (error,) = refusals(plan)
    assert error.code == code
    assert make_plan(plan.profile.with_changes(error.set), plan.backend, plan.facts, thorough=False).ok


def test_the_first_release_gives_up_prefixes_for_a_draft_on_recurrent_layers():
    assert "sglang-prefix-cache-off" in codes(plan_for("qwen3.5", MTP, version="0.5.9"))


@pytest.mark.parametrize(
    ("arch", "changes", "code"),
    [
        ("mi300x", {BACKEND: "flashinfer"}, "sglang-backend-gpu"),
        ("mi300x", {"kv_cache.precision": "mxfp8"}, "sglang-cache-type-gpu"),
        ("mi300x", {"kv_cache.precision": "fp8_e5m2"}, "sglang-cache-type-replaced"),
        ("w7900", {}, "sglang-kernel-unknown"),
        ("w7900", {BACKEND: "triton", "kv_cache.precision": "fp8"}, "sglang-kernel-unknown"),
    ],
)
def test_findings_on_rocm_and_their_fixes(arch, changes, code):
    plan = plan_for("llama-8b", changes, gpu=arch)
    finding = next(each for each in plan.findings if each.code == code)
    fixed = make_plan(plan.profile.with_changes(finding.set), plan.backend, plan.facts, thorough=False)
    assert fixed.ok
    assert code not in codes(fixed)


def test_a_share_on_rocm_leaves_room_for_the_workspace_of_aiter():
    changes = {"context": "32k", "memory_fraction": 0.9}
    many, few = (plan_for("llama-8b", changes | {"max_requests": n}, gpu="mi300x") for n in (1024, 512))
    assert few.memory.kv_bytes - many.memory.kv_bytes > 512 * 32 * 128 * (4 * 128 + 8)


@pytest.mark.parametrize("reported", [6000, 12_000])
@pytest.mark.parametrize("is_obeyed", [True, False])
def test_verification_reads_speculation_adapters_and_all_ranks(reported, is_obeyed):
    plan = plan_for("qwen3-8b", EAGLE3 | SQL)
    info = {"dp_size": 1, "dcp_size": 2, "max_total_num_tokens": reported}
    info["speculative_algorithm"] = "EAGLE3" if is_obeyed else None
    models = [{"id": "model", "max_model_len": 8192}, *[{"id": "sql", "parent": "model"}] * is_obeyed]
    pages = {"/server_info": info, "/v1/models": {"data": models}}
    monitor = new_monitor("sglang", ())
    monitor.read("KV Cache is allocated. dtype: torch.bfloat16, #tokens: 6000, K size: 0.41 GB")
    observed = monitor.observe(lambda path: Reply(200, json.dumps(pages.get(path))), "model")
    rows = {row.setting: row.ok for row in verify(Wanted(plan.settings, plan.memory, "all"), observed)}
    assert (rows["speculation"], rows["adapters"], observed.capacity_tokens) == (is_obeyed, is_obeyed, 12_000)
    assert flag_value(plan, "--lora-paths") == "sql=org/sql"
