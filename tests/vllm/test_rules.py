"""Each rule on vLLM, with the values on either side of it."""

import random
from dataclasses import replace

import pytest

from kvserve.backends.contract.records import Engine
from kvserve.backends.vllm.build import Build
from kvserve.core.releases import release
from kvserve.core.units import GIB
from kvserve.hardware.machine import Machine
from kvserve.planning.planner import make_plan
from tests.support import LLAMA_8B, codes, few_then_all, flag_value
from tests.vllm.cases import (
    ARGS,
    AWQ,
    FORCED,
    GEMMA_4,
    GPT_OSS,
    HYBRID,
    MLA,
    NEMOTRON,
    SPARSE,
    UNKNOWN,
    VLLM,
    command,
    errors,
    machine,
    plan,
    repaired,
    warnings,
)

TYPE, BLOCK = "kv_cache.precision", "kv_cache.block_size"
SMALL = LLAMA_8B | {"weights": "2GiB"}
MODELOPT = SMALL | {"quantization": "modelopt", "checkpoint_kv": "fp8"}
COMPRESSED = MODELOPT | {"quantization": "compressed-tensors"}
GEMMA_3 = SMALL | {"family": "gemma3", "multimodal": True, "head_dim": 256}
HOST = Machine(is_local=True, ram_bytes=32 * GIB, free_ram_bytes=20 * GIB)


def cpu_build(version="0.32.0", avx512=None):
    return Build(release(version), VLLM.command, True, accelerator="cpu", has_avx512=avx512)


@pytest.mark.parametrize(
    ("wanted", "gpu", "version", "shape", "kind", "backend"),
    [
        ("8bit", "3090", "0.35.0", SMALL, "fp8_e4m3", "FLASHINFER"),
        ("8bit", "3090", "0.35.0", GPT_OSS, "int8_per_token_head", "TRITON_ATTN"),
        ("8bit", "3090", "0.16.0", GPT_OSS, "bf16", "TRITON_ATTN"),
        ("8bit", "t4", "0.23.0", SMALL, "fp8_e4m3", "FLASHINFER"),
        ("8bit", "t4", "0.24.0", SMALL, "int8_per_token_head", "TRITON_ATTN"),
        ("8bit", "h100", "0.35.0", AWQ, "int8_per_token_head", "TRITON_ATTN"),
        ("8bit", "h100", "0.20.2", AWQ, "f16", "FLASH_ATTN"),
        ("8bit", "l40s", "0.35.0", AWQ, "fp8_e4m3", "FLASHINFER"),
        ("8bit", "h100", "0.16.0", SPARSE, "fp8_ds_mla", "FLASHMLA_SPARSE"),
        ("8bit", "3090", "0.30.0", GEMMA_3, "int8_per_token_head", "TRITON_ATTN"),
        ("8bit", "4090", "0.35.0", GEMMA_4, "fp8_e4m3", "TRITON_ATTN"),
        ("4bit", "h100", "0.35.0", SMALL, "nvfp4", "FLASHINFER"),
        ("4bit", "h100", "0.30.0", SMALL, "int4_per_token_head", "TRITON_ATTN"),
        ("4bit", "h100", "0.20.2", SMALL, "turboquant_4bit_nc", "TURBOQUANT"),
        ("4bit", "h100", "0.35.0", MLA, "fp8_e4m3", "FLASHMLA"),
        ("4bit", "mi300x", "0.35.0", SMALL, "int4_per_token_head", "TRITON_ATTN"),
        ("16bit", "v100", "0.19.1", SMALL, "f16", "TRITON_ATTN"),
        ("auto", "h100", "0.35.0", MODELOPT, "fp8_e4m3", "FLASH_ATTN"),
        ("auto", "h100", "0.13.0", MODELOPT, "bf16", "FLASH_ATTN"),
        ("auto", "pro6000", "0.35.0", SPARSE, "fp8_ds_mla", "FLASHINFER_MLA_SPARSE_SM120"),
    ],
)
def test_a_class_comes_to_the_first_type_that_runs(wanted, gpu, version, shape, kind, backend):
    chosen = plan({TYPE: wanted}, gpu=gpu, version=version, shape=shape)
    assert (chosen.errors, chosen.settings.k, chosen.settings.attention_backend) == ((), kind, backend)


