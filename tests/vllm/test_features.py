"""Speculation, adapters, media, splits and offload: against vLLM's own answers, and as rules."""

import json
from dataclasses import replace

import pytest

import kvserve
from kvserve.backends.contract.monitor import Reply, new_monitor
from kvserve.core.units import GIB, MIB, format_size
from kvserve.model.description import Weights
from tests import corpus, support
from tests.importing.support import imported
from tests.vllm import cases
from tests.vllm.cases import ARGS, command, errors, recorded_model, repaired

ANSWERS = corpus.recorded_rows("vllm/features.jsonl")
ASKED = ["--max-model-len", "32768", "--kv-cache-memory-bytes", "8G", "--max-num-seqs", "32"]
MTP = {"speculation": {"method": "mtp", "tokens": 3}}


def plan(name, changes=None, **facts):
    return cases.plan(changes, model=recorded_model(name), **{"gpu": "8xh200", **facts})


def part(planned, name, place="gpu"):
    parts = planned.as_json()["memory"]["parts"]
    return sum(each["bytes"] for each in parts if (each["name"], each["place"]) == (name, place))


def written(planned, flag):
    words = planned.launch.argv
    return words[words.index(flag) + 1] if flag in words else None


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model in corpus.recorded_rows("answers/models.jsonl"):
        if "config" in model:
            (folder / model["name"]).mkdir()
            (folder / model["name"] / "config.json").write_text(json.dumps(model["config"]))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("row", ANSWERS, ids=[f"{at}-{row['model']}" for at, row in enumerate(ANSWERS)])
def test_it_agrees_with_vllms_own_planner(row, models):
    args = [*ASKED, *(word.replace("{models}", str(models)) for word in row["args"])]
    profile = kvserve.load_profile({"backend": "vllm", "model": str(models / row["model"])}, {ARGS: args})
    planned = kvserve.plan(profile, gpu=row["gpu"], engine_version="0.35.0")
    assert bool(set(errors(planned)) - {"does-not-fit"}) == ("error" in row)
    if "error" not in row:
        assert planned.memory.capacity_tokens == row["tokens"]
        weights = part(planned, "weights") + part(planned, "draft")
        assert weights == pytest.approx(row["weights_bytes"], rel=0.04)
        assert part(planned, "adapters") == pytest.approx(row["adapters_bytes"], rel=0.08)


@pytest.mark.parametrize(
    "words",
    [
        ["--speculative-config", '{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}'],
        ["-sc", '{"method": "mtp", "num_speculative_tokens": 3, "enforce_eager": true}'],
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 3",
        "--spec-method mtp --spec-tokens 3",
    ],
)
def test_every_way_to_pass_speculation_is_sized_like_the_key(words):
    by_key, passed = plan("Qwen3.5-27B", MTP), plan("Qwen3.5-27B", {ARGS: words})
    assert (passed.verdict, passed.memory, passed.settings) == ("yes", by_key.memory, by_key.settings)
    assert " ".join(passed.launch.argv).count("mtp") == 1


@pytest.mark.parametrize("words", ["--speculative-config.enforce_eager true", "--spec-tokens 1"])
def test_a_part_of_speculation_in_args_clashes_with_the_key(words):
    planned = plan("Qwen3.5-27B", MTP | {ARGS: words})
    assert errors(planned) == ["args-clash"]
    assert json.loads(written(repaired(planned), "--speculative-config"))["num_speculative_tokens"] == 3


def test_a_method_that_is_not_sized_is_no_yes():
    config = {"method": "dflash", "model": "own/head", "num_speculative_tokens": 7}
    planned = command(["--speculative-config", json.dumps(config)])
    assert (planned.verdict, planned.memory.capacity_tokens) == ("unknown", None)


def test_a_draft_needs_the_models_vocabulary():
    draft = corpus.model_figures()["Meta-Llama-3.1-8B"]["config"]
    planned = cases.with_companions(plan("Qwen3-8B", {"speculation.model": "own/draft"}), draft)
    assert errors(planned) == ["vllm-speculation"]
    assert repaired(planned).ok


def test_the_mtp_layer_in_the_files_is_counted_only_when_it_is_used():
    model = replace(recorded_model("Qwen3.5-27B"), weights=Weights(52 * GIB))
    plain, drafting = (cases.plan(changes, model=model, gpu="h200") for changes in (None, MTP))
    assert drafting.memory.weights.likely == pytest.approx(52 * GIB, rel=0.002)
    assert plain.memory.weights.likely == pytest.approx(52 * GIB - 849e6, rel=0.002)


