"""`kvserve explain`."""

from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import paint, print_json, wrap
from kvserve.core.errors import UsageError
from kvserve.core.findings import Rule
from kvserve.core.names import did_you_mean


def run(
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="Without one, list the codes.")] = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Give the long form of a finding."""
    from kvserve.cli.rulebook import rules_by_code

    rules = rules_by_code()
    name = (code or "").strip().lower().replace("_", "-")
    if code is not None and name not in rules:
        raise UsageError(
            f"no finding has the code {code!r}{did_you_mean(name, rules)}; `kvserve explain` lists them"
        )
    chosen = [rules[name]] if name else list(rules.values())
    if as_json:
        print_json({"schema_version": 1, "rules": [_document(rule) for rule in chosen]})
    elif not name:
        print("\n".join(wrap(rule.title, f"{rule.code:<38} ") for rule in chosen))
    else:
        rule = rules[name]
        print(
            f"{paint(rule.code, 'bold')} ({rule.severity})\n{wrap(rule.title)}\n\n{wrap(rule.explanation)}\n"
        )
        print(f"Releases: {rule.releases}")
        if rule.evidence:
            print(wrap(rule.evidence, "Evidence: "))


def _document(rule: Rule) -> dict[str, str | None]:
    return {
        "code": rule.code,
        "severity": rule.severity.value,
        "title": rule.title,
        "explanation": rule.explanation,
        "releases": str(rule.releases),
        "evidence": rule.evidence or None,
    }
