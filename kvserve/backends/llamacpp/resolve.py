"""How llama.cpp is going to run: the profile, the build and the passed flags together."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cached_property

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.records import Request, Resolved
from kvserve.backends.llamacpp import history, overrides
from kvserve.backends.llamacpp.answer import NO_CORRECTIONS, Corrections, Sizes, with_layers
from kvserve.backends.llamacpp.build import Build
from kvserve.backends.llamacpp.drafts import draft_model, prediction_layers, prediction_model
from kvserve.backends.llamacpp.overrides import Override
from kvserve.backends.llamacpp.spellings import CACHE_TYPES, SPECULATION_TYPES
from kvserve.core.records import record
from kvserve.core.releases import Release
from kvserve.core.units import GIB
from kvserve.hardware.machine import Gpu
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import vendor_of
from kvserve.model.description import Model
from kvserve.model.families import gguf_architecture, has_quirk
from kvserve.model.quirks import Quirk

EVERY_LAYER = 999
LATER_FLAGS = {
    "--kv-unified": history.CACHE_FOR_EACH_SLOT,
    "--cpu-moe": history.CPU_EXPERT_FLAGS,
    "--n-cpu-moe": history.CPU_EXPERT_FLAGS,
    "--context-shift": history.SHIFT_IS_OPT_IN,
    "--cache-ram": history.PROMPT_CACHE_IN_RAM,
    "--fit": history.FITS_BY_ITSELF,
    "--cache-prompt": history.PREFIX_REUSE_SWITCH,
    "--no-cache-prompt": history.PREFIX_REUSE_SWITCH,
    "--spec-type": history.NGRAM_DRAFTS,
    "--spec-draft-n-max": history.DRAFT_TYPES,
    "--spec-ngram-simple-size-m": history.DRAFT_TYPES,
    "--kv-unified-per-slot": history.LIMIT_FOR_EACH_SLOT,
}


_TYPES = {name: name.replace("f8", "fp8") for name in CACHE_TYPES}
_SHORT_DRAFT, _LONG_DRAFT = 3, 16
_USUAL_CHUNK = 512
_USUAL_CACHE_RAM = 8 * GIB
TRUE_WORDS = ("on", "enabled", "true", "1")
_SWITCHES = ("LLAMA_API_KEY", "LLAMA_ATTN_ROT_DISABLE", "LLAMA_KV_ROWS_DISABLE", "LLAMA_SET_ROWS")


@record
class Runtime(Resolved):
    """What holds for llama.cpp behind either server."""

    _: KW_ONLY
    release: Release
    """Of the llama.cpp inside."""
    positions: tuple[int, ...]
    """Among the request's GPUs, of those that get layers."""
    gpu_layers: int
    chunk: int
    """Tokens in one pass of prefill: the physical batch."""
    full_window: bool
    cache_on_gpu: bool
    offload_bytes: int | None
    """Before the planner has held `auto` to the free RAM. None is no limit."""
    split_mode: str
    args_without_split_mode: Sequence[str]
    args_without_scaled_adapters: Sequence[str] = ()
    shares: tuple[float, ...]
    """How the layers are divided over the GPUs. Default: by free memory."""
    maps_weights: bool
    moves_weights: bool
    """A passed flag takes an unknown part of the weights off the GPU."""
    inherited: Sequence[str]
    """Variables outside the profile that the engine would take settings from."""
    overrides: tuple[Override, ...] = ()
    cpu_experts: int | str = 0
    balances: bool = False
    """kvserve divides the layers over the GPUs, by their sizes."""
    uses_mtp: bool = False
    draft: "Runtime | None" = None
    """A second context: a draft model's, or that of the model's own layers for multi-token prediction."""
    own_context: int | None = None
    """A draft's, in builds where it can differ from the main one."""
    state_copies: int = 0
    """Further ones of each recurrent state, one for each guessed token."""
    slots: int = 1
    shares_pool: bool = False
    names_devices: bool = False
    projector_on_gpu: bool = True
    chooses_attention: bool = False
    """Flash attention can be left to the engine."""
    reserves_logits: bool = True
    """It keeps room for the logits of every token of a chunk."""
    corrections: Corrections = NO_CORRECTIONS

    @property
    def model(self) -> Model:
        return self.request.model

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(self.request.gpus[at] for at in self.positions)

    @cached_property
    def blocks(self) -> int:
        """The layers that `gpu_layers` counts. Those for multi-token prediction come last, idle or not."""
        return len(self.model.layers) + prediction_layers(self.model)

    @property
    def architecture(self) -> str | None:
        """The model's, as the keys of its GGUF spell it."""
        family = self.model.family
        return gguf_architecture(family) if family and not self.model.config else family

    def has(self, quirk: Quirk) -> bool:
        """Of the architecture, which several families may convert to."""
        return has_quirk(self.architecture or "", quirk)

    @property
    def loads_prediction_layers(self) -> tuple[bool, ...]:
        """Where that is not certain: both answers, the likely one first."""
        if self.uses_mtp or self.release in history.SKIPS_IDLE_MTP or self.release not in history.DRAFT_TYPES:
            return (self.uses_mtp,)
        return (True,) if self.has(Quirk.LLAMACPP_MTP_FIRST) else (False, True)

    @property
    def projector_bytes(self) -> int:
        named = self.request.companions.get("model.vision")
        if named and named.model.weights:
            return named.model.weights.total_bytes
        return 0 if self.request.options.model.vision == "off" else self.request.source.projector_bytes

    @property
    def has_unsized_companion(self) -> bool:
        named = (*self.request.companions.values(), *self.request.passed_adapters)
        is_unread = not all(known.model.weights for known in named)
        return is_unread or bool(self.draft and not self.draft.model.layers)

    @property
    def build(self) -> Build:
        engine = self.request.engine
        return engine if isinstance(engine, Build) else Build(engine.release, engine.command)

    @property
    def accelerator(self) -> Accelerator:
        if not self.gpus:
            return Accelerator.CPU
        return Accelerator(self.request.engine.accelerator or vendor_of(self.gpus[0]).accelerators[0])


