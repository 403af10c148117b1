"""`kvserve check` of several profiles, or across an upgrade."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvserve.cli.output import paint, print_findings, print_json, printable, wrap
from kvserve.cli.summary import describe_gpus
from kvserve.core.errors import ExitCode, KvserveError
from kvserve.planning.fleet.together import together
from kvserve.planning.fleet.upgrade import Upgrade, engine_to_upgrade, on_release, read_upgrade
from kvserve.planning.plan import SCHEMA_VERSION, Plan

_GRAVEST_FIRST = (ExitCode.USAGE, ExitCode.ENGINE_FAILED, ExitCode.NO, ExitCode.CANNOT_TELL, ExitCode.OK)
_STYLES = {"no": "red", "unknown": "yellow", "yes": "green", "invalid": "red"}
_LABELS = {
    "k": "K type",
    "v": "V type",
    "capacity_tokens": "capacity",
    "max_context": "longest context",
    "basis": "based on",
}


@dataclass
class Entry:
    source: str
    """As it was typed."""
    result: Plan | KvserveError
    before: Plan | None = None
    """Where an upgrade concerns it: the plan for the present release."""

    def as_json(self) -> dict[str, object]:
        if isinstance(plan := self.result, KvserveError):
            failure = {"schema_version": SCHEMA_VERSION, "ok": False, "verdict": "no", "error": str(plan)}
            return failure | {"source": self.source, "name": None}
        upgrade = {"upgrade": Upgrade(self.before, plan).as_json()} if self.before else {}
        return plan.as_json() | {"source": self.source, "name": plan.profile.name} | upgrade


def check_each(
    sources: Sequence[str], plan_of: Callable[..., Plan], *, upgrade: str | None, share: bool
) -> list[Entry]:
    """A profile that cannot be planned is an entry like any other, unless it is the only one."""
    named, release = read_upgrade(upgrade) if upgrade is not None else ("auto", None)
    entries = []
    for source in sources:
        try:
            entries.append(Entry(source, plan_of(source)))
        except KvserveError as error:
            if len(sources) == 1:
                raise
            entries.append(Entry(source, error))
    valid = [(entry, entry.result) for entry in entries if isinstance(entry.result, Plan)]
    judged = together if share else list
    plans = [plan for _, plan in valid]
    if share and (running := [name for plan in plans for name in plan.facts.machine.stopped]):
        plans = [plan_of(entry.source, *running) for entry, _ in valid]
    if release and plans:
        engine = engine_to_upgrade(named, release, {plan.backend.name for plan in plans})
        for (entry, _), plan in zip(valid, judged(plans), strict=True):
            entry.before = plan if plan.backend.name == engine else None
        plans = [on_release(plan, str(release)) if plan.backend.name == engine else plan for plan in plans]
    for (entry, _), plan in zip(valid, judged(plans), strict=True):
        entry.result = plan
    return entries


def report(
    entries: Sequence[Entry], exit_code: Callable[[Plan], ExitCode], *, as_json: bool, as_list: bool
) -> ExitCode:
    codes = [
        each.result.exit_code if isinstance(each.result, KvserveError) else exit_code(each.result)
        for each in entries
    ]
    if as_json:
        documents = [entry.as_json() for entry in entries]
        verdict = min((str(each["verdict"]) for each in documents), key=list(_STYLES).index)
        whole = {"schema_version": SCHEMA_VERSION, "ok": verdict != "no", "verdict": verdict}
        print_json(whole | {"profiles": documents} if as_list or len(entries) > 1 else documents[0])
    else:
        for entry, code in zip(entries, codes, strict=True):
            _print_verdict(entry, code)
        for entry in entries:
            _print_details(entry)
    return min(codes, key=_GRAVEST_FIRST.index)


def _print_verdict(entry: Entry, code: ExitCode) -> None:
    plan = entry.result
    if isinstance(plan, KvserveError):
        verdict, words = "invalid", "cannot be checked"
    else:
        verdict, releases = (
            plan.verdict,
            [str(each.facts.engine.release) for each in (entry.before, plan) if each],
        )
        words = f"{plan.backend.title} {' -> '.join(releases)} on {describe_gpus(plan.decision.request.gpus)}"
        words += " (fails --strict or --require)" if plan.ok and code else ""
    label = paint(f"{verdict.upper() + ':':<8}", _STYLES[verdict])
    print(f"{label} {printable(entry.source)}: {printable(words)}")


def _print_details(entry: Entry) -> None:
    plan, heading = entry.result, f"\n{paint(printable(entry.source), 'bold')}"
    if isinstance(plan, KvserveError):
        print(heading, *(wrap(line, "  ") for line in str(plan).splitlines()), sep="\n")
        return
    findings = [each for each in plan.findings if each.severity != "info" or each.code.startswith("together")]
    if findings or entry.before:
        print(heading)
    if entry.before:
        _print_upgrade(Upgrade(entry.before, plan))
    print_findings(findings, sys.stdout)


def _print_upgrade(upgrade: Upgrade) -> None:
    rows = [
        (
            _LABELS.get(name, name.replace("_", " ")),
            f"{_shown(old)} -> {_shown(new)}{_growth(name, old, new)}",
        )
        for name, old, new in upgrade.differences
    ]
    rows += [
        (label, flag)
        for label, flags in zip(("new flag", "dropped flag"), upgrade.flags, strict=True)
        for flag in flags
    ]
    for label, findings in zip(("new finding", "finding gone"), upgrade.findings, strict=True):
        rows += [(label, f"{each.severity} {each.code}") for each in findings]
    for label, text in rows:
        print(wrap(text, f"  {label:<18} "))
    if not rows:
        print("  The verdict, findings, flags, settings and capacity stay the same.")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unknown" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _growth(name: str, old: int | None, new: int | None) -> str:
    return f" tokens ({new / old - 1:+.1%})" if name == "capacity_tokens" and old and new else ""
