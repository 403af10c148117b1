"""Put the stored cases to an installed engine, and list where kvserve's rules differ from its answers.

It exits with 1 if any differs, or if the engine answered none.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kvserve import load_profile
from kvserve.asking.questions import put, replanned
from kvserve.backends.contract.asking import ProbeError, Refusal, asker_for
from kvserve.planning.answers import DIFFERS, obstacle_to_asking
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from tests import corpus
from tests.engines.stored_cases import CASES, profile_of, write_config, write_models

ENGINES = ("vllm", "sglang", "llamacpp")


def stored_cases(engine, folder):
    """Each is a name, a profile and a GPU: the whole profiles, then one model of each architecture."""
    write_models(folder)
    for name, case in CASES.items():
        if name.startswith(f"{engine}/"):
            yield name, profile_of(case, folder), case["gpu"]
    for row in corpus.recorded_rows(f"{engine}/architectures.jsonl") if engine != "llamacpp" else ():
        if "@" in row["name"]:
            continue
        write_config(folder / row["name"], row["config"])
        keys = {"backend": engine, "model": str(folder / row["name"])}
        changes = row["set"] if engine == "vllm" else {"parallel.tensor": row["tensor"]}
        yield f"{engine}/arch/{row['name']}", load_profile(keys, changes), row.get("gpu", "8xh200")


def with_engine(profile, engine, program):
    """The stored models have no tokenizer."""
    args = [*profile.options(engine).args, *["--skip-tokenizer-init"] * (engine != "llamacpp")]
    return profile.with_changes({f"backends.{engine}.command": [program], f"backends.{engine}.args": args})


def judged(name, plan, gpu, outcome):
    if isinstance(outcome, ProbeError):
        return "unanswered", str(outcome)
    if isinstance(outcome, Refusal) and name not in CASES:
        return "unanswered", f"Its stored figures are no whole config: {outcome.words}"
    if isinstance(outcome, Refusal):
        return ("differs", f"The engine refuses it: {outcome.words}") if plan.ok else ("agrees", "")
    if not plan.decision.request.model.layers:
        return "differs", "The engine sizes it, and the rules do not."
    findings = replanned(plan, outcome, Gatherer(gpu)).findings
    differences = " ".join(finding.message for finding in findings if finding.code == DIFFERS.code)
    return "differs" if differences else "agrees", differences


def compare(engine, program, only=""):
    """The name of each case, whether it agrees, differs or is unanswered, and in what way."""
    with tempfile.TemporaryDirectory() as folder:
        askable = []
        for name, profile, gpu in stored_cases(engine, Path(folder)):
            if only in name:
                plan = plan_with(with_engine(profile, engine, program), Gatherer(gpu))
                if obstacle := obstacle_to_asking(plan.backend, plan.facts, plan.decision):
                    yield name, "unanswered", obstacle
                else:
                    askable.append((name, plan, gpu))
        plans = [plan for _, plan, _ in askable]
        outcomes = put(plans, asker_for(engine), print) if plans else []
        for (name, plan, gpu), outcome in zip(askable, outcomes, strict=True):
            yield name, *judged(name, plan, gpu, outcome)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("program", help="llama-server, or the Python of the engine's environment")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds this text")
    given = parser.parse_args(arguments)
    counts = Counter()
    for name, result, words in compare(given.engine, given.program, given.only):
        counts[result] += 1
        if words:
            print(f"{result}: {name}: {' '.join(words.split())[:200]}")
    print(f"{counts['agrees']} agree, {counts['differs']} differ, {counts['unanswered']} unanswered")
    return int(counts["differs"] > 0 or not counts["agrees"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KVSERVE_CACHE_DIR"] = cache
        sys.exit(main())
