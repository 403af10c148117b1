"""Rules that hold for every engine."""

import math
import shlex
from collections.abc import Iterator

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Engine, Request
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.network import is_loopback
from kvserve.model.hub import HubUnreachable
from kvserve.planning.facts import Facts
from kvserve.profile.loading import Profile
from kvserve.profile.schema import Options

ENGINE_ASSUMED = Rule(
    "engine-assumed",
    Severity.INFO,
    "The engine's release is assumed",
    "The engine is not installed here, or the question is about another machine or release. The answer is "
    "for a default build of the release that is named. `--engine-version` asks about another one.",
)
ENGINE_NOT_FOUND = Rule(
    "engine-not-found",
    Severity.WARNING,
    "The engine is not where the profile says",
    "`backends.ENGINE.command` names a program that is not on this machine, or a Python without the engine. "
    "`up` cannot start it, and `backend: auto` passes it over.",
)
ENGINE_PASSED_OVER = Rule(
    "engine-passed-over",
    Severity.INFO,
    "backend: auto did not take its first choice",
    "An engine that comes earlier in the order fails the check. `--backend` shows its findings and fixes.",
)
ENGINE_NEWER = Rule(
    "engine-newer",
    Severity.INFO,
    "The release is newer than the rules",
    "The rules of the newest known release are applied. `up` verifies the settings once the engine runs.",
)
ENGINE_UNKNOWN = Rule(
    "engine-unknown",
    Severity.WARNING,
    "No rules for this release",
    "The release is older than the rules, or the command is a wrapper that does not tell its release. "
    "What would be an error on a known release is then only a warning.",
    unknown=True,
)
MODEL_UNAVAILABLE = Rule(
    "model-unavailable",
    Severity.ERROR,
    "The model's files cannot be used",
    "A file is missing, cut short or not a model, or the hub says that the model is gated or does not "
    "exist. With `--gpu` the question is about another machine, so this is only a note.",
)
HUB_UNREACHABLE = Rule(
    "hub-unreachable",
    Severity.WARNING,
    "The hub gave no answer",
    "The model's metadata is not cached, and the hub could not be asked. The check goes on with "
    "`model.shape`, if there is one. HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE are respected.",
)
SHAPE_USED = Rule(
    "model-shape-used",
    Severity.INFO,
    "The check rests on model.shape",
    "The model's own metadata could not be read or understood, so the answer is as right as the shape.",
)
MODEL_UNKNOWN = Rule(
    "model-unknown",
    Severity.WARNING,
    "The model's layers are not known",
    "Without the layers, neither the cache's size nor the rules on head size and attention can be applied. "
    "kvserve does not guess: one formula for all models is up to 25 times off.",
    unknown=True,
)
WEIGHTS_ESTIMATED = Rule(
    "weights-estimated",
    Severity.INFO,
    "The size of the weights is an estimate",
    "The weights are counted from config.json, as a range. Either no file sizes could be had, or the "
    "files hold layers that the engine does not load.",
)
NEEDS_CHECKPOINT = Rule(
    "model-needs-checkpoint",
    Severity.ERROR,
    "This engine needs model.hf",
    "kvserve gives vLLM and SGLang Hugging Face checkpoints only. Their GGUF loaders cover few models.",
)
CONVERTED = Rule(
    "model-converted",
    Severity.INFO,
    "The checkpoint is converted to GGUF",
    "llama.cpp loads GGUF files only. With no `model.gguf`, `up` converts `model.hf` once, to Q8_0, into "
    "kvserve's cache. It knows plain Llama models with a tokenizer of the SmolLM kind.",
)
NOT_CONVERTIBLE = Rule(
    "model-needs-gguf",
    Severity.ERROR,
    "This engine needs model.gguf",
    "llama.cpp loads GGUF files only, and kvserve's converter is narrow on purpose: a wrong conversion "
    "gives fluent, wrong answers.",
)
LEFT_BEHIND = Rule(
    "engine-settings-left-behind",
    Severity.WARNING,
    "Settings of the profile's own engine are not carried over",
    "`args`, `env` and `attention_backend` are in one engine's own terms, and have no equivalent in another.",
)
UNSUPPORTED = Rule(
    "setting-unsupported",
    Severity.WARNING,
    "The engine cannot honour a setting",
    "The setting is left out. That is an error for `concurrency`, `overflow` and `prefix_caching: false`, "
    "since clients would get something other than they were promised.",
)
CONTEXT_ABOVE_LIMIT = Rule(
    "context-above-model",
    Severity.ERROR,
    "The context is longer than the model's",
    "vLLM and SGLang refuse to start; llama-server allocates the whole cache and then caps each request. "
    "`model.rope_scaling` raises the limit of models that were made for it.",
    "Runs of vLLM 0.26, SGLang 0.5.16 and llama-server b9222",
)
ROPE_SCALING_IDLE = Rule(
    "rope-scaling-unused",
    Severity.WARNING,
    "RoPE scaling does not lengthen the context by itself",
    "Scaling raises the model's limit, and `context` still decides what a request gets. Static scaling "
    "costs some quality on short texts, so it is worth having only with a longer context.",
)
FEWER_REQUESTS = Rule(
    "max-requests-below-concurrency",
    Severity.ERROR,
    "max_requests is below concurrency",
    "`concurrency` requests must run at the same time, and `max_requests` caps the running ones.",
)
NARROW_KEYS = Rule(
    "quality-4bit-keys",
    Severity.WARNING,
    "4-bit keys cost quality",
    "Keys are the sensitive half of the cache. Some models, Qwen2 among them, return nonsense with 4-bit "
    "keys. `kvserve compare` measures the cost on your model.",
    "SmolLM2-135M on llama-server b9222: KL 0.0325 for q4_0/q8_0, against 0.0072 for q8_0/q4_0",
)
NARROW_VALUES = Rule(
    "quality-4bit-values",
    Severity.WARNING,
    "4-bit values at a long context",
    "Rounding errors add up over a long context, and recall from its start suffers first. This is advice "
    "for contexts above 32k; `kvserve compare` measures the cost on your model.",
)
HIGH_FRACTION = Rule(
    "memory-fraction-high",
    Severity.WARNING,
    "The memory fraction is above 0.95",
    "The fraction is a target and no cap: the process was measured 1.1 to 3.6 GiB above it.",
    "vLLM 0.26 on an H100 and an H200",
)
OPEN_WITHOUT_KEY = Rule(
    "open-without-key",
    Severity.WARNING,
    "Anyone on the network can use the server",
    "The server listens beyond loopback and asks for no API key.",
)
LOOPBACK_IN_CONTAINER = Rule(
    "loopback-in-container",
    Severity.WARNING,
    "Loopback cannot be reached from outside a container",
    "A published port leads to the container's own address, not to its loopback.",
)

