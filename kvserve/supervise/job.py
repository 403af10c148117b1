"""All that a supervisor needs of a plan, as plain data. It lets the supervisor run without the planner."""

from typing import TYPE_CHECKING

from kvserve.core.launch import Launch
from kvserve.core.memory import Memory
from kvserve.core.records import record
from kvserve.core.settings import Settings

if TYPE_CHECKING:
    from kvserve.hardware.vendor import Meter
    from kvserve.supervise.notebook import Notebook


@record
class Policy:
    """The profile's `health` and `restart` sections."""

    startup_timeout: float
    interval: float
    timeout: float
    failures: int
    stall_timeout: float
    stop_timeout: float
    policy: str
    max_restarts: int
    window: float


@record
class Wanted:
    settings: Settings
    memory: Memory
    gpu_layers: int | str
    """`all`, a number, or 0 where no GPU is used."""
    left_open: frozenset[str] = frozenset()
    """Settings that the profile leaves to the engine, so that `settings` only predicts them."""


@record
class Job:
    name: str
    backend: str
    title: str
    model: str
    launch: Launch
    host: str
    port: int
    key_variable: str | None
    policy: Policy
    wanted: Wanted
    gpu_meters: tuple["Meter", ...] = ()
    serves_api: bool = True
    """False for a further node of a server that spans machines."""
    verify: bool = True
    """A contradiction stops the server."""
    probes: bool = True
    """Once it is ready, keep asking the engine how it is."""
    persist_bytes: int = 0
    """The room on disk for the cache between runs. With 0 it is not kept."""
    notebook: "Notebook | None" = None
    """None where nothing can be remembered."""
