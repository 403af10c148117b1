"""What `init`, `plan` and the fixes choose where a model does not simply fit."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import yaml

from kvserve import load_profile
from kvserve.core.errors import CheckFailed
from kvserve.core.units import GIB, parse_size
from kvserve.hardware.catalogue import named_machine
from kvserve.model.files import quantizations
from kvserve.planning.facts import Gatherer
from kvserve.planning.planner import make_plan
from kvserve.planning.suggest import placed_as_suggested, suggest
from tests import hub
from tests.support import LLAMA_8B, codes, facts_for, kvserve, planned
from tests.tiny_models import tiny_model

MOE = {"layers": 24, "attention_heads": 64, "kv_heads": 8, "head_dim": 64, "max_context": 131072}
MOE |= {"weights": "11.28GiB", "hidden_size": 2880, "ffn_size": 11520, "vocab_size": 201088, "experts": 32}
DENSE_32B = LLAMA_8B | {"layers": 64, "attention_heads": 64, "hidden_size": 5120, "weights": "18.4GiB"}
DENSE_70B = LLAMA_8B | {"layers": 80, "attention_heads": 64, "hidden_size": 8192, "weights": "131GiB"}
DRAFT = {"gguf": "/models/small.gguf", "shape": LLAMA_8B | {"weights": "4GiB"}}


class Offline(Gatherer):
    def facts(self, backend, profile):
        return facts_for(profile, backend.name, gpu=self.machine)

    def engine(self, backend, options):
        return backend.assume(backend.newest)


def suggested(backend, shape, gpu, changes=None):
    model = {"hf": "org/model", "gguf": "/models/model.gguf", "shape": shape}
    return suggest(load_profile({"backend": backend, "model": model}, changes), Offline(gpu))


def finding(plan, code):
    return next(each for each in plan.findings if each.code == code)


def fixed(plan, code="does-not-fit"):
    return make_plan(plan.profile.with_changes(finding(plan, code).set), plan.backend, plan.facts)


def test_a_moe_that_is_too_big_keeps_its_context_and_its_layers():
    suggestion = suggested("llamacpp", MOE, "rtx3060")
    tree, plan = suggestion.tree, suggestion.plan
    assert (tree["context"], tree["cpu_experts"], "gpu_layers" in tree) == ("32k", "auto", False)
    assert plan.memory.fits
    assert 0 < plan.settings.cpu_experts < 24
    assert "cpu_experts" not in suggested("llamacpp", MOE, "rtx3090").tree


def test_the_fix_for_a_moe_moves_experts_and_not_layers():
    plan = planned("llamacpp", {"context": "64k"}, shape=MOE | {"weights": "17GiB"}, gpu="rtx3060")
    assert finding(plan, "does-not-fit").set == {"cpu_experts": "auto"}
    assert "layers on the GPU" not in finding(plan, "does-not-fit").fix
    assert (fixed(plan).verdict, fixed(plan).settings.context) == ("yes", 65536)


def test_a_context_that_shrank_to_almost_nothing_is_a_warning_with_a_fix():
    plans = (
        planned("llamacpp", shape=MOE | {"weights": f"{size}MiB"}, gpu="rtx3060")
        for size in range(10_000, 12_000, 100)
    )
    plan = next(plan for plan in plans if plan.settings.context < 2048)
    assert plan.ok
    assert fixed(plan, "context-short").settings.context >= 4096
    assert "context-short" not in codes(planned("llamacpp", {"context": 256}))


@pytest.mark.parametrize(("backend", "shape"), [("llamacpp", DENSE_32B), ("vllm", LLAMA_8B)])
def test_the_longest_context_is_no_shorter_than_that_of_8_bits(backend, shape):
    suggestion = suggested(backend, shape, "rtx4090", {"context": "max"})
    narrow = planned(backend, {"context": "max", "kv_cache.precision": "8bit"}, shape=shape, gpu="rtx4090")
    assert suggestion.plan.settings.context >= narrow.settings.context
    assert "longest that fits" in suggestion.reasons["context"]


def test_the_longest_context_keeps_16_bits_where_they_reach_the_limit():
    settings = suggested("llamacpp", LLAMA_8B, "h100", {"context": "max"}).plan.settings
    assert (settings.context, settings.k) == (131072, "f16")


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("gpu", "split"), [("8xh100", {"tensor": 8}), ("6xh100", {"tensor": 2, "pipeline": 3})]
)
def test_every_named_gpu_is_used(backend, gpu, split):
    assert suggested(backend, DENSE_70B, gpu).tree["parallel"] == split


def test_plan_spreads_a_model_as_init_does_and_leaves_the_cache_open():
    wishes = load_profile({"backend": "vllm", "model": {"hf": "org/model", "shape": DENSE_70B}})
    options = placed_as_suggested(wishes, Offline("8xh100")).options()
    assert (options.parallel.tensor, options.context, options.sets("kv_cache")) == (8, "auto", False)


def test_of_gpus_that_are_merely_found_the_fewest_are_used():
    machine = replace(named_machine("4xh100"), is_local=True)
    assert "parallel" not in suggested("vllm", LLAMA_8B, machine).tree
    assert suggested("vllm", LLAMA_8B, machine, {"gpus": [1, 2]}).tree["parallel"] == {"tensor": 2}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@pytest.mark.parametrize(("gpu", "weights"), [("rtx4090", "61GiB"), ("2xl40s", "131GiB")])
def test_a_refusal_names_a_size_of_weights_that_does_fit(backend, gpu, weights):
    with pytest.raises(CheckFailed) as refusal:
        suggested(backend, DENSE_32B | {"weights": weights}, gpu)
    (error,) = refusal.value.findings
    assert ("on each GPU" in error.message) == gpu.startswith("2x")
    room = parse_size(re.search(r"for ([\d.]+ GiB) with 32,768", error.fix)[1])
    asked = {"context": "32k", "parallel.tensor": len(named_machine(gpu).gpus)}
    for size, fits in ((room - GIB // 8, True), (room + GIB // 2, False)):
        plan = planned(backend, asked, shape=DENSE_32B | {"weights": size}, gpu=gpu)
        assert bool(plan.memory.fits) is fits


@pytest.mark.slow
def test_a_refusal_tells_whether_the_usual_gguf_would_fit():
    def advice(weights):
        wishes = load_profile({"model": {"hf": "org/model", "shape": DENSE_32B | {"weights": weights}}})
        with pytest.raises(CheckFailed) as refusal:
            suggest(wishes, Offline("rtx4090", "0.35.0"))
        return refusal.value.findings[0].fix

    assert "about 18.5 GiB. That GGUF fits" in advice("61GiB")
    assert "That GGUF fits" not in advice("131GiB")


def test_apple_silicon_gets_llama_cpp_or_its_refusal():
    wishes = load_profile({"model": {"hf": "org/model", "shape": LLAMA_8B | {"weights": "200GiB"}}})
    with pytest.raises(CheckFailed):
        suggest(wishes, Offline("apple:64GiB"))
    wishes = wishes.with_changes({"model.shape.weights": "15GiB"})
    assert suggest(wishes, Offline("apple:64GiB")).tree["backend"] == "llamacpp"


def test_a_dense_gguf_that_is_too_big_moves_layers_last():
    suggestion = suggested("llamacpp", DENSE_32B, "rtx3060")
    assert (suggestion.tree["gpu_layers"], suggestion.plan.memory.fits) == ("auto", True)
    assert suggestion.plan.settings.context >= 4096


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_stages_give_way_where_they_leave_gpus_idle(backend):
    shape = DENSE_70B | {"weights": "500GiB"}
    plan = planned(backend, {"parallel.pipeline": 3, "context": "8k"}, shape=shape, gpu="8xh100")
    assert (len(fixed(plan).decision.request.gpus), fixed(plan).ok) == (8, True)


def test_doing_without_a_draft_is_a_way_to_fit():
    changes = {"context": "8k", "speculation.model": DRAFT}
    plan = planned("llamacpp", changes, shape=DENSE_32B | {"weights": "19.5GiB"}, gpu="rtx3090")
    assert finding(plan, "does-not-fit").set == {"speculation": None}
    assert fixed(plan).memory.fits


def test_text_only_is_a_way_to_fit():
    plan = planned("llamacpp", {"context": "8k"}, shape=DENSE_32B, gpu="rtx3090")
    source = replace(plan.facts.model.source, projector="mmproj.gguf", projector_bytes=5 * GIB)
    facts = replace(plan.facts, model=replace(plan.facts.model, source=source))
    plan = make_plan(plan.profile, plan.backend, facts)
    assert finding(plan, "does-not-fit").set == {"model.vision": "off"}
    assert fixed(plan).memory.fits


def test_the_quantizations_of_one_model_are_listed_by_size():
    sizes = {"m-Q4_K_M.gguf": 40, "m-UD-Q4_K_XL.gguf": 42, "m-BF16.gguf": 160, "m-IQ1_S.gguf": 10}
    sizes |= {f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf": 40 for part in (1, 2)}
    sizes |= {"m-Q6_K-00001-of-00002.gguf": 30, "other-Q5_K_M.gguf": 50, "mmproj-Q8_0.gguf": 5}
    assert [name for name, _ in quantizations(sizes, "m-Q4_K_M.gguf")] == ["Q8_0", "UD-Q4_K_XL", "Q4_K_M"]


class Repository(Offline):
    """Its files differ only in size."""

    def facts(self, backend, profile):
        sizes = {"Q8_0": 32, "Q6_K": 25, "Q4_K_M": 18.4, "Q3_K_M": 13, "Q2_K": 11.5}
        quant = profile.options().model.gguf.partition(":")[2] or "Q4_K_M"
        facts = super().facts(backend, profile.with_changes({"model.shape.weights": f"{sizes[quant]}GiB"}))
        source = replace(facts.model.source, files=(quant,), quants=tuple((name, name) for name in sizes))
        return replace(facts, model=replace(facts.model, source=source))


@pytest.mark.parametrize(
    ("gpu", "named", "experts", "taken"),
    [
        ("h100", "", 0, "Q8_0"),
        ("rtx5090", "", 0, "Q6_K"),
        ("rtx4090", "", 0, "Q4_K_M"),
        ("rtx4080", "", 0, "Q3_K_M"),
        ("rtx4080", "", 128, "Q4_K_M"),
        ("h100", ":Q2_K", 0, "Q2_K"),
    ],
)
def test_the_best_quantization_that_fits_is_taken(gpu, named, experts, taken):
    model = {"gguf": f"org/m-GGUF{named}", "shape": DENSE_32B | {"experts": experts}}
    suggestion = suggest(load_profile({"backend": "llamacpp", "model": model}), Repository(gpu))
    assert suggestion.tree["model"]["gguf"] == f"org/m-GGUF:{taken}"


@pytest.mark.slow
def test_init_reads_the_quantizations_from_the_hub(tmp_path, monkeypatch):
    content = tiny_model("dense", tmp_path).read_bytes()
    files = {"m-Q4_K_M.gguf": content, "m-Q8_0.gguf": content + bytes(64)}
    with hub.serving(files, monkeypatch, tmp_path) as served:
        text = kvserve("init", "org/m-GGUF", "--gpu", "rtx3060").stdout
    assert (yaml.safe_load(text)["model"]["gguf"], served.downloads) == ("org/m-GGUF:Q8_0", [])


@pytest.mark.slow
def test_plan_says_when_a_profile_leaves_gpus_idle():
    assert "for 1 of the 8 GPUs" in kvserve("plan", "llama8b-fp8", "--gpu", "8xh100").stdout


@pytest.mark.slow
def test_plan_draws_every_part_within_80_columns(tmp_path):
    profile, chart = tmp_path / "p.yaml", tmp_path / "chart.svg"
    keys = {"model": {"gguf": "/models/m.gguf", "shape": MOE}, "context": "8k", "cpu_experts": "auto"}
    profile.write_text(yaml.safe_dump(keys | {"speculation": {"model": DRAFT}}))
    text = kvserve("plan", profile, "--gpu", "rtx3060", "--chart", chart, env={"COLUMNS": "80"}).stdout
    bar = next(line for line in text.splitlines() if line.startswith("█"))
    assert len(bar) == max(map(len, text.splitlines())) == 80
    for name in ("draft weights", "draft cache"):
        assert re.search(rf"(\S) {name} \d", text)[1] in bar
    assert re.search(r"In host RAM: .*experts \d", text)
    words = " ".join(ElementTree.parse(chart).getroot().itertext())
    assert "draft cache" in words
    assert "experts" in words
    lines = ElementTree.parse(chart).findall("{*}polyline")
    assert 2 * sum("stroke-dasharray" in line.attrib for line in lines) == len(lines) > 0