@record
class Server(Runtime):
    """llama-server."""

    _: KW_ONLY
    is_overbooked: bool
    """It has more slots than its pool holds full requests."""
    reuses_chunks: bool
    names_projector: bool
    overrides_metadata: bool
    stated_length: int | None = None
    """The trained length that a passed override gives."""
    speculation_types: Sequence[str] = ()
    draft_tokens: int | None = None
    """What kvserve tells the server."""
    names_draft: bool = False


def resolve_server(request: Request, k: str, v: str) -> Server:
    passed, options, inside = request.passed, request.options, history.comparable(request.release)
    layers = gpu_layers(request, "--n-gpu-layers")
    split_mode = passed.value("--split-mode") or "layer"
    only = _numbers(passed.value("--device"))
    if split_mode == "none":
        main = passed.number("--main-gpu") or 0
        only = only[main : main + 1] or [main]
    slots, gpus = _slots(request), gpus_with_layers(request, layers, only)
    cpu_experts = request.placed.cpu_experts if gpus and has_flag(request, "--cpu-moe") else 0
    ours = () if passed.last("--cpu-moe", "--n-cpu-moe") else overrides.experts_of(cpu_experts)
    is_split_open = split_mode == "layer" and not passed.last("--tensor-split")
    cache_place, projector_place = passed.last("--no-kv-offload"), passed.last("--no-mmproj-offload")
    attention = request.engine.grammar and request.engine.grammar.by_name.get("--flash-attn")
    stated = ",".join(flag.value for flag in passed.called("--override-kv"))
    server = Server(
        request,
        k,
        v,
        release=inside,
        positions=gpus,
        gpu_layers=layers,
        chunk=chunk(request, "--batch-size"),
        full_window=options.kv_cache.full_window,
        cache_on_gpu=cache_place is None or cache_place.name in ("-kvo", "--kv-offload"),
        offload_bytes=_offload_bytes(request),
        split_mode=split_mode,
        args_without_split_mode=passed.words_without(*passed.called("--split-mode")),
        args_without_scaled_adapters=passed.words_without(*passed.called("--lora-scaled")),
        shares=read_shares(re.split("[,/]", passed.value("--tensor-split") or "")),
        maps_weights=_maps_weights(passed),
        moves_weights=bool(passed.last("--rpc") or unsized_move(request)),
        overrides=(*ours, *passed_overrides(request, overrides.FLAGS)),
        cpu_experts=cpu_experts,
        balances=bool(request.placement and len(gpus) > 1 and is_split_open),
        inherited=sorted(filter(_is_setting, request.environment - options.env.keys())),
        slots=slots,
        shares_pool=slots > options.concurrency or passed.is_on("--kv-unified"),
        names_devices=bool(passed.last("-dev")),
        projector_on_gpu=(projector_place is None or projector_place.name == "--mmproj-offload")
        and passed.value("-mmdev") != "none",
        chooses_attention=attention.arity != "0" if attention else inside in history.FLASH_ATTENTION_MODES,
        reserves_logits=inside in history.SERVER_RESERVES_LOGITS,
        is_overbooked=slots > options.concurrency,
        reuses_chunks=bool(passed.number("--cache-reuse")),
        names_projector="model.vision" in request.companions or bool(passed.last("--mmproj-url")),
        overrides_metadata=bool(stated),
        corrections=request.answer.corrections if isinstance(request.answer, Sizes) else NO_CORRECTIONS,
    )
    # The first override of a key wins, and that of another architecture is ignored.
    key = re.escape(server.architecture) if server.architecture else "[^,]+"
    length = re.search(rf"(?:^|,){key}\.context_length=int:(\d{{1,12}})", stated)
    return _with_speculation(replace(server, stated_length=int(length[1])) if length else server)


