"""Verification reads the served model's own figures, whatever else the engine loads and logs."""

import json
from pathlib import Path

import pytest

from kvserve.backends.contract.monitor import Reply, new_monitor
from kvserve.supervise.prepare import make_job
from kvserve.supervise.verify import contradiction, verify
from tests.support import flag_value, planned

ATTENTION_ON_CPU = (Path(__file__).parent / "recordings/llama-server-1.0.0-attention-on-cpu.log").read_text()
POOL = "KV Cache is allocated. dtype: torch.{}, #tokens: 4096"
REPLICAS = ["--attn-dp-size", "4"]
DRAFT = ["--speculative-algorithm", "NGRAM"]


def observe(backend, log, argv=(), info=None):
    monitor = new_monitor(backend, argv)
    for line in log.splitlines():
        monitor.read(line)
    return monitor.observe(lambda path, body=None: Reply(200, json.dumps(info)), "model")


def sglang_plan(args, **changes):
    changes |= {"context": 4096, "parallel.tensor": 4, "backends.sglang.args": args}
    return planned("sglang", changes | {"kv_cache.size": "needed"}, gpu="4xh100")


@pytest.mark.parametrize(
    "info",
    [{"dp_size": 1, "attn_dp_size": 4}, {"dp_size": 4, "enable_dp_attention": True}],
    ids=["1.0", "0.5"],
)
@pytest.mark.parametrize(
    "changes", [{"concurrency": 16}, {"concurrency": 128}, {"concurrency": 30, "max_requests": 30}]
)
def test_sglang_replicas_count_together(info, changes):
    plan = sglang_plan(REPLICAS, **changes)
    cap = int(flag_value(plan, "--max-running-requests") or 8192) // 4

    def verdict(tokens):
        log = f"max_total_num_tokens={tokens}, chunked_prefill_size=1, "
        log += f"max_running_requests={cap}, context_len=4096"
        return contradiction(verify(make_job(plan).wanted, observe("sglang", log, info=info)))

    assert verdict(plan.memory.capacity_tokens) is None
    assert "concurrency is" in verdict(plan.memory.capacity_tokens - 4096)


@pytest.mark.parametrize(
    ("args", "concurrency", "cap"), [(DRAFT, 48, None), (DRAFT, 64, "64"), ([], 64, None)]
)
def test_sglang_gets_a_cap_where_its_own_is_too_low(args, concurrency, cap):
    assert flag_value(sglang_plan(args, concurrency=concurrency), "--max-running-requests") == cap


@pytest.mark.parametrize(
    ("asked", "pools", "kind"),
    [
        ("fp8_e4m3", ["float8_e4m3fn", "bfloat16"], "fp8_e4m3"),
        ("fp8_e4m3", ["bfloat16", "float8_e4m3fn"], "fp8_e4m3"),
        ("auto", ["bfloat16", "float8_e4m3fn"], "bf16"),
        ("fp8_e4m3", ["bfloat16"], "bf16"),
    ],
)
def test_sglang_with_a_pool_for_a_draft(asked, pools, kind):
    assert observe("sglang", "\n".join(map(POOL.format, pools)), info={"kv_cache_dtype": asked}).k == kind


def table(*rows, model="Model"):
    lines = (f"  attention |    16 | {backend:<30} | {modules}" for backend, modules in rows)
    return "\n".join([f"INFO [utils.py] Backends selected for {model} (/models/{model}):", *lines, ""])


TOWER, TEXT = "visual.blocks.[0-26].attn.attn", "language_model.model.layers.[0-3, 8].self_attn.attn"


@pytest.mark.parametrize(
    ("asked", "rows", "backend"),
    [
        (None, [("FLASH_ATTN", TOWER), ("FLASHINFER", TEXT)], "FLASHINFER"),
        (None, [("FLASH_ATTN", f"{TOWER}, {TEXT}"), ("TRITON_ATTN", TEXT)], "FLASH_ATTN"),
        (None, [("DEEPSEEK_V32_INDEXER", TEXT), ("FLASHMLA_SPARSE", TEXT)], "FLASHMLA_SPARSE"),
        (None, [("FLASH_ATTN", "encoder.layer.[0-5].attention")], "FLASH_ATTN"),
        ("FLASHINFER", [("FLASH_ATTN", "eyes.[0-26].attn"), ("FLASHINFER", TEXT)], "FLASHINFER"),
        ("ROCM_AITER_FA", [("FLASH_ATTN", TEXT)], "ROCM_AITER_FA"),
        ("FLASH_ATTN", [("FLASH_ATTN", TOWER), ("TRITON_ATTN", TEXT)], "TRITON_ATTN"),
    ],
)
def test_vllm_names_the_backend_of_the_language_model(asked, rows, backend):
    argv = ["--attention-backend", asked] if asked else []
    assert observe("vllm", table(*rows), argv).attention_backend == backend


def test_vllm_with_a_draft_that_has_its_own_cache_type():
    log = "Using fp8 data type to store kv cache\n"
    log += "config: dtype=torch.bfloat16, max_seq_len=8, kv_cache_dtype=auto,\n"
    log += table(("FLASH_ATTN", TEXT)) + table(("FLASHINFER [kv_cache=fp8]", TEXT), model="Draft")
    assert observe("vllm", log, ["--speculative-config", '{"kv_cache_dtype": "fp8"}']).k == "bf16"


@pytest.mark.parametrize(
    ("argv", "old", "new", "on_gpu"),
    [
        ([], "", "", False),
        (["--n-cpu-ffn", "32"], "", "", None),
        (["-ncffn", "32"], "", "", None),
        ([], "splits = 66", "splits = 98 / 66", None),
        ([], "splits = 66", "splits = 98 (with bs=512), 66 (with bs=1)", None),
        ([], "iq4_nl", "q8_0", None),
        ([], "splits = 66", "splits = 2\nalloc_compute_meta: graph splits = 111", True),
        ([], "splits = 66", "splits = 66\nalloc_compute_meta: graph splits = 1", False),
    ],
)
def test_llama_server_with_other_work_on_the_cpu(argv, old, new, on_gpu):
    assert observe("llamacpp", ATTENTION_ON_CPU.replace(old, new), argv).attention_on_gpu is on_gpu
