"""Pick one of several servers."""

from collections.abc import Sequence

from kvserve.backends import get_backend
from kvserve.core.errors import UsageError
from kvserve.core.secrets import masked
from kvserve.importing.records import Server
from kvserve.importing.translation import model_of
from kvserve.importing.variables import shown


def listing(servers: Sequence[Server]) -> str:
    return "\n".join(f"{number:3}  {_summary(server)}" for number, server in enumerate(servers, start=1))


def _summary(server: Server) -> str:
    model = model_of(server) or "no model"
    return masked(shown(f"{server.place.label}: {get_backend(server.backend).title}, {model}"))


def choose(servers: Sequence[Server], wanted: str | None) -> Server:
    """`wanted` is a number in the listing, or a name."""
    if wanted is None:
        matches, problem = list(servers), f"there are {len(servers)} servers"
    else:
        wanted = wanted.strip()
        matches = [server for number, server in enumerate(servers, start=1) if wanted == str(number)]
        matches = matches or [
            server for server in servers if wanted in (server.place.name, server.place.label)
        ]
        matches = matches or [server for server in servers if wanted == model_of(server)]
        problem = f"{len(matches) or 'no'} servers are called {wanted!r}"
    if len(matches) != 1:
        raise UsageError(f"{problem}; choose one with --server NUMBER or --server NAME:\n{listing(servers)}")
    return matches[0]
