"""Gather what planning needs to know. This is its only I/O."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any
from zlib import crc32

from kvserve.backends import get_backend
from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.core.errors import UsageError
from kvserve.core.evidence import ASKED, Evidence, Kind
from kvserve.core.pythons import is_python
from kvserve.core.records import record
from kvserve.core.releases import Release, release
from kvserve.core.storage import cache_dir, fingerprint
from kvserve.hardware.listed import as_listed
from kvserve.hardware.machine import Machine
from kvserve.hardware.vendor import Accelerator
from kvserve.installs.choice import managed_engine
from kvserve.model.conversion import Conversion, plan_conversion
from kvserve.model.description import Model
from kvserve.model.loading import Loading
from kvserve.model.shape import describe_shape
from kvserve.model.source import ModelFacts, Outages, read_model, source_for
from kvserve.planning.passed_args import absorb
from kvserve.planning.passed_paths import find_absent
from kvserve.profile.loading import Profile
from kvserve.profile.schema import ModelFiles, Options
from kvserve.profile.sections import values_of

_IDLE_KEYS = (
    *("version", "name", "backend", "release", "target", "accept"),
    *("context", "server", "health", "restart"),
)
_READ_BY_ENGINES = (
    *("VLLM_", "SGLANG_", "SGL_", "LLAMA_", "GGML_", "PYTORCH_", "TORCH", "TRITON_", "FLASHINFER_"),
    *("CUDA_", "CUBLAS", "NCCL_", "HIP_", "HSA_", "ROCR_", "VK_", "RADV_", "ZE_", "LD_", "PYTHONPATH"),
)


@record
class Facts:
    machine: Machine
    engine: Engine
    model: ModelFacts
    conversion: Conversion | None = None
    """Set where a GGUF engine is given a checkpoint that is no GGUF."""
    can_convert: bool = True
    """The gguf package is installed."""
    environment: frozenset[str] = frozenset()
    companions: Mapping[ModelFiles, ModelFacts] = field(default_factory=dict)
    absent_paths: frozenset[str] = frozenset()
    """Of those that passed flags name."""
    installed: Engine | None = None
    """The build on this machine that has the planned release, even where the GPUs are another's."""
    evidence: Evidence = field(default_factory=Evidence)
    conditions: str = ""
    """A digest of what else a start's memory depends on. It is empty unless this is what `up` would start."""

    @property
    def loaded_model(self) -> Model:
        return self.conversion.model if self.conversion else self.model.model

    def recall(self, kind: Kind, options: Options) -> Any:
        """What the engine's probe came to with these options, or None."""
        return self.evidence.get(kind, self.digest(options)) if self.evidence.records else None

    def digest(self, options: Options) -> str:
        """Of all that a remembered figure depends on, but for the context."""
        from hashlib import sha256

        cache = replace(options.kv_cache, persist=False, persist_size=0)
        options = replace(options, model=replace(options.model, served_name=None), kv_cache=cache)
        settings = {name: value for name, value in values_of(options).items() if name not in _IDLE_KEYS}
        companions = [known.fingerprint for known in self.companions.values()]
        return sha256(ascii((settings, companions)).encode()).hexdigest()

    def companion(self, files: ModelFiles, *, prefers_gguf: bool) -> ModelFacts:
        """A change to the profile may name one that was not gathered."""
        if known := self.companions.get(files):
            return known
        model = describe_shape(files.shape) if files.shape else Model(unknown_reason="it was not read")
        return ModelFacts(source_for(files, prefers_gguf=prefers_gguf), model, from_shape=bool(files.shape))


