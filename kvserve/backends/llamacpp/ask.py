"""Ask llama-server's parser about the flags, and llama-fit-params about the model and its memory."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.asking import Asker, Outcome, ProbeError, Question, Refusal, Run
from kvserve.backends.contract.effects import Kind
from kvserve.backends.contract.records import Answer, Decision, Engine
from kvserve.backends.llamacpp import fit_log, layout, memory, weights
from kvserve.backends.llamacpp.answer import NO_CORRECTIONS, Corrections, Sizes, with_layers
from kvserve.backends.llamacpp.fit_log import Report
from kvserve.backends.llamacpp.resolve import Runtime, Server
from kvserve.backends.llamacpp.split import split_layers
from kvserve.backends.llamacpp.values import PATH_FLAGS
from kvserve.core.settings import Settings
from kvserve.core.units import MIB
from kvserve.model.description import Layer
from kvserve.model.metadata import Metadata

_TOOL = "llama-fit-params"
# Of the server's flags, the tool gets those that shape the model or its cache. It rejects many others.
_SHAPING = (
    *("--model", "--override-kv", "--cache-type-k", "--cache-type-v", "--flash-attn", "--swa-full"),
    *("--batch-size", "--ubatch-size", "--rope-scaling", "--rope-scale", "--yarn-orig-ctx", "--ple"),
)
_PLACING = (
    *("--device", "--n-gpu-layers", "--split-mode", "--tensor-split", "--main-gpu", "--override-tensor"),
    *("--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn"),
)
_NAMING_DEVICES = ("--device", "--override-tensor", "-devd", "-otd", "-mmdev")
# While it parses these, the server opens files and connections. A key must not show in a process list.
_NOT_PARSED = (
    *PATH_FLAGS,
    *(
        "--log-file",
        "--log-prompts-dir",
        "--rpc",
        "--api-key",
        "--connect-code",
        "--mcp-servers-json",
        "-hft",
    ),
)
_ON_THE_CPU = ("--device", "none", "--n-gpu-layers", "0")
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1"}  # Else an abort starts a debugger.
# The tool really allocates each slot's recurrent state, and further slots only repeat the first.
_MOST_SLOTS = 4
# A thread writes its log, and the tool does not wait for that when it ends.
_TRIES = 20
_LOG_ROUNDING = 0.02 * MIB


class LlamaAsker(Asker):
    seconds = 60

    def obstacle(self, engine: Engine, decision: Decision) -> str | None:
        source = decision.request.source
        if len(engine.command) > 1 or not _tool(engine).is_file():
            return f"there is no {_TOOL} beside {engine.command[0]}"
        if not (source.is_gguf or Path(source.text).is_file()):
            return "the checkpoint has no GGUF until `up` has converted it"
        for effect, name in decision.request.unsized.items():
            if effect.kind is Kind.REDEFINES and name != "--override-kv":
                return f"{name} {effect.does}"
        if names := [name for name in decision.options.env if name.startswith(("LLAMA_ARG_", "LLAMA_LOG_"))]:
            return f"{_TOOL} would act on {names[0]} too; write it as a flag in args"
        return None

    def ask(self, engine: Engine, questions: Sequence[Question], run: Run, scratch: Path) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for question in questions:
            try:
                outcomes.append(_answer(engine, question, run))
            except ProbeError as error:
                outcomes.append(error)
        return outcomes

    def covers(self, answer: Answer, decision: Decision) -> bool:
        assert isinstance(answer, Sizes)
        holds_elsewhere = answer.corrections == NO_CORRECTIONS
        types = (decision.settings.k, decision.settings.v)
        return answer.types == types and (holds_elsewhere or answer.asked == _asked(decision))


def _tool(engine: Engine) -> Path:
    return Path(engine.command[0]).resolve().with_name(_TOOL)


def _asked(decision: Decision) -> str:
    settings = decision.settings
    return f"{settings.context} {settings.flash_attention} {settings.gpu_layers} {settings.cpu_experts}"


def _words(flags: Iterable[PassedFlag]) -> list[str]:
    return [word for flag in flags for word in flag.words]


def _answer(engine: Engine, question: Question, run: Run) -> Sizes | Refusal:
    decision: Decision[Server] = question.decision
    server, settings = decision.resolved, decision.settings
    assert engine.grammar
    flags = engine.grammar.split(question.arguments)
    is_here = decision.request.machine.is_local
    if refusal := _parse(engine, flags, run, knows_devices=is_here):
        return refusal

    # The tool cannot share a pool between slots, so each gets a cache of its own.
    slots = min(server.slots, _MOST_SLOTS)
    asked: Runtime = replace(
        server, slots=slots, shares_pool=False, corrections=NO_CORRECTIONS, uses_mtp=False
    )
    settings = replace(settings, concurrency=slots)
    sizing = ["--ctx-size", str(settings.context * slots), "--parallel", str(slots)]
    uses_gpus = is_here and bool(server.gpus) and not server.moves_weights
    # A GPU tells which weights it gets. The cache is the same anywhere, and must take none of its memory.
    placing = [*_words(flags.called(*_PLACING)), "--no-kv-offload"] if uses_gpus else _ON_THE_CPU
    report = _measure(engine, [*_words(flags.called(*_SHAPING)), *sizing, *placing], run)
    if isinstance(report, Refusal):
        return report
    draft_layers = _draft_layers(engine, server, run)
    if isinstance(draft_layers, Refusal):
        return draft_layers

    asked = _described(asked, settings, report)
    corrections = _cache_corrections(asked, settings, report)
    if corrections.cell_bytes and server.shares_pool and server.slots > 1:
        raise ProbeError(f"{_TOOL} cannot size this kind of cache where the slots share a pool")
    if uses_gpus:
        shares = memory.balanced_layers(server, decision.settings) or server.shares
        corrections = corrections._replace(weights=_weight_corrections(asked, shares, report))
    return Sizes(asked.model.layers, draft_layers, corrections, (settings.k, settings.v), _asked(decision))


def _parse(engine: Engine, flags: Passed, run: Run, *, knows_devices: bool) -> Refusal | None:
    """The server reads its flags in order, and exits at --version. The last flag may take two for values."""
    words = flags.words_without(*flags.called(*_NOT_PARSED, *(() if knows_devices else _NAMING_DEVICES)))
    ended = run([*engine.command, *words, *["--version"] * 3], _ENVIRONMENT)
    found = re.search(r"^error(: invalid argument| while handling argument).*", ended.output, re.MULTILINE)
    return Refusal(found[0]) if found and ended.code == 1 else None


def _measure(engine: Engine, words: Sequence[str], run: Run) -> Report | Refusal:
    argv = [str(_tool(engine)), *words, "--offline"]
    for _ in range(_TRIES):
        ended = run([*argv, "--fit-print", "on", "--verbose"], _ENVIRONMENT)
        if ended.code != 0:
            return _refusal(argv, ended.output, run)
        if report := fit_log.read_report(ended.output):
            return report
    raise ProbeError(f"{_TOOL} gave no sizes: {fit_log.complaint_in(ended.output)}")


def _refusal(argv: Sequence[str], log: str, run: Run) -> Refusal:
    """With --fit-print it aborts, and so loses its last words far more often than without."""
    if "invalid argument: --fit-print" in log:
        raise ProbeError(f"this {_TOOL} is too old to print sizes")
    for _ in range(_TRIES):
        if fit_log.refusal_in(log):
            break
        ended = run(argv, _ENVIRONMENT)
        log += ended.output
        if ended.code != 1 or "failed to fit CLI arguments" in ended.output:
            break
    if words := fit_log.refusal_in(log):
        return Refusal(words)
    raise ProbeError(f"{_TOOL} failed: {fit_log.complaint_in(log)}")


def _draft_layers(engine: Engine, server: Server, run: Run) -> tuple[Layer, ...] | Refusal:
    """No layers leave the draft to the formulas. Some drafts load only beside their target."""
    known = server.request.draft
    if not (known and server.draft and known.model.weights) or server.uses_mtp:
        return ()
    request = replace(server.request, model=known.model)
    plain = replace(server.draft, request=request, k="f16", v="f16", chunk=512, slots=1, full_window=False)
    settings = Settings(4096, 1, "f16", "f16", flash_attention=True, prefix_caching=False)
    words = ["--model", known.source.text, "--ctx-size", "4096", "--flash-attn", "on", *_ON_THE_CPU]
    try:
        report = _measure(engine, words, run)
        if isinstance(report, Refusal):
            return Refusal(f"for the draft, {report.words}") if "architecture" in report.words else ()
        plain = _described(plain, settings, report)
    except ProbeError:
        return ()
    return () if _cache_corrections(plain, settings, report).cell_bytes else plain.model.layers


def _described(runtime: Runtime, settings: Settings, report: Report) -> Runtime:
    """kvserve's own description says more than the log, so it stays wherever it gives the engine's cache."""
    model = runtime.model
    if model.layers and not _cache_corrections(runtime, settings, report).cell_bytes:
        return runtime
    count = len(report.layers) - (Metadata(model.config).optional("nextn_predict_layers") or 0)
    if not report.cache_bytes or count < 1:
        raise ProbeError(f"{_TOOL} lists no cache for this model")
    return replace(runtime, request=replace(runtime.request, model=with_layers(model, report.layers[:count])))


def _cache_corrections(runtime: Runtime, settings: Settings, report: Report) -> Corrections:
    cells = layout.count_cells(runtime, settings)
    corrections = Corrections(cells=report.cells // cells.streams - cells.full)
    runtime = replace(runtime, corrections=corrections)
    # The table also counts the rotations and padding, but it misses nothing.
    said = max(report.cache_bytes, report.least_bytes - layout.rotation_bytes(runtime) - MIB)
    rest = said - sum(memory.caches(runtime, settings))
    # The log's figures have passed through a float of 24 bits.
    is_explained = abs(rest) <= _LOG_ROUNDING + said / 2**23
    return corrections if is_explained else corrections._replace(cell_bytes=rest / report.cells)


def _weight_corrections(
    runtime: Runtime, shares: Sequence[float], report: Report
) -> tuple[tuple[int, int], ...]:
    """The table is in whole MiB, so the tensors' own sum stays wherever it agrees."""
    placed = weights.place(runtime, split_layers(runtime, shares))
    if (
        not placed
        or runtime.split_mode not in ("layer", "none")
        or len(report.gpu_weights) != len(runtime.gpus)
    ):
        return ()
    said = zip(runtime.positions, (size + MIB // 2 for size in report.gpu_weights), strict=True)
    return tuple((at, rest) for at, size in said if abs(rest := size - placed.gpus[at].likely) > MIB)


ASKER = LlamaAsker()
