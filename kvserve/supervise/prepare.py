"""From a plan to a job: refuse what cannot start, before anything is downloaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kvserve.core.errors import EngineFailed, UsageError
from kvserve.hardware.vendors import meters_of
from kvserve.installs.choice import variant_for
from kvserve.planning import measurements
from kvserve.planning.plan import Plan
from kvserve.profile.sections import values_of
from kvserve.supervise.job import Job, Policy, Wanted
from kvserve.supervise.notebook import Notebook
from kvserve.supervise.ports import hold_free_port


def engine_absent(plan: Plan) -> EngineFailed:
    backend, options = plan.backend, plan.decision.options
    name = f"{backend.title} {options.release}" if options.release else backend.title
    where = f"at {options.command[0]}" if options.command else "on PATH or in this Python"
    advice = backend.install_advice.rstrip(".")
    if variant_for(backend.name, plan.facts.machine, options):
        advice = (
            f"Run `kvserve engines install {backend.name}{f'@{options.release}' if options.release else ''}`"
        )
    elif not options.command and not backend.loads_gguf:
        advice = "Install its build for this hardware, use llama.cpp with --backend llamacpp"
    return EngineFailed(
        f"{name} was not found {where}. {advice}, or say where it is with backends.{backend.name}.command."
    )


def require_launchable(plan: Plan, job: Job) -> None:
    if not plan.facts.engine.is_installed:
        raise engine_absent(plan)
    if job.key_variable:
        key = os.environ.get(job.key_variable, "").strip()
        if not key:
            raise UsageError(
                f"server.api_key_env names {job.key_variable}, which is empty or not set; put the key in it"
            )
        if not (key.isascii() and key.isprintable()):
            raise UsageError(
                f"{job.key_variable} must hold one line of ASCII, as clients send it in a header"
            )


@contextmanager
def with_port(plan: Plan, name: str | None = None) -> Iterator[tuple[Plan, int | None]]:
    """The plan with a number for `server.port: auto`, and the open file that keeps other servers off it."""
    server = plan.decision.options.server
    if server.port != "auto":
        yield plan, None
        return
    with hold_free_port(server.host, name or plan.profile.name) as hold:
        # The supervisor of `up` inherits it. An engine does not, as it is started with no other files.
        hold.set_inheritable(True)
        yield plan.on_port(hold.getsockname()[1]), hold.fileno()


def make_job(plan: Plan, *, name: str | None = None, rank: int | None = None, head: str | None = None) -> Job:
    options, request = plan.decision.options, plan.decision.request
    job = Job(
        name=name or plan.profile.name,
        backend=plan.backend.name,
        title=plan.backend.title,
        model=request.served_name,
        launch=plan.launch,
        host=options.server.host,
        port=options.server.port_number,
        key_variable=options.server.api_key_env,
        policy=Policy(**values_of(options.health), **values_of(options.restart)),
        wanted=_wanted(plan),
        gpu_meters=meters_of(request.gpus),
        persist_bytes=_persist_bytes(plan),
        notebook=_notebook(plan),
    )
    if rank is None and head is None:
        passed = next((index for index, word in enumerate(options.args) if "node-rank" in word), None)
        if passed is not None:
            words = "=".join(options.args[passed : passed + 2]).split("=")
            return replace(job, serves_api=words[1:2] == ["0"])
        if options.parallel.nodes == 1:
            return job
    if rank is None or head is None:
        raise UsageError("a server on several machines needs both --node-rank R and --head HOST:PORT on each")
    from kvserve.planning.nodes import node_launch

    launch = node_launch(plan.decision, plan.backend, rank, head)
    # The machines of a cluster often share their home, and so the state folder.
    return replace(
        job, launch=launch, serves_api=not rank, name=f"{job.name}-rank{rank}" if rank else job.name
    )


def _notebook(plan: Plan) -> Notebook | None:
    facts, request = plan.facts, plan.decision.request
    # The machines of one server each plan for themselves, and must come to the same context.
    if not facts.conditions or request.options.parallel.nodes > 1 or request.workers.may_be_elsewhere:
        return None
    in_use = [
        gpu.nominal_bytes - gpu.free_bytes
        for gpu in request.gpus
        if gpu.nominal_bytes and gpu.free_bytes and not (gpu.device or gpu.unified)
    ]
    return Notebook(
        replace(facts.evidence, records={}),
        measurements.key_of(facts, request),
        measurements.history_of(request),
        plan.settings.context,
        measurements.room_of(request),
        tuple(in_use) if len(in_use) == len(request.gpus) else None,
        all(
            gpu.free_bytes and not (gpu.device and gpu.free_bytes == gpu.total_bytes) for gpu in request.gpus
        ),
    )


def _persist_bytes(plan: Plan) -> int:
    cache = plan.decision.options.kv_cache
    is_declined = any(finding.field == "kv_cache.persist" for finding in plan.findings)
    return cache.persist_size if cache.persist and not is_declined else 0


def _wanted(plan: Plan) -> Wanted:
    options = plan.decision.options
    k, v = options.wanted_types
    is_open = {
        "k": k == "auto",
        "v": v == "auto",
        "flash_attention": options.flash_attention == "auto",
        "attention_backend": options.attention_backend is None,
        "block_size": options.kv_cache.block_size == "auto",
    }
    layers = plan.decision.request.placed.gpu_layers if plan.backend.splits_by_layer else "all"
    left_open = frozenset(setting for setting, holds in is_open.items() if holds)
    return Wanted(plan.settings, plan.memory, layers if plan.decision.request.gpus else 0, left_open)
