"""The contract between planning and an engine's package."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic

from kvserve.backends.contract.arguments import Catalogue, Grammar, Passed, PassedFlag, load_catalogue
from kvserve.backends.contract.effects import Effect, Kind, load_effects
from kvserve.backends.contract.records import Answer, Decision, Engine, R, Request, Workers
from kvserve.backends.contract.table import Flag, write_flags
from kvserve.core.engines import ENGINES
from kvserve.core.findings import Finding, Rule
from kvserve.core.launch import Launch
from kvserve.core.memory import Memory, Span, Unlogged
from kvserve.core.network import Address
from kvserve.core.releases import Release
from kvserve.core.settings import Settings
from kvserve.hardware.visibility import listed_gpus, pin
from kvserve.model.description import Model
from kvserve.model.families import BY_CONFIG, UNKNOWN
from kvserve.model.loading import Loading
from kvserve.profile.schema import ModelFiles, Options


class Backend(ABC, Generic[R]):
    """Only `find` does I/O. Planning calls the rest many times, to search for what fits."""

    name: ClassVar[str]
    title: ClassVar[str]
    oldest: ClassVar[Release]
    newest: ClassVar[Release]
    """The range of releases that the rules were made for."""
    command: ClassVar[tuple[str, ...]]
    """What starts the server where the engine is on PATH."""
    install_advice: ClassVar[str]
    gpu_build_advice: ClassVar[str] = "Install a build for this GPU"
    splits_by_layer: ClassVar[bool]
    """One process spreads the layers over all GPUs that it sees, rather than one worker on each GPU."""
    fills_share: ClassVar[bool]
    """The cache fills a share of the memory, rather than being sized by the context."""
    table: ClassVar[Sequence[Flag]]
    rules: ClassVar[Sequence[Rule]]
    unsized_rule: ClassVar[Rule]
    """Its code for a passed flag that changes memory by an unknown amount."""
    wrong_build_rule: ClassVar[Rule | None] = None
    copies_rule: ClassVar[Rule | None] = None
    """Its own codes for two of planning's checks, where it has any."""
    memory_rules: ClassVar[Sequence[Rule]] = ()
    """Its own errors that rest on predicted sizes, and so are in doubt beside such a flag."""
    answer_type: ClassVar[type[Answer]] = Answer
    """What its ask.py gives, if it has one."""
    path_flags: ClassVar[Sequence[str]] = ()
    """Those whose value is a file or folder that must exist."""
    classes: ClassVar[Mapping[str, Sequence[str]]]
    """For 16bit, 8bit and 4bit: the exact types to try, best first."""
    unsupported: ClassVar[Mapping[str, str]]
    """Profile keys that no release can honour, each with the reason."""

    @property
    def loads_gguf(self) -> bool:
        return ENGINES[self.name].loads_gguf

    @abstractmethod
    def find(self, options: Options) -> Engine | None:
        """The installed engine, found without importing it. `options.command` says where, if set."""

    def assume(self, release: Release) -> Engine:
        """A default build of this release."""
        return Engine(release, self.command)

    @property
    def folder(self) -> Path:
        return Path(__file__).parents[1] / ENGINES[self.name].package

    @property
    def catalogue(self) -> Catalogue:
        return load_catalogue(self.folder / "flags.json")

    def effect(self, flag: PassedFlag) -> Effect | None:
        """What the flag does to memory. None where nobody has classified it."""
        is_key = any(row.key and flag.is_called(row.name) for row in self.table)
        return load_effects(self.folder / "effects.toml").of(flag) or (Effect(Kind.KEY) if is_key else None)

    def grammar(self, engine: Engine) -> Grammar:
        return engine.grammar or self.catalogue.grammar(engine.release)

    def checks_value(self, flag: PassedFlag, passed: Passed) -> bool:
        """False where other flags lift the catalogue's limit on its values."""
        return True

    def combine(self, read: dict[str, object], passed: Passed, concurrency: int) -> dict[str, object]:
        """Correct the values that the table read flag by flag, where flags depend on each other."""
        return read

    def passed_adapters(self, passed: Passed) -> list[ModelFiles]:
        """Those that no profile key can stand for. Their flags stay as they are, and they are only sized."""
        return []

    def view(self, model: Model) -> Model:
        """The model as this engine caches it. It has no layers where that is not known."""
        if model.layers and BY_CONFIG.get(model.family or "", UNKNOWN).unsized_on == self.name:
            return model.unsized(f"kvserve does not know how {self.title} caches {model.family}")
        return model

    def loading(self, options: Options, passed: Passed) -> Loading:
        """Where its flags and variables have it look for weights, and which it takes."""
        return Loading(tuple(options.env.items()))

    def names_path(self, flag: PassedFlag) -> bool:
        """False where the value of one of `path_flags` is something else that the engine takes."""
        return True

    def workers(self, options: Options, passed: Passed) -> Workers:
        return Workers()

    @abstractmethod
    def cache_types(self, request: Request) -> Sequence[str]:
        """The exact types that this build has, on whatever hardware."""

    @abstractmethod
    def automatic_type(self, request: Request) -> str:
        """What the engine picks when it is told nothing."""

    def keeps_pair(self, request: Request, k: str, v: str) -> bool:
        """Whether this build runs the two types side by side, on the GPU if one is used."""
        return k == v

    @abstractmethod
    def refusal(self, request: Request, k: str, v: str) -> Finding | None:
        """The error, if this GPU, model or other setting is known to rule the pair out.

        Leave `set` empty where another cache type is the fix: planning fills in the nearest that works.
        """

    def remark(self, request: Request, kind: str) -> str:
        """A few words on how a type that is not refused runs here."""
        return ""

    @abstractmethod
    def resolve(self, request: Request, k: str, v: str) -> R:
        """Read the release and the passed flags, once for a plan. It answers for a refused pair too."""

    @abstractmethod
    def settle(self, resolved: R, context: int) -> Settings:
        """The settings that verification holds the engine to."""

    @abstractmethod
    def memory(self, resolved: R, settings: Settings) -> Memory:
        """Needed memory never shrinks as the context or the concurrency grows."""

    def unlogged(self, decision: Decision[R]) -> Unlogged | None:
        """For a cache of fixed size. None where the budget is not one for the whole process."""
        return None

    def held(self, decision: Decision[R]) -> Sequence[Span]:
        """What the running server keeps from others, on each of its GPUs."""
        return [decision.memory.held] * len(decision.request.gpus)

    def inner_addresses(self, decision: Decision[R]) -> Sequence[Address]:
        """Those that its processes listen on for each other, where the ports are known before the start."""
        return ()

    @abstractmethod
    def review(self, decision: Decision[R]) -> Iterable[Finding]:
        """Every other finding that is this engine's own."""

    @abstractmethod
    def launch(self, decision: Decision[R]) -> Launch:
        """The command. It must answer despite errors, for --force."""

    def _flags(self, decision: Decision[R]) -> list[str]:
        return [*write_flags(self.table, decision), *decision.options.args]


def device_environment(request: Request) -> dict[str, str]:
    """Pin the engine to the GPUs that were planned for, or to all that its own flags choose among."""
    options, machine, workers = request.options, request.machine, request.workers
    chooses = request.gpus and (workers.may_be_elsewhere or workers.first or workers.step > 1)
    return pin(listed_gpus(options, machine) if chooses else request.gpus, options, machine)