@pytest.mark.parametrize(
    ("name", "facts", "tokens"),
    [
        ("gemma-4-26B-A4B", {"gpu": "a100", "version": "0.20.0"}, "2496"),
        ("Qwen3.6-35B-A3B-NVFP4", {"gpu": "l40s", "version": "0.22.0"}, "2096"),
    ],
    ids=["vllm-project/recipes issue 441", "vllm-project/vllm PR 36734"],
)
def test_the_batch_is_raised_to_what_it_must_hold_unless_it_is_given(name, facts, tokens):
    keys = {"kv_cache.precision": "fp8"} if "Qwen" in name else {}
    chosen, given = plan(name, keys, **facts), plan(name, keys | {"chunked_prefill": 2048}, **facts)
    assert (errors(chosen), written(chosen, "--max-num-batched-tokens")) == ([], tokens)
    assert "vllm-batch-limits" in support.codes(chosen, "info")
    assert errors(given) == ["vllm-batch-limits"]
    assert written(repaired(given), "--max-num-batched-tokens") == tokens


@pytest.mark.parametrize(("version", "held"), [("0.26.0", 21_050_863_584), ("0.35.0", 18_530_092_544)])
def test_earlier_releases_build_the_embedding_on_every_stage(version, held):
    """The figures are those of vLLM's fullest stage."""
    keys = {"parallel.pipeline": 3, "model.vision": "off", "kv_cache.size": "8GiB"}
    assert plan("Qwen3.5-27B", keys, version=version).memory.weights.likely == pytest.approx(held, rel=0.01)


def test_without_video_gemma_needs_no_larger_batch():
    keys = {ARGS: "--limit-mm-per-prompt.video 0", "chunked_prefill": 2048}
    assert plan("gemma-4-26B-A4B", keys, gpu="a100").ok


def test_a_forecast_pool_keeps_a_margin_above_the_requests():
    """In vllm-project/recipes PR 831, the pool came out below vLLM's default of 1024."""
    model = replace(recorded_model("Qwen3.5-27B"), weights=Weights(30_866_866_928))
    planned = cases.plan({"context": "model"}, model=model, gpu="pro6000", version="0.27.0")
    assert written(planned, "--max-num-seqs") == "512"
    given = cases.plan({"max_requests": 1024}, model=model, gpu="pro6000", version="0.27.0")
    assert given.verdict == "unknown"
    assert next(found.set["max_requests"] for found in given.findings if found.unknown) <= 939


def on_one_5090(changes, version="0.26.0"):
    """The NVFP4 build of Qwen3.8-27B, as vllm-project/recipes PR 810 ran it."""
    model = replace(recorded_model("Qwen3.5-27B"), weights=Weights(26_381_249_312), weight_type="nvfp4")
    tower = {
        "patch_size": 16,
        "spatial_merge_size": 2,
        "out_hidden_size": 5120,
        "deepstack_visual_indexes": [],
    }
    model = replace(model, vision_config={**model.vision_config, **tower})
    keys = {"context": 32768, "kv_cache.precision": "fp8"} | changes
    return cases.plan(keys, model=model, gpu="rtx5090", version=version)


def test_the_tower_and_the_sampler_cost_what_the_recipe_saw():
    """It had 75, 112 and 126 blocks. It names no fraction, on which their differences do not depend."""
    steps = ("", "--language-model-only", "--language-model-only --max-num-seqs 8")
    plans = [on_one_5090({ARGS: f"--enforce-eager {words}"}) for words in steps]
    whole, text, few = map(cases.pool_blocks, plans)
    assert (text - whole, few - text) == pytest.approx((37, 14), abs=2)
    assert {planned.verdict for planned in plans} == {"yes"}


