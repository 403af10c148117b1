"""Each rule, and the failures that people reported, retold as profiles."""

import pytest

from kvserve.backends.llamacpp.build import Build
from kvserve.core.releases import release
from kvserve.core.units import GIB
from kvserve.hardware.machine import Machine
from kvserve.model.description import Model, Weights
from tests.support import LLAMA_8B, codes, flag_value, planned

Q8 = {"kv_cache.precision": "q8_0"}
Q8_KEYS = {"kv_cache.k": "q8_0", "kv_cache.v": "f16"}
MIXED = {"kv_cache.k": "q8_0", "kv_cache.v": "q4_0"}
STATE = {"kind": "gated-delta", "conv_values": 30720, "ssm_values": 786432}


def shape(layers, heads, kv_heads, head_dim, weights=None, max_context=262144, **more):
    sizes = {"layers": layers, "attention_heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return sizes | {"max_context": max_context} | ({"weights": weights} if weights else {}) | more


def all_but_every(period, layers, **keys):
    return {"layers": [at for at in range(layers) if (at + 1) % period], **keys}


MLA = {"layers": 61, "attention_heads": 128, "kv_lora_rank": 512, "max_context": 163840}
WINDOWED = LLAMA_8B | {"family": "cohere2", "groups": [all_but_every(4, 32, sliding_window=4096)]}
HYBRID = shape(64, 24, 4, 256, "15.4GiB", family="qwen3_5_text", groups=[all_but_every(4, 64, state=STATE)])
GEMMA4 = shape(30, 16, 2, 512, "12.48GiB")
GEMMA4["groups"] = [all_but_every(6, 30, kv_heads=8, head_dim=256, sliding_window=1024)]
GEMMA4_E4B = shape(42, 8, 2, 512, "7.62GiB")
GEMMA4_E4B["groups"] = [
    all_but_every(6, 24, head_dim=256, sliding_window=512),
    {"layers": "24-41", "shares_kv": True},
]


def args(words, backend="llamacpp"):
    return {f"backends.{backend}.args": words.split()}


def build(version, **changes):
    return Build(release(version), ("llama-server",), **changes)


# The report, the finding that it must yield, the profile, and the facts.
FAILURES = [
    ("llama.cpp#10378", "llamacpp-quantized-v-needs-flash-attention", Q8 | {"flash_attention": "off"}, {}),
    ("llama.cpp#28524", "cache-type-substituted", {"kv_cache.v": "q4_0"}, {"version": "b10819"}),
    ("llama.cpp#28524 on 1.0", "llamacpp-cache-converted", {"kv_cache.v": "q4_0"}, {}),
    (
        "ollama#15043",
        "llamacpp-quantized-v-needs-flash-attention",
        Q8 | {"flash_attention": "on"},
        {"shape": LLAMA_8B | {"family": "grok"}},
    ),
    (
        "llama.cpp#12352",
        "llamacpp-attention-on-cpu",
        Q8 | {"context": 4000},
        {"version": "b4876", "gpu": "rtx3060", "shape": shape(48, 16, 8, 256)},
    ),
    (
        "llama.cpp#8918",
        "cache-type-substituted",
        {"kv_cache.k": "q8_0", "flash_attention": "on"},
        {"gpu": "m4"},
    ),
    ("ollama#16723", "llamacpp-head-size-not-in-blocks", Q8, {"shape": LLAMA_8B | {"v_head_dim": 72}}),
    ("llama.cpp#25871", "llamacpp-mla-mixed-types", Q8_KEYS, {"shape": MLA}),
    ("ollama#8332", "quality-4bit-keys", {"kv_cache.precision": "q4_0"}, {}),
    ("lemonade#3276", "llamacpp-shared-pool", {"context": "128k", "max_requests": 4}, {}),
    (
        "llama.cpp#22140",
        "llamacpp-context-capped",
        {"context": "64k", "model.rope_scaling": {"factor": 2, "original_context": 32768}},
        {"version": "b8850", "shape": shape(36, 32, 8, 128, max_context=40960)},
    ),
    ("flexllama#15", "args-bad-value", args("--flash-attn --main-gpu 0"), {"version": "b6402"}),
    ("llama.cpp#14157", "llamacpp-prefix-reuse-limited", {}, {"version": "b5648", "shape": WINDOWED}),
    (
        "llama.cpp#13581",
        "does-not-fit",
        Q8 | {"context": "model"},
        {
            "gpu": Machine(ram_bytes=128 * GIB, free_ram_bytes=128 * GIB),
            "shape": shape(
                48, 40, 8, 128, None, 10485760, groups=[all_but_every(4, 48, attention_chunk=8192)]
            ),
        },
    ),
    ("llama.cpp#10560", "llamacpp-partial-offload", Q8 | {"gpu_layers": 1}, {"gpu": "rtx4090"}),
]
PYTHON_FAILURES = [
    (
        "llama-cpp-python#1335, textgen#6168",
        "llamacpp-quantized-v-needs-flash-attention",
        "--type_k 8 --type_v 8",
    ),
    ("textgen#6168", "args-bad-value", "--type_k 4 --type_v 4"),
]
SUCCESSES = [
    ("RTX 3090, 200k", {"kv_cache.precision": "q4_0", "context": 200000}, "rtx3090", "b9235", HYBRID),
    ("RX 7900 XTX", Q8 | {"context": "64k"}, "rx7900xtx", "b9222", HYBRID | {"weights": "17GiB"}),
    (
        "RTX 4060",
        Q8 | {"context": "8k", "chunked_prefill": 256, "gpu_layers": 33},
        "sm89:7.62GiB",
        "b10282",
        shape(32, 16, 4, 256, "6.15GiB", groups=[all_but_every(4, 32, state=STATE)]),
    ),
    ("T4, Gemma 4", {"context": "16k", "concurrency": 2}, "t4", "b8854", GEMMA4),
    ("M4, Gemma 4 E4B", {"context": "64k"}, "m4", "b8680", GEMMA4_E4B),
]


@pytest.mark.parametrize(("report", "code", "changes", "facts"), FAILURES, ids=[row[0] for row in FAILURES])
def test_a_reported_failure_is_found(report, code, changes, facts):
    assert code in codes(planned("llamacpp", changes, **facts))


@pytest.mark.parametrize(("report", "code", "words"), PYTHON_FAILURES)
def test_a_reported_failure_of_llama_cpp_python_is_refused(report, code, words):
    plan = planned("llamacpp-python", args(f"{words} --flash_attn false", "llamacpp-python"))
    assert code in codes(plan, "error")


@pytest.mark.parametrize(("report", "changes", "gpu", "version", "model"), SUCCESSES)
def test_a_reported_success_is_not_refused(report, changes, gpu, version, model):
    plan = planned("llamacpp", changes | {"flash_attention": "on"}, gpu=gpu, version=version, shape=model)
    assert plan.errors == ()
    assert not {"cache-type-substituted", "llamacpp-attention-on-cpu"} & set(codes(plan))


def test_the_translation_removes_other_reported_failures():
    # llama.cpp#11681: slots divided the context.
    split = planned("llamacpp", {"context": 163840, "concurrency": 6}, shape=MLA, gpu="none")
    assert flag_value(split, "--ctx-size") == str(6 * 163840)
    # llama.cpp#10378 and llama-cpp-python#1335: flash attention was off by default.
    assert "--flash-attn" in planned("llamacpp", Q8, version="b5649").launch.argv
    assert flag_value(planned("llamacpp-python", Q8), "--flash_attn") == "true"
    # llama.cpp#23652, and a log in which --fit cut the context: the engine chose slots and context itself.
    plain = planned("llamacpp", {"context": "128k"}, version="b7960")
    assert [flag_value(plain, flag) for flag in ("--parallel", "--ctx-size", "--fit")] == [
        "1",
        "131072",
        "off",
    ]


@pytest.mark.parametrize(
    ("engine", "pair"),
    [
        (build("b7700"), ("q8_0", "q8_0")),
        (build("b10819"), ("q8_0", "q8_0")),
        (build("0.5.0"), ("q8_0", "q4_0")),
        (build("b7700", cuda_pairs="all-quants"), ("q8_0", "q4_0")),
        (build("b9222", cuda_pairs="any"), ("q8_0", "q4_0")),
        (build("1.0.0", cuda_pairs="equal"), ("q8_0", "q8_0")),
        (build("b7700", accelerator="vulkan"), ("q8_0", "q8_0")),
    ],
)
def test_a_mixed_pair_is_kept_only_where_it_stays_on_the_gpu(engine, pair):
    plan = planned("llamacpp", MIXED, engine=engine)
    assert (plan.settings.k, plan.settings.v) == pair
    assert plan.ok


@pytest.mark.parametrize(("version", "v"), [("0.3.35", "q8_0"), ("0.3.36", "q4_0")])
def test_llama_cpp_python_has_the_rules_of_the_llama_cpp_inside(version, v):
    assert planned("llamacpp-python", MIXED, version=version).settings.v == v


@pytest.mark.parametrize(
    ("code", "severity", "changes", "facts"),
    [
        ("attention-on-cpu", "error", {"kv_cache.precision": "iq4_nl"}, {}),
        ("attention-on-cpu", "error", {"kv_cache.k": "q8_0", "kv_cache.v": "iq4_nl"}, {}),
        ("attention-on-cpu", "error", {"kv_cache.precision": "q5_1"}, {"version": "b9222"}),
        ("attention-on-cpu", "error", Q8, {"shape": LLAMA_8B | {"head_dim": 160}}),
        ("attention-on-cpu", "warning", {"flash_attention": "on"}, {"shape": LLAMA_8B | {"head_dim": 160}}),
        ("flash-attention-off", "warning", {"kv_cache.k": "q8_0"}, {"version": "b9222"}),
        ("kernel-unknown", "warning", MIXED, {"version": "b11000"}),
        ("head-size-misread", "warning", Q8, {"version": "b8646", "shape": LLAMA_8B | {"head_dim": 80}}),
        ("head-size-not-in-blocks", "error", Q8_KEYS, {"shape": shape(2, 2, 1, 80)}),
        ("mla-value-type-ignored", "warning", MIXED, {"version": "b9222", "shape": MLA}),
        ("mla-fp8", "error", {"kv_cache.precision": "fp8"}, {"shape": MLA}),
        ("fp8-scales", "warning", {"kv_cache.precision": "fp8"}, {}),
        ("cpu-only-build", "warning", {}, {"engine": build("b9222", accelerator="cpu")}),
        ("split-by-layer", "warning", {"parallel.tensor": 2}, {"gpu": "2xh100"}),
        ("tensor-split", "error", Q8 | args("-sm tensor"), {"gpu": "2xh100", "version": "b9222"}),
        ("tensor-split", "error", {"flash_attention": "off"} | args("-sm tensor"), {"gpu": "2xh100"}),
        ("setting-needs-newer-build", "error", {"kv_cache.prefix_caching": False}, {"version": "b7700"}),
        ("setting-needs-newer-build", "warning", {"kv_cache.offload": "1GiB"}, {"version": "b6402"}),
        ("setting-needs-newer-build", "warning", {"max_requests": 4}, {"version": "b5649"}),
        ("too-many-slots", "error", {"max_requests": 257}, {}),
        ("too-many-slots", "error", {"concurrency": 65, "context": 256}, {"version": "b6402"}),
        ("cannot-shift", "error", {"kv_cache.overflow": "shift"}, {"shape": HYBRID}),
        ("cannot-shift", "error", {"kv_cache.overflow": "shift"}, {"shape": WINDOWED}),
        ("cannot-shift", "warning", args("--cache-reuse 256"), {"shape": WINDOWED}),
        ("setting-has-no-effect", "warning", {"kv_cache.full_window": True}, {}),
        ("setting-has-no-effect", "warning", {"kv_cache.keep_tokens": 100}, {}),
        ("chunk-size", "warning", {"chunked_prefill": "off"}, {}),
        ("chunk-size", "warning", {"chunked_prefill": 4096} | args("-b 1024"), {}),
        ("partial-offload", "warning", args("-nkvo"), {}),
        ("memory-uncounted", "warning", args("-md draft.gguf"), {}),
        ("download-differs", "warning", {"model.gguf": "org/model:Q4_0", "model.revision": "v2"}, {}),
        ("outside-settings-unchecked", "warning", {"backends.llamacpp.env.LLAMA_ARG_SWA_FULL": "1"}, {}),
        (
            "gpus-not-pinned",
            "warning",
            {"gpus": [1]},
            {"gpu": "2xh100", "engine": build("b9222", accelerator="vulkan")},
        ),
    ],
)
def test_a_rule_is_found_and_its_change_removes_it(code, severity, changes, facts):
    (finding,) = [f for f in planned("llamacpp", changes, **facts).findings if f.code == f"llamacpp-{code}"]
    assert finding.severity == severity
    assert finding.set or severity != "error"
    if finding.set:
        kept = {key: value for key, value in changes.items() if key not in finding.set}
        if "kv_cache.precision" in finding.set:
            kept = {key: value for key, value in kept.items() if key not in ("kv_cache.k", "kv_cache.v")}
        fixed = planned("llamacpp", kept | dict(finding.set), **facts)
        assert finding.code not in codes(fixed)
        assert fixed.ok


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_a_plain_profile_yields_no_warning(backend):
    plan = planned(backend, Q8)
    assert (plan.verdict, codes(plan, "warning")) == ("yes", [])


def test_a_class_never_comes_to_a_type_that_is_misread():
    plan = planned(
        "llamacpp", {"kv_cache.precision": "8bit"}, shape=LLAMA_8B | {"head_dim": 80}, version="b8646"
    )
    assert (plan.settings.k, plan.settings.v) == ("f16", "f16")


def test_a_build_that_lacks_the_architecture_is_refused():
    model = Model(family="qwen35", config={"block_count": 4}, weights=Weights(GIB))
    engine = build("b7423", absent_architectures=["qwen35"])
    assert codes(planned("llamacpp", model=model, engine=engine), "error") == [
        "llamacpp-architecture-unknown"
    ]


@pytest.mark.parametrize(
    "changes", [{"backends.llamacpp-python.env.PORT": "1"}, args("--config_file a.json", "llamacpp-python")]
)
def test_what_beats_the_flags_of_llama_cpp_python_is_refused(changes):
    plan = planned("llamacpp-python", changes)
    assert codes(plan, "error") == ["llamacpp-flags-overridden"]
    assert planned("llamacpp-python", changes | dict(plan.errors[0].set)).ok