@pytest.mark.parametrize(
    ("gpu", "version", "forced", "crashes"),
    [
        ("h100", "0.21.0", None, True),
        ("h100", "0.24.0", None, False),
        ("h100", "0.25.0", None, True),
        ("h100", "0.35.0", None, True),
        ("b200", "0.13.0", None, True),
        ("4090", "0.35.0", None, False),
        ("5090", "0.35.0", None, False),
        ("4090", "0.35.0", "TRITON_ATTN", True),
    ],
)
def test_e5m2_crashes_where_queries_are_quantized(gpu, version, forced, crashes):
    found = errors(plan({TYPE: "fp8_e5m2", FORCED: forced}, gpu=gpu, version=version, shape=SMALL))
    assert found == ["vllm-e5m2-crashes"] * crashes


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("changes", "facts", "code"),
    [
        ({TYPE: "fp8"}, {"shape": AWQ}, "vllm-fp8-float16-model"),
        ({TYPE: "fp8", ARGS: ["--dtype", "half"]}, {"version": "0.13.0"}, "vllm-fp8-float16-model"),
        ({TYPE: "fp8", FORCED: "flash_attn"}, {"gpu": "3090"}, "vllm-forced-backend"),
        ({TYPE: "fp8", ARGS: ["-ac", '{"backend": "FLASH_ATTN"}']}, {"gpu": "3090"}, "vllm-forced-backend"),
        ({FORCED: "FLASH_INFER"}, {}, "vllm-forced-backend"),
        ({TYPE: "fp8", "parallel.tensor": 2}, {"gpu": "h100+3090", "shape": GPT_OSS}, "vllm-fp8-needs-sm89"),
        ({TYPE: "nvfp4"}, {"shape": MLA}, "vllm-no-attention-backend"),
        ({TYPE: "fp8"}, {"gpu": "t4", "model": UNKNOWN}, "vllm-fp8-needs-sm89"),
        ({}, {"gpu": "pro6000", "shape": SPARSE}, "vllm-no-attention-backend"),
        ({}, {"version": "0.20.2", "shape": COMPRESSED}, "vllm-checkpoint-forces-fp8"),
        ({BLOCK: 8}, {}, "vllm-block-size"),
        ({BLOCK: 48}, {"version": "0.16.0"}, "vllm-block-size"),
        ({ARGS: ["--dtype", "bfloat16"]}, {"gpu": "sm75:32GiB"}, "vllm-bfloat16-needs-sm80"),
        ({ARGS: ["--kv-cache-dtype", "float16"]}, {}, "vllm-cache-type-name"),
        ({ARGS: ["--kv-cache-dtype", "nvfp4"]}, {"version": "0.16.0"}, "vllm-cache-type-name"),
        ({ARGS: ["-dp", "2"]}, {}, "vllm-data-parallel-gpus"),
        ({"chunked_prefill": 32, "max_requests": 64}, {}, "vllm-batch-limits"),
        (
            {"chunked_prefill": "off"},
            {"version": "0.26.0", "shape": HYBRID, "gpu": "h200"},
            "vllm-batch-limits",
        ),
        ({"max_requests": 1024}, {"shape": HYBRID}, "vllm-requests-above-state-blocks"),
        ({"kv_cache.offload": "8GiB"}, {"version": "0.20.2", "shape": HYBRID}, "vllm-offload-drops-windows"),
        (
            {"kv_cache.size": "1GiB"},
            {"gpu": machine("h100", free_bytes=30 * GIB)},
            "vllm-fraction-above-free",
        ),
        ({}, {"gpu": HOST, "engine": cpu_build(), "shape": SMALL}, "vllm-fraction-above-free"),
        (
            {TYPE: "fp8", "kv_cache.size": "needed"},
            {"gpu": HOST, "engine": cpu_build(avx512=False), "shape": SMALL},
            "vllm-cpu-cache",
        ),
        ({}, {"gpu": "none"}, "vllm-wrong-build"),
        ({}, {"engine": cpu_build()}, "vllm-wrong-build"),
    ],
)
def test_an_error_names_its_cause_and_its_fix_passes(changes, facts, code):
    refused = plan(changes, **facts)
    assert errors(refused) == [code], refused.findings
    assert repaired(refused).errors == ()


