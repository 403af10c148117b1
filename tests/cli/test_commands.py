"""The commands that launch nothing, run as a user runs them."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

import kvserve as package
from kvserve.core.engines import BACKENDS
from kvserve.profile.loading import shipped_profiles
from tests.support import kvserve, run_python

NEWEST_LLAMA = ("--engine-version", "1.0.0")
QWEN = {"model_type": "qwen3", "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN |= {"head_dim": 128, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
QWEN |= {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}


def document(*arguments, code=0, **options):
    result = kvserve(*arguments, "--json", **options)
    assert result.returncode == code, result.stdout + result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def model_folder(tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(QWEN))
    return folder


@pytest.mark.parametrize("name", sorted(set(shipped_profiles()) - {"quickstart"}))
def test_a_shipped_profile_works_offline_on_its_gpu(name):
    gpu = re.search(r"Meant for: --gpu (\S+)", shipped_profiles()[name].read_text())[1]
    version = "1.0.0" if name == "qwen32b-24gb" else None
    plan = package.plan(name, gpu=gpu, engine_version=version)
    assert (plan.verdict, plan.memory.fits) == ("yes", True), plan.findings


def test_check_gives_the_documented_fields():
    answer = document("check", "profiles/qwen32b-24gb.yaml", "--gpu", "rtx4090", *NEWEST_LLAMA, cwd="/")
    assert {"schema_version", "ok", "verdict", "backend", "engine_version", "findings"} < set(answer)
    assert set(answer["gpus"][0]) == {"name", "compute_capability", "total_bytes", "free_bytes"}
    assert (answer["settings"]["k"], answer["settings"]["v"], answer["settings"]["context"]) == (
        "q8_0",
        "q4_0",
        32768,
    )
    assert (answer["memory"]["kv_bytes"], answer["memory"]["capacity_tokens"]) == (3328 * 2**20, 32768)


@pytest.mark.slow
def test_the_printed_fix_leads_to_a_pass():
    question = ["check", "llama8b-fp8", "--gpu", "rtx4090", "--set", "concurrency=4"]
    refused = kvserve(*question)
    assert (refused.returncode, refused.stdout.split(":")[0]) == (1, "NO")
    fix = shlex.split(re.search(r"(?m)^ +(--set .*)", refused.stdout)[1])
    assert kvserve(*question, *fix).stdout.startswith("YES")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--require fp8 --gpu h100", 0),
        ("--require fp8 --gpu rtx3090 --backend vllm", 0),
        ("--require fp8 --gpu v100", 1),
        ("--require q8_0 --gpu v100", 0),
        ("--require q8_0 --gpu h100 --backend vllm", 1),
        ("--require iq4_nl --gpu h100 --backend llamacpp", 1),
        ("--require fp8 --gpu amd:24GiB --backend vllm", 5),
        ("--require fp9", 2),
        ("gpt-oss-20b --require fp8 --gpu rtx3090", 1),
        ("qwen32b-24gb --gpu h100 --backend sglang --strict", 1),
        ("quickstart --gpu voodoo", 2),
        ("quickstart --engine-version latest", 2),
        ("quickstart --set context", 2),
        ("absent.yaml", 2),
    ],
)
def test_exit_codes(arguments, code):
    assert document("check", *arguments.split(), code=code)["schema_version"] == 1


@pytest.mark.slow
def test_the_machine_table_fits_80_columns_and_gives_reasons():
    result = kvserve("check", "--gpu", "t4")
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "\x1b" not in result.stdout
    cells = document("check", "--gpu", "t4")["support"]
    assert {cell["backend"] for cell in cells} == set(BACKENDS)
    assert all(cell["reason"] for cell in cells)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_profile_renders_for_every_engine(backend):
    result = kvserve("render", "qwen32b-24gb", "--backend", backend, "--gpu", "h100", "--json")
    argv = json.loads(result.stdout)["argv"]
    assert {"127.0.0.1", "qwen32b"} < set(argv)
    assert ("cache-type-substituted" in result.stderr) != ("q4_0" in argv or "2" in argv)


@pytest.mark.slow
def test_render_prints_nothing_for_a_refused_profile_unless_forced():
    question = ["render", "llama8b-fp8", "--gpu", "h100", "--set", "context=1m"]
    refused = kvserve(*question)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--max-model-len 1048576" in kvserve(*question, "--force").stdout


@pytest.mark.slow
def test_plan_compares_precisions_and_draws_them(model_folder, tmp_path):
    question = ["plan", model_folder, "--gpu", "rtx4090", "--set", "model.served_name=<b>&"]
    wide, narrow = document(*question, "--chart", tmp_path / "chart.svg")["precisions"][:2]
    assert (wide["bytes_per_token"], narrow["bytes_per_token"]) == (147456, 73728)
    assert 1.7 * wide["max_context"] < narrow["max_context"] <= 2.01 * wide["max_context"]
    chart = ElementTree.parse(tmp_path / "chart.svg")
    assert len(chart.findall("{*}polyline")) >= 2
    assert chart.find("{*}title").text.startswith("<b>&")
    assert re.search(r"█+▓+▒+", kvserve(*question).stdout)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ("--gpu h100", "bf16"),
        ("--gpu rtx4090 --context 44k", "fp8_e4m3"),
        ("--gpu rtx4090 --backend sglang --context 16k", "bf16"),
        ("--gpu 2xrtx4080 --context 16k", "bf16"),
    ],
)
def test_init_writes_the_widest_precision_that_passes(model_folder, tmp_path, options, bits):
    target = tmp_path / "new.yaml"
    assert kvserve("init", model_folder, "--out", target, *options.split()).returncode == 0
    (model_folder / "config.json").unlink()
    answer = document("check", target, *options.split()[:2])
    assert (answer["settings"]["k"], answer["memory"]["fits"]) == (bits, True)


@pytest.mark.slow
def test_init_keeps_an_existing_file_and_refuses_what_cannot_fit(model_folder, tmp_path):
    (tmp_path / "mine.yaml").write_text("precious")
    assert kvserve("init", model_folder, "--gpu", "h100", "-o", tmp_path / "mine.yaml").returncode == 2
    assert (tmp_path / "mine.yaml").read_text() == "precious"
    refused = kvserve("init", model_folder, "--gpu", "rtx3060", "--backend", "vllm")
    assert (refused.returncode, refused.stdout, "does-not-fit" in refused.stderr) == (1, "", True)


@pytest.mark.slow
def test_explain():
    assert "least harmful" in " ".join(kvserve("explain", "does-not-fit").stdout.split())
    assert "did you mean does-not-fit?" in kvserve("explain", "doesnt-fit").stderr


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["health"], ["health", "name"]])
def test_instant_commands_load_nothing_heavy(arguments):
    result = run_python("-X", "importtime", "-m", "kvserve", *arguments)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "kvserve" in loaded
    assert not loaded & {"huggingface_hub", "httpx", "pynvml", "yaml", "rich"}


@pytest.mark.slow
def test_shell_completion():
    def offered(line):
        words = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(len(line.split()) - 1),
            "_KVSERVE_COMPLETE": "complete_bash",
        }
        return kvserve(env=words).stdout.split()

    assert offered("kvserve c") == ["check", "compare"]
    assert offered("kvserve check --req") == ["--require"]
    assert offered("kvserve check --backend ll") == ["llamacpp", "llamacpp-python"]


def test_the_public_names_are_these():
    assert set(package.__all__) == {
        *("load_profile", "Profile", "plan", "Plan", "Finding", "serve", "Server"),
        *("KvserveError", "ProfileError", "CheckFailed", "EngineFailed"),
    }
    assert all(getattr(package, name) for name in package.__all__)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("option", ["--backend", "--context", "--concurrency"])
def test_a_bad_value_is_reported_under_its_own_option(option):
    result = kvserve("plan", "llama8b-fp8", option, "lots")
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: {option}: ")
