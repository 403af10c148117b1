"""Metadata from the Hugging Face hub. No weights are downloaded here."""

import json
import time
from concurrent.futures import Future
from functools import cached_property
from threading import Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from kvserve.core.errors import ModelError
from kvserve.core.secrets import masked
from kvserve.core.units import MIB
from kvserve.model.loading import Loading

if TYPE_CHECKING:
    import httpx

FIRST_ANSWER_SECONDS = 4.0
ANSWER_SECONDS = 20.0
ALL_ANSWERS_SECONDS = 60.0
_LARGEST_JSON = 64 * MIB


class HubUnreachable(ModelError):
    """The hub gave no answer about the model, so nothing is known either way."""


class HubRepo:
    def __init__(self, repo: str, revision: str, loading: Loading) -> None:
        self.repo, self.revision, self._loading = repo, revision, loading
        self.hub = masked(loading.endpoint)
        self._deadline = time.monotonic() + ALL_ANSWERS_SECONDS

    def __enter__(self) -> "HubRepo":
        return self

    def __exit__(self, *_: object) -> None:
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> "httpx.Client":
        import httpx

        token = self._loading.token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            return httpx.Client(headers=headers, follow_redirects=True, timeout=ANSWER_SECONDS)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise HubUnreachable(
                f"{self.hub} cannot be asked with the proxy, certificates or token that the environment "
                f"names ({masked(str(error)).rstrip('.')})."
            ) from error

    def listing(self) -> tuple[dict[str, int], str | None]:
        """Each file's size by its path in the repository, and the commit."""
        if variable := self._loading.offline_variable:
            raise HubUnreachable(f"{variable} is set, and {self.repo} is not in the cache.")
        revision = quote(self.revision, safe="")
        url = f"{self._loading.endpoint}/api/models/{self.repo}/revision/{revision}?blobs=true"
        try:
            listing = self._json(self._get(FIRST_ANSWER_SECONDS, url, _LARGEST_JSON))
            sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in listing["siblings"]}
            return sizes, listing.get("sha")
        except (KeyError, TypeError, ValueError, AttributeError):
            raise HubUnreachable(f"{self.hub} sent no file list for {self.repo}.") from None

    def read_json(self, name: str) -> dict[str, Any]:
        content = self._json(self._get(ANSWER_SECONDS, self._url(name), _LARGEST_JSON))
        if not isinstance(content, dict):
            raise ModelError(f"{name} of {self.repo} holds no JSON object; name another model.")
        return content

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        return self._get(ANSWER_SECONDS, self._url(name), length, offset)

    def _url(self, name: str) -> str:
        return f"{self._loading.endpoint}/{self.repo}/resolve/{quote(self.revision, safe='')}/{quote(name)}"

    def _json(self, raw: bytes) -> Any:
        try:
            return json.loads(raw)
        except (ValueError, RecursionError):
            raise HubUnreachable(f"{self.hub} sent something other than JSON for {self.repo}.") from None

    def _get(self, seconds: float, url: str, limit: int, offset: int | None = None) -> bytes:
        """httpx's time limits cover neither a name lookup nor a trickle, so the wait is bounded here."""
        client = self._client  # Built before the clock starts: on a busy machine that takes seconds.
        outcome: Future[bytes] = Future()

        def run() -> None:
            try:
                outcome.set_result(self._receive(client, url, limit, offset))
            except ModelError as error:
                outcome.set_exception(error)
            except Exception as error:  # httpx lets the errors of its proxy libraries through.
                failure = f"{self.hub} cannot be reached ({type(error).__name__})."
                outcome.set_exception(HubUnreachable(failure))

        Thread(target=run, daemon=True).start()
        left = self._deadline - time.monotonic()
        try:
            return outcome.result(max(0, min(seconds, left)))
        except TimeoutError:
            allowed = seconds if seconds < left else ALL_ANSWERS_SECONDS
            raise HubUnreachable(f"{self.hub} did not answer within {allowed:g} s.") from None

    def _receive(self, client: "httpx.Client", url: str, limit: int, offset: int | None) -> bytes:
        headers = {} if offset is None else {"Range": f"bytes={offset}-{offset + limit - 1}"}
        with client.stream("GET", url, headers=headers) as reply:
            self._refuse_failure(reply)
            if offset and reply.status_code != 206:
                raise HubUnreachable(f"{self.hub} does not serve parts of files.")
            body = bytearray()
            for piece in reply.iter_bytes():
                body += piece
                if len(body) >= limit:
                    break
            return bytes(body[:limit])

    def _refuse_failure(self, reply: "httpx.Response") -> None:
        status, reason = reply.status_code, reply.headers.get("x-error-code")
        if reason == "GatedRepo":
            raise ModelError(
                f"{self.repo} is gated; accept its terms at {self.hub}/{self.repo} and set HF_TOKEN."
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
            raise HubUnreachable(f"{self.hub} answered HTTP {status} for {self.repo}.")
