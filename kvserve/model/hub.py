"""Metadata from the Hugging Face hub. No weights are downloaded here."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from kvserve.core.errors import ModelError
from kvserve.core.units import MIB

if TYPE_CHECKING:
    import httpx

FIRST_ANSWER_SECONDS = 4.0
_READ_SECONDS = 15.0
_LARGEST_JSON = 64 * MIB


class HubUnreachable(ModelError):
    """The hub gave no answer about the model, so nothing is known either way."""


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def downloads_dir() -> Path:
    """huggingface_hub's cache, found without importing it."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()


def downloaded_snapshot(repo: str, revision: str) -> Path | None:
    folder = downloads_dir() / f"models--{repo.replace('/', '--')}"
    try:
        reference = folder / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        return folder / "snapshots" / commit if (folder / "snapshots" / commit).is_dir() else None
    except (OSError, ValueError):
        return None


class HubRepo:
    def __init__(self, repo: str, revision: str) -> None:
        self.repo, self.revision = repo, revision

    def __enter__(self) -> "HubRepo":
        return self

    def __exit__(self, *_: object) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> "httpx.Client":
        import httpx
        from huggingface_hub import get_token

        token = (os.environ.get("HF_TOKEN") or get_token() or "").strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(headers=headers, follow_redirects=True, timeout=_READ_SECONDS)

    def listing(self) -> tuple[dict[str, int], str | None]:
        """Each file's size by its path in the repository, and the commit."""
        if is_offline():
            raise HubUnreachable(f"HF_HUB_OFFLINE is set, and {self.repo} is not in the cache.")
        url = f"{endpoint()}/api/models/{self.repo}/revision/{quote(self.revision, safe='')}?blobs=true"
        try:
            listing = self._json(_within(FIRST_ANSWER_SECONDS, partial(self._get, url, _LARGEST_JSON)))
            sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in listing["siblings"]}
            return sizes, listing.get("sha")
        except (KeyError, TypeError, ValueError, AttributeError):
            raise HubUnreachable(f"{endpoint()} sent no file list for {self.repo}.") from None

    def read_json(self, name: str) -> Any:
        return self._json(self._get(self._url(name), _LARGEST_JSON))

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        return self._get(self._url(name), length, offset)

    def _url(self, name: str) -> str:
        return f"{endpoint()}/{self.repo}/resolve/{quote(self.revision, safe='')}/{quote(name)}"

    def _json(self, raw: bytes) -> Any:
        try:
            return json.loads(raw)
        except (ValueError, RecursionError):
            raise HubUnreachable(f"{endpoint()} sent something other than JSON for {self.repo}.") from None

    def _get(self, url: str, limit: int, offset: int | None = None) -> bytes:
        import httpx

        headers = {} if offset is None else {"Range": f"bytes={offset}-{offset + limit - 1}"}
        try:
            with self._client.stream("GET", url, headers=headers) as reply:
                self._refuse_failure(reply)
                if offset and reply.status_code != 206:
                    raise HubUnreachable(f"{endpoint()} does not serve parts of files.")
                body = bytearray()
                for piece in reply.iter_bytes():
                    body += piece
                    if len(body) >= limit:
                        break
                return bytes(body[:limit])
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OSError) as error:
            raise HubUnreachable(f"{endpoint()} cannot be reached ({type(error).__name__}).") from error

    def _refuse_failure(self, reply: "httpx.Response") -> None:
        status, reason = reply.status_code, reply.headers.get("x-error-code")
        if reason == "GatedRepo":
            raise ModelError(
                f"{self.repo} is gated; accept its terms at {endpoint()}/{self.repo} and set HF_TOKEN."
            )
        if reason == "RevisionNotFound":
            raise ModelError(f"{self.repo} has no revision {self.revision}; correct model.revision.")
        if status in (401, 404):
            raise ModelError(
                f"{self.repo} is neither a folder nor a model on the hub; check the spelling, "
                "or set a valid HF_TOKEN if it is private."
            )
        if status == 429:
            raise HubUnreachable("The hub limits the rate of requests; wait a few minutes or set HF_TOKEN.")
        if status >= 400:
            raise HubUnreachable(f"{endpoint()} answered HTTP {status} for {self.repo}.")


def _within(seconds: float, fetch: Callable[[], bytes]) -> bytes:
    """httpx's time limits do not cover a name lookup, so the wait is bounded from outside."""
    outcome: Future[bytes] = Future()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise HubUnreachable(f"{endpoint()} did not answer within {seconds:g} s.") from None
