"""The contract between supervision and an engine's `monitor.py`: how to read its log and endpoints.

A supervisor holds these modules for as long as it runs, so they import nothing of planning.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from kvserve.backends import load_part
from kvserve.backends.contract.sieve import Sieve, sieve_for
from kvserve.core.observation import Counters, Histogram, LoggedRequest, Observed
from kvserve.core.records import record
from kvserve.core.starts import Room, Shortage

_LONGEST_QUOTE = 400
_MOST_KEPT = 64
_REFUSALS = (400, 404, 405, 422, 501)
_PREFIX = re.compile(
    r"(?:\(\w+ pid=\d+\) ?)?(?:[A-Z]+ \d\d-\d\d [\d:]+ \[[^\]]*\] |\[\d{4}-[^\]]*\] |\d+(?:\.\d+){3} [A-Z] )?"
)
_WARNING = re.compile(r"(?:\(\w+ pid=\d+\) ?)?(?:WARNING|INFO) |\d+(?:\.\d+){3} W ")
_SOME_ERROR = re.compile(r"[\w.]*(?:Error|Exception)(?::|$)|(?:\S+ ){0,4}?(?i:error|fatal)\b ?[:\w]")
_ERROR_WORD = "(?i:error|fatal)|Exception"
"""Every line that `_SOME_ERROR` matches has one."""
_PASSED_OVER = ("Ignore import error", "[end of libtorchcodec loading traceback]")
"""SGLang goes on after these, so no error up to them was fatal."""
_SAMPLE = re.compile(r'([\w:]+)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*+")*+)\})? (\S+)')
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@record
class Reply:
    status: int | None
    """None where no answer came."""
    text: str = ""
    timed_out: bool = False

    def at(self, *path: str | int) -> Any:
        """The value at this place in a successful JSON reply, or None."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            value = json.loads(self.text) if self.status == 200 else None
            for step in path:
                value = value[step]  # type: ignore[index]
            return value
        return None

    def number_at(self, *path: str | int) -> int | None:
        value = self.at(*path)
        return value if isinstance(value, int) else None

    @property
    def has_result(self) -> bool:
        """A token, a vector or a score. The token may end the text, which some engines do not count."""
        places = (("choices", 0, "text"), ("usage", "completion_tokens"), ("data",), ("results",))
        return self.at("choices", 0, "finish_reason") == "stop" or any(self.at(*each) for each in places)


class Ask(Protocol):
    def __call__(self, path: str, body: Mapping[str, object] | None = None) -> Reply:
        """GET, or POST with a body. It never raises."""


@record
class Diagnosis:
    line: str
    """The engine's own words."""
    fix: str | None = None


COMPLETIONS, EMBEDDINGS, RERANK = "/v1/completions", "/v1/embeddings", "/v1/rerank"
SHRINK = "Lower context or concurrency, or choose a smaller kv_cache.precision"
PORT_FIX = "Stop the program that holds the port, or set another server.port."
FLAG_FIX = "This release of the engine does not take that argument; correct it under backends.NAME.args."
_ALLOCATOR_FAILED = r"CUDA out of memory|HIP out of memory"
_COMMON_CAUSES = {
    r"(?i:address already in use)": PORT_FIX,
    _ALLOCATOR_FAILED: (
        "Lower memory_fraction, so that more is left beside the cache, or stop other programs on the GPU."
    ),
    r"error: (?:unrecognized arguments|argument |the following arguments|ambiguous option)": FLAG_FIX,
    r"is greater than the derived (?:max_model_len|context_length)": (
        "Lower context to the model's limit, or raise that limit with model.rope_scaling."
    ),
    r"GatedRepoError|RepositoryNotFoundError": "Check the model's name, and set HF_TOKEN if it is gated.",
    r"Please pass the argument `trust_remote_code": (
        "If you trust the model's own code, add --trust-remote-code under backends.NAME.args."
    ),
    r"Could not find nvcc|nvcc: (?:command )?not found|nvcc: No such file|No such file.*nvcc'": (
        "The engine compiles kernels. Install the CUDA toolkit, and set CUDA_HOME to its folder."
    ),
    r"No such file or directory: 'ninja'|Ninja is required": "Install ninja in the engine's environment.",
    r"no kernel image is available": "Install a build of the engine that has code for this GPU.",
    r"error while loading shared libraries": "The engine's installation is incomplete; install it again.",
    r"No space left on device": "Free some disk space; in a container, also raise the size of /dev/shm.",
}


