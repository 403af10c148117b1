"""Values of passed flags that llama-server refuses (common/arg.cpp)."""

from collections.abc import Iterator

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.llamacpp import overrides, rules
from kvserve.core.findings import Finding

_ARGS = "backends.llamacpp.args"


def review_values(request: Request, passed: Passed) -> Iterator[Finding]:
    for flag in passed:
        try:
            _check(request, flag)
        except ValueError as error:
            yield rules.VALUE_REFUSED.found(
                f"{' '.join(flag.words)}: {error}.",
                field=_ARGS,
                fix="Correct the value, or drop it.",
                set={_ARGS: passed.words_without(flag)},
            )


def _check(request: Request, flag: PassedFlag) -> None:
    if flag.is_called("--override-tensor", "--n-cpu-ffn"):
        for each in overrides.read_override(flag):
            if each.gpu is not None and each.gpu >= len(request.gpus):
                raise ValueError(f"the server has no GPU {each.gpu}")
