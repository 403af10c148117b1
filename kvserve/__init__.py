"""Write KV-cache settings once; check, launch, verify and supervise the engine that serves them."""

TYPE_CHECKING = False  # each server's keeper would pay for importing typing
if TYPE_CHECKING:
    from kvserve.core.errors import CheckFailed, EngineFailed, KvserveError, ProfileError
    from kvserve.core.findings import Finding
    from kvserve.planning.api import plan
    from kvserve.planning.plan import Plan
    from kvserve.profile.loading import Profile, load_profile
    from kvserve.supervise.api import Server, serve

__version__ = "0.1.0"

__all__ = [
    "CheckFailed",
    "EngineFailed",
    "Finding",
    "KvserveError",
    "Plan",
    "Profile",
    "ProfileError",
    "Server",
    "load_profile",
    "plan",
    "serve",
]

# Loaded on first use, so that `kvserve --help` and `kvserve health` pay for none of it.
_HOMES = {
    "CheckFailed": "core.errors",
    "EngineFailed": "core.errors",
    "Finding": "core.findings",
    "KvserveError": "core.errors",
    "Plan": "planning.plan",
    "Profile": "profile.loading",
    "ProfileError": "core.errors",
    "Server": "supervise.api",
    "load_profile": "profile.loading",
    "plan": "planning.api",
    "serve": "supervise.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvserve' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"kvserve.{_HOMES[name]}"), name)
