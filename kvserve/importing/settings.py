"""Flags as profile keys, by the engine's own table. What the table cannot read stays in `args`."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import replace

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.commandline import CommandLine, Default
from kvserve.backends.contract.table import Flag, write_flags
from kvserve.core.names import did_you_mean
from kvserve.core.releases import Release
from kvserve.core.units import parse_size, size_literal
from kvserve.hardware.catalogue import named_machine
from kvserve.importing.draft import Draft
from kvserve.importing.records import info, warning
from kvserve.importing.variables import shown
from kvserve.model.description import Model
from kvserve.model.source import ModelFacts, source_for
from kvserve.planning.facts import Facts
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile

_ROPE = "model.rope_scaling"
_SIZES = ("kv_cache.size", "kv_cache.offload")


class FlagReader:
    def __init__(self, draft: Draft, line: CommandLine, release: Release | None) -> None:
        self._draft, self._line, self._release = draft, line, release
        self._backend = line.backend
        self._carriers: dict[str, list[PassedFlag]] = {}
        self._given: set[str] = set()
        """Keys that the command meant to set, if only with a bad value."""
        self._defaults: dict[str, Default] = {}

    def read(self, passed: Passed, more_defaults: Iterable[Default]) -> None:
        passed = Passed(map(self._as_meant, passed))
        usable = Passed(flag for flag in passed if self._is_usable(flag))
        values: dict[str, object] = {}
        for flag in usable:
            if not self._read_flag(flag, values):
                self._draft.args.append(flag)
        for key, value in _tidied(self._backend.combine(values, usable, 1)).items():
            self._keep(key, value)
        for default in (*self._line.defaults(passed, self._release), *more_defaults):
            if default.key not in self._given and default.key not in self._draft.settings:
                self._assume(default)
        for correction in list(self._line.nearest(self._draft.settings)):
            self._correct(correction)
        self._drop_what_is_written_anyway()
        self._settle_clashes()
        order = {id(flag): at for at, flag in enumerate(passed)}
        self._draft.args = sorted(self._draft.args, key=lambda flag: order[id(flag)])
        self._draft.notes += [info(default.reason, key) for key, default in self._defaults.items()]
        self._review_args()

    def _rows(self, flag: PassedFlag) -> list[Flag]:
        """Newest first. A bare switch goes by the releases in which it was one."""
        rows = [row for row in self._backend.table if flag.is_called(row.name)]
        was_switch = flag.known and flag.known.arity == "?" and not flag.values
        release = self._backend.oldest if was_switch else self._backend.newest
        return [row for row in rows if release in row.releases] or rows

    def _as_meant(self, flag: PassedFlag) -> PassedFlag:
        """A value that is typed as a profile would take it, such as 32,768, 92% or Q8_0."""
        if len(flag.values) != 1 or (plain := _plain_spelling(flag.value)) == flag.value:
            return flag
        mended = replace(flag, values=(plain,), words=(flag.name, plain))
        if self._is_readable(flag) or not self._is_readable(mended):
            return flag
        message = (
            f"{self._backend.title} would not understand {flag.name} {flag.value}; it was read as {plain}."
        )
        self._draft.notes.append(info(message))
        return mended

    def _is_readable(self, flag: PassedFlag) -> bool:
        try:
            for row in self._rows(flag):
                if row.read:
                    row.read(flag)
        except ValueError:
            return False
        return True

    def _is_usable(self, flag: PassedFlag) -> bool:
        if not self._draft.lacks_values(shown(flag.name) or "what it stands for", *flag.words):
            if not flag.name:
                self._draft.leave_out(
                    shlex.quote(flag.value), "it is a stray value, which follows no flag that takes one"
                )
            elif flag.lacks_value:
                self._draft.leave_out(flag.name, "its value is missing")
            elif re.search("[\ud800-\udfff]", "".join(flag.words)):
                self._draft.leave_out(flag.name, "it holds bytes that are not UTF-8")
            else:
                return True
        self._given.update(row.key for row in self._rows(flag) if row.key)
        return False

    def _read_flag(self, flag: PassedFlag, values: dict[str, object]) -> bool:
        is_read = False
        for row in self._rows(flag):
            try:
                value = row.read(flag) if row.key and row.read else None
            except ValueError as error:
                self._given.add(row.key or "")
                self._draft.leave_out(shlex.join(flag.words), self._fault(flag, str(error)))
                return True
            if row.key and value is not None:
                values[row.key], is_read = value, True
                self._carriers.setdefault(_section(row.key), []).append(flag)
        return is_read

    def _fault(self, flag: PassedFlag, reason: str) -> str:
        _, dashes, glued = flag.value.partition("--")
        if dashes and (dashes + glued) in self._line.grammar:
            return f"{reason}, and a space seems to be missing before {dashes}{glued}"
        return self._line.fault_in(flag) or reason

    def _keep(self, key: str, value: object) -> None:
        flags = self._carriers.setdefault(key, [])
        self._given.add(key)
        if key == _ROPE and isinstance(value, dict) and "factor" not in value:
            self._draft.args += flags
        else:
            self._draft.set_if_valid(key, value, shlex.join(flags[-1].words) if flags else key)

    def _assume(self, default: Default) -> None:
        if self._draft.fault_in(default.key, default.value) is None:
            self._draft.settings[default.key] = default.value
            self._defaults[default.key] = default

    def _correct(self, correction: Default) -> None:
        self._draft.settings.pop(correction.key, None)
        if correction.value is not None:
            self._draft.settings[correction.key] = correction.value
            self._draft.notes.append(warning(correction.reason, correction.key))

    def _drop_what_is_written_anyway(self) -> None:
        """Such as the switch that goes with a size, or kvserve's own flags at the end of its command."""
        draft, backend = self._draft, self._backend
        if not any(map(self._rows, draft.args)):
            return
        profile = load_profile(Draft(draft.backend, draft.settings).tree())
        source = source_for(profile.options(backend.name).model, prefers_gguf=backend.loads_gguf)
        unknown = ModelFacts(source, Model(unknown_reason="it is not read for an import"))
        facts = Facts(named_machine("h100"), backend.assume(backend.newest), unknown)
        decision = make_plan(profile, backend, facts, thorough=False).decision
        kept: list[PassedFlag] = []
        for flag in draft.args:
            # Behind a flag that stays, one of ours keeps its place.
            rows = [row for row in self._rows(flag) if row.key or not kept]
            if [flag.name, *flag.values] not in (write_flags([row], decision) for row in rows):
                kept.append(flag)
        draft.args = kept

    def _settle_clashes(self) -> None:
        """A setting has one home, so a key gives way to a flag that could not be read."""
        for flag in list(self._draft.args):
            for key in (_section(row.key) for row in self._rows(flag) if row.key):
                if key in self._draft.settings and (key in self._carriers or key in self._defaults):
                    del self._draft.settings[key]
                    self._defaults.pop(key, None)
                    self._draft.args += self._carriers.get(key, [])

    def _review_args(self) -> None:
        backend, notes = self._backend, self._draft.notes
        newest = backend.catalogue.grammar(backend.newest)
        unknown = dict.fromkeys(flag.name for flag in self._draft.args if not flag.known)
        for name in list(unknown)[:20]:
            hint = did_you_mean(name, newest.by_name)
            notes.append(
                warning(f"No release of {backend.title} that kvserve knows has {name}{hint}.", "args")
            )
        for flag in self._draft.args:
            if key := next((row.key for row in self._rows(flag) if row.key and not row.read), None):
                notes.append(
                    info(f"{flag.name} stays as it is, since {key} would mean something else.", "args")
                )
        stems = dict.fromkeys(flag.name.partition(".")[0] for flag in self._draft.args if flag.known)
        if gone := [name for name in stems if name not in newest]:
            notes.append(
                warning(f"{backend.title} {backend.newest} no longer has {', '.join(gone)}.", "args")
            )