@pytest.mark.parametrize(
    ("changes", "facts", "code"),
    [
        ({"flash_attention": "off"}, {}, "vllm-setting-ignored"),
        ({TYPE: "fp8", "kv_cache.scales": "calculate"}, {"version": "0.28.0"}, "vllm-setting-ignored"),
        ({TYPE: "fp8", "kv_cache.scales": "scales.json"}, {}, "vllm-setting-ignored"),
        ({TYPE: "fp8", "kv_cache.skip_layers": [0]}, {"version": "0.18.0"}, "vllm-setting-ignored"),
        ({TYPE: "fp8", "kv_cache.skip_layers": ["sliding_window", 0]}, {}, "vllm-setting-ignored"),
        ({"kv_cache.skip_layers": [0]}, {}, "vllm-setting-ignored"),
        ({"kv_cache.offload": "8GiB", "kv_cache.prefix_caching": False}, {}, "vllm-setting-ignored"),
        ({}, {"version": "0.14.0", "shape": HYBRID}, "vllm-setting-ignored"),
        ({"kv_cache.offload": "8GiB"}, {"version": "0.20.2", "shape": GPT_OSS}, "vllm-offload-drops-windows"),
        ({BLOCK: 16}, {"shape": HYBRID}, "vllm-block-size-changed"),
        ({BLOCK: 16}, {"version": "0.16.0", "shape": MLA}, "vllm-block-size-changed"),
        ({BLOCK: 16, TYPE: "fp8"}, {"shape": MLA}, "vllm-block-size-changes-backend"),
        ({TYPE: "nvfp4", "context": "8k"}, {"version": "0.20.2"}, "vllm-kernel-doubtful"),
        ({FORCED: "HPC_ATTN"}, {}, "vllm-backend-not-covered"),
        ({ARGS: ["--config", "more.yaml"]}, {}, "vllm-args-not-counted"),
        ({ARGS: ["--api-key", "k"]}, {}, "vllm-key-in-args"),
        ({"kv_cache.size": "40GiB", "memory_fraction": 0.3}, {}, "vllm-size-above-fraction"),
        ({"memory_fraction": 0.97}, {"version": "0.26.0"}, "vllm-memory-beyond-fraction"),
        ({"model.rope_scaling": {"factor": 2}}, {}, "vllm-rope-base-unknown"),
        ({"gpus": "none"}, {}, "vllm-cpu-build-assumed"),
    ],
)
def test_nothing_changes_silently(changes, facts, code):
    warned = plan(changes, **facts)
    assert (errors(warned), code in warnings(warned)) == ([], True), warned.findings


@pytest.mark.parametrize("version", ["0.13.0", "0.20.2", "0.26.0", "0.35.0"])
@pytest.mark.parametrize("gpu", ["4090", "h100"])
def test_a_plain_profile_gets_no_warning(gpu, version):
    assert warnings(plan({"context": "8k"}, gpu=gpu, version=version)) == []


def test_the_float16_crash_has_two_other_ways_out():
    for changes in ({ARGS: ["--dtype", "bfloat16"]}, {FORCED: "FLASHINFER"}):
        assert plan({TYPE: "fp8", **changes}, shape=AWQ).ok


def test_sixteen_bits_are_named_where_auto_would_mean_fp8():
    assert flag_value(plan(shape=MODELOPT), "--kv-cache-dtype") == "bfloat16"
    assert flag_value(plan({TYPE: "auto"}, shape=MODELOPT), "--kv-cache-dtype") == "auto"


def test_the_request_cap_is_lowered_to_the_state_blocks_and_raised_to_the_concurrency():
    hybrid = plan(shape=HYBRID, version="0.26.0")
    assert (flag_value(hybrid, "--max-num-seqs"), errors(hybrid)) == ("128", [])
    assert "vllm-requests-above-state-blocks" in codes(hybrid, "info")
    assert flag_value(command("--enforce-eager", shape=HYBRID), "--max-num-seqs") is None
    assert flag_value(plan({"concurrency": 300, "context": 256}, gpu="l40s"), "--max-num-seqs") == "300"


