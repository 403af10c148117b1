"""What people read in a terminal: the verdict first, and nothing that buries it."""

import io
import json
import re
import shlex
from dataclasses import replace

import pytest
import typer

import kvserve as package
from kvserve.cli import import_, init, plan
from kvserve.cli.cache_support import fp8_answer
from kvserve.cli.machine_report import report_machine
from kvserve.cli.output import ROUTINE_CODES, wrap
from kvserve.cli.rulebook import rules_by_code
from kvserve.cli.summary import print_plan
from kvserve.hardware.catalogue import named_machine
from kvserve.planning.answers import ASK_SUGGESTED
from kvserve.planning.support import USUAL_TYPES, Support
from tests.cli.test_commands import QWEN
from tests.support import free_port, kvserve, planned, program, run_python
from tests.tiny_models import tiny_model


@pytest.fixture
def report(capsys):
    def printed(gpu, required=None, **changes):
        report_machine(changes, gpu, None, required, as_json=False)
        return capsys.readouterr().out

    return printed


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"max_position_embeddings": 40960}))
    return str(tmp_path)


def opening(text):
    return " ".join(text.split("\nGPU")[0].split())


def summary(of):
    print_plan(of, stream := io.StringIO())
    return stream.getvalue()


def exit_code(command, *arguments, **options):
    with pytest.raises(typer.Exit) as stop:
        command.run(*arguments, **options)
    return stop.value.exit_code


@pytest.mark.parametrize(
    ("gpu", "backend", "start"),
    [
        ("h100", "vllm", "An FP8 cache works on H100 80GB with vLLM."),
        ("mi300x", "sglang", "An FP8 cache works on Instinct MI300X with SGLang."),
        ("t4", "sglang", "An FP8 cache may work on Tesla T4 with SGLang."),
        ("none", "vllm", "With no GPU to use, an FP8 cache does not work on the CPU with vLLM."),
        ("m3-max:64GiB", "llamacpp", "An FP8 cache does not work on Apple M3 Max"),
        (
            "h100,v100",
            "vllm",
            "An FP8 cache works on H100 80GB with vLLM. "
            "An FP8 cache does not work on Tesla V100 32GB with vLLM.",
        ),
    ],
)
def test_the_bare_check_opens_with_the_answer_on_fp8(report, gpu, backend, start):
    assert opening(report(gpu, backend=backend)).startswith(start)


def test_an_engine_that_leaves_the_gpu_unused_is_no_yes_for_it():
    on_cpu = planned("llamacpp", gpu="none")
    grid = {kind: {on_cpu.backend: Support("yes", "on the CPU")} for kind in USUAL_TYPES}
    answer = fp8_answer(grid, {on_cpu.backend: on_cpu.facts.engine}, "L4", is_local=True)
    assert answer == "An FP8 cache does not work on L4. With llama-server it runs only on the CPU."