def _with_speculation(server: Server) -> Server:
    """As common/speculative.cpp sets it up."""
    passed, wanted = server.request.passed, server.request.options.speculation
    given = [name for flag in passed.called("--spec-type") for name in flag.value.split(",")]
    types = given or ([SPECULATION_TYPES[wanted.chosen]] if wanted.chosen else [])
    if not (types or wanted.tokens):
        return server
    uses_mtp = "draft-mtp" in types
    rolls_back = uses_mtp or "draft-eagle3" in types
    tokens = wanted.tokens or (_SHORT_DRAFT if rolls_back and not given else None)
    usual = _SHORT_DRAFT if server.release in history.SHORT_DRAFTS else _LONG_DRAFT
    has_copies = rolls_back and server.has(Quirk.LLAMACPP_ROLLS_BACK)
    return replace(
        server,
        speculation_types=types,
        draft_tokens=tokens,
        names_draft=bool(passed.last("--model-draft", "--hf-repo-draft")),
        uses_mtp=uses_mtp,
        draft=_draft(server, uses_mtp),
        state_copies=(tokens or usual) * has_copies,
    )


def _draft(server: Server, uses_mtp: bool) -> Server | None:
    request, passed = server.request, server.request.passed
    if not (request.draft or uses_mtp):
        return None
    k, v = (_TYPES.get(passed.value(name) or "", "f16") for name in ("-ctkd", "-ctvd"))
    server = replace(server, corrections=NO_CORRECTIONS)
    chunk = passed.number("--spec-draft-n-ubatch") or 0
    draft = replace(server, k=k, v=v, chunk=chunk if chunk > 0 else server.chunk)
    if not request.draft:
        model = replace(prediction_model(server.model), weights=None)
        draft = draft if server.release in history.MTP_HAS_OWN_TYPES else server
        return replace(draft, request=replace(request, model=model))
    devices, layers = passed.value("-devd"), passed.number("-ngld")
    layers = layers if layers is not None and layers >= 0 else EVERY_LAYER * bool(server.gpus)
    model = draft_model(request.draft.model, server.model, uses_mtp)
    if isinstance(request.answer, Sizes):
        model = with_layers(model, request.answer.draft_layers)
    return replace(
        draft,
        request=replace(request, model=model),
        positions=gpus_with_layers(
            request, layers * (devices != "none"), _numbers(devices) or server.positions
        ),
        gpu_layers=layers,
        overrides=tuple(passed_overrides(request, ("-otd", "-cmoed", "-ncmoed"))),
        own_context=max(0, passed.number("-cd") or 0),
    )


