"""Requests to our own engine. The standard library's client is small, and ignores proxy variables."""

import http.client
import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kvserve.backends.contract.monitor import Reply

_MOST_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float | None
    """None waits until the engine answers or dies."""
    key: str | None = field(default=None, repr=False)

    def __call__(self, path: str, body: Mapping[str, object] | None = None) -> Reply:
        headers = {"Connection": "close", "Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        base, connection = urlsplit(self.url), self._connection()
        try:
            payload = None if body is None else json.dumps(body)
            connection.request("GET" if body is None else "POST", base.path + path, payload, headers)
            with connection.getresponse() as response:
                return Reply(response.status, response.read(_MOST_BYTES).decode(errors="replace"))
        except (OSError, ValueError, http.client.HTTPException) as error:
            return Reply(None, timed_out=isinstance(error, TimeoutError))
        finally:
            connection.close()

    def _connection(self) -> http.client.HTTPConnection:
        base = urlsplit(self.url)
        if base.scheme == "http":
            return http.client.HTTPConnection(base.netloc, timeout=self.timeout)
        # The certificate names the public host. What vouches for this port is that our engine owns it.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(base.netloc, timeout=self.timeout, context=context)


def is_alive(reply: Reply) -> bool:
    """A refusal for want of a key is an answer too."""
    return reply.status is not None and reply.status < 500
