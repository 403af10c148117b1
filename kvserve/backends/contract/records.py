"""What a backend is asked, and what it has decided. All plain data: planning does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from kvserve.backends.contract.arguments import Grammar, Passed
from kvserve.backends.contract.effects import Effect, Kind
from kvserve.core.findings import Rule
from kvserve.core.memory import Memory
from kvserve.core.records import record
from kvserve.core.releases import Release
from kvserve.core.settings import Settings
from kvserve.core.starts import History
from kvserve.hardware.cuda_toolkit import CudaTools
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendor import Accelerator
from kvserve.model.description import Model
from kvserve.model.source import ModelFacts, Source
from kvserve.profile.schema import Options


@record
class Engine:
    """One build of an engine: installed here, or assumed. An engine's build.py may add fields."""

    release: Release
    command: tuple[str, ...]
    is_installed: bool = False
    release_is_known: bool = True
    """False where the program was found, but nothing tells its release."""
    accelerator: Accelerator | None = None
    """None is unknown."""
    cuda: tuple[int, int] | None = None
    """The CUDA release that it was built for."""
    grammar: Grammar | None = None
    """The flags of this very build, where they were read from it."""
    cuda_tools: CudaTools = field(default_factory=CudaTools)
    loads_cuda_compat: bool = False
    """A switch of its own has it load NVIDIA's forward-compatibility libraries."""
    is_own_build: bool = False
    """It may have code that the published release lacks: the user's own, a nightly's or a plugin's."""
    is_missing: bool = False
    """The profile says where it is on this machine, and it is not there."""
    has_plain_cpu_kernels: bool = False
    """It leaves the processor's vector instructions unused."""
    fingerprint: str = ""
    """Changes with the installed build. It is empty where a wrapper hides the build."""

    def list_devices(self, variables: Mapping[str, str]) -> str | None:
        """Its own list of devices, now and under these variables. None where it keeps none."""
        return None


@record
class Workers:
    """How passed flags spread an engine's workers over the GPUs, beyond tensor x pipeline."""

    copies: int = 1
    """Of the whole split, over all machines."""
    may_be_elsewhere: bool = False
    """Flags place the copies in a way of their own, so not all need be on this machine."""
    first: int = 0
    step: int = 1
    """Among the visible GPUs."""
    flags: tuple[str, ...] = ()
    """Those that can ask for more GPUs."""
    groups: Mapping[str, int] = field(default_factory=dict)
    """Flags that divide the tensor-parallel GPUs into so many groups."""


class Placement(NamedTuple):
    """Each is a number of layers, or `all`."""

    gpu_layers: int | str
    cpu_experts: int | str


@record
class Answer:
    """What the installed engine said of a command, for any context. An engine's ask.py adds its fields."""

    settles: ClassVar[Sequence[Rule]] = ()
    """The engine's rules whose subject the probe puts to the engine's own checks."""

    def describe(self, model: Model) -> Model:
        """The model with the engine's own layers, where the answer tells them."""
        return model

    max_context: int | None = field(default=None, kw_only=True)
    """The longest that the engine takes, where it told."""

    def accounts_for(self, flag: str, effect: Effect) -> bool:
        """Whether its sizes include all that this unsized flag does to memory."""
        return effect.kind is Kind.REDEFINES


@record
class Request:
    options: Options
    """With the values of passed-through args applied, as if the profile had set them."""
    passed: Passed
    engine: Engine
    model: Model
    source: Source
    machine: Machine
    gpus: tuple[Gpu, ...]
    """The ones that this server uses on this machine; none is the CPU."""
    environment: frozenset[str] = frozenset()
    """Names of the variables that the engine would inherit."""
    unsized: Mapping[Effect, str] = field(default_factory=dict)
    """What passed flags do to memory beyond what is sized, each with its flag."""
    companions: Mapping[str, ModelFacts] = field(default_factory=dict)
    """The draft, projector and adapters, by the key that names each. Flags take `source.text` from here."""
    passed_adapters: tuple[ModelFacts, ...] = ()
    workers: Workers = field(default_factory=Workers)
    placement: Placement | None = None
    """What planning has chosen, where the profile says `auto`."""
    answer: Answer | None = None
    """It takes the place of the formulas."""
    histories: Mapping[str, History] = field(default_factory=dict)
    """Of its earlier starts on this machine, by placement."""

    @property
    def is_sized(self) -> bool:
        """Whether the formulas or the engine know the model's cache."""
        return bool(self.model.layers or self.answer)

    @property
    def placed(self) -> Placement:
        layers, experts = self.options.gpu_layers, self.options.cpu_experts
        unmoved = Placement("all" if layers == "auto" else layers, 0 if experts == "auto" else experts)
        return self.placement or unmoved

    @property
    def release(self) -> Release:
        return self.engine.release

    @property
    def draft(self) -> ModelFacts | None:
        return self.companions.get("speculation.model")

    @property
    def adapters(self) -> dict[str, ModelFacts]:
        """By the name that clients use."""
        named = {name: self.companions.get(f"model.adapters.{name}") for name in self.options.model.adapters}
        return {name: known for name, known in named.items() if known}

    @property
    def served_name(self) -> str:
        name = self.source.text.rpartition("/")[2] if self.source.is_local else self.source.repo
        return self.options.model.served_name or self.source.ollama_name or name.removesuffix(".gguf")

    @property
    def unscaled_context(self) -> int | None:
        """The length that the profile's `rope_scaling` multiplies."""
        scaling = self.options.model.rope_scaling
        return (scaling and scaling.original_context) or self.model.unscaled_context or self.model.max_context

    @property
    def context_limit(self) -> int | None:
        if self.answer and self.answer.max_context:
            return self.answer.max_context
        scaling = self.options.model.rope_scaling
        if scaling and self.unscaled_context:
            return int(self.unscaled_context * scaling.factor)
        return self.model.max_context


@record
class Resolved:
    """What the engine will run with, whatever the context. Each engine's resolve.py adds its fields."""

    request: Request
    k: str
    v: str


if TYPE_CHECKING:
    import typing_extensions

    R = typing_extensions.TypeVar("R", bound=Resolved, default=Any)
else:
    R = TypeVar("R", bound=Resolved)


@record
class Decision(Generic[R]):
    resolved: R
    settings: Settings
    memory: Memory

    @property
    def request(self) -> Request:
        return self.resolved.request

    def with_request(self, request: Request) -> "Decision[R]":
        """For a change that resolves to the same: another address, or another path to the same files."""
        return replace(self, resolved=replace(self.resolved, request=request))

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def cache_size(self) -> int | None:
        """`kv_cache.size` in bytes, with `needed` worked out."""
        size = self.options.kv_cache.size
        return self.memory.kv_needed_bytes if size == "needed" else size
