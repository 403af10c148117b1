from dataclasses import replace

import pytest

from kvserve.backends.sglang.flags import KEY_FILE
from kvserve.planning.planner import make_plan
from tests.sglang.retelling import ARGS, BACKEND, model, plan_args
from tests.support import codes, flag_value, planned


def sglang(changes=None, **facts):
    return planned("sglang", changes, **facts)


def test_the_cpu_gets_its_device_and_a_pool_just_above_the_context():
    changes = {"gpus": "none", "context": "4k", "kv_cache.size": "needed", "kv_cache.precision": "8bit"}
    plan = sglang(changes, gpu="none", model=model("smollm2"))
    assert plan.ok
    assert [flag_value(plan, name) for name in ("--device", "--kv-cache-dtype")] == ["cpu", "fp8_e4m3"]
    assert int(flag_value(plan, "--max-total-tokens")) == plan.memory.capacity_tokens == 4104


def test_a_passed_cpu_device_is_planned_for_the_cpu():
    assert plan_args("--device cpu").decision.request.gpus == ()


@pytest.mark.parametrize(
    ("described", "gpu", "precision", "word", "kind"),
    [
        (model("llama-8b"), "h100", "16bit", "auto", "bf16"),
        (model("llama-8b"), "t4", "bf16", "auto", "f16"),
        (model("llama-8b", dtype="f32"), "h100", "16bit", "auto", "f16"),
        (model("llama-8b", checkpoint_kv="fp8_e4m3"), "h100", "16bit", "bf16", "bf16"),
        (model("llama-8b", checkpoint_kv="fp8_e4m3"), "h100", "auto", "auto", "fp8_e4m3"),
        (model("llama-8b", checkpoint_kv="fp8_e4m3"), "h100", "fp8", "fp8_e4m3", "fp8_e4m3"),
        (model("deepseek-v32"), "b200", "16bit", "bf16", "bf16"),
        (model("deepseek-v32"), "b200", "auto", "auto", "fp8_e4m3"),
        (model("gpt-oss"), "rtx3090", "8bit", "fp8_e5m2", "fp8_e5m2"),
        (model("llama-8b"), "h100", "4bit", "fp8_e4m3", "fp8_e4m3"),
        (model("llama-8b"), "b200", "4bit", "nvfp4", "nvfp4"),
    ],
)
def test_cache_types(described, gpu, precision, word, kind):
    plan = sglang({"kv_cache.precision": precision}, gpu=gpu, model=described)
    assert (flag_value(plan, "--kv-cache-dtype"), plan.settings.k) == (word, kind)


@pytest.mark.parametrize(
    ("version", "named"), [("0.5.16", ["flashinfer", "trtllm_mha"]), ("0.5.21", [None, None])]
)
def test_nvfp4_gets_its_backends_where_sglang_does_not_pick_them(version, named):
    plan = sglang({"kv_cache.precision": "nvfp4"}, gpu="rtx5090", version=version)
    assert plan.ok
    assert [flag_value(plan, f"--{phase}-attention-backend") for phase in ("prefill", "decode")] == named


def test_flash_attention_off_is_the_plain_backend_where_the_model_can_use_it():
    assert flag_value(sglang({"flash_attention": "off"}), "--attention-backend") == "torch_native"
    sinks = sglang({"flash_attention": "off"}, model=model("gpt-oss"))
    assert (sinks.ok, sinks.settings.flash_attention) == (True, True)
    assert "sglang-flash-attention" in codes(sinks, "warning")


def test_the_offload_is_shared_among_the_workers_and_rounded_up():
    changes = {"kv_cache.offload": "64GiB", "kv_cache.size": "needed", "parallel.tensor": 2}
    plan = sglang(changes, gpu="2xh100")
    assert (flag_value(plan, "--hicache-size"), plan.memory.host_bytes) == ("35", 70 * 10**9)
    passed = plan_args("--tp 2 --enable-hierarchical-cache --hicache-size 35", gpu="2xh100")
    assert passed.decision.options.kv_cache.offload == passed.memory.host_bytes == 70 * 10**9


def test_a_passed_host_size_alone_turns_nothing_on():
    assert "--enable-hierarchical-cache" not in plan_args("--hicache-size 100").launch.argv


@pytest.mark.parametrize("args", ["--config mine.yaml", "--config=mine.yaml", "--api-key other"])
def test_nothing_passed_can_displace_the_key(args):
    plan = plan_args(args, {"server.api_key_env": "KEY"})
    assert not plan.ok
    assert KEY_FILE in plan.launch.argv


def test_a_passed_config_makes_the_verdict_unknown():
    assert plan_args("--config mine.yaml").verdict == "unknown"


def test_yarn_lifts_the_limit_that_sglang_would_enforce():
    name = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    scaled = {"model.rope_scaling": {"factor": 4}, "context": "128k"}
    assert sglang(scaled, model=model("qwen3-8b")).launch.env[name] == "1"
    assert name not in sglang({"context": "128k"}, model=model("qwen3-8b")).launch.env


def test_overriding_variables_are_cleared_unless_the_profile_sets_them():
    names = ("SGLANG_MAMBA_SSM_DTYPE", "SGLANG_MAX_NEW_TOKENS_LIMIT")
    plan = sglang({f"backends.sglang.env.{names[0]}": "float16"})
    inheriting = make_plan(plan.profile, plan.backend, replace(plan.facts, environment=frozenset(names)))
    assert inheriting.launch.unset_env == names[1:]
    assert {"sglang-variable-cleared", "sglang-not-modelled"} <= set(codes(inheriting))


def test_only_a_private_server_keeps_its_internal_ports_on_loopback():
    assert (
        sglang().launch.local_env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file://{scratch}/")
    )
    spread = {"parallel.tensor": 2, "parallel.nodes": 2}
    for changes in ({"server.host": "0.0.0.0"}, spread, {ARGS: ["--dp-size", "2"]}):
        assert not sglang(changes).launch.local_env


def test_replicas_see_more_than_the_first_gpu():
    assert plan_args("--dp-size 2", gpu="2xh100").launch.env["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert sglang({BACKEND: "triton"}, gpu="2xh100").launch.env["CUDA_VISIBLE_DEVICES"] == "0"


def test_only_the_cpu_build_is_known_to_start_on_a_cpu():
    changes = {"context": "4k", "kv_cache.size": "needed"}
    assert "sglang-cpu-build" in codes(sglang(changes, gpu="none", model=model("smollm2")), "warning")
    changes["backends.sglang.env.SGLANG_USE_CPU_ENGINE"] = "1"
    assert "sglang-cpu-build" not in codes(sglang(changes, gpu="none", model=model("smollm2")))
