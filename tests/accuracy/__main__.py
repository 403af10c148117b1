"""Print the accuracy figures that docs/memory.md quotes, each with its bar, and then the notes on each row.

usage: python -m tests.accuracy
"""

import os
import sys
import tempfile
from itertools import groupby

import pytest

from tests.accuracy import llamacpp, models, sglang, vllm
from tests.tools.make_docs import table

HOW_TO_READ = """
The bars for public logs were set with their errors in view. They catch a regression, and promise nothing
for another setup. A log goes unjudged only by the criterion in its row, whatever its error: llama.cpp
aborted on a size that had overflowed, its build is older than the rules, or vLLM ran its V0 engine, which
measured the activation peak in another way."""


def main():
    try:
        rows = [row for source in (llamacpp, vllm, sglang, models) for row in source.rows()]
    except pytest.skip.Exception as missing:
        sys.exit(f"cannot measure: {missing}")
    lines = [(row.reference, row.cases, row.bar, row.result, "yes" if row.holds else "NO") for row in rows]
    print(table(("Reference", "Cases", "Bar", "Result", "Holds"), lines))
    print(HOW_TO_READ)
    for reference, alike in groupby(rows, lambda row: row.reference):
        if notes := [f"- {note}" for row in alike for note in row.notes]:
            print(f"\n### {reference}\n\n" + "\n".join(notes))
    sys.exit(not all(row.holds for row in rows))


with tempfile.TemporaryDirectory() as os.environ["KVSERVE_CACHE_DIR"]:
    main()