_PROMISES = ("concurrency", "kv_cache.overflow", "kv_cache.prefix_caching")
_LONG_CONTEXT = 32 * 1024
_HIGH_FRACTION = 0.95


def review_command(backend: Backend, engine: Engine, options: Options) -> Iterator[Finding]:
    if engine.is_missing:
        name = f"{backend.title} {options.release}" if options.release else backend.title
        yield ENGINE_NOT_FOUND.found(
            f"{name} was not found at {options.command[0]}.",
            field=f"backends.{backend.name}.command",
            fix="Correct the command, or remove it to search PATH.",
            set={f"backends.{backend.name}.command": None},
        )


def review_engine(backend: Backend, facts: Facts) -> Iterator[Finding]:
    engine = facts.engine
    name = f"{backend.title} {engine.release}"
    if not engine.release_is_known:
        fix = f"Point backends.{backend.name}.command at the engine itself, or pass --engine-version."
        yield ENGINE_UNKNOWN.found(
            f"{engine.command[0]} does not tell its release; assuming {name}.", fix=fix
        )
    elif engine.release < backend.oldest:
        fix = f"Upgrade to {backend.oldest} or later."
        yield ENGINE_UNKNOWN.found(f"{name} is older than kvserve's rules.", fix=fix)
    elif engine.release > backend.newest:
        yield ENGINE_NEWER.found(f"{name} is checked with the rules for {backend.newest}.")
    if not engine.is_installed:
        yield ENGINE_ASSUMED.found(f"Assuming a default build of {name}.")


def review_model(backend: Backend, facts: Facts) -> Iterator[Finding]:
    known, is_local = facts.model, facts.machine.is_local
    source, model = known.source, known.model
    field = "model.gguf" if source.is_gguf else "model.hf"
    if isinstance(known.problem, HubUnreachable):
        severity = Severity.INFO if known.from_shape and not is_local else None
        fix = "Check the connection, or name a local copy."
        yield HUB_UNREACHABLE.found(str(known.problem), field=field, fix=fix, severity=severity)
    elif "peft_type" in model.config:
        fix = "Name its base model as the model, and the adapter under model.adapters."
        yield MODEL_UNAVAILABLE.found(f"{source.text} is a LoRA adapter, not a model.", field=field, fix=fix)
    elif known.problem or (not source.files and known.loading.takes_hub_files):
        message = str(known.problem or f"{source.text} holds no weight files.")
        severity = None if is_local else Severity.INFO
        yield MODEL_UNAVAILABLE.found(
            message, field=field, fix=f"Correct {field} or its files.", severity=severity
        )
    if known.from_shape:
        yield SHAPE_USED.found("The model is described by model.shape.", field="model.shape")
    elif not model.layers:
        message = f"The cache of {source.text} cannot be sized: {model.unknown_reason}."
        yield MODEL_UNKNOWN.found(message, field="model.shape", fix="Describe its layers in model.shape.")
    if model.weights and model.weights.error:
        yield WEIGHTS_ESTIMATED.found(
            f"The weights are estimated from the config, to ±{model.weights.error:.1%}."
        )
    yield from _review_format(backend, facts)


