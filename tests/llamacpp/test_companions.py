"""Drafts, projectors and adapters on llama.cpp: their flags, their parts and their rules."""

import pytest

import kvserve
from kvserve.core.units import MIB
from tests.support import codes, flag_value
from tests.tiny_models import Type, tiny_adapter, tiny_model, write_gguf


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = {kind: tiny_model(kind, folder) for kind in ("dense", "moe", "mtp", "hybrid", "mla")}
    made["clip"] = write_gguf(folder / "mmproj.gguf", "clip", {}, {"v.w": ((1024, 1024), Type.F32)})
    return {kind: str(path) for kind, path in (made | {"lora": tiny_adapter(folder)}).items()}


@pytest.fixture
def plan(files):
    def plan(model, changes=None, args="", version="1.0.0", backend="llamacpp"):
        named = {
            key: value if "method" in key else files.get(value, value)
            for key, value in (changes or {}).items()
        }
        named[f"backends.{backend}.args"] = [files.get(word, word) for word in args.split()]
        profile = kvserve.load_profile({"backend": backend, "model": files[model], "context": "4k"}, named)
        return kvserve.plan(profile, gpu="rtx4090", engine_version=version)

    return plan


def parts(plan):
    return {part.name: part.size.likely for part in plan.memory.parts if part.place == "gpu"}


@pytest.mark.parametrize(
    ("model", "changes", "args"),
    [
        (
            "mtp",
            {"speculation.method": "mtp", "speculation.tokens": 2},
            "--spec-type draft-mtp --spec-draft-n-max 2",
        ),
        ("moe", {"speculation.model": "dense"}, "-md dense"),
        ("moe", {"model.adapters.sql": "lora"}, "--lora lora"),
        ("moe", {"model.vision": "clip"}, "--mmproj clip"),
    ],
)
def test_a_key_and_its_flag_are_sized_alike(plan, model, changes, args):
    by_key, by_flag = plan(model, changes), plan(model, args=args)
    assert (by_key.verdict, by_flag.verdict) == ("yes", "yes")
    assert parts(by_key) == parts(by_flag) != parts(plan(model))
    assert len(by_flag.launch.argv) == len(by_key.launch.argv)


@pytest.mark.parametrize(
    ("version", "args"), [("1.0.0", "{0}:0.5,{0}:2"), ("b6402", "{0} 0.5 --lora-scaled {0} 2")]
)
def test_scaled_adapters_are_sized_beside_named_ones_and_keep_their_flag(plan, files, version, args):
    named, args = {"model.adapters.sql": "lora"}, f"--lora-scaled {args.format(files['lora'])}"
    chosen = plan("moe", named, args, version)
    assert chosen.verdict == "yes"
    assert parts(chosen)["adapters"] == 3 * parts(plan("moe", named, version=version))["adapters"]
    assert args in " ".join(chosen.launch.argv)
    assert chosen.launch.argv.count("--lora") == 1


def test_a_scaled_adapter_that_is_absent_or_for_another_model_does_not_pass(plan, files):
    assert plan("moe", args="--lora-scaled /elsewhere/a.gguf:1").verdict == "unknown"
    wrong = plan("dense", args=f"--lora-scaled {files['lora']}:1")
    assert [(error.code, error.set) for error in wrong.errors] == [
        ("llamacpp-companion-unusable", {"backends.llamacpp.args": []})
    ]


def test_mtp_keeps_a_cache_of_its_own_and_a_state_for_each_guess(plan):
    chosen = plan("mtp", {"speculation.method": "mtp", "kv_cache.precision": "q8_0"})
    state = 3 * 4 * (3 * 256 + 128 * 64)
    assert (parts(chosen)["draft cache"], parts(chosen)["draft state"]) == (MIB, 3 * state)
    assert (flag_value(chosen, "--spec-type"), flag_value(chosen, "--spec-draft-n-max")) == ("draft-mtp", "3")
    assert parts(chosen)["weights"] > parts(plan("mtp"))["weights"] == parts(plan("hybrid"))["weights"]


def test_an_eagle3_draft_has_one_layer_and_the_models_output_matrix(plan, tmp_path):
    keys = {"block_count": 1, "embedding_length": 128, "attention.head_count": 2}
    head = write_gguf(tmp_path / "head.gguf", "eagle3", keys, {"fc.weight": ((128, 384), Type.F16)})
    chosen = plan("hybrid", {"speculation.method": "eagle3", "speculation.model": str(head)})
    assert (chosen.verdict, parts(chosen)["draft weights"]) == ("yes", 128 * 384 * 2)
    assert (parts(chosen)["draft cache"], "draft state" in parts(chosen)) == (2 * MIB, True)


