"""Values of passed flags that llama-server refuses (common/arg.cpp)."""

import json
import re
from collections.abc import Iterator

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.llamacpp import history, overrides, rules
from kvserve.backends.llamacpp.resolve import Server
from kvserve.backends.llamacpp.spellings import CACHE_TYPES
from kvserve.core.findings import Finding

PATH_FLAGS = (
    *("--chat-template-file", "--grammar-file", "--json-schema-file", "--api-key-file", "--ui-config-file"),
    *("--webui-config-file", "--slot-save-path", "--media-path", "--control-vector", "--path"),
    *("--ssl-key-file", "--ssl-cert-file"),
)

_ARGS = "backends.llamacpp.args"
_REMOVED = (
    "--draft-max",
    "--draft-min",
    "--spec-ngram-size-n",
    "--spec-ngram-size-m",
    "--spec-ngram-min-hits",
)
# Of all releases together.
_CHOICES = {
    "--split-mode": "none layer row tensor",
    "--numa": "distribute isolate numactl",
    "--pooling": "none mean cls last rank",
    "--reasoning-format": "none auto deepseek deepseek-legacy",
    "--load-mode": "auto none mmap mlock mmap+mlock dio",
    "-ctkd": " ".join(CACHE_TYPES),
    "-ctvd": " ".join(CACHE_TYPES),
}
_SPECULATION_TYPES = """none draft-simple draft-eagle3 draft-mtp draft-dflash draft-dspark draft-dflash2
    draft-lilicorr ngram-simple ngram-map-k ngram-map-k4v ngram-mod ngram-cache"""
# Read as far as they are digits, so only a value that begins otherwise is refused.
_NUMBERS = """--threads --threads-batch --threads-http --batch-size --predict --seed --timeout
    --main-gpu --temp --top-k --top-p --min-p --typical --repeat-penalty --repeat-last-n
    --presence-penalty --frequency-penalty --cache-reuse --reasoning-budget --rope-freq-base
    --rope-freq-scale --image-max-tokens --image-min-tokens"""


def review_values(server: Server, passed: Passed) -> Iterator[Finding]:
    for flag in passed:
        try:
            _check(server, flag)
        except ValueError as error:
            yield rules.VALUE_REFUSED.found(
                f"{' '.join(flag.words)}: {error}.",
                field=_ARGS,
                fix="Correct the value, or drop it.",
                set={_ARGS: passed.words_without(flag)},
            )


def _check(server: Server, flag: PassedFlag) -> None:
    if not flag.known or flag.lacks_value:
        return
    if flag.is_called(*_REMOVED) and server.release not in history.OLD_DRAFT_FLAGS:
        raise ValueError("this release has removed it; speculation.tokens sets the length of a draft")
    choices = next((words.split() for name, words in _CHOICES.items() if flag.is_called(name)), None)
    if choices and flag.value not in choices:
        raise ValueError(f"it takes one of {', '.join(choices)}")
    if flag.is_called("--spec-type") and not {*flag.value.split(",")} <= {*_SPECULATION_TYPES.split()}:
        raise ValueError(f"it takes some of {', '.join(_SPECULATION_TYPES.split())}")
    if flag.is_called(*_NUMBERS.split()) and not re.match(r"(?i)\s*[-+]?(\.?\d|inf)", flag.value):
        raise ValueError("it takes a number")
    if flag.is_called("--chat-template-kwargs", "--json-schema"):
        try:
            json.loads(flag.value)
        except (ValueError, RecursionError):
            raise ValueError("it takes JSON") from None
    if flag.is_called("--override-tensor", "--n-cpu-ffn", "-otd", "-ncmoed"):
        for each in overrides.read_override(flag):
            if each.gpu is not None and each.gpu >= len(server.request.gpus):
                raise ValueError(f"the server has no GPU {each.gpu}")
