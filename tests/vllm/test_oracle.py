"""The rules against the answers of vLLM's own backend selector."""

from dataclasses import replace
from functools import cache

import pytest

from kvserve.backends.contract.records import Engine
from kvserve.backends.vllm import kernels
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.releases import release
from kvserve.hardware.catalogue import named_machine
from kvserve.model.description import Attention, Layer, Model
from tests.corpus import recorded_rows
from tests.support import few_then_all
from tests.vllm.cases import VLLM, command


@cache
def _request(name, block):
    flags = ["--kv-cache-dtype", name, *(["--block-size", str(block)] if block else [])]
    return command(flags).decision.request


def _ask(row):
    """The row as a request, with the type passed through in the row's own spelling."""
    name, head = row["kv_dtype"], row["head_size"]
    attention = Attention(128, 8, head, head, sinks=row["sinks"])
    if row["mla"]:
        attention = replace(attention, kv_heads=1, v_head_dim=0, latent_rank=512, sparse=row["sparse"])
    machine = _machine(row["capability"])
    request = replace(
        _request(name, row["block_size"]),
        engine=Engine(release(row["version"]), VLLM.command),
        model=Model((Layer(attention),) * 8, dtype="f16" if name == "float16" else "bf16"),
        machine=machine,
        gpus=machine.gpus,
    )
    kind = VLLM.automatic_type(request) if name == "auto" else parse_precision(name)
    return request, kind if NOMINAL_BITS[kind] < 16 or name == "auto" else VLLM.cache_types(request)[0]


@cache
def _machine(capability):
    return named_machine(f"sm{capability}:48GiB")


@pytest.mark.parametrize("percent", few_then_all(2, 100))
@pytest.mark.parametrize("version", ["0.13.0", "0.16.0", "0.20.2", "0.26.0", "0.30.0", "0.35.0"])
def test_verdict_and_backend_agree_with_every_row(version, percent):
    rows = [row for row in recorded_rows("vllm/oracle.jsonl") if row["version"] == version]
    wrong = []
    for row in rows[:: 100 // percent]:
        request, kind = _ask(row)
        refusal, settings = (
            VLLM.refusal(request, kind, kind),
            VLLM.settle(VLLM.resolve(request, kind, kind), 4096),
        )
        works = row["backend"] and row.get("late") != "refused"
        crashes = refusal and refusal.code == "vllm-e5m2-crashes"
        if row.get("late") != "unknown" and not crashes and bool(works) == bool(refusal):
            wrong.append(("verdict", row, refusal))
        if settings.attention_backend != row["backend"]:
            wrong.append(("backend", row, settings.attention_backend))
        # The selector does not see the indexer of sparse MLA, which needs 64.
        if row.get("default_block_size") not in (None, settings.block_size) and not row["sparse"]:
            wrong.append(("block", row, settings.block_size))
    assert len(rows) > 400
    assert not wrong, (len(wrong), wrong[:: max(1, len(wrong) // 6)])


@pytest.mark.parametrize("percent", few_then_all(2, 100))
def test_a_forced_backend_is_taken_where_the_selector_lists_it(percent):
    wrong = []
    for row in recorded_rows("vllm/oracle.jsonl")[:: 100 // percent]:
        attention = kernels.SPARSE if row["sparse"] else kernels.MLA if row["mla"] else kernels.DENSE
        gpu = round(float(row["capability"]) * 10)
        dtype = "f16" if gpu < 80 or row["kv_dtype"] == "float16" else "bf16"
        layer = (attention, row["head_size"], row["kv_dtype"], dtype, row["sinks"], row["block_size"])
        case = kernels.Case(release(row["version"]), gpu, *layer)
        taken = {
            name
            for name in kernels.KERNELS
            if kernels.KERNELS[name].attention == attention and kernels.select(case, name)
        }
        # With 128 query heads this one is not in the automatic list, so no row lists it.
        if taken - {"FLASH_ATTN_MLA_SPARSE_FA4"} != {row["backend"], *row["also_valid"]} - {None}:
            wrong.append((row, taken))
    assert not wrong, (len(wrong), wrong[:: max(1, len(wrong) // 6)])
