"""`kvserve up`: check, fetch, and hand over to `resident`."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.core.errors import ExitCode, KvserveError, UsageError

if TYPE_CHECKING:
    from kvserve.cli.console import Console
    from kvserve.planning.plan import Plan
    from kvserve.runstate.claim import Claim

_UNWIND_SECONDS = 10


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def run(
    subject: Annotated[str, typer.Argument(metavar="PROFILE", help=shared.SUBJECT_HELP, show_default=False)],
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it is ready, and leave it running.")
    ] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Install a missing engine without asking.")
    ] = False,
    ask: shared.AskOption = None,
    force: shared.ForceOption = False,
    strict: shared.StrictOption = False,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Only report settings that did not take effect.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the engine's output too.")] = False,
    log_format: Annotated[
        LogFormat, typer.Option(case_sensitive=False, help="json writes one object a line.")
    ] = LogFormat.TEXT,
    metrics_port: Annotated[
        int | None, typer.Option(metavar="PORT", min=1, max=65535, help="Serve cache health to Prometheus.")
    ] = None,
    node_rank: Annotated[
        int | None, typer.Option(metavar="R", help="With parallel.nodes: this machine's number, from 0.")
    ] = None,
    head: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the machines meet, on rank 0.")
    ] = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Check a profile or a model, start its server, verify it and keep it running."""
    _on_stop_signals(_stop_early)
    from kvserve.cli import resident
    from kvserve.cli.console import Console, Style
    from kvserve.fetch.weights import fetch_weights
    from kvserve.planning.answers import ASK_FAILED, ASK_SUGGESTED
    from kvserve.planning.facts import Gatherer
    from kvserve.supervise.ports import require_free_port
    from kvserve.supervise.prepare import make_job, require_launchable, with_port
    from kvserve.supervise.reservation import reserved

    console = Console(Style(as_json, log_format is LogFormat.JSON, verbose))
    if console.style.json_log:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    until_handed_over = ExitStack()
    try:
        changes = shared.changes_from(backend, assignments)
        make_plan = shared.planner_for(subject, changes, uses_answers=ask is not False)
        plan = make_plan()
        if not plan.facts.engine.is_installed:
            from kvserve.cli.missing_engine import provide_engine

            would_start = force or shared.passes(plan, strict=strict)
            if provide_engine(plan, console, is_allowed=install, would_start=would_start):
                plan = make_plan()
        is_in_doubt = any(finding.code == ASK_SUGGESTED.code for finding in plan.findings)
        if ask or (ask is None and is_in_doubt):
            from kvserve.asking.questions import asked

            plan = asked(plan, Gatherer(), lambda step: console.log("check", step))
        _show_check(plan, console)
        if not (force or shared.passes(plan, strict=strict, accepted=(ASK_FAILED.code,))):
            console.document(plan.as_json())
            raise typer.Exit(ExitCode.NO)
        plan, port_hold = until_handed_over.enter_context(with_port(plan))
        job = make_job(plan, rank=node_rank, head=head)
        require_launchable(plan, job)
        if metrics_port == job.port:
            raise UsageError(f"--metrics-port {metrics_port}: the engine listens there; choose another port")
        with reserved(job, owns_process=True) as claim, _attended(claim):
            if metrics_port:
                require_free_port(job.host, metrics_port, "--metrics-port")
            plan = fetch_weights(plan, lambda step: console.log("fetch", step))
            job = replace(make_job(plan, rank=node_rank, head=head), verify=not no_verify)
    except KvserveError as error:
        console.fail(error)
        raise typer.Exit(error.exit_code) from None
    finally:
        console.flush()
    handover = resident.Handover(job, claim, console.style, metrics_port, port_hold)
    resident.hand_over(handover, detach=detach, meanwhile=lambda: _keep_profile(plan, job.name))


def _keep_profile(plan: "Plan", name: str) -> None:
    from kvserve.supervise.started import keep_profile

    keep_profile(plan, name)


def _on_stop_signals(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
    # Under nohup a closed terminal is no reason to stop.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def _stop_early(*_: object) -> None:
    """Unwind, so that half-written files are removed. A second signal must not cut that short."""
    _on_stop_signals(lambda *_: None)
    timer = threading.Timer(_UNWIND_SECONDS, os._exit, [ExitCode.OK])
    timer.daemon = True
    timer.start()
    sys.exit(ExitCode.OK)


def _show_check(plan: "Plan", console: "Console") -> None:
    from kvserve.cli.summary import print_plan

    console.name = plan.profile.name
    if console.style.json_log:
        console.log("check", f"The check says {plan.verdict}", check=plan.as_json())
        return
    with suppress(OSError):
        print_plan(plan, sys.stderr)
        print(file=sys.stderr, flush=True)


@contextmanager
def _attended(claim: "Claim") -> Iterator[None]:
    """Answer `kvserve down` and the service manager while the weights are fetched."""
    from kvserve.runstate.record import State
    from kvserve.supervise.notify import ServiceManager

    service, done = ServiceManager(), threading.Event()

    def keep_pulse() -> None:
        while not done.wait(service.period):
            service.pulse(State.STARTING)

    threading.Thread(target=keep_pulse, daemon=True).start()
    stop_listening = claim.listen(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        yield
    finally:
        done.set()
        stop_listening()
