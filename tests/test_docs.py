"""The manual is current: generated pages match their sources, and the commands that it shows work."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run_python
from tests.tools.make_docs import pages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Tests of their own run these against real engines. Here their options are only parsed.
NEED_A_SERVER = ("up", "compare", "tune", "status", "logs", "health", "down")


def blocks(language):
    for page in PAGES:
        for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8")):
            yield page, block


def shown_commands():
    for _, block in blocks("sh"):
        for line in re.sub(r"\\\n|(?<=\|)\n", "", block).splitlines():
            if line.startswith("kvserve "):
                # What follows kvserve in a pipe would act on this machine.
                yield re.split(r" \|(?! +kvserve)| +#", line)[0]


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    arguments = ["bash", "-o", "pipefail", "-c", command]
    return subprocess.run(
        arguments, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


@pytest.mark.slow
def test_generated_pages_are_current():
    stale = [name for name, text in pages().items() if (ROOT / "docs" / name).read_text("utf-8") != text]
    assert not stale, "run python -m tests.tools.make_docs"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("command", sorted(set(shown_commands())))
def test_a_shown_command_works(command, tmp_path, request):
    if command.split()[1] in NEED_A_SERVER:
        command += " --help"
    elif "SmolLM2" in command:
        request.getfixturevalue("smollm2")
    result = shell(command, tmp_path)
    is_refusal = result.returncode == 1 and result.stdout.startswith("NO: ")
    assert result.returncode == 0 or is_refusal, result.stdout + result.stderr


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "block", [block for _, block in blocks("console")], ids=lambda block: block.split("\n")[0]
)
def test_shown_output_is_real(block, tmp_path):
    command, _, shown = block.removeprefix("$ ").partition("\n")
    assert shown.removesuffix("...\n") in shell(command, tmp_path).stdout


@pytest.mark.slow
def test_the_shown_python_runs():
    (code,) = [block for page, block in blocks("python") if "kvserve.plan(" in block]
    assert run_python("-c", code).stdout.startswith("yes ")


def test_links_lead_somewhere_and_every_page_is_linked():
    targets = {
        (page.parent / link.partition("#")[0]).resolve()
        for page in PAGES
        for link in re.findall(r"\]\(([^):#][^):]*)\)", page.read_text(encoding="utf-8"))
    }
    assert [target for target in targets if not target.exists()] == []
    assert [page for page in PAGES[1:] if page.resolve() not in targets] == []
