"""The public configs, and figures that can be worked by hand."""

import json

from kvserve.model.config import describe_config
from tests.accuracy.report import Row
from tests.support import LLAMA_8B, planned, reference

KIB, MIB, GIB = 2**10, 2**20, 2**30
QWEN_32B = {"layers": 64, "attention_heads": 40, "kv_heads": 8, "head_dim": 128, "max_context": 32768}
QWEN_32B |= {"weights": "18926MiB", "hidden_size": 5120, "ffn_size": 27648, "vocab_size": 152064}


def worked_figures():
    def memory(backend, shape, changes=None, gpu="b200"):
        return planned(backend, changes, shape=shape, gpu=gpu).memory

    llama_70b = LLAMA_8B | {"layers": 80, "attention_heads": 64}
    mha_13b = LLAMA_8B | {"layers": 40, "attention_heads": 40, "kv_heads": 40}
    figures = {
        f"{name} per token, {backend}": (memory(backend, shape).bytes_per_token, expected)
        for backend in ("vllm", "sglang", "llamacpp")
        for name, shape, expected in (
            ("8B", LLAMA_8B, 128 * KIB),
            ("70B", llama_70b, 320 * KIB),
            ("13B", mha_13b, 819_200),
        )
    }
    figures["8B at 128k"] = (memory("llamacpp", LLAMA_8B, {"context": "128k"}).kv_bytes, 16 * GIB)
    for k, v, mib, fits in (("f16", "f16", 8192, False), ("q8_0", "q4_0", 3328, True)):
        on_4090 = memory(
            "llamacpp", QWEN_32B, {"context": "32k", "kv_cache.k": k, "kv_cache.v": v}, "rtx4090"
        )
        figures[f"32B in {k}/{v}"] = ((on_4090.kv_bytes, on_4090.fits), (mib * MIB, fits))
    wrong = tuple(
        f"{name}: {got}, not {expected}" for name, (got, expected) in figures.items() if got != expected
    )
    return Row(
        "Worked figures", "exact", len(figures), f"{len(figures) - len(wrong)} exact", not wrong, wrong
    )


def public_configs():
    paths = sorted(path for path in reference("models/configs").iterdir() if "hf_quant" not in path.name)
    models = [describe_config(json.loads(path.read_text())) for path in paths]
    sized, unknown = [], []
    for model in models:
        plans = [planned(backend, model=model, gpu="b200") for backend in ("vllm", "sglang")]
        unsized = [plan for plan in plans if not plan.memory.kv_needed_bytes]
        if not unsized:
            sized.append(model)
        elif all(plan.verdict != "yes" for plan in unsized):
            unknown.append(model)
    families = ", ".join(sorted({model.family for model in unknown}))
    return Row(
        "config.json of public models",
        "70 sized; the rest unknown or refused",
        len(models),
        f"{len(sized)} sized, {len(unknown)} unknown or refused on vLLM or SGLang",
        len(sized) >= 70 and len(sized) + len(unknown) == len(models),
        (f"Unknown: {families}.",),
    )


def rows():
    return [public_configs(), worked_figures()]