class Samples:
    """The Prometheus samples with a prefix. A general parser would triple the cost of idle supervision."""

    def __init__(self, text: str, prefix: str) -> None:
        self._text, self._prefix = "\n" + text, prefix

    def each(self, name: str) -> list[tuple[dict[str, str], float]]:
        found, start, head = [], 0, f"\n{self._prefix}{name}"
        while start := self._text.find(head, start) + 1:
            sample = _SAMPLE.match(self._text, start)
            with suppress(ValueError):
                if sample and sample[1] == head[1:] and math.isfinite(value := float(sample[3])):
                    found.append((dict(_LABEL.findall(sample[2] or "")), value))
        return found

    def total(self, name: str) -> float | None:
        return self._joined(name, sum)

    def total_where(self, name: str, **patterns: str) -> float:
        """Of the samples whose labels match."""
        return sum(
            value
            for labels, value in self.each(name)
            if all(re.fullmatch(pattern, labels.get(label, "")) for label, pattern in patterns.items())
        )

    def highest(self, name: str) -> float | None:
        return self._joined(name, max)

    def buckets(self, name: str) -> Histogram:
        counts: dict[float, float] = {}
        for labels, count in self.each(f"{name}_bucket"):
            with suppress(KeyError, ValueError):
                edge = float(labels["le"])
                counts[edge] = counts.get(edge, 0) + count
        return dict(sorted(counts.items()))

    def _joined(self, name: str, join: Callable[[list[float]], float]) -> float | None:
        values = [value for _, value in self.each(name)]
        return join(values) if values else None


class _Leads(NamedTuple):
    """What is worth trying on a line."""

    patterns: list[tuple[str, re.Pattern[str]]]
    causes: list[tuple[re.Pattern[str], str]]
    may_be_error: bool