def _numbers(devices: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,4}", devices or "")]


def passed_overrides(request: Request, names: Sequence[str]) -> Iterator[Override]:
    """The review names the flags that are left out here."""
    for flag in request.passed.called(*names):
        with suppress(ValueError):
            yield from overrides.read_override(flag)


def unsized_move(request: Request) -> str | None:
    """What passed flags do to the weights' place, where the amount cannot be worked out."""
    passed = request.passed
    if passed.value("--fit") in TRUE_WORDS and passed.value("--n-gpu-layers") in ("auto", "-1"):
        return "--fit lets the engine move layers to the host"
    by_name = passed.last("--override-tensor") or passed.number("--n-cpu-ffn")
    if request.gpus and by_name and not request.model.tensors:
        return "args move tensors by name, and the GGUF's tensor table was not read"
    return None


def has_flag(request: Request, name: str) -> bool:
    """An installed build's own --help decides, since its release may be a guess."""
    if request.engine.grammar:
        return name in request.engine.grammar
    return name not in LATER_FLAGS or request.release in LATER_FLAGS[name]


def _is_setting(variable: str) -> bool:
    return variable.startswith(("LLAMA_ARG_", "LLAMA_LOG_")) or variable in _SWITCHES


def _maps_weights(passed: Passed) -> bool:
    """Locked pages take RAM, as those that are read in do."""
    last = passed.last("--no-mmap", "--load-mode")
    return not passed.last("--mlock") and (
        not last or last.name == "--mmap" or last.value in ("auto", "mmap")
    )


def _slots(request: Request) -> int:
    if (passed := request.passed.number("--parallel") or 0) > 0:
        return passed
    more = request.options.max_requests if has_flag(request, "--kv-unified") else None
    return max(request.options.concurrency, more or 0)


def _offload_bytes(request: Request) -> int | None:
    wanted = request.options.kv_cache
    if not has_flag(request, "--cache-ram"):
        return 0
    if wanted.offload != "auto":
        return wanted.offload
    if request.passed.last("--cache-ram"):
        return None  # -1, which is no limit
    return _USUAL_CACHE_RAM if wanted.prefix_caching else 0


def chunk(request: Request, batch_flag: str) -> int:
    wanted, batch = request.options.chunked_prefill, request.passed.number(batch_flag) or 0
    wanted = wanted if isinstance(wanted, int) else _USUAL_CHUNK
    return min(wanted, batch) if batch > 0 else wanted


def gpu_layers(request: Request, flag: str) -> int:
    """A passed 99 stands for all layers in a profile, but the engine takes it as it is."""
    passed, wanted = request.passed.number(flag), request.placed.gpu_layers
    if passed is not None and passed >= 0:
        return passed
    if not request.gpus:
        return 0
    return EVERY_LAYER if isinstance(wanted, str) or 0 < len(request.model.layers) < wanted else wanted


def gpus_with_layers(request: Request, layers: int, only: Iterable[int]) -> tuple[int, ...]:
    """As positions among the request's GPUs."""
    if not layers or request.engine.accelerator == Accelerator.CPU:
        return ()
    every = range(len(request.gpus))
    return tuple(at for at in only if at in every) or tuple(every)


def read_shares(words: Iterable[str]) -> tuple[float, ...]:
    with suppress(ValueError):
        shares = tuple(map(float, words))
        if all(0 <= share < 1e12 for share in shares):
            return shares
    return ()
