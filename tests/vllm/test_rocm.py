"""The ROCm rules against the answers of vLLM's own selector, and against public reports."""

from dataclasses import replace
from functools import cache

import pytest

from kvserve.backends.vllm.build import Build
from kvserve.core.names import parse_precision
from kvserve.core.releases import release
from kvserve.core.units import GIB
from kvserve.model.description import Attention, Layer, Model
from tests.corpus import recorded_rows
from tests.support import LLAMA_8B, codes, few_then_all, planned
from tests.vllm.cases import ARGS, FORCED, MLA, VLLM

UNSIZED = ("ultraquant", "octave")


@cache
def _request(gfx, aiter, name, block, connector, forced):
    changes = {
        ARGS: ["--kv-cache-dtype", name],
        FORCED: forced,
        "kv_cache.block_size": block,
        "kv_cache.offload": "8GiB" if connector else None,
        "backends.vllm.env": {"VLLM_ROCM_USE_AITER": "1"} if aiter == "on" else {},
    }
    engine = Build(release("0.35.0"), VLLM.command, has_aiter=aiter != "absent")
    return planned("vllm", changes, gpu=f"{gfx}:64GiB", engine=engine).decision.request


def _ask(row, forced=None):
    name, head = row["kv_dtype"], row["head_size"]
    attention = Attention(32, 8, head, head, sinks=row["sinks"])
    if row["mla"]:
        attention = replace(attention, kv_heads=1, v_head_dim=0, latent_rank=512, sparse=row["sparse"])
    request = _request(row["gfx"], row["aiter"], name, row["block_size"], row["connector"], forced)
    request = replace(request, model=Model((Layer(attention),) * 8, dtype="bf16"))
    kind = "bf16" if name == "auto" else parse_precision(name)
    return VLLM.refusal(request, kind, kind), VLLM.settle(VLLM.resolve(request, kind, kind), 4096)


@pytest.mark.parametrize("percent", few_then_all(5, 100))
def test_verdict_backend_and_block_agree_with_every_row(percent):
    rows, wrong = recorded_rows("vllm/rocm-oracle.jsonl"), []
    for row in rows[:: 100 // percent]:
        refusal, settings = _ask(row)
        # The selector does not see this check, which the backend makes as it is built.
        stops_later = row["kv_dtype"] == "fp8_ds_mla" and row["gfx"] != "gfx950"
        works = row["backend"] and row["late"] != "refused" and not stops_later
        block = row["block_size"] or row.get("default_block_size")
        if bool(works) == bool(refusal) or settings.attention_backend != row["backend"]:
            wrong.append((row, refusal, settings.attention_backend))
        elif works and settings.block_size != block and not row["kv_dtype"].startswith(UNSIZED):
            wrong.append((row, settings.block_size))
    assert len(rows) == 456
    assert not wrong, (len(wrong), wrong[:: max(1, len(wrong) // 4)])


@pytest.mark.slow
def test_a_backend_that_the_selector_also_lists_can_be_forced():
    for row in recorded_rows("vllm/rocm-oracle.jsonl"):
        for name in row["also_valid"]:
            refusal, _ = _ask(row, name)
            assert not refusal or refusal.code == "vllm-e5m2-crashes", (row, name)


def test_the_reported_setups():
    shape = LLAMA_8B | {"weights": "8GiB"}
    fp8 = {"kv_cache.precision": "fp8", "context": 8192}
    slow = planned("vllm", fp8, shape=shape, gpu="7900xtx", version="0.27.1")
    assert (slow.verdict, "vllm-fp8-in-software" in codes(slow, "warning")) == ("yes", True)
    works = planned("vllm", fp8 | {FORCED: "TRITON_ATTN"}, shape=shape, gpu="r9700", version="0.23.0")
    assert (works.verdict, "vllm-fp8-in-software" in codes(works)) == ("yes", False)
    aiter = {"backends.vllm.env": {"VLLM_ROCM_USE_AITER": "1"}, "parallel.tensor": 4, "context": 8192}
    verdicts = [
        planned("vllm", aiter, shape=MLA | {"attention_heads": 128}, gpu="4xmi355x", version=version).verdict
        for version in ("0.13.0", "0.35.0")
    ]
    assert verdicts == ["unknown", "yes"]


def test_a_growing_cache_leaves_more_free_than_on_nvidia():
    amd, nvidia = (
        planned("vllm", {"context": 8192}, gpu=gpu).memory for gpu in ("gfx942:64GiB", "sm90:64GiB")
    )
    assert nvidia.kv_bytes - amd.kv_bytes > GIB