@pytest.mark.parametrize("fraction", [0.8, 0.93])
@pytest.mark.parametrize(("version", "blocks"), [("0.19.0", 512), ("0.26.0", 256)])
def test_no_fraction_makes_room_for_the_trial_cache(version, blocks, fraction):
    """On 0.26 the recipe failed to allocate 784 MiB, which is one of 16 layers of 256 blocks."""
    keys = {"max_requests": 256, "memory_fraction": fraction, "context": 2048, "model.vision": "off"}
    planned = on_one_5090(keys, version)
    found = next(error for error in planned.errors if error.code == "vllm-requests-above-state-blocks")
    assert format_size(blocks // 256 * 16 * 784 * MIB) in found.message
    assert repaired(planned).ok


@pytest.mark.parametrize(("version", "requests"), [("0.17.1", None), ("0.19.0", "32")])
def test_the_requests_are_lowered_until_the_trial_cache_fits(version, requests):
    assert written(on_one_5090({}, version), "--max-num-seqs") == requests


@pytest.mark.parametrize("kind", ["turboquant_k8v4", "turboquant_4bit_nc"])
def test_turboquant_beside_skipped_windows_has_pages_of_a_byte_for_each_value(kind):
    """The figure is from the planner of vLLM 0.35, for Transformers' default Gemma 3."""
    shape = {"layers": 26, "attention_heads": 8, "kv_heads": 4, "head_dim": 256, "weights": "5GiB"}
    groups = [{"layers": "0-4 6-10 12-16 18-22 24-25", "sliding_window": 4096}]
    words = f"--kv-cache-dtype {kind} --kv-cache-dtype-skip-layers sliding_window --max-model-len 32768"
    planned = command(words, {"kv_cache.size": "8GiB"}, shape=shape | {"groups": groups}, gpu="h200")
    assert planned.memory.capacity_tokens == 123_192


@pytest.mark.parametrize(
    ("name", "version", "is_refused"),
    [
        ("Qwen3.5-27B", "0.20.2", True),
        ("Qwen3.5-27B", "0.24.0", False),
        ("Qwen3.5-27B", "0.26.0", True),
        ("Qwen3.5-27B", "0.27.0", False),
        ("Qwen3-8B", "0.26.0", False),
    ],
)
def test_turboquant_on_hybrids(name, version, is_refused):
    planned = plan(name, {ARGS: "--kv-cache-dtype turboquant_k8v4"}, version=version)
    assert errors(planned) == ["vllm-turboquant"] * is_refused


def test_turboquant_gets_skipped_layers_by_number_where_a_name_stops_vllm():
    keys = {"kv_cache.precision": "turboquant_k8v4"}
    shape, flag = cases.GPT_OSS | {"sinks": False, "family": None}, "--kv-cache-dtype-skip-layers"
    for version, first in (("0.31.0", "0"), ("0.32.0", "sliding_window")):
        planned = cases.plan(
            keys | {"kv_cache.skip_layers": ["sliding_window"]}, shape=shape, version=version
        )
        assert (errors(planned), written(planned, flag)) == ([], first)
    passed = command(f"{flag} sliding_window", keys, shape=shape, version="0.31.0")
    assert errors(passed) == ["vllm-turboquant"]


@pytest.mark.parametrize(("version", "found"), [("0.26.0", ["vllm-split"]), ("0.35.0", [])])
def test_experts_must_be_whole_fp8_blocks_until_vllm_refines_them(version, found):
    model = replace(recorded_model("Qwen3-235B-A22B-FP8"), weight_block=128)
    planned = cases.plan({"parallel.tensor": 8}, model=model, gpu="8xh200", version=version)
    assert errors(planned) == found
    assert ("--enable-expert-parallel" in repaired(planned).launch.argv) == bool(found)


@pytest.mark.parametrize(
    ("version", "args", "is_refused"),
    [
        ("0.35.0", "", True),
        ("0.30.0", "--moe-backend triton", True),
        ("0.31.0", "--moe-backend triton", False),
    ],
)
def test_experts_that_no_finer_block_fits_are_padded_only_for_a_named_kernel(version, args, is_refused):
    model = recorded_model("Qwen3-235B-A22B-FP8")
    model = replace(model, weight_block=128, config=model.config | {"moe_intermediate_size": 1408})
    planned = cases.plan({"parallel.tensor": 8, ARGS: args}, model=model, gpu="8xh200", version=version)
    assert ("vllm-split" in errors(planned)) == is_refused


@pytest.mark.parametrize(
    ("name", "gpu", "kind", "block", "size"),
    [
        ("Llama-3.1-70B-Instruct-FP8", "2xh100", "fp8_e4m3", 64, 5_242_880),
        ("Qwen3.6-35B-A3B-NVFP4", "1xb200", "bf16", 1088, 22_282_240),
    ],
)
def test_modelopts_own_file_sets_the_cache_only_if_the_config_has_no_scheme(name, gpu, kind, block, size):
    """Both files declare FP8. The blocks are those of vLLM 0.35 with `--kv-cache-dtype auto`."""
    planned = plan(name, {"kv_cache.precision": "auto", "parallel.tensor": int(gpu[0])}, gpu=gpu)
    layout = cases.layout_of(planned.decision.resolved)
    assert (planned.settings.k, layout.block_size, layout.block_bytes) == (kind, block, size)
    assert support.get_backend("sglang").view(recorded_model(name)).checkpoint_kv == "fp8_e4m3"


@pytest.mark.parametrize("version", ["0.16.0", "0.35.0"])
def test_text_only_frees_the_tower_in_every_release(version):
    with_tower, without = (
        plan("Qwen3-VL-8B-Instruct", {"model.vision": vision}, version=version) for vision in ("on", "off")
    )
    assert part(with_tower, "weights") - part(without, "weights") > 0.7 * GIB
    assert without.verdict == "yes"
    assert len({"--language-model-only", "--limit-mm-per-prompt"} & {*without.launch.argv}) == 1


def test_offloaded_weights_move_to_the_host():
    whole = part(plan("Qwen3-8B"), "weights")
    layer, ends = 385.9e6, 2 * 2 * 151936 * 4096
    grouped = plan("Qwen3-8B", {ARGS: "--offload-group-size 4 --offload-num-in-group 2"})
    assert part(grouped, "weights", "host") == pytest.approx(18 * layer, rel=0.01)
    assert whole - part(grouped, "weights") == pytest.approx(17 * layer, rel=0.01)
    everything = plan("Qwen3-8B", {ARGS: "--cpu-offload-gb 100"})
    assert part(everything, "weights") == pytest.approx(ends, rel=0.03)


def test_a_given_partition_sets_the_fullest_stage():
    keys = {"parallel.pipeline": 2, "kv_cache.size": "8GiB"}
    even, uneven, wrong = (
        plan("Qwen3-8B", keys | {"backends.vllm.env": {"VLLM_PP_LAYER_PARTITION": sizes}})
        for sizes in ("18,18", "12,24", "18,17")
    )
    assert uneven.memory.capacity_tokens == pytest.approx(even.memory.capacity_tokens * 18 / 24, rel=0.002)
    assert errors(wrong) == ["vllm-split"]
    assert repaired(wrong).ok


@pytest.mark.parametrize(("template", "found"), [("absent.jinja", ["args-path-absent"]), ("{{ x }}", [])])
def test_a_chat_template_is_a_file_that_exists_or_is_inline(template, found, models):
    profile = kvserve.load_profile(
        {"backend": "vllm", "model": str(models / "Qwen3-8B")}, {ARGS: ["--chat-template", template]}
    )
    codes = [finding.code for finding in kvserve.plan(profile, gpu="h100").findings]
    assert [code for code in codes if code.startswith("args")] == found


def test_import_turns_the_flags_into_keys():
    result = imported(
        "vllm serve a/b -dp 2 -ep -tp 2 -dcp 2 --language-model-only --enable-lora --lora-modules sql=a/sql "
        "--speculative-config.method eagle3 --speculative-config.model a/head --spec-tokens 2"
    )
    tree = result.tree
    assert tree["parallel"] == {"tensor": 2, "data": 2, "expert": True, "context": 2}
    assert tree["speculation"] == {"method": "eagle3", "model": "a/head", "tokens": 2}
    assert (tree["model"]["vision"], tree["model"]["adapters"]) == ("off", {"sql": "a/sql"})
    assert "backends" not in tree


def test_import_keeps_speculation_whole_where_the_keys_cannot_say_it_all():
    config = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
    result = imported(f"vllm serve a/b --speculative-config '{config}'")
    assert "speculation" not in result.tree
    assert config in str(result.tree["backends"])


@pytest.mark.parametrize(
    ("logged", "method"),
    [("None", "off"), ("SpeculativeConfig(method='draft_model', model='a/b', num_spec_tokens=3)", "draft")],
)
def test_speculation_and_adapters_are_read_back(logged, method):
    monitor = new_monitor("vllm")
    monitor.read(
        f"Initializing a V1 LLM engine (v0.35.0) with config: model='m', speculative_config={logged}, "
    )
    listed = json.dumps({"data": [{"id": "m", "parent": None}, {"id": "sql", "parent": "m"}]})
    observed = monitor.observe(lambda path: Reply(200, listed if path == "/v1/models" else ""), "m")
    assert (observed.speculation, observed.adapters) == (method, ("sql",))