@pytest.mark.parametrize(("words", "cap"), [("-O3", "128"), ("-O=3", "128"), ("-O 0", None), ("-O0", None)])
def test_the_optimization_shorthands_are_understood(words, cap):
    planned = command(words, shape=HYBRID, version="0.26.0")
    assert (planned.errors, flag_value(planned, "--max-num-seqs")) == ((), cap)


def test_inherited_variables_that_overrule_the_profile_are_taken_out():
    first = plan()
    inherited = frozenset({"VLLM_ATTENTION_BACKEND", "VLLM_API_KEY", "HOME"})
    second = make_plan(first.profile, VLLM, replace(first.facts, environment=inherited))
    assert second.launch.unset_env == ("VLLM_API_KEY", "VLLM_ATTENTION_BACKEND")
    assert warnings(second) == ["vllm-variable"] * 2


def test_data_parallel_copies_keep_their_gpus():
    assert command("-dp 2", gpu="4xh100", changes={"gpus": [1, 3]}).launch.env == {
        "CUDA_VISIBLE_DEVICES": "1,3",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def test_a_server_on_one_machine_keeps_its_inner_sockets_on_loopback():
    assert plan().launch.local_env["VLLM_HOST_IP"] == "127.0.0.1"
    assert plan({"parallel": {"pipeline": 2, "nodes": 2}}).launch.local_env == {}


def test_a_gpu_that_the_build_has_no_code_for_is_refused():
    cuda_13 = Engine(release("0.35.0"), VLLM.command, True, accelerator="cuda", cuda=(13, 0))
    assert errors(plan(gpu="sm61:24GiB", shape=SMALL)) == ["vllm-gpu-too-old"]
    assert errors(plan(gpu="v100", engine=cuda_13, shape=SMALL)) == ["vllm-gpu-too-old"]
    assert errors(plan(gpu="t4", engine=cuda_13, shape=SMALL)) == []


def test_gemma_3_takes_twice_the_memory_before_ampere():
    old, new = (plan(gpu=gpu, shape=GEMMA_3) for gpu in ("v100", "a100"))
    assert (old.settings.k, old.memory.bytes_per_token) == ("f32", 2 * new.memory.bytes_per_token)


def test_a_gpu_build_cannot_use_the_cpu():
    engine = Engine(release("0.35.0"), VLLM.command, True, accelerator="cuda")
    assert errors(
        plan({"gpus": "none", "kv_cache.size": "needed"}, gpu=HOST, engine=engine, shape=SMALL)
    ) == ["vllm-wrong-build"]


@pytest.mark.parametrize(("avx512", "name"), [(True, "fp8"), (False, "auto")])
def test_the_cpu_build_takes_fp8_only_with_avx512(avx512, name):
    changes = {TYPE: "8bit", "context": "4k", "kv_cache.size": "needed"}
    planned = plan(changes, gpu=HOST, engine=cpu_build(avx512=avx512), shape=SMALL)
    assert (planned.verdict, flag_value(planned, "--kv-cache-dtype")) == ("yes", name)
    assert planned.memory.capacity_tokens == 4096 + 128


def test_an_old_cpu_build_is_sized_by_its_variable():
    planned = plan({"kv_cache.size": "4500MiB"}, gpu=HOST, engine=cpu_build("0.16.0"), shape=SMALL)
    assert (planned.launch.env, planned.memory.kv_bytes) == ({"VLLM_CPU_KVCACHE_SPACE": "5"}, 5 * GIB)


def test_parallel_splits_share_the_cache_out():
    def per_token(shape=LLAMA_8B, **split):
        return plan({"parallel": split}, gpu="16xh100", shape=shape).memory.bytes_per_token

    assert [per_token(), per_token(tensor=4), per_token(tensor=16)] == [131072, 32768, 16384]
    assert per_token(pipeline=3) == 11 * 4096
    assert per_token(MLA, tensor=4) == per_token(MLA) == 27 * 576 * 2


@pytest.mark.parametrize("cases", few_then_all(4, 200))
def test_random_profiles_never_crash_and_their_fixes_end(cases):
    choose = random.Random(7).choice
    shapes = [SMALL, AWQ, GPT_OSS, MLA, SPARSE, HYBRID, NEMOTRON, GEMMA_3, GEMMA_4, MODELOPT, COMPRESSED]
    keys = {
        TYPE: ["8bit", "4bit", "auto", "fp8", "fp8_e5m2", "nvfp4", "turboquant_k8v4", "q4_0", "octave_k3v3"],
        BLOCK: [1, 16, 24, 32, 48, 128, 4096],
        FORCED: ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "TRITON_MLA", "FLASHMLA", "ROCM_ATTN"],
        "context": [1, 2048, "max", "model"],
        "concurrency": [2, 300],
        "max_requests": [1, 300, 5000],
        "chunked_prefill": ["off", 8, 4096],
        "memory_fraction": [0.3, 0.99],
        "kv_cache.size": ["needed", "1MiB", "4GiB"],
        "kv_cache.skip_layers": [["sliding_window"], [0, 3, 5], list(range(64))],
        "kv_cache.offload": ["4GiB"],
        "kv_cache.full_window": [True],
        "kv_cache.prefix_caching": [False],
        "kv_cache.scales": ["calculate"],
        "parallel": [{"tensor": 2}, {"pipeline": 2}, {"tensor": 2, "nodes": 2}],
        ARGS: [["--enforce-eager"], ["--dtype", "half"], ["--dtype", "float32"], ["--cpu-offload-gb", "4"]],
    }
    for _ in range(cases):
        changes = {key: choose(values) for key, values in keys.items() if choose([True, False, False, False])}
        facts = {
            "gpu": choose(
                ["t4", "3090", "2xl40s", "h100", "2xh200", "b200", "spark", "mi300x", "amd", "none"]
            ),
            "version": f"0.{choose(range(13, 37))}.0",
            **choose([{"shape": shape} for shape in shapes] + [{"model": UNKNOWN}]),
        }
        first = plan(changes, **facts)
        assert all(error.fix for error in first.errors), (changes, facts)
        assert all(isinstance(word, str) for word in first.launch.argv)
        last = repaired(first, steps=16)
        left = set(errors(last))
        if left == {"cache-size-too-small"}:
            left = set(
                errors(make_plan(last.profile.with_changes({"kv_cache.size": "needed"}), VLLM, last.facts))
            )
            assert left, (changes, facts)
        # No key can make a model smaller, or give a GPU a kernel.
        assert left <= {
            "does-not-fit",
            "vllm-no-attention-backend",
            "vllm-cpu-cache",
            "vllm-checkpoint-forces-fp8",
            "vllm-cache-type-name",
        }, (changes, facts)


