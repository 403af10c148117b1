"""The unit, as systemd itself reads it."""

import codecs
import io
import re
import sys

import pytest
import yaml

from kvserve.profile.loading import load_profile
from tests.export.readers import AWKWARD, KEY, read_unit, render, unit_command, write_profile


def test_unit_notifies_has_a_watchdog_and_gives_up_on_a_refusal(tmp_path):
    profile = write_profile(tmp_path, "vllm", {"server": {"api_key_env": "MY_KEY"}})
    text = render(profile, "systemd", gpu="h100").text
    settings = read_unit(text)
    wanted = {"Type": "notify", "WatchdogSec": "1min", "TimeoutStartSec": "infinity", "Restart": "on-failure"}
    assert wanted.items() <= settings.items()
    assert settings["EnvironmentFile"] == "/etc/kvserve/server.env"
    assert "\nRestartPreventExitStatus=1 2 3\n" in text
    assert unit_command(settings)[-2:] == ["up", str(profile)]


def test_verify_notices_a_misspelt_key(tmp_path):
    text = render(write_profile(tmp_path, "vllm"), "systemd", gpu="h100").text
    with pytest.raises(AssertionError, match="WatchdogSeconds"):
        read_unit(text.replace("WatchdogSec", "WatchdogSeconds"))


def test_arguments_reach_up_unchanged(tmp_path, monkeypatch):
    folder = tmp_path / 'my "profiles" 100% $HOME\\'
    folder.mkdir()
    monkeypatch.chdir(folder)
    split = {"parallel": {"pipeline": 2, "nodes": 2}}
    name = write_profile(folder, "auto", split).name
    assignments = [f"backends.sglang.env.V{at}=x{text}" for at, text in enumerate(AWKWARD)]
    options = {"backend": "sglang", "assignments": assignments, "node_rank": 1, "head": "node0:5000"}
    settings = read_unit(render(name, "systemd", gpu="h100", force=True, **options).text)
    words = unit_command(settings)
    assert words[words.index("up") + 1 :] == [
        *(str(folder / name), "--backend", "sglang"),
        *(word for assignment in assignments for word in ("--set", assignment)),
        *("--force", "--node-rank", "1", "--head", "node0:5000"),
    ]
    assert settings["WorkingDirectory"] == str(folder)


def test_kvserve_may_be_installed_under_an_awkward_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "it's $5" / "python"))
    words = unit_command(read_unit(render(write_profile(tmp_path, "vllm"), "systemd", gpu="h100").text))
    assert words[: words.index("up")] == [
        "/bin/sh",
        "-c",
        'exec "$@"',
        "sh",
        sys.executable,
        "-P",
        "-m",
        "kvserve",
    ]


def test_profile_from_standard_input_is_written_into_the_unit(tmp_path, monkeypatch):
    values = {f"V{at}": text for at, text in enumerate(AWKWARD)}
    profile = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"env": values, "context": 2048}}})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(profile.read_bytes())))
    text = render("-", "systemd", gpu="h100", assignments=["concurrency=2"]).text
    settings = read_unit(text)
    assert (settings["StandardInput"], unit_command(settings)[-2:]) == ("data", ["up", "-"])
    # systemd does not show the text, so it is decoded here by its rules.
    lines = [re.sub(r"^\\s", " ", line) for line in re.findall(r"(?m)^StandardInputText=(.*)$", text)]
    embedded = codecs.escape_decode("\n".join(lines).encode())[0].decode().replace("%%", "%")
    wanted = load_profile(profile, {"concurrency": 2}).options("vllm")
    assert load_profile(yaml.safe_load(embedded)).options("vllm") == wanted


def test_secret_may_stay_in_the_profile_but_not_in_the_unit(tmp_path):
    in_file = write_profile(tmp_path, "vllm", {"backends": {"vllm": {"env": {"HF_TOKEN": KEY}}}})
    kept = render(in_file, "systemd", gpu="h100")
    assert (kept.code, KEY in kept.text) == (0, False)
    refused = render(in_file, "systemd", gpu="h100", assignments=[f"backends.vllm.env.HF_TOKEN={KEY}"])
    assert (refused.code, refused.text, KEY in refused.findings) == (1, "", False)


def test_restart_never_is_kept(tmp_path):
    text = render(write_profile(tmp_path, "vllm", {"restart": "never"}), "systemd", gpu="h100").text
    assert read_unit(text)["Restart"] == "no"
