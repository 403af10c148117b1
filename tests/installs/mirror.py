"""A local conda channel, wheel index and list of releases, in their real formats, with faults on demand."""

import hashlib
import io
import json
import random
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

BALLAST = random.Random(0).randbytes(300_000)
# As conda-forge had them: the newest release has no CUDA build, and the newest for CUDA 13 is older still.
CONDA_BUILDS = [
    ("9222", "cpu_mkl_h0_0"),
    ("7880", "cuda129_h0_0"),
    ("7700", "cuda130_h0_0"),
    ("7700", "cpu_h0_0"),
]
ARCHIVES = ("x64", "cuda-12.8-x64", "cuda-13.5-x64", "rocm-10.0-x64")
_SERVER = b'#!/bin/sh\necho "Available devices:"\necho "$STANDIN_DEVICES"\n'


def _tar(files, mode):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class Mirror(ThreadingHTTPServer):
    """`fault` applies to the large files: cut, altered or stalled."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.files, self.downloads, self.fault = {}, [], None
        self.stalled, self.resumed = threading.Event(), threading.Event()
        self._add_channel()
        self._add_releases()
        self._add_wheel(
            "vllm", "0.35.0", "Requires-Dist: torch\nRequires-Dist: nvidia-cuda-runtime\n", BALLAST
        )
        self._add_wheel("nvidia_cuda_runtime", "13.0.96")
        self._add_wheel("torch", "2.14.0", code="class cuda:\n  device_count = is_available = lambda: 1\n")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resumed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that was stopped hangs up."""

    def variables(self, address=None):
        paths = {"KVSERVE_CONDA_CHANNEL": "conda", "KVSERVE_LLAMACPP_RELEASES": "releases"}
        paths["UV_DEFAULT_INDEX"] = "simple"
        return {name: f"{address or self.address}/{path}" for name, path in paths.items()}

    def _add_channel(self):
        records = {}
        for version, build in CONDA_BUILDS:
            files = {"bin/llama-server": _SERVER, "lib/ballast": BALLAST}
            index = {"name": "llama.cpp", "version": version, "build": build, "build_number": 0}
            index |= {"subdir": "linux-64", "depends": ["__cuda"] * build.startswith("cuda")}
            paths = {
                "paths_version": 1,
                "paths": [{"_path": name, "path_type": "hardlink"} for name in files],
            }
            files |= {
                "info/index.json": json.dumps(index).encode(),
                "info/paths.json": json.dumps(paths).encode(),
            }
            name = f"llama.cpp-{version}-{build}.tar.bz2"
            content = self.files[f"/conda/linux-64/{name}"] = _tar(files, "w:bz2")
            records[name] = index | {"sha256": _sha256(content), "size": len(content)}
        for subdir, packages in (("linux-64", records), ("noarch", {})):
            listing = {"info": {"subdir": subdir}, "packages": packages}
            self.files[f"/conda/{subdir}/repodata.json"] = json.dumps(listing).encode()

    def _add_releases(self):
        def asset(name, content):
            self.files[f"/assets/{name}"] = content
            link = {"browser_download_url": f"{self.address}/assets/{name}"}
            return {"name": name, "size": len(content), "digest": f"sha256:{_sha256(content)}", **link}

        engine = _tar({"llama-b11000/llama-server": _SERVER, "llama-b11000/ballast": BALLAST}, "w:gz")
        runtime = _tar({"cudart-llama/libcudart.so": b"runtime"}, "w:gz")
        assets = [asset(f"llama-b11000-bin-ubuntu-{kind}.tar.gz", engine) for kind in ARCHIVES]
        assets += [asset(f"cudart-{each['name']}", runtime) for each in assets if "cuda" in each["name"]]
        build = {"tag_name": "b11000", "assets": assets}
        dotted = {"tag_name": "v1.0.0", "assets": [asset("nightly-tag.txt", b"b11000\n")]}
        for path, answer in (("", [dotted, build]), ("/tags/b11000", build), ("/tags/v1.0.0", dotted)):
            self.files[f"/releases{path}"] = json.dumps(answer).encode()

    def _add_wheel(self, name, version, needs="", ballast=b"", code=""):
        packed, info = io.BytesIO(), f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        with zipfile.ZipFile(packed, "w") as wheel:
            wheel.writestr(f"{name}/ballast", ballast)
            wheel.writestr(f"{name}/__init__.py", code)
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        path, content = f"/wheels/{name}-{version}-py3-none-any.whl", packed.getvalue()
        self.files |= {path: content, f"{path}.metadata": metadata.encode()}
        link = f'<a href="{path}#sha256={_sha256(content)}" data-core-metadata="true">{path[8:]}</a>'
        self.files[f"/simple/{name.replace('_', '-')}/"] = link.encode()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._start()

    def do_GET(self):
        mirror, content = self.server, self._start()
        is_large = len(content) > len(BALLAST)
        mirror.downloads += [self.path] * is_large
        fault, half = is_large and mirror.fault, len(content) // 2
        with suppress(OSError):
            self.wfile.write(content[:half])
            if fault == "stalled":
                mirror.stalled.set()
                mirror.resumed.wait()
            if fault != "cut":
                self.wfile.write(content[half:] + b"\0" * (fault == "altered"))

    def _start(self):
        path = urlsplit(self.path).path
        content = self.server.files.get(path, b"")
        is_altered = len(content) > len(BALLAST) and self.server.fault == "altered"
        self.send_response(200 if content else 404)
        self.send_header("Content-Type", "text/html" if "/simple/" in path else "application/octet-stream")
        self.send_header("Content-Length", str(len(content) + is_altered))
        self.end_headers()
        return content
