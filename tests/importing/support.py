"""Short ways to import a text."""

from pathlib import Path

from kvserve.core.releases import release
from kvserve.importing.choice import choose
from kvserve.importing.discovery import servers_in_text
from kvserve.importing.records import Reading
from kvserve.importing.translation import translate
from kvserve.profile.loading import load_profile
from kvserve.profile.yamltext import parse_yaml

NOWHERE = Path(__file__).parent / "no-such-folder"


def imported(text, server=None, *, folder=NOWHERE, backend=None, version=None):
    servers = servers_in_text(text, Reading("input", folder, backend))
    return translate(choose(servers, server), version and release(version))


def profile_of(result):
    """Through the text, as a pipe would carry it."""
    return load_profile(parse_yaml(result.text(), "imported").data)


def options_of(text, *arguments, **keywords):
    result = imported(text, *arguments, **keywords)
    return profile_of(result).options(result.backend)


def messages(result, severity=None):
    return "\n".join(note.message for note in result.notes if severity in (None, note.severity))