def _review_format(backend: Backend, facts: Facts) -> Iterator[Finding]:
    source, conversion = facts.model.source, facts.conversion
    if source.is_gguf and not backend.loads_gguf:
        yield NEEDS_CHECKPOINT.found(
            f"The profile names only a GGUF, and {backend.title} needs a checkpoint.",
            field="model.hf",
            fix="Add model.hf, or use llama.cpp.",
            set={"backend": "llamacpp"},
        )
    elif conversion and conversion.obstacle:
        yield NOT_CONVERTIBLE.found(
            f"{source.text} is no GGUF, and kvserve cannot convert it: {conversion.obstacle}.",
            field="model.gguf",
            fix="Name a GGUF of this model as model.gguf (repo:quant, or a file).",
        )
    elif conversion and not facts.can_convert and facts.machine.is_local:
        yield NOT_CONVERTIBLE.found(
            f"{source.text} is no GGUF, and converting it needs the gguf package.",
            field="model.gguf",
            fix="Install kvserve's convert extra, or name a GGUF as model.gguf.",
        )
    elif conversion:
        yield CONVERTED.found(
            f"`up` converts {source.text} once, to a Q8_0 GGUF in the cache.", field="model.hf"
        )


def review_options(backend: Backend, request: Request) -> Iterator[Finding]:
    options, limit = request.options, request.context_limit
    for key, reason in backend.unsupported.items():
        if options.departs_from_default(key):
            yield UNSUPPORTED.found(
                f"{backend.title} cannot honour {key}: {reason}.",
                field=key,
                fix="Remove the key, or use another engine.",
                set={f"backends.{backend.name}.{key}" if key == "attention_backend" else key: None},
                severity=Severity.ERROR if key in _PROMISES else None,
            )
    if isinstance(options.context, int) and limit and options.context > limit:
        factor = math.ceil(options.context / (request.unscaled_context or limit))
        yield CONTEXT_ABOVE_LIMIT.found(
            f"A context of {options.context:,} is above the model's limit of {limit:,}.",
            field="context",
            fix="If the model is made for YaRN, add "
            f"--set model.rope_scaling.factor={factor}. Otherwise use its limit.",
            set={"context": limit},
        )
    if options.max_requests and options.max_requests < options.concurrency:
        yield FEWER_REQUESTS.found(
            f"{options.concurrency} requests cannot run at once under a cap of {options.max_requests}.",
            field="max_requests",
            fix="Raise the cap.",
            set={"max_requests": options.concurrency},
        )
    if backend.fills_share and (options.memory_fraction or 0) > _HIGH_FRACTION:
        yield HIGH_FRACTION.found(
            f"A fraction of {options.memory_fraction} leaves little room for what comes on top of it.",
            field="memory_fraction",
            fix="Use 0.95 or less.",
            set={"memory_fraction": _HIGH_FRACTION},
        )
    host = options.server.host
    if not is_loopback(host) and not options.server.api_key_env:
        fix = "Put a key in a variable, and name that in server.api_key_env."
        yield OPEN_WITHOUT_KEY.found(
            f"The server listens on {host} with no API key.", field="server.host", fix=fix
        )
    if is_loopback(host) and request.machine.in_container:
        yield LOOPBACK_IN_CONTAINER.found(
            f"This is a container, and {host} cannot be reached from outside it.",
            field="server.host",
            fix="Listen on every address, if clients are outside.",
            set={"server.host": "0.0.0.0"},
        )


def review_move(backend: Backend, profile: Profile) -> Iterator[Finding]:
    """What is lost when --backend takes a profile to another engine than it names."""
    home = profile.written_for
    if home in ("auto", backend.name):
        return
    own, here = profile.options(home), profile.options(backend.name)
    lost = [shlex.join(own.args)] if own.args and not here.args else []
    lost += [name for name in own.env if name not in here.env]
    if own.attention_backend and not here.attention_backend:
        lost.append(f"the attention backend {own.attention_backend}")
    if lost:
        yield LEFT_BEHIND.found(
            f"{backend.title} gets no equivalent of these {home} settings: {', '.join(lost)}.",
            field=f"backends.{home}",
            fix=f"If they matter, write their counterparts under backends.{backend.name}.",
        )


def review_quality(decision: Decision) -> Iterator[Finding]:
    settings, request = decision.settings, decision.request
    if NOMINAL_BITS[settings.k] <= 4:
        yield NARROW_KEYS.found(
            f"{settings.k} keys can cost much quality.",
            field="kv_cache.k",
            fix="Keep keys at 8 bits, or measure the cost with `kvserve compare`.",
            set={"kv_cache.k": "8bit"},
        )
    if NOMINAL_BITS[settings.v] <= 4 and settings.context > _LONG_CONTEXT:
        yield NARROW_VALUES.found(
            f"{settings.v} values can cost recall over {settings.context:,} tokens.",
            field="kv_cache.v",
            fix="Keep values at 8 bits, or measure the cost with `kvserve compare`.",
            set={"kv_cache.v": "8bit"},
        )
    if decision.options.model.rope_scaling and settings.context <= (request.model.max_context or 0):
        yield ROPE_SCALING_IDLE.found(
            f"A context of {settings.context:,} needs no RoPE scaling.",
            field="context",
            fix="Set a longer context, or remove model.rope_scaling.",
            set={"model.rope_scaling": None},
        )
