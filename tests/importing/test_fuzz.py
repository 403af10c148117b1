"""Whatever the text, the answer is a valid profile or a message."""

# ruff: noqa: E501 (a pasted command reads best on one line)

import random
import re
from contextlib import suppress

import pytest

from kvserve.backends import get_backend
from kvserve.backends.contract.commandline import command_line
from kvserve.core.engines import BACKENDS
from kvserve.core.errors import KvserveError
from kvserve.importing.records import MAX_INPUT_BYTES
from tests.importing.support import imported, profile_of
from tests.importing.test_manifests import COMPOSE, KUBERNETES
from tests.importing.test_ollama import MODELFILE, SERVERS
from tests.importing.test_operators import CHART_VALUES, MODEL, SERVICE
from tests.importing.test_router import PRESETS
from tests.importing.test_scripts import SCRIPTS
from tests.importing.test_shell import SAME
from tests.support import few_then_all

SEEDS = [
    *SAME.values(),
    *SCRIPTS.values(),
    *[COMPOSE, KUBERNETES] * 10,
    *[CHART_VALUES, f"{MODEL}---{SERVICE}", MODELFILE, *SERVERS.values(), PRESETS] * 3,
    *["docker run --name n -p 1:8080 -v /a:/m -e LLAMA_ARG_CTX_SIZE=9 --gpus device=0 x/llama.cpp -m /m/m.gguf -fa"] * 8,
    *["macros: {r: llama-server}\nmodels:\n  m:\n    env: [A=1]\n    cmd: ${r} -m m.gguf -c 0 -np 2"] * 4,
    *["[*]\nc = 1\n[a/b:Q8_0]\nfa = on", '{"models": [{"model": "m.gguf", "n_ctx": 1}]}'] * 3,
]  # fmt: skip
PIECES = [
    *"'\"`\\^$%#;&|()<>{}[]=:,*?~!-\n\t \x1b\x85\u2028\u201c\u2014\xa0²٣", "${", "$(", "<<E\n", "\\\n", "---\n", ": ", "- ",
    "null", "[]", "{}", '"\\0"', "$X", "-1", "0", "1e999", "9" * 5000, "nan", "sh -c ", "\udcff", "&a ", "*a ", "A=(",
    "if ", "; fi", "case ", ";;", "[[ ", "((", "f() ", "for ", " && ",
]  # fmt: skip
VALUES = [
    "",
    " ",
    "0",
    "1",
    "-1",
    "-5",
    "2",
    "0.5",
    "1.5",
    "9" * 14,
    "4k",
    "auto",
    "none",
    "true",
    "{}",
    "[]",
    "$X",
    "a\nb",
]


def survives(text):
    try:
        result = imported(text, "1")
    except KvserveError:
        return False
    profile_of(result).options(result.backend)
    assert "\0" not in result.text()
    return True


def mutated(chance, seeds=SEEDS):
    parts = re.findall(r"\w+|\W", chance.choice(seeds))
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(parts) + 1)
        other = chance.choice(PIECES) if chance.random() < 0.7 else chance.choice(parts or [""])
        parts[at : at + chance.choice((0, 0, 1, 1, 5))] = chance.choice(([], [other], [other], [other]))
    return "".join(parts)


def random_command(chance):
    backend = get_backend(chance.choice(BACKENDS))
    words = [*backend.command, command_line(backend.name).model_flags[0], "org/m.gguf"]
    for row in chance.choices(backend.table, k=chance.randint(1, 6)):
        words += [
            row.name,
            *(f'"{value}"' for value in chance.choices(VALUES, k=chance.choice((0, 1, 1, 1, 2)))),
        ]
    return " ".join(words)


@pytest.mark.parametrize("percent", few_then_all(6, 100))
@pytest.mark.parametrize(("make", "most"), [(mutated, 1500), (random_command, 300)])
def test_damaged_texts(make, most, percent):
    chance, imports, count = random.Random(6), 0, most * percent // 100
    for _ in range(count):
        text = make(chance)
        try:
            imports += survives(text)
        except Exception as error:
            pytest.fail(f"{error!r} on {text[:2000]!r}")
    assert imports > count / 3


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "piece", ["${", "$(", "`", " ", "\\\n", "\n", "#\n", "<", "a ", "A=1 ", "sh -c ", "@", "'"]
)
def test_a_long_repetition_ends(piece):
    """The suite's time limit is the check: a quadratic step would take hours here."""
    with suppress(KvserveError):
        assert imported("vllm serve org/m " + piece * (MAX_INPUT_BYTES // 8 // len(piece))).backend == "vllm"
