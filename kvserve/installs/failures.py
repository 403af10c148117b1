"""Tell from an installer's message what went wrong, and what to do about it."""

import re

from kvserve.core.errors import EngineFailed
from kvserve.installs.offer import Unreachable

MAKE_ROOM = "Make room, or point KVSERVE_ENGINES_DIR and KVSERVE_CACHE_DIR at another disk."

_LONGEST_DETAIL = 700
_CAUSES = (
    ("no space left|disk quota|file too large", EngineFailed, "The disk is full.", MAKE_ROOM),
    (
        "hash mismatch|(sha256|checksum) mismatch",
        EngineFailed,
        "A download does not have the hash that was published for it.",
        "Try again; if it stays so, the mirror or proxy has altered the file.",
    ),
    (
        "certificate",
        Unreachable,
        "The server's certificate is not trusted.",
        "Name your organization's CA bundle in SSL_CERT_FILE.",
    ),
    (
        "connect|sending request|dns error|name resolution|timed out|network|body|end of file|unexpected eof",
        Unreachable,
        "The server cannot be reached, or the connection was lost.",
        "Check the connection and HTTPS_PROXY, or name a mirror.",
    ),
)


def failure(doing: str, detail: str) -> EngineFailed:
    detail = " ".join(detail.split())
    shown = detail if len(detail) < _LONGEST_DETAIL else f"...{detail[-_LONGEST_DETAIL:]}"
    # The name of a package, such as networkx, says nothing about the cause.
    words = re.sub(r"\S*[/`]\S*", "", detail)
    for pattern, kind, cause, fix in _CAUSES:
        if re.search(pattern, words, re.IGNORECASE):
            return kind(f"{doing} failed. {cause} {fix}\n{shown}")
    return EngineFailed(f"{doing} failed: {shown}")
