"""One server as a profile."""

import re
from dataclasses import dataclass, replace
from typing import Any

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.cluster import cluster_of
from kvserve.backends.contract.commandline import CommandLine, Default, command_line
from kvserve.core.errors import UsageError
from kvserve.core.findings import Severity
from kvserve.core.releases import Release
from kvserve.importing import placement
from kvserve.importing.draft import Draft, placed
from kvserve.importing.engines import release_of_image
from kvserve.importing.flags import flags_of
from kvserve.importing.paths import is_path, is_windows_path, on_host, unmounted_paths, with_host_paths
from kvserve.importing.records import Note, Place, Server, info, warning
from kvserve.importing.secrets import screen
from kvserve.importing.settings import FlagReader
from kvserve.importing.variables import shown
from kvserve.profile.writing import profile_text

_NO_MODEL = "$MODEL"
_RELATIVE_FILE = re.compile(r"\.\.?/.*|[\w./-]+\.(gguf|jinja|json|ya?ml)")
_TAKES_A_FILE = re.compile("model|template|mmproj|lora|speculative|tokenizer|plugin")


@dataclass(frozen=True)
class Imported:
    backend: str
    release: Release | None
    tree: dict[str, Any]
    """A valid profile, whatever the notes say."""
    notes: tuple[Note, ...]

    def text(self) -> str:
        """The profile, with each note above its key, or at the top."""
        header, comments = [], dict[str, str]()
        for note in self.notes:
            line = f"Warning: {note.message}" if note.severity is Severity.WARNING else note.message
            if note.field and _holds(self.tree, note.field):
                comments[note.field] = f"{comments.get(note.field, '')} {line}".strip()
            else:
                header.append(line)
        return profile_text(self.tree, comments, header)


def translate(server: Server, release: Release | None = None) -> Imported:
    """`release` is the one that the command was written for, whose defaults count."""
    line, place, flags = command_line(server.backend), server.place, flags_of(server)
    screened = screen(flags.passed, flags.env, line)
    draft = Draft(server.backend, notes=[*place.notes, *flags.notes, *screened.notes])
    tagged = release_of_image(place.container.image, line) if place.container else None
    release = release or tagged
    if name := re.sub(r"[^\w.-]+", "-", shown(place.name or "")).strip(".-")[:100]:
        draft.settings["name"] = name
    if screened.key_variable:
        draft.set_if_valid("server.api_key_env", screened.key_variable, "The API key")
    defaults = _read_model(draft, screened.passed, line, place)
    placement.read_environment(draft, screened.env, place)
    placement.read_program(draft, server)
    others = [
        _on_host(draft, flag, place) for flag in screened.passed if not flag.is_called(*line.model_flags)
    ]
    FlagReader(draft, line, release).read(_without_rank(draft, Passed(others), line), defaults)
    placement.read_address(draft, place)
    draft.notes += map(info, line.departures(screened.passed))
    notes = [*draft.notes, *_missing_values(draft, place), *_unexpanded_home(draft), *_image(place, tagged)]
    notes = [
        Note(
            note.severity,
            screened.mask.text(shown(note.message)),
            note.field and placed(note.field, draft.backend),
        )
        for note in sorted(dict.fromkeys(notes), key=lambda note: note.severity is not Severity.WARNING)
    ]
    return Imported(server.backend, release, draft.tree(), tuple(notes))


def model_of(server: Server) -> str | None:
    return command_line(server.backend).model(flags_of(server).passed)