def test_require_names_the_gpu_that_it_judged_and_one_that_would_do(report):
    assert opening(report("v100,h100", "fp8_e4m3", backend="vllm")) == (
        "NO: fp8_e4m3 does not work with vLLM on Tesla V100 32GB. It works on H100 80GB, if `gpus` names it."
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("columns", [80, 60])
@pytest.mark.parametrize("gpu", ["none", "t4", "v100", "rtx3090", "7900xt", "m3-max:64GiB"])
def test_the_table_has_one_line_for_each_type_and_each_reason_once(report, monkeypatch, gpu, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = report(gpu)
    table, notes = text.partition("─\n")[2].split("\n\n")
    assert max(map(len, text.splitlines())) <= columns
    assert [line.split()[0] for line in table.splitlines()] == list(USUAL_TYPES)
    reasons = re.findall(r"(?m)^(\[\d+]) (.*(?:\n    .*)*)", notes)
    assert set(re.findall(r"\[\d+]", table)) == {mark for mark, _ in reasons}
    assert len({re.sub("|".join(USUAL_TYPES), "", words) for _, words in reasons}) == len(reasons)


def test_routine_notes_are_folded_and_changes_are_not():
    moved = package.plan("moe-12gb", gpu="rtx3060")
    text = summary(moved)
    assert re.findall(r"(?m)^info (\S+)", text) == ["placement-chosen"]
    assert "based on   kvserve's formulas, model.shape, an assumed default build" in text
    assert "llamacpp-one-slot" in text.partition("kvserve explain")[2]
    assert {"engine-assumed", "cache-type-chosen"} < {each["code"] for each in moved.as_json()["findings"]}
    assert set(rules_by_code()) > ROUTINE_CODES


def test_a_routine_code_is_shown_in_full_where_it_is_a_warning():
    warning = rules_by_code()["hub-unreachable"].found("The hub is down.")
    assert "The hub is down." in summary(replace(planned("vllm"), findings=(warning,)))


def test_the_advice_to_ask_is_shown():
    advice = ASK_SUGGESTED.found("It can say more.", fix="Run it with --ask.")
    assert "--ask" in summary(planned("vllm").with_findings([advice]))


def test_a_size_and_a_set_option_stay_whole():
    for padding in range(60, 80):
        text = wrap(f"{'x' * padding} 18.5 GiB --set a=b")
        assert ("18.5 GiB" in text, "--set a=b" in text) == (True, True)


@pytest.mark.slow
def test_an_imported_profile_is_named_after_its_model(qwen):
    imported = kvserve("import", "--", "vllm", "serve", qwen, "--served-model-name", "qwen").stdout
    assert kvserve("check", "-", "--gpu", "h100", input=imported).stdout.startswith("YES: qwen works")


@pytest.mark.parametrize(("gpu", "code"), [("h100", 0), ("rtx3060", 1)])
def test_plan_fails_when_it_prints_an_error(qwen, capsys, gpu, code):
    assert exit_code(plan, qwen, backend="vllm", gpu=gpu) == code
    assert ("\nerror " in capsys.readouterr().out) == bool(code)


def test_plan_passes_with_only_warnings(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    assert exit_code(plan, str(tmp_path), backend="vllm", gpu="h100") == 0
    assert "\nwarning " in capsys.readouterr().out
    assert exit_code(plan, str(tmp_path), backend="vllm", gpu="h100", strict=True) == 1


def test_init_above_the_limit_gives_one_error_and_the_set_for_yarn(qwen, capsys):
    question = {"context": "64k", "backend": "vllm", "gpu": "rtx4090"}
    assert exit_code(init, qwen, **question) == 1
    text = capsys.readouterr().err
    assert re.findall(r"(?m)^error (\S+)", text) == ["context-above-model"]
    yarn = shlex.split(re.search(r"--set model.rope_scaling.factor=\d+", text)[0])[1:]
    assert exit_code(init, qwen, assignments=yarn, **question) == 0


def test_plan_takes_a_gguf_with_no_suffix_for_a_model(tmp_path, capsys):
    blob = tiny_model("dense", tmp_path).rename(tmp_path / "sha256-0a1b")
    assert exit_code(plan, str(blob), gpu="rtx4090") == 0
    assert "q8_0" in capsys.readouterr().out


def test_import_ends_with_its_warnings_and_leaves_explanations_in_the_profile(capsys):
    import_.run(["vllm", "serve", "org/model", "--no-such-flag"])
    profile, notes = capsys.readouterr()
    assert "# Without --host" in profile
    assert re.findall(r"(?m)^(\w+):", notes) == ["warning"]


@pytest.mark.parametrize(
    "name", ["rtx3080ti", "rtx5060", "a2000", "a4000", "a800", "l20", "p40", "7900xt", "9070xt", "r9700"]
)
def test_a_named_gpu_is_shown_as_that_card(name):
    (gpu,) = named_machine(name).gpus
    assert name in gpu.name.lower().replace(" ", "")


@pytest.mark.slow
def test_no_command_is_cut_short_in_the_help():
    assert "..." not in kvserve("--help", env={"COLUMNS": "60"}).stdout.partition("Commands:")[2]


@pytest.mark.slow
def test_a_check_that_asks_the_hub_does_without_rich():
    hub = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    result = run_python("-X", "importtime", "-m", "kvserve", "check", "llama8b-fp8", "--gpu", "h100", env=hub)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "httpx" in loaded, "rich" in loaded) == (0, True, False)


@pytest.mark.slow
def test_up_takes_a_model_in_place_of_a_profile(tmp_path):
    program("llama-server")
    try:
        result = kvserve(
            "up", tiny_model("dense", tmp_path), "--detach", "--set", f"server.port={free_port()}"
        )
        assert (result.returncode, result.stderr.split(":")[0]) == (0, "YES"), result.stderr
        assert kvserve("health").returncode == 0
    finally:
        kvserve("down")
