"""A fresh, verified server for one variant, beside whatever else runs on this machine."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvserve.backends.contract.sampler import get_sampler
from kvserve.compare.client import Client
from kvserve.compare.provenance import describe_setup
from kvserve.compare.results import Outcome
from kvserve.compare.saving import NotSaved
from kvserve.compare.variants import changed
from kvserve.core.errors import CheckFailed, KvserveError
from kvserve.core.findings import Changes
from kvserve.hardware.vendors import meters_of
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import Plan
from kvserve.runstate.record import Folder
from kvserve.supervise.api import Server, serve
from kvserve.supervise.engine import key_of
from kvserve.supervise.gpus import GpuMemory
from kvserve.supervise.prepare import make_job

_LOOPBACK = "127.0.0.1"


class NotServed(Exception):
    """The check refused the variant, its engine did not start, or the engine died."""

    def __init__(self, cause: str, *, refused: bool) -> None:
        super().__init__(cause)
        self.refused = refused


@dataclass(frozen=True)
class Host:
    server: Server
    client: Client
    gpu_memory: GpuMemory


@contextmanager
def fresh_server(plan: Plan, changes: Changes, log: Path, report: Callable[[str], None]) -> Iterator[Host]:
    """The engine's log ends up at `log`. A restart would hide a crash, so there is none."""
    folder = Folder(f"compare-{os.getpid()}")
    apart: dict[str, object] = {"server.host": _LOOPBACK, "server.port": "auto", "restart.policy": "never"}
    if plan.decision.options.kv_cache.persist:
        apart["kv_cache.persist"] = False
    if plan.settings.offload_bytes and not plan.decision.options.sets("kv_cache.offload"):
        # The engine would keep each measured prompt in RAM, which counts into the peak and the fresh times.
        apart["kv_cache.offload"] = 0
    try:
        plan = plan_with(changed(plan, {**changes, **apart}), Gatherer())
        memory = GpuMemory(meters_of(plan.decision.request.gpus))
        memory.mark()
        with serve(plan, name=folder.name, report=report) as server:
            key = key_of(make_job(server.plan))
            with closing(Client(server.url, server.model, get_sampler(plan.backend.name), key)) as client:
                yield Host(server, client, memory)
    except NotSaved:
        raise
    except CheckFailed as error:
        causes = (f"{finding.message} {finding.fix or ''}".strip() for finding in error.findings)
        raise NotServed(" ".join(causes), refused=True) from error
    except KvserveError as error:
        cause = " ".join(str(error).replace(str(folder.log), str(log)).split())
        raise NotServed(cause, refused=False) from error
    finally:
        # `kvserve status` should not go on listing a server that was only measured.
        with suppress(OSError):
            if folder.log.exists():
                log.parent.mkdir(exist_ok=True)
                shutil.move(folder.log, log)
            shutil.rmtree(folder.path)


def read_back(server: Server, outcome: Outcome) -> None:
    """What the engine says of itself goes before what was planned."""
    plan, observed = server.plan, server.observed
    names = ("k", "v", "attention_backend", "flash_attention")
    said = {name: value for name in names if (value := getattr(observed, name)) is not None}
    outcome.setup = replace(describe_setup(plan), types_verified=bool(observed.k and observed.v), **said)
    outcome.kv_bytes = observed.kv_bytes or plan.memory.kv_bytes
    outcome.kv_bytes_predicted = bool(outcome.kv_bytes and not observed.kv_bytes)
    outcome.capacity_tokens = observed.capacity_tokens
    if outcome.kv_bytes is None:
        outcome.unavailable["kv_bytes"] = "the engine does not report it"
    outcome.notes += _warnings(plan, ("kv_cache", "flash_attention", *outcome.changes))


def _warnings(plan: Plan, keys: Sequence[str]) -> list[str]:
    """A variant that was substituted or ignored is not what its label says."""
    return [
        finding.message
        for finding in plan.findings
        if finding.severity == "warning" and (finding.field or "").startswith(tuple(keys))
    ]