def _read_model(draft: Draft, passed: Passed, line: CommandLine, place: Place) -> list[Default]:
    key = "model.gguf" if line.backend.loads_gguf else "model.hf"
    advice = f"Name it with --set {key}=..."
    written = line.model(passed) or ""
    if not written.strip() or draft.fault_in(key, shown(written)):
        draft.settings[key] = _NO_MODEL
        draft.notes.append(warning(f"The command names no model that a profile can hold. {advice}", key))
        return []
    is_local = is_path(written, is_file=line.backend.loads_gguf)
    outside = on_host(written, place) if is_local else written
    draft.settings[key] = shown(outside or written)
    if "\0" in (outside or written):
        draft.lacks_values("", outside or written)
        draft.notes.append(warning(f"The model is not known, since part of it has no value. {advice}", key))
    elif outside is None:
        draft.notes.append(
            warning(f"{written} is inside the container, with no host folder behind it. {advice}", key)
        )
    elif is_windows_path(outside):
        draft.notes.append(warning(f"{outside} is a Windows path. {advice}", key))
    elif place.container and outside != written:
        draft.notes.append(info(f"The container saw this as {written}.", key))
    if is_local and outside and not (outside.startswith(("/", "~", "\0")) or is_windows_path(outside)):
        draft.notes.append(info("A relative path starts from the profile's folder.", key))
    if is_local and line.serves_under_path and "\0" not in written:
        reason = f"{line.backend.title} serves a local model under its whole path, and clients send that."
        return [Default("model.served_name", written, reason)]
    return []


def _on_host(draft: Draft, flag: PassedFlag, place: Place) -> PassedFlag:
    """Files in a mounted folder, or in the folder that a script changed to, under their whole paths."""
    if not flag.name or re.search("name|alias|hf", flag.name):
        return flag
    values = tuple(with_host_paths(value, place) for value in flag.values)
    if values == flag.values and _TAKES_A_FILE.search(flag.name):
        for path in unmounted_paths(" ".join(values), place):
            message = f"{path}, in {flag.name}, is inside the container, with no host folder behind it."
            draft.notes.append(warning(message))
    if not place.container and len(values) == 1 and _RELATIVE_FILE.fullmatch(flag.value):
        values = (on_host(flag.value, place) or flag.value,)
    return flag if values == flag.values else replace(flag, values=values, words=(flag.name, *values))


def _without_rank(draft: Draft, passed: Passed, line: CommandLine) -> Passed:
    """One profile is for all nodes."""
    try:
        names = cluster_of(line.backend).flags
    except UsageError:
        return passed
    counts = [row.name for row in line.backend.table if row.key == "parallel.nodes"]
    dropped = passed.called(*names)
    if not dropped or passed.value(*counts) in (None, "1"):
        return passed
    listed = ", ".join(flag.name for flag in dropped)
    message = f"One profile is for all nodes: `up --node-rank R --head HOST:PORT` replaces {listed}."
    draft.notes.append(info(message, "parallel.nodes"))
    return Passed(flag for flag in passed if flag not in dropped)


def _missing_values(draft: Draft, place: Place) -> list[Note]:
    missing = {
        reference: lost for reference, lost in draft.missing.items() if reference not in place.supplied
    }
    if not missing:
        return []
    lost = ", ".join(dict.fromkeys(what for whats in missing.values() for what in whats if what))
    sentences = [
        f"{', '.join(missing)} {'has' if len(missing) == 1 else 'have'} no value in the text.",
        lost and f"Left out: {lost}.",
        "kvserve runs nothing and ignores its own environment, so write the values in.",
    ]
    return [warning(" ".join(filter(None, sentences)))]


def _unexpanded_home(draft: Draft) -> list[Note]:
    env = draft.settings.get("env")
    values = {flag.name: flag.value for flag in draft.args} | (env if isinstance(env, dict) else {})
    names = [name for name, value in values.items() if value.startswith("~/")]
    return (
        [warning(f"No shell will expand the ~ in {', '.join(names)}; write the whole path.")] if names else []
    )


def _image(place: Place, release: Release | None) -> list[Note]:
    if place.container is None or not place.container.image:
        return []
    advice = f" To check against that release, add --engine-version {release}." if release else ""
    notes = [
        info(
            f"The engine came from the image {place.container.image}, which a profile does not name.{advice}"
        )
    ]
    patches = [path for path in place.container.mounts if re.search("/(site|dist)-packages/", path)]
    if names := ", ".join(path.partition("-packages/")[2] for path in patches):
        notes.append(warning(f"Mounts replace these parts of the engine, and are not imported: {names}."))
    return notes


def _holds(tree: dict[str, Any], key: str) -> bool:
    first, _, rest = key.partition(".")
    return first in tree and (not rest or (isinstance(tree[first], dict) and _holds(tree[first], rest)))
