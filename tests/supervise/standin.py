"""Acts as vLLM or SGLang were recorded to act: an HTTP process, and a worker that computes for it.

It replays their start-up log and metrics. STANDIN in the environment holds its script, as JSON:
  engine        vllm (the default) or sglang
  load_seconds  silence before the port opens
  fail_with     a recording to print before exit 1
  release       the vLLM release to claim
  ignore_term   neither process heeds SIGTERM
  setsid        the worker leaves the process group
  no_tokens     /health is 200, but completions are 500
  routes        the POST routes that it has, if not /v1/completions
  no_stats      as with vLLM's --disable-log-stats
POST /pause or /pause_generation holds all requests until /resume or /continue_generation.
POST /fault/NAME injects: hang, spin, exit, flood, chatter, preempt.
A prompt "busy N" computes for N seconds.
"""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SCRIPT = json.loads(os.environ.get("STANDIN", "{}"))
IS_SGLANG = SCRIPT.get("engine") == "sglang"
RECORDINGS = Path(__file__).parent / "recordings"
RECORDED = "sglang-1.0.1" if IS_SGLANG else "vllm-0.32.0"
added = Counter()
resumed = threading.Event()
resumed.set()


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def work(line):
    if SCRIPT.get("setsid"):
        os.setsid()
    for order in line.makefile():
        word, _, seconds = order.strip().partition(" ")
        if word == "hang":
            break
        end = time.monotonic() + {"spin": 1e9, "busy": float(seconds or 0)}.get(word, 0)
        while time.monotonic() < end:
            pass
        line.sendall(b"!")
    time.sleep(600)  # vLLM's engine core outlives its parent


def compute(order):
    with one_at_a_time:
        try:
            worker.sendall(f"{order}\n".encode())
            if worker.recv(1):
                return
        except OSError:
            pass
        time.sleep(600)  # the worker is dead, and nobody has noticed


def metrics():
    def current(sample):
        return f"{sample[1]}{sample[2]}{sample[3]} {float(sample[4]) + added[sample[2]]}"

    if SCRIPT.get("no_stats"):
        labels = 'handler="/v1/completions",method="POST",status="2xx"'
        return f"http_requests_total{{{labels}}} {added['request_success_total']}"
    text = (RECORDINGS / f"{RECORDED}-metrics.txt").read_text()
    text = re.sub(r'(?m)^.*finished_reason="(?!length).*\n', "", text)
    return re.sub(r"(?m)^(\w+:)(\w+)(\{.*\}) (\S+)$", current, text)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def is_refused(self):
        refused = key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}"
        if refused:
            self.answer({"error": "Unauthorized"}, 401)
        return refused

    def do_GET(self):
        if self.is_refused():
            return
        if IS_SGLANG and self.path.startswith(("/health", "/ready")) and not resumed.is_set():
            self.answer("", 503)
            return
        if IS_SGLANG and self.path.startswith(("/health", "/server_info")):
            print("scheduler:", self.path, flush=True)
            compute("token")
        info = {"kv_cache_dtype": "fp8_e4m3", "page_size": 16, "disable_radix_cache": False}
        pages = {
            "/is_paused": {"is_paused": not resumed.is_set()},
            "/v1/models": {"data": [{"max_model_len": 8192 if IS_SGLANG else 2048}]},
            "/server_info": info | {"attention_backend": "torch_native", "max_total_num_tokens": 4096},
        }
        self.answer(metrics() if self.path == "/metrics" else pages.get(self.path, ""))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        if self.is_refused():
            return
        if self.path.startswith("/fault/"):
            self.inject(self.path.removeprefix("/fault/"))
        elif self.path.startswith(("/pause", "/resume", "/continue")):
            resumed.clear() if self.path.startswith("/pause") else resumed.set()
            self.answer({})
        elif self.path not in SCRIPT.get("routes", ["/v1/completions"]):
            self.answer({"detail": "Not Found"}, 404)
        elif self.path != "/v1/completions":
            print("pooled:", request["input"], flush=True)
            compute("token")
            self.answer({"data": [{"data": [0.5]}], "usage": {"prompt_tokens": 1}})
        elif SCRIPT.get("no_tokens"):
            self.answer({"error": "the sampler is broken"}, 500)
        else:
            print("completion:", request["prompt"], flush=True)
            resumed.wait()
            compute(request["prompt"] if request["prompt"].startswith("busy") else "token")
            added.update(["generation_tokens_total", "prefix_cache_queries_total", "request_success_total"])
            self.answer({"choices": [{"text": "x"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})

    def inject(self, fault):
        if fault == "flood":
            for _ in range(40):
                sys.stdout.write(("f" * 127 + "\n") * 8192)
            print("x" * 20_000_000, "\nthe flood is over", flush=True)
        elif fault == "chatter":
            print(("c" * 999 + "\n") * 2000, flush=True)
        elif fault == "preempt":
            added.update(request_success_total=100, num_preemptions_total=12)
            added.update(prefix_cache_queries_total=1000, prefix_cache_hits_total=250)
        elif fault in ("hang", "spin"):
            threading.Thread(target=compute, args=[fault], daemon=True).start()
        self.answer("")
        if fault == "exit":
            os._exit(0)


if SCRIPT.get("ignore_term"):
    signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"ignoring SIGTERM\n"))
key = os.environ.get("VLLM_API_KEY") or flag("--api-key")
if config := flag("--config"):
    key = Path(config).read_text().splitlines()[-1].strip()
    print(f"config mode {Path(config).stat().st_mode & 0o777:o}")
print("server_args=", {"api_key": key}, flush=True)  # as SGLang does before 1.0
worker, theirs = socket.socketpair()
if os.fork() == 0:
    worker.close()
    work(theirs)
    os._exit(0)
theirs.close()
one_at_a_time = threading.Lock()
time.sleep(SCRIPT.get("load_seconds", 0))
if recording := SCRIPT.get("fail_with"):
    sys.exit((RECORDINGS / recording).read_text())
log = (RECORDINGS / f"{RECORDED}-cpu.log").read_text()
print(log.replace("(v0.32.0)", f"(v{SCRIPT.get('release', '0.32.0')})"), flush=True)
server = ThreadingHTTPServer(("127.0.0.1", int(flag("--port"))), Handler)
server.serve_forever()
