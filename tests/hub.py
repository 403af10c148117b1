"""A stand-in for the hub on loopback, which kvserve, huggingface_hub and llama-server can all read."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    """Every repository holds `files`. The one named `trickled` comes a byte at a time."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.failure, self.trickled = files, (200, {}), None
        self.requests, self.downloads, self.sent = [], [], 0
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def describe(self, path):
        sizes = {name: len(content) for name, content in sorted(self.files.items())}
        if "/tree/" in path:
            return [{"type": "file", "path": n, "size": s, "oid": self.oid(n)} for n, s in sizes.items()]
        if path.endswith("/refs"):
            return {"branches": [{"name": "main", "ref": "refs/heads/main", "targetCommit": COMMIT}]}
        siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return {"id": "org/model", "sha": COMMIT, "siblings": siblings}

    def oid(self, name):
        return hashlib.sha1(name.encode() + self.files[name]).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.path, self.headers["Authorization"]))
        status, headers, body = *hub.failure, b""
        name = path.partition("/resolve/")[2].partition("/")[2]
        if status == 200 and path.startswith("/api/"):
            body = json.dumps(hub.describe(path)).encode()
        elif status == 200 and name not in hub.files:
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        elif status == 200:
            body, headers = hub.files[name], {"ETag": f'"{hub.oid(name)}"', "X-Repo-Commit": COMMIT}
            if wanted := self.headers["Range"]:
                first, last = wanted.removeprefix("bytes=").split("-")
                status, body = 206, body[int(first) : int(last or len(body)) + 1]
            elif self.command == "GET":
                hub.downloads.append(name)
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            hub.sent += len(body)
            with suppress(OSError):
                self._send(body, slowly=name == hub.trickled)

    do_HEAD = do_GET

    def _send(self, body, slowly):
        while slowly and body and not self.server.closing.wait(0.05):
            self.wfile.write(body[:1])
            body = body[1:]
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(files, monkeypatch, folder):
    """The hub of this test, with every cache below `folder`."""
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "LLAMA_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("KVSERVE_CACHE_DIR", str(folder / "cache"))
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
