"""Compare or record the golden plans."""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import golden
from tests.golden import generator, witnesses
from tests.golden.answers import answer
from tests.support import ROOT

_ANSWERS = "tests/golden/answers.py"
_SEEDS = {"vllm": 700, "sglang": 600, "llamacpp": 550, "llamacpp-python": 150}


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout


def answers_at(commit, cases):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=git("archive", commit), check=True)
        program = Path(folder, _ANSWERS)
        if not program.exists():
            first = git("log", "--format=%H", "--", _ANSWERS).split()[-1].decode()
            program.parent.mkdir(parents=True)
            program.write_bytes(git("show", f"{first}:{_ANSWERS}"))
        text = "".join(json.dumps(case) + "\n" for case in cases)
        environment = os.environ | {"PYTHONPATH": folder}
        run = subprocess.run(
            [sys.executable, "-P", program],
            input=text,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    return [json.loads(line) for line in run.stdout.splitlines()]


def digests_at(commit, group):
    try:
        return dict(
            map(str.split, git("show", f"{commit}:tests/golden/digests/{group}.txt").decode().splitlines())
        )
    except subprocess.CalledProcessError:
        return {}


def diff(group, options):
    """Only the cases whose digest is not that of the commit are planned there."""
    cases, known = golden.stored_cases(group), digests_at(options.commit, group)
    now = {name: answer(golden.complete(case)) for name, case in cases.items()}
    suspects = [name for name in cases if golden.digest(now[name]) != known.get(name)]
    then = answers_at(options.commit, [golden.complete(cases[name]) for name in suspects]) if suspects else []
    moved = {
        name: old
        for name, old in zip(suspects, then, strict=True)
        if golden.digest(old) != golden.digest(now[name])
    }
    for name, old in moved.items():
        print(
            f"\n== {name}: {json.dumps({key: value for key, value in cases[name].items() if key != 'model'})}"
        )
        sides = (json.dumps(each, indent=1).splitlines() for each in (old, now[name]))
        print(*list(difflib.unified_diff(*sides, n=1, lineterm=""))[2:], sep="\n")
    print(f"{group}: {len(moved)} of {len(cases)} differ from {options.commit}")
    return bool(moved)


def record(group, _options):
    before, cases = golden.stored_digests(group), golden.stored_cases(group)
    digests = {name: golden.digest(answer(golden.complete(case))) for name, case in cases.items()}
    golden.store_digests(group, digests)
    moved = [name.removeprefix(f"{group}-") for name, value in before.items() if digests.get(name) != value]
    print(f"{group}: {len(moved)} moved", *moved)


def add(group, cases):
    golden.store_cases(group, [*golden.stored_cases(group).values(), *cases])
    new = {case["name"]: golden.digest(answer(golden.complete(case))) for case in cases}
    golden.store_digests(group, golden.stored_digests(group) | new)


def add_given(group, _options):
    add(group, [json.loads(line) for line in sys.stdin if line.strip()])


def witness(group, options):
    found, left = witnesses.search(group, options.tries) if group in golden.ENGINES else ([], [])
    add(group, found)
    print(f"{group}: {len(found)} cases added; {len(left)} moves change no case", *left, sep="\n  ")
    return bool(left)


def generate(group, _options):
    seeded = [generator.plan_case(group, seed) for seed in range(_SEEDS.get(group, 0))]
    golden.store_cases(group, seeded or generator.command_cases())
    golden.store_digests(group, {})


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.golden", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, run, text in (
        ("diff", diff, "show how the answers differ from those of a commit"),
        ("record", record, "store the digests, and list the cases that moved"),
        ("witness", witness, "search for cases that notice a release boundary that none notices yet"),
        ("add", add_given, "add the cases on standard input, one JSON object on each line"),
        ("generate", generate, "replace the cases with newly seeded ones"),
    ):
        command = commands.add_parser(name, help=text)
        command.set_defaults(run=run)
        command.add_argument("--only", choices=golden.GROUPS, action="append", required=name == "add")
    commands.choices["diff"].add_argument("commit", nargs="?", default="HEAD")
    commands.choices["witness"].add_argument("--tries", type=int, default=500, help="for each release")
    options = parser.parse_args()
    failures = [options.run(group, options) for group in options.only or golden.GROUPS]
    sys.exit(any(failures))


main()
