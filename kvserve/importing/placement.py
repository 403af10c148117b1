"""Where the server runs: its address, its GPUs, its variables and its program."""

import re
from collections.abc import Mapping

from kvserve.core.network import is_loopback
from kvserve.hardware.vendors import CHOOSERS
from kvserve.importing.draft import Draft
from kvserve.importing.engines import image_parts
from kvserve.importing.paths import is_windows_path, on_host, with_host_paths
from kvserve.importing.records import Place, PublishedPort, Server, info, warning
from kvserve.importing.variables import shown, variable_in
from kvserve.profile.schema import Server as ServerOptions

_RUNTIME_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_EVERY_ADDRESS = "0.0.0.0"


def read_environment(draft: Draft, env: Mapping[str, str], place: Place) -> None:
    rest = {name: value for name, value in env.items() if f"${name}" not in place.supplied}
    inherited = [name for name, value in rest.items() if variable_in(value) == name]
    if inherited:
        names = ", ".join(inherited)
        advice = "The engine inherits the environment of `kvserve up`."
        draft.notes.append(
            info(f"These variables come from outside, and have no value here: {names}. {advice}")
        )
    rest = {name: value for name, value in rest.items() if name not in inherited}
    _read_gpus(draft, rest, place)
    kept = {}
    for name, value in rest.items():
        value = with_host_paths(value, place)
        if draft.lacks_values(shown(name), name, value):
            continue
        if fault := draft.fault_in("env", {name: value}):
            draft.leave_out(f"The variable {name}", fault)
        else:
            kept[name] = value
    if kept:
        draft.settings["env"] = kept


def _read_gpus(draft: Draft, env: dict[str, str], place: Place) -> None:
    container = place.container
    variable = next((name for name in CHOOSERS if name in env), None)
    chosen = env.pop(variable) if variable else None
    given = None
    if container:
        visible = env.pop(_RUNTIME_VARIABLE, "all")
        given = container.gpus or (visible if visible != "all" else None)
    if container and "cpu" in image_parts(container.image)[0].split("-"):
        given, chosen = None, ""
    text = chosen if chosen is not None else given
    if text is None or text == "all" or draft.lacks_values("the choice of GPUs", text, given or ""):
        return
    gpus = [item.strip() for item in text.strip("\"'").split(",") if item.strip() not in ("", "-1", "void")]
    if given and chosen:
        # A container numbers the GPUs that it was given from 0.
        outside = dict(zip(map(str, range(1024)), given.split(","), strict=False))
        gpus = [outside.get(item, item) for item in gpus]
    numbered = [int(item) if re.fullmatch(r"\d{1,4}", item, re.ASCII) else item for item in gpus]
    draft.set_if_valid("gpus", numbered or "none", f"The choice of GPUs, {text},")


def read_address(draft: Draft, place: Place) -> None:
    """Clients keep the address that they use today, which for a container is the published one."""
    ports = place.container.ports if place.container else None
    if ports is None:
        return
    defaults = ServerOptions()
    host = str(draft.settings.get("server.host", defaults.host))
    port = str(draft.settings.get("server.port", defaults.port))
    published = next((each for each in ports if each.inside == port), None)
    if published is None and len(ports) == 1 and "\0" in ports[0].inside:
        published = ports[0]
    draft.notes[:] = [note for note in draft.notes if note.field != "server.host"]
    if published is None:
        draft.settings["server.host"] = defaults.host
        note = warning if ports else info
        message = f"The container does not publish the engine's port {port}, so it stays on this machine."
        draft.notes.append(note(message, "server.host"))
    elif is_loopback(host):
        message = (
            f"In its container the engine listens on {host}, where the published port does not reach it."
        )
        draft.notes.append(warning(message, "server.host"))
        _take_port(draft, published)
    else:
        _take_port(draft, published)
        _take_host(draft, published.host or _EVERY_ADDRESS)


def _take_port(draft: Draft, published: PublishedPort) -> None:
    outside = published.outside
    if draft.lacks_values("the published port", outside) or outside == published.inside:
        return
    if draft.set_if_valid(
        "server.port", int(outside) if re.fullmatch(r"[0-9]{1,5}", outside) else outside, outside
    ):
        draft.notes[:] = [note for note in draft.notes if note.field != "server.port"]
        message = f"Clients use port {outside}, which the container maps to the engine's {published.inside}."
        draft.notes.append(info(message, "server.port"))


def _take_host(draft: Draft, host: str) -> None:
    draft.settings.pop("server.host", None)
    if not draft.lacks_values("the published address", host) and draft.set_if_valid(
        "server.host", host, host
    ):
        where = "every interface" if host == _EVERY_ADDRESS else f"{host} only"
        draft.notes.append(info(f"The container publishes its port on {where}.", "server.host"))


def read_program(draft: Draft, server: Server) -> None:
    """A path may name a fork or another environment. A bare name is found as it was, on PATH."""
    program = server.program
    if not program or server.place.container or "/" not in program or is_windows_path(program):
        return
    path = on_host(program, server.place) or program
    if not draft.lacks_values("the engine's path", path):
        draft.set_if_valid("command", [path], path)