def _plain_spelling(value: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2}([,_]\d{3})+", value, re.ASCII):
        return re.sub("[,_]", "", value)
    if re.fullmatch(r"0,\d{1,9}|\d{1,2}(\.\d{1,9})?%", value, re.ASCII):
        return f"{float(value[:-1]) / 100:g}" if "%" in value else value.replace(",", ".")
    # The case of a suffix is its meaning: 32k is not 32K.
    return value if value[:1].isdigit() else value.lower()


def _section(key: str) -> str:
    return _ROPE if key.startswith(_ROPE) else key


def _tidied(values: dict[str, object]) -> dict[str, object]:
    """As a person would write them."""
    tidy = {key: value for key, value in values.items() if _section(key) != _ROPE and value is not None}
    whole = values.get(_ROPE)
    scaling = dict(whole) if isinstance(whole, dict) else {}
    scaling |= {key.rpartition(".")[2]: values[key] for key in values if key.startswith(f"{_ROPE}.")}
    if scaling:
        tidy[_ROPE] = {key: value for key, value in scaling.items() if value is not None}
    if "kv_cache.k" in tidy and tidy["kv_cache.k"] == tidy.get("kv_cache.v"):
        tidy["kv_cache.precision"] = tidy.pop("kv_cache.k")
        del tidy["kv_cache.v"]
    if isinstance(fused := tidy.get("flash_attention"), bool):
        tidy["flash_attention"] = "on" if fused else "off"
    for key in _SIZES:
        if key in tidy:
            tidy[key] = _shortest_size(tidy[key])
    return tidy


def _shortest_size(value: object) -> object:
    try:
        size = parse_size(value)
    except ValueError:
        return value
    return min(size_literal(size), str(value), key=len) if size else 0