class Monitor(ABC):
    """Follows one start of an engine."""

    ready_path: ClassVar[str] = "/health"
    """Gives 200, with no key, once the engine serves."""
    alive_path: ClassVar[str] = "/health"
    """Answers while the engine is busy, and disturbs no request."""
    has_workers: ClassVar[bool]
    """The process that answers HTTP is not the one that computes, so its answers prove little."""
    key_flag: ClassVar[str] = "--api-key"
    key_variable: ClassVar[str | None] = None
    patterns: ClassVar[Mapping[str, str]]
    """Log lines to keep, by a name of the monitor's choice."""
    phases: ClassVar[Mapping[str, str]]
    """Text in the log -> what the engine is doing from then on."""
    causes: ClassVar[Mapping[str, str]]
    """Pattern of an error line -> its fix."""
    cues: ClassVar[Sequence[str]] = ()
    """Text in the other lines that its own `read` or `logged_request` acts on. `sift` drops the rest."""
    recoveries: ClassVar[Sequence[str]] = _PASSED_OVER
    """Text at which `read` forgets an earlier error."""
    shortages: ClassVar[Sequence[str]] = ()
    """Those of `causes` that say that the model and its cache did not fit."""
    length_histograms: ClassVar[tuple[str, str] | None] = None
    """The metrics that count the lengths of prompts and of answers."""
    logs_requests: ClassVar[bool] = False
    """`logged_request` can find some."""

    def __init__(self, argv: Sequence[str] = ()) -> None:
        self.argv = tuple(argv)
        self.phase = "starting the engine"
        self.metrics_path: str | None = "/metrics"
        self.routes: tuple[str, ...] = (COMPLETIONS, EMBEDDINGS)
        """Those on which it is safe to ask for a result. `try_out` keeps the one that gives it."""
        self.own_completions = 0
        self._prompt = "kvserve:"
        self._found: dict[str, list[re.Match[str]]] = {}
        self._causes = {**self.causes, **_COMMON_CAUSES}
        words = map(re.escape, (*self.cues, *_PASSED_OVER))
        self._sought = (*self.patterns.values(), *self._causes, *words, _ERROR_WORD)
        self._leads_for = lru_cache(256)(self._leads)
        self._known: Diagnosis | None = None
        self._first_error: str | None = None
        self.last_line = ""
        """The last that `sift` was given, apart from warnings."""

    @cached_property
    def _sieve(self) -> Sieve:
        return sieve_for(*self._sought)

    def sift(self, data: bytes) -> list[str]:
        """The lines that `read` and `logged_request` need. Give them these before sifting more."""
        data = data.replace(b"\r", b"\n")
        self.last_line = next(filter(None, map(self._last_words, _backwards(data))), self.last_line)
        latest = max((data.rfind(text.encode()), phase) for text, phase in self.phases.items())
        self.phase = latest[1] if latest[0] >= 0 else self.phase
        # Only the first error counts, and only so many lines of each pattern.
        errors = []
        if self.diagnosis() and not any(text.encode() in data for text in self.recoveries):
            errors = [_ERROR_WORD, *(self._causes if self._known else ())]
        if (at := self._fresh_start(data)) is None:
            full = [self.patterns[name] for name, kept in self._found.items() if len(kept) >= _MOST_KEPT]
            return self._lines(data, but=errors + full)
        return self._lines(data[:at], but=[*errors, *self.patterns.values()]) + self._lines(data[at:], errors)

    def _lines(self, data: bytes, but: Sequence[str]) -> list[str]:
        return sieve_for(*(each for each in self._sought if each not in but)).lines(data)

    def _fresh_start(self, data: bytes) -> int | None:
        """If `read` may forget the lines that it has kept: a place before which none will be left."""
        return None

    def _last_words(self, line: str) -> str:
        return "" if _WARNING.match(line) else _quoted(_PREFIX.sub("", line, count=1))

    def _leads(self, numbers: tuple[int, ...]) -> _Leads:
        likely = {self._sought[number] for number in numbers}
        causes = [(re.compile(text, re.ASCII), fix) for text, fix in self._causes.items() if text in likely]
        return _Leads(
            [(name, re.compile(text, re.ASCII)) for name, text in self.patterns.items() if text in likely],
            causes,
            bool(causes or likely & {_ERROR_WORD, *map(re.escape, _PASSED_OVER)}),
        )

    def read(self, line: str) -> None:
        """Take the next line of the engine's output."""
        patterns, _, may_be_error = self._leads_for(self._sieve.matching(line))
        for name, pattern in patterns:
            if len(kept := self._found.setdefault(name, [])) < _MOST_KEPT and (match := pattern.search(line)):
                kept.append(match)
        if may_be_error and self._known is None and not _WARNING.match(line):
            self._look_for_cause(_PREFIX.sub("", line, count=1))

    def _look_for_cause(self, text: str) -> None:
        # A traceback also quotes source lines, which hold messages that were never raised.
        if text.startswith("    ") and not _quoted(text).startswith("assert "):
            return
        causes = self._leads_for(self._sieve.matching(text)).causes
        if text.startswith(_PASSED_OVER):
            self._first_error = None
        elif fix := next((fix for pattern, fix in causes if pattern.search(text)), None):
            self._known = Diagnosis(_quoted(text), fix)
        elif self._first_error is None and _SOME_ERROR.match(text):
            self._first_error = _quoted(text)

    def diagnosis(self) -> Diagnosis | None:
        """The first error with a known cause, or else the first error of any kind."""
        return self._known or (Diagnosis(self._first_error) if self._first_error else None)

    def shortage(self, context: int, room: Room) -> Shortage | None:
        """The first known error, if it is a lack of the memory that the model runs in."""
        words = self._known.line if self._known else ""
        if not re.search("|".join((_ALLOCATOR_FAILED, *self.shortages)), words):
            return None
        is_beside_cache = bool(re.search(_ALLOCATOR_FAILED, words))
        return Shortage(context, room, words, is_beside_cache, self._count("longest"))

    def keep_clear_of_clients(self, ask: Ask, clients_wait: bool) -> None:  # noqa: B027
        """Drop `routes` where a request could cut an earlier client's stream, or take its slot."""

    def try_out(self, ask: Ask, model: str) -> Reply | None:
        """Have the model compute something. The result is the reply that shows it to be broken, if any."""
        failure = None
        for route in self.routes:
            reply = self._compute(ask, model, route)
            if reply.has_result:
                self.routes = (route,)
                return None
            # A refusal says that the model does something else, such as transcribing speech.
            failure = failure or (None if reply.status in _REFUSALS else reply)
        if not failure:
            self.routes = ()
        return failure

    def _compute(self, ask: Ask, model: str, route: str, prompt: str | None = None) -> Reply:
        # Each prompt extends the last: on a hybrid model, llama-server b9222 aborts at one that it holds.
        if prompt is None:
            prompt = self._prompt = f"{self._prompt} check"
        bodies: dict[str, dict[str, object]] = {
            COMPLETIONS: {"prompt": prompt, "max_tokens": 1, "temperature": 0},
            RERANK: {"query": prompt, "documents": [prompt]},
        }
        self.own_completions += route == COMPLETIONS
        return ask(route, {"model": model, **bodies.get(route, {"input": prompt})})

    @abstractmethod
    def observe(self, ask: Ask, model: str) -> Observed:
        """Called once, after `try_out`."""

    def counters(self, text: str) -> Counters | None:
        """Read the body of `metrics_path`."""
        return None

    def _with_lengths(self, counters: Counters, text: str) -> Counters:
        prompts, outputs = map(Samples(text, "").buckets, self.length_histograms or ())
        return replace(counters, prompt_lengths=prompts, output_lengths=outputs)

    def logged_request(self, line: str) -> LoggedRequest | None:
        """Given the lines in turn: the request that ends with this one, where the engine logs requests."""
        return None

    def may_probe(self, clients_wait: Callable[[], bool]) -> bool:
        """Whether `probe` is harmless now."""
        return False

    def probe(self, ask: Ask, model: str, *, clients_wait: bool) -> Reply:
        """A request that only a working engine answers."""
        return self._compute(ask, model, self.routes[0], "1")

    def is_paused(self, ask: Ask) -> bool:
        """Whether the engine says that it was told to rest."""
        return False

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        """The key that reaches the engine past the profile's `api_key_env`, if any."""
        if file := self.value_of("--api-key-file"):
            with suppress(OSError, ValueError, StopIteration):
                return next(line for line in Path(file).read_text().splitlines() if line and line[0] != "#")
        return self.value_of(self.key_flag) or environment.get(self.key_variable or "") or None

    @property
    def uses_tls(self) -> bool:
        return any(map(self.value_of, ("--ssl-certfile", "--ssl-cert-file")))

    def value_of(self, flag: str) -> str | None:
        for word, following in reversed(list(zip(self.argv, (*self.argv[1:], ""), strict=False))):
            name, equals, value = word.partition("=")
            if name.replace("_", "-") == flag:
                return value if equals else following
        return None

    def has_flag(self, *flags: str) -> bool:
        return any(self.value_of(flag) is not None for flag in flags)

    def _all(self, name: str) -> list[re.Match[str]]:
        return self._found.get(name, [])

    def _first(self, name: str) -> str | None:
        return self._found[name][0][1] if self._found.get(name) else None

    def _last(self, name: str) -> str | None:
        return self._found[name][-1][1] if self._found.get(name) else None

    def _count(self, name: str) -> int | None:
        return whole(self._last(name))


def _quoted(text: str) -> str:
    return " ".join(text[:_LONGEST_QUOTE].split()) + (" ..." if len(text) > _LONGEST_QUOTE else "")


def _backwards(data: bytes) -> Iterator[str]:
    end = len(data)
    while end > 0:
        start = data.rfind(b"\n", 0, end - 1) + 1
        yield from reversed(data[start:end].decode(errors="replace").splitlines())
        end = start


def whole(text: object) -> int | None:
    digits = str(text).replace(",", "")
    return int(digits) if digits.isdecimal() else None


def adapters_in(models: Reply) -> tuple[str, ...] | None:
    """/v1/models lists each adapter with the model as its parent."""
    listed = models.at("data")
    if not isinstance(listed, list):
        return None
    return tuple(str(each.get("id")) for each in listed if isinstance(each, dict) and each.get("parent"))


def new_monitor(backend: str, argv: Sequence[str] = ()) -> Monitor:
    monitor: Monitor = load_part(backend, "monitor", "MONITOR")(argv)
    return monitor
