"""What `up` does when the engine is not there: ask, install, or say how to."""

import sys
from typing import TYPE_CHECKING

from kvserve.cli.engines import install_command
from kvserve.core.errors import EngineFailed
from kvserve.installs import installer
from kvserve.installs.choice import variant_for
from kvserve.installs.offer import Wanted
from kvserve.supervise.prepare import engine_absent

if TYPE_CHECKING:
    from kvserve.cli.console import Console
    from kvserve.planning.plan import Plan


def provide_engine(plan: "Plan", console: "Console", *, is_allowed: bool, would_start: bool) -> bool:
    """Whether it was installed. Nothing is downloaded for a profile that would then be refused."""
    engine, options, machine = plan.backend.name, plan.decision.options, plan.facts.machine
    variant = None if options.command else variant_for(engine, machine, options)
    absent = f"{' '.join(filter(None, (plan.backend.title, str(options.release or ''))))} is not installed."
    if not would_start:
        console.log("install", f"{absent} The check fails for a default build of it too.")
        return False
    if variant is None:
        raise engine_absent(plan)
    can_ask = sys.stdin.isatty() and sys.stderr.isatty()
    unusual = variant if variant != variant_for(engine, machine) else None
    how = install_command(engine, options.release, unusual)
    if not ((is_allowed or can_ask) and installer.has_installer(engine)):
        raise EngineFailed(f"{absent} Install it with:\n$ {how}")
    console.log("install", f"{absent} Looking for a build.")
    offer = installer.find_offer(Wanted(engine, options.release, variant, machine))
    console.log("install", installer.describe(offer))
    if not (is_allowed or _agrees(console)):
        raise EngineFailed(f"Nothing was installed. To do it later:\n$ {how}")
    console.log("install", installer.install(offer, machine, lambda step: console.log("install", step)))
    return True


def _agrees(console: "Console") -> bool:
    console.flush()
    print("Install it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