def test_gemmas_assistant_keeps_no_cache(plan, tmp_path):
    keys = {"block_count": 2, "nextn_predict_layers": 2, "embedding_length": 64}
    head = write_gguf(tmp_path / "mtp.gguf", "gemma4-assistant", keys, {"blk.1.w": ((64, 64), Type.F32)})
    chosen = plan("dense", {"speculation.method": "mtp", "speculation.model": str(head)})
    assert (chosen.verdict, parts(chosen)["draft weights"]) == ("yes", 64 * 64 * 4)
    assert "draft cache" not in parts(chosen)


def test_a_passed_file_must_exist_where_the_server_will_run(files, tmp_path):
    def found(path, **machine):
        own = {"llamacpp": {"args": ["--chat-template-file", str(path)]}}
        profile = kvserve.load_profile({"backend": "llamacpp", "model": files["moe"], "backends": own})
        findings = kvserve.plan(profile, **machine).findings
        return [finding.severity for finding in findings if finding.code == "args-path-absent"]

    absent = tmp_path / "absent.jinja"
    assert (found(files["moe"]), found(absent), found(absent, gpu="t4")) == ([], ["error"], ["warning"])


def test_an_older_build_gives_each_slot_a_whole_draft_context(plan):
    changes = {"speculation.model": "dense", "speculation.tokens": 5, "max_requests": 4}
    old, new = plan("moe", changes, version="b7700"), plan("moe", changes)
    assert parts(old)["draft cache"] == 4 * parts(new)["draft cache"] == 8 * MIB
    assert (flag_value(old, "--draft-max"), flag_value(old, "--spec-type")) == ("5", None)


def test_a_draft_or_projector_can_stay_on_the_host(plan):
    chosen = plan(
        "moe", {"speculation.model": "dense", "model.vision": "clip"}, "-devd none --no-mmproj-offload"
    )
    assert parts(chosen) == parts(plan("moe"))
    assert chosen.memory.host_bytes > 6 * MIB


@pytest.mark.parametrize(
    ("model", "changes", "args", "version", "code"),
    [
        ("hybrid", {"speculation.method": "mtp"}, "", "1.0.0", "companion-unusable"),
        ("mtp", {"speculation.method": "mtp"}, "", "b8646", "setting-needs-newer-build"),
        (
            "moe",
            {"speculation.method": "eagle3", "speculation.model": "dense"},
            "",
            "1.0.0",
            "companion-unusable",
        ),
        ("dense", {"model.adapters.sql": "lora"}, "", "1.0.0", "companion-unusable"),
        ("moe", {"model.adapters.sql": "moe"}, "", "1.0.0", "companion-unusable"),
        ("moe", {"model.vision": "dense"}, "", "1.0.0", "companion-unusable"),
        ("moe", {"model.vision": "on"}, "", "1.0.0", "no-projector"),
        ("mla", {}, "-sm tensor", "1.0.0", "tensor-split"),
        ("moe", {}, "--draft-max 16", "b9222", "value-refused"),
        ("moe", {}, "--spec-type ngram-mod,nope", "1.0.0", "value-refused"),
        ("moe", {}, "--temp warm", "1.0.0", "value-refused"),
        ("moe", {}, "-sm columns", "1.0.0", "value-refused"),
        ("moe", {}, "--chat-template-kwargs {a:1}", "1.0.0", "value-refused"),
    ],
)
def test_what_the_engine_refuses_has_a_fix(plan, model, changes, args, version, code):
    refused = plan(model, changes, args, version)
    assert codes(refused, "error") == [f"llamacpp-{code}"]
    fixed = refused.profile.with_changes(refused.errors[0].set)
    assert kvserve.plan(fixed, gpu="rtx4090", engine_version=version).verdict == "yes"


def test_a_draft_that_was_not_read_leaves_the_fit_unknown(plan):
    chosen = plan("moe", {"speculation.model": "/elsewhere/draft.gguf"})
    assert (chosen.verdict, chosen.memory.fits) == ("unknown", None)


def test_llama_cpp_python_has_ngrams_one_adapter_and_a_projector(plan, files):
    changes = {"speculation.method": "ngram", "model.adapters.sql": "lora", "model.vision": "clip"}
    chosen = plan("moe", changes, backend="llamacpp-python", version="0.3.38")
    written = [flag_value(chosen, flag) for flag in ("--draft_model", "--lora_path", "--clip_model_path")]
    assert (chosen.verdict, written) == ("yes", ["prompt-lookup-decoding", files["lora"], files["clip"]])
    assert {"adapters", "projector"} <= parts(chosen).keys()
    assert not plan("mtp", {"speculation.method": "mtp"}, backend="llamacpp-python", version="0.3.38").ok
