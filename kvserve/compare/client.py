"""Requests to one running server."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from kvserve.backends.contract.sampler import NO_THINKING, Messages, Prompt, Sampler, Scored
from kvserve.core.secrets import Mask

# A long prompt on a CPU takes minutes. A hung engine is the supervisor's to find, which ends the request.
_TIMEOUT = httpx.Timeout(3600, connect=30)

Item = TypeVar("Item")
Result = TypeVar("Result")


class RequestFailed(Exception):
    """The server refused, went away, or replied in a shape that is not known."""


@dataclass(frozen=True)
class Timing:
    first_token_s: float
    total_s: float
    inter_token_s: float | None
    output_tokens: int
    prompt_tokens: int | None
    cached_tokens: int | None


class Client:
    def __init__(self, url: str, model: str, sampler: Sampler, api_key: str | None = None) -> None:
        self.sampler = sampler
        self._model = model
        self._mask = Mask([api_key])
        self._http = httpx.Client(
            base_url=url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_TIMEOUT,
            # llama-server closes a connection after a stream, and a reused one would fail the next request.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def post(self, path: str, body: Mapping[str, object]) -> Any:
        with self._failures():
            reply = self._http.post(path, json={"model": self._model, **body})
            self._expect_success(reply)
            return reply.json()

    def tokenize(self, text: str) -> list[int]:
        with self._failures():
            return self.sampler.tokenize(self.post, text)

    def encode(self, messages: Messages, *, as_ids: bool) -> Prompt:
        """In the model's chat template where that can be had; else as a plain transcript."""
        if not as_ids:
            return transcript(messages)
        try:
            with self._failures():
                ids = self.sampler.tokenize_chat(self.post, messages)
        except RequestFailed:
            ids = None
        return ids or self.tokenize(transcript(messages))

    def score(self, prompt: Prompt, count: int, *, past_end: bool = True) -> Scored:
        with self._failures():
            return self.sampler.score(self.post, prompt, count, past_end=past_end)

    def complete(self, prompt: str, count: int, stop: str | None = None) -> str:
        body = self._greedy() | {"prompt": prompt, "max_tokens": count} | ({"stop": [stop]} if stop else {})
        with self._failures():
            return str(self.post("/v1/completions", body)["choices"][0]["text"])

    def chat(self, messages: Messages, count: int) -> str:
        body = self._greedy() | {"messages": messages, "max_tokens": count, **NO_THINKING}
        try:
            with self._failures():
                message = self.post("/v1/chat/completions", body)["choices"][0]["message"]
                # A model that is still thinking when the tokens run out has said nothing else.
                return str(
                    next(filter(None, map(message.get, ("content", "reasoning_content", "reasoning"))), "")
                )
        except RequestFailed as error:
            if "template" not in str(error).lower():
                raise
        return self.complete(transcript(messages), count, stop="\nUser:")

    def time(self, prompt: str, count: int) -> Timing:
        """Stream exactly `count` tokens."""
        body = self._greedy() | self.sampler.exactly(count)
        body |= {
            "model": self._model,
            "prompt": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        start = time.perf_counter()
        with self._failures(), self._http.stream("POST", "/v1/completions", json=body) as reply:
            self._expect_success(reply)
            return timing_of(
                ((time.perf_counter() - start, line) for line in reply.iter_lines()), self.sampler
            )

    def expect_alive(self) -> None:
        try:
            self.complete("Hello", 1)
        except RequestFailed as error:
            raise RequestFailed(f"The server stopped answering ({error}).") from error

    def _greedy(self) -> dict[str, object]:
        return {"temperature": 0, **self.sampler.unpenalised}

    def _expect_success(self, reply: httpx.Response) -> None:
        if not reply.is_success:
            text = self._mask.text(reply.read().decode(errors="replace"))
            raise RequestFailed(f"{reply.url.path} gave HTTP {reply.status_code}: {_message_in(text)}")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise RequestFailed(f"the request failed: {error or type(error).__name__}") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RequestFailed(f"the reply has an unknown shape ({error!r})") from error


def timing_of(lines: Iterable[tuple[float, str]], sampler: Sampler) -> Timing:
    """From the lines of a stream, each with the seconds since the request."""
    arrivals: list[float] = []
    ended, usage, cached = None, {}, None
    for seconds, line in lines:
        if not line.startswith("data:") or line[5:].strip() == "[DONE]":
            continue
        chunk = json.loads(line[5:])
        if "error" in chunk:
            raise RequestFailed(f"the stream failed: {_message_in(line[5:])}")
        if chunk.get("usage"):
            usage, cached = chunk["usage"], sampler.cached_tokens(chunk)
        for choice in chunk.get("choices") or ():
            arrivals += [seconds] if choice.get("text") else []
            ended = seconds if choice.get("finish_reason") else ended
    # llama-cpp-python refuses a prompt, and cuts a stream, under status 200.
    if ended is None or not arrivals:
        raise RequestFailed("the stream ended early" if ended is None else "the stream held no text")
    count = usage.get("completion_tokens") or len(arrivals)
    pace = (arrivals[-1] - arrivals[0]) / (count - 1) if min(count, len(arrivals)) > 1 else None
    return Timing(arrivals[0], ended, pace, count, usage.get("prompt_tokens"), cached)


def transcript(messages: Messages) -> str:
    turns = (f"{message['role'].capitalize()}: {message['content']}\n" for message in messages)
    return "".join(turns) + "Assistant:"


def all_at_once(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(max(1, min(len(items), 1024)))
    try:
        return list(pool.map(work, items))
    finally:
        # After Ctrl-C the requests end when their server does, so do not wait for them here.
        pool.shutdown(wait=False, cancel_futures=True)


def _message_in(text: str) -> str:
    try:
        found = json.loads(text)
    except ValueError:
        found = text
    while isinstance(found, dict) and (
        key := next((k for k in ("error", "message", "detail") if k in found), None)
    ):
        found = found[key]
    return " ".join(str(found).split())[:300]