@pytest.mark.parametrize(
    ("more", "is_refused"),
    [
        (["--data-parallel-address", "127.0.0.1"], True),
        (["--data-parallel-rpc-port", "13345"], True),
        (["--data-parallel-size-local", "2"], True),
        (["--data-parallel-size-local", "1"], False),
        (["--data-parallel-rank", "1"], False),
        (["--data-parallel-backend", "ray"], False),
    ],
)
def test_copies_need_gpus_here_unless_a_flag_places_them_elsewhere(more, is_refused):
    planned = plan({ARGS: ["--data-parallel-size", "2", *more]}, gpu="h100")
    assert any(finding.code == VLLM.copies_rule.code for finding in planned.findings) == is_refused


@pytest.mark.parametrize(
    ("config", "is_unsized"),
    [
        ('{"backend": "FLASH_ATTN", "flash_attn_version": 3}', False),
        ('{"backend": "FLASH_ATTN", "flash_attn_max_num_splits_for_cuda_graph": 8}', True),
        ("[1]", True),
    ],
)
def test_a_json_attention_config_is_judged_by_its_fields(config, is_unsized):
    planned = plan({"backends.vllm.args": ["--attention-config", config]}, gpu="h100")
    assert any(finding.code == VLLM.unsized_rule.code for finding in planned.findings) == is_unsized
