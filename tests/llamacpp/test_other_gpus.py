"""llama.cpp on Vulkan, Metal, ROCm and SYCL: a real Vulkan device, its recordings, and public reports."""

import re
import subprocess
from dataclasses import replace
from itertools import product

import pytest

from kvserve.backends.llamacpp.build import Build
from kvserve.backends.llamacpp.monitor import MONITOR
from kvserve.core.releases import release
from kvserve.hardware.vendor import Accelerator
from tests.corpus import recorded_rows
from tests.llamacpp.serving import plan_here
from tests.supervise.harness import running, write_profile
from tests.support import LLAMA_8B, codes, planned, program
from tests.tiny_models import tiny_model

TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SHADER_SECONDS = 600
QWEN_27B = {
    "layers": 16,  # those with attention
    "hidden_size": 5120,
    "ffn_size": 17408,
    "vocab_size": 248320,
    "attention_heads": 24,
    "kv_heads": 4,
    "head_dim": 256,
    "max_context": 262144,
    "weights": "15.6GiB",
}
PHI_35 = {"layers": 32, "attention_heads": 32, "kv_heads": 32, "head_dim": 96, "weights": "3.68GiB"}


def pair(k, v):
    return {"kv_cache.k": k, "kv_cache.v": v, "flash_attention": "on", "context": 512}


def stays_on_gpu(plan, k, v):
    is_doubted = {"llamacpp-attention-on-cpu", "llamacpp-kernel-unknown"} & set(codes(plan))
    return (plan.settings.k, plan.settings.v, plan.verdict) == (k, v, "yes") and not is_doubted


def test_every_pair_stays_on_a_real_device_exactly_when_the_check_says_so(vulkan, tmp_path):
    model, answers = tiny_model("dense", tmp_path), {}
    for k, v in product(TYPES, TYPES):
        flags = f"-c 512 -ngl 99 -fa on -ctk {k} -ctv {v} -v".split()
        said = subprocess.run(
            [program("llama-fit-params"), "-m", model, *flags], capture_output=True, text=True
        )
        splits = int(re.findall(r"graph splits = (\d+)", said.stderr)[-1])
        plan = plan_here(model, pair(k, v))
        assert plan.decision.request.gpus[0].device == "Vulkan0"
        answers[k, v] = (splits == 2, stays_on_gpu(plan, k, v))
    assert set(answers.values()) == {(True, True), (False, False)}, answers


@pytest.mark.parametrize("build", ["b8224", "b8646", "b9222"])
def test_the_pairs_of_recorded_vulkan_builds(build):
    engine = Build(release(build), ("llama-server",), accelerator=Accelerator.VULKAN)
    rows = recorded_rows("llamacpp/vulkan-kv-pairs.jsonl")
    rows = [row for row in rows if (row["build"], row["model"], row["fa"]) == (build, "tiny-dense", "on")]
    assert len(rows) == 81
    for row in rows[::4] if build != "b8646" else rows:
        plan = planned("llamacpp", pair(row["k"], row["v"]), gpu="7900xtx", engine=engine)
        assert stays_on_gpu(plan, row["k"], row["v"]) == (row["splits"] == 2), row


def on_vulkan(folder, k, v):
    keys = {"backend": "llamacpp", "model": str(tiny_model("dense", folder)), "context": 512}
    keys |= {"kv_cache": {"k": k, "v": v}, "flash_attention": "on"}
    return running(write_profile(folder, keys, health={"stall_timeout": SHADER_SECONDS}))


@pytest.mark.timeout(2 * SHADER_SECONDS)
def test_up_puts_layers_and_cache_on_a_real_device(vulkan, tmp_path):
    with on_vulkan(tmp_path, "q8_0", "q4_0") as up:
        rows = {row["setting"]: row for row in up.ready(seconds=SHADER_SECONDS).verified}
        assert all(row["ok"] is not False for row in rows.values()), rows
        proven = ("k", "v", "gpu_layers", "attention_device", "gpu0_weights_bytes", "gpu0_cache_bytes")
        assert all(rows[setting]["ok"] for setting in proven), rows
        assert "Vulkan0 KV buffer size" in up.log
        assert up.stop() == 0


@pytest.mark.timeout(2 * SHADER_SECONDS)
def test_up_catches_attention_that_fell_to_the_cpu(vulkan, tmp_path):
    # With an unquantized cache the check only warns, so the engine starts.
    with on_vulkan(tmp_path, "bf16", "bf16") as up:
        assert up.ended(SHADER_SECONDS) != 0
        assert "did not do what the profile asks: attention_device" in up.words


def test_a_wrong_vulkan_index_is_reported(vulkan, tmp_path):
    plan = plan_here(tiny_model("dense", tmp_path), {"backends.llamacpp.env.GGML_VK_VISIBLE_DEVICES": "3"})
    assert (plan.decision.request.gpus, "gpu-hidden" in codes(plan, "warning")) == ((), True)


@pytest.mark.parametrize(
    ("gpu", "version", "k", "v", "stays"),
    [
        ("m4-pro:48GiB", "b9222", "q4_0", "q4_0", True),
        ("m4-pro:48GiB", "1.0.0", "q8_0", "q4_0", False),
        ("m4-pro:48GiB", "1.0.0", "iq4_nl", "iq4_nl", False),
        ("m4-pro:48GiB", "1.0.0", "fp8_e4m3", "fp8_e4m3", False),
        ("7900xtx", "b10639", "q8_0", "q5_0", False),
        ("7900xtx", "b10470", "q4_0", "q4_0", True),
        ("7900xtx", "1.0.0", "q8_0", "q5_0", True),
        ("arc-pro-b60", "1.0.0", "q8_0", "q8_0", True),
        ("arc-pro-b60", "1.0.0", "iq4_nl", "q8_0", False),
    ],
)
def test_pairs_on_other_gpus(gpu, version, k, v, stays):
    plan = planned("llamacpp", pair(k, v), shape=QWEN_27B, gpu=gpu, version=version)
    assert stays_on_gpu(plan, k, v) == stays


def test_a_cache_that_fills_a_macs_working_set_is_refused():
    changes = {"context": 131072, "kv_cache.precision": "f16"}
    assert planned("llamacpp", changes, shape=LLAMA_8B | PHI_35, gpu="apple-macos14:64GiB").verdict == "no"


def test_a_cache_that_ran_a_radeon_out_of_memory_is_refused():
    changes = {"context": 32768, "kv_cache.precision": "f16"}
    model = planned("llamacpp", changes, shape=QWEN_27B).decision.request.model
    # The GGUF tells what a shape does not: its embedding, which stays on the host, is Q4_K.
    model = replace(model, weights=replace(model.weights, embedding_bytes=248320 * 5120 * 9 // 16))
    assert planned("llamacpp", changes, model=model, gpu="9060xt").verdict == "no"


def test_metals_late_lack_of_memory_is_the_cause():
    monitor = MONITOR()
    monitor.read("error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)")
    monitor.read("srv  main: model loaded")
    assert "iogpu.wired_limit_mb" in monitor.diagnosis().fix