class Gatherer:
    """Reads each fact once, however many engines and variants are planned."""

    def __init__(
        self,
        gpu: str | Machine | None = None,
        engine_version: str | None = None,
        *,
        uses_answers: bool = True,
    ) -> None:
        self._gpu, self._uses_answers = gpu, uses_answers
        try:
            self.release: Release | None = release(engine_version) if engine_version else None
        except ValueError as error:
            raise UsageError(f"--engine-version: {error}") from None
        self._engines: dict[object, Engine] = {}
        self._installed: dict[object, Engine] = {}
        self._evidence: dict[str, Evidence] = {}
        self._machines: dict[object, Machine] = {}
        self._models: dict[object, ModelFacts] = {}
        self._outages: Outages = {}

    @cached_property
    def machine(self) -> Machine:
        if isinstance(self._gpu, Machine):
            return self._gpu
        if self._gpu is not None:
            from kvserve.hardware.catalogue import named_machine

            return named_machine(self._gpu)
        from kvserve.hardware.detect import local_machine

        return local_machine()

    def machine_for(self, engine: Engine, options: Options) -> Machine:
        """Vulkan and SYCL count the GPUs in their own way, and an engine may see one that we do not."""
        machine = self.machine
        has_own_order = engine.accelerator in (Accelerator.VULKAN, Accelerator.SYCL)
        if not machine.is_local or ((machine.gpus or machine.gpu_fault) and not has_own_order):
            return machine
        key = (engine.command, *options.env.items())
        if key not in self._machines:
            listing, variables = engine.list_devices(options.env), {**os.environ, **options.env}
            self._machines[key] = machine if listing is None else as_listed(machine, listing, variables)
        return self._machines[key]

    def backends(self, names: Sequence[str]) -> Iterable[Backend]:
        """With --engine-version, only those whose numbering it is written in, if that tells them apart."""
        wanted = self.release
        owners = [each for each in map(get_backend, names) if has_numbered(each, wanted)] if wanted else []
        return owners or map(get_backend, names)

    def engine(self, backend: Backend, options: Options) -> Engine:
        key = _engine_key(backend, options)
        if key not in self._engines:
            self._engines[key] = self._engine(backend, options)
        return self._engines[key]

    def _engine(self, backend: Backend, options: Options) -> Engine:
        wanted = self.release or options.release
        found = self._found(backend, options, wanted)
        if found and wanted in (None, found.release):
            self._installed[_engine_key(backend, options)] = found
            if self.machine.is_local:
                return found
        # Of a local build, only the release says anything about another machine.
        assumed = backend.assume(wanted or (found.release if found else backend.newest))
        if not options.command:
            return assumed
        command = found.command if found else _completed(options.command, backend.command)
        is_missing = self.machine.is_local and not (found and self.release)
        return replace(assumed, command=command, is_missing=is_missing)

    def _found(self, backend: Backend, options: Options, wanted: Release | None) -> Engine | None:
        """The user's own engine comes before those that kvserve installed, unless its release is another."""
        own = backend.find(options)
        if options.command:
            # The profile may tell what a wrapper does not.
            if own and options.release and not own.release_is_known:
                return replace(own, release=options.release, release_is_known=True)
            return own
        if own and (wanted is None or (own.release == wanted and (own.release_is_known or self.release))):
            return own
        return managed_engine(backend, options, self.machine, wanted)

    def model(self, backend: Backend, options: Options) -> ModelFacts:
        args = options.args
        passed = backend.grammar(self.engine(backend, options)).split(args) if args else Passed()
        return self._read(backend, options.model, backend.loading(options, passed))

    def _read(self, backend: Backend, files: ModelFiles, loading: Loading) -> ModelFacts:
        key = (files.hf, files.gguf, files.revision, files.shape, backend.loads_gguf, loading)
        if key not in self._models:
            self._models[key] = read_model(
                files, prefers_gguf=backend.loads_gguf, loading=loading, outages=self._outages
            )
        return as_cached_by(backend, self._models[key], files)

    def facts(self, backend: Backend, profile: Profile) -> Facts:
        options = profile.options(backend.name)
        engine = self.engine(backend, options)
        model = self.model(backend, options)
        converts = backend.loads_gguf and not model.source.is_gguf
        conversion = plan_conversion(model, cache_dir()) if converts else None
        can_convert = not conversion or conversion.target.exists() or find_spec("gguf") is not None
        absorbed = absorb(backend, engine, profile)
        named = [*absorbed.options.companions.values(), *backend.passed_adapters(absorbed.passed)]
        loading = replace(model.loading, takes_projector=False)
        companions = {files: self._read(backend, files, loading) for files in named}
        machine, installed = (
            self.machine_for(engine, options),
            self._installed.get(_engine_key(backend, options)),
        )
        evidence = self._recall(installed, model, machine)
        starts_here = evidence.setup and machine.is_local and engine is installed
        return Facts(
            machine,
            engine,
            model,
            conversion,
            can_convert,
            frozenset(os.environ),
            companions,
            find_absent(backend, absorbed.passed),
            installed,
            evidence,
            _conditions(backend, absorbed.passed, machine) if starts_here else "",
        )

    def learn(self, evidence: Evidence) -> None:
        """Later plans use it, even where the cache cannot be written."""
        self._evidence[evidence.setup] = evidence

    def _recall(self, engine: Engine | None, model: ModelFacts, machine: Machine) -> Evidence:
        if not (engine and engine.fingerprint and model.fingerprint):
            return Evidence()
        gpus = [(gpu.name, gpu.capability, gpu.total_bytes) for gpu in machine.gpus]
        setup = ascii((engine.command, model.source.text, gpus, machine.is_local))
        if setup not in self._evidence:
            evidence = Evidence.of(setup, f"{engine.fingerprint} {model.fingerprint}")
            self._evidence[setup] = evidence if self._uses_answers else evidence.without(ASKED)
        return self._evidence[setup]


def _conditions(backend: Backend, passed: Passed, machine: Machine) -> str:
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_READ_BY_ENGINES) and not name.endswith("API_KEY")
    )
    files = fingerprint(Path(flag.value) for flag in passed.called(*backend.path_flags))
    gpus = [gpu.handle for gpu in machine.gpus]
    return f"{crc32(ascii((machine.driver, gpus, variables, files)).encode()):08x}"


def _engine_key(backend: Backend, options: Options) -> object:
    return (
        backend.name,
        options.command,
        options.release,
        options.gpus,
        options.gpu_layers,
        *options.env.items(),
    )


def as_cached_by(backend: Backend, known: ModelFacts, files: ModelFiles) -> ModelFacts:
    if known.from_shape:
        return known
    return replace(known, model=backend.view(known.model)).completed_by(files.shape)


def _completed(given: tuple[str, ...], usual: tuple[str, ...]) -> tuple[str, ...]:
    """A command that is not on this machine, with the words that follow the program as a rule."""
    if len(given) == 1 and is_python(given[0]) and not is_python(usual[0]):
        return (str(Path(given[0]).with_name(usual[0])), *usual[1:])
    return given if "-m" in given or set(usual[1:]) <= set(given) else given + usual[1:]


def has_numbered(backend: Backend, wanted: Release) -> bool:
    """Whether the release is a build number like this engine's, or of a series that it has had."""
    if wanted.is_build:
        return backend.oldest.is_build
    known = (backend.oldest, *backend.catalogue.releases, backend.newest)
    return any(
        not first.is_build
        and first.series <= wanted.series <= last.series
        and (first.series[0] == last.series[0] or wanted.series == first.series)
        for first, last in pairwise(sorted((*known, backend.newest)))
    )
