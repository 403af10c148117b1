"""Render an export, and read it back with the tool that it is for."""

import contextlib
import io
import json
import os
import re
import socketserver
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import typer
import yaml

from kvserve.cli import render as command
from tests import support

AWKWARD = (
    "two words",
    'it\'s "quoted"',
    "$HOME ${HOME} $(echo no) `echo no` $$ $$(HOME) ends in $",
    "100% %h %% %s",
    "line\nbreak\n\ttab\r",
    "back\\slash\\n \\",
    "# * ? ~ ; & | < > { } [ ] ! , : -",
    "é 模型 \U0001f600 \u2028 \x85",
    ";",
    "",
    " padded ",
    "y",
    "1e3",
    "0o17",
    "22:22",
)
KEY = "sk-only-for-tests"
CONTAINER_FORMATS = ("docker", "compose", "k8s")


@dataclass
class Rendered:
    text: str
    findings: str
    code: int


def write_profile(folder, backend, changes=None, name="server"):
    """Llama-3.1-8B. `changes` are whole top-level keys."""
    model = {"hf": "org/model", "gguf": "org/model-GGUF:Q4_K_M", "shape": support.LLAMA_8B}
    if backend == "llamacpp-python":
        model["gguf"] = "/weights/model.gguf"
    keys = {"backend": backend, "model": model, "context": 4096} | (changes or {})
    path = Path(folder, f"{name}.yaml")
    path.write_text(yaml.safe_dump(keys))
    return path


def render(profile, form, **options):
    """The command's own function, in this process."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            command.run(str(profile), command.Format(form), **options)
        except typer.Exit as stop:
            code = stop.exit_code
    return Rendered(out.getvalue(), err.getvalue(), code)


def exported(folder, backend, form, changes=None, **options):
    options.setdefault("gpu", "none" if backend == "llamacpp-python" else "2xh100")
    result = render(write_profile(folder, backend, changes), form, **options)
    assert result.code == 0, result.findings
    return result.text


class _DockerStub(BaseHTTPRequestHandler):
    """Takes the Docker client's request to create a container, and runs nothing."""

    def do_HEAD(self):
        self._answer(200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if "/containers/create" in self.path:
            self.server.created.append(json.loads(body) | {"Name": self.path.partition("name=")[2]})
        self._answer(200, b'{"Id": "0123456789abcdef", "StatusCode": 0}')

    def _answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Api-Version", "1.47")
        self.send_header("Ostype", "linux")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if body:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tool_environment(folder, variables):
    """Docker's tools are pointed at a socket of the test's own, never at a real daemon."""
    docker = {"DOCKER_HOST": f"unix://{folder}/docker.sock", "DOCKER_CONFIG": str(folder)}
    return {"PATH": os.environ["PATH"], "HOME": str(folder), **docker, **variables}


def read_docker(script, variables):
    """What a real sh and the real Docker client ask a daemon to create."""
    support.program("docker")
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/docker.sock", _DockerStub) as stub,
    ):
        stub.created = []
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        environment = _tool_environment(folder, variables)
        run = subprocess.run(["sh"], input=script.encode(), env=environment, capture_output=True, cwd=folder)
        stub.shutdown()
    assert run.returncode == 0, run.stderr
    (created,) = stub.created
    return created


def read_compose(text, variables):
    """The one service, as `docker-compose config` understands it."""
    with tempfile.TemporaryDirectory() as folder:
        words = [support.program("docker-compose"), "-p", "test", "-f", "-", "config", "--format", "json"]
        environment = _tool_environment(folder, variables)
        run = subprocess.run(words, input=text, env=environment, capture_output=True, text=True, cwd=folder)
    # A variable that should have been escaped gives only a warning.
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    (service,) = json.loads(run.stdout.replace("$$", "$"))["services"].values()
    return service


def pod_templates(documents):
    for document in documents:
        if document["kind"] == "Deployment":
            yield document["spec"]["template"]
        elif document["kind"] == "LeaderWorkerSet":
            group = document["spec"]["leaderWorkerTemplate"]
            yield from (group["leaderTemplate"], group["workerTemplate"])


def validate_kubernetes(texts):
    """The validator has no schema for a LeaderWorkerSet, so its pods are validated on their own."""
    documents = [document for text in texts for document in yaml.safe_load_all(text)]
    sets = [document for document in documents if document["kind"] == "LeaderWorkerSet"]
    known = [document for document in documents if document not in sets] + [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "member"}, "template": template}
        for template in pod_templates(sets)
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "all.yaml")
        path.write_text(yaml.safe_dump_all(known))
        words = [support.program("kubernetes-validate"), "--strict", path]
        run = subprocess.run(words, capture_output=True, text=True)
    assert (run.returncode, run.stdout.count(" passed for ")) == (0, len(known)), run.stdout + run.stderr


def pod_process(template, variables):
    """The command and environment of a pod, by Kubernetes' rules for $(NAME) and $$."""
    (container,) = template["spec"]["containers"]
    known = {name: value for name, value in variables.items() if name.startswith("LWS_")} | {"HOME": "/root"}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else known.get(m[1], m[0]), text)

    for entry in container["env"]:
        if "value" in entry:
            known[entry["name"]] = expand(entry["value"])
        elif (secret := entry["valueFrom"]["secretKeyRef"])["key"] in variables or not secret.get("optional"):
            known[entry["name"]] = variables[secret["key"]]
    return [expand(word) for word in container["command"] + container["args"]], known


def process_in(form, text, variables=None):
    """The command and the environment that the container of an export would start with."""
    variables = {"MY_KEY": KEY} | (variables or {})
    if form == "docker":
        created = read_docker(text, variables)
        pairs = (entry.split("=", 1) for entry in created["Env"] if "=" in entry)
        return created["Entrypoint"] + created["Cmd"], dict(pairs)
    if form == "compose":
        service = read_compose(text, variables)
        environment = {name: value for name, value in service["environment"].items() if value is not None}
        return service["entrypoint"] + service["command"], environment
    return pod_process(next(pod_templates(yaml.safe_load_all(text))), variables)


def read_unit(text):
    """systemd's own account of the unit's settings. Any complaint of `verify` fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.service")
        path.write_text(text)
        words = [support.program("systemd-analyze"), "verify", "--recursive-errors=no", path]
        environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
        run = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, [line for line in run.stderr.splitlines() if "server.service" in line]
    return dict(re.findall(r"(?m)^\t+([A-Z][\w ]+): (.*)$", run.stdout))


def unit_command(settings):
    """The words of ExecStart, from systemd's dump of them, after it has turned $$ into $."""
    escapes = {"n": "\n", "t": "\t", "r": "\r"}
    words = re.findall(r'"((?:[^"\\]|\\.)*)"|([^ ]+)', settings["Command Line"])
    plain = [re.sub(r"\\(.)", lambda m: escapes.get(m[1], m[1]), quoted) or bare for quoted, bare in words]
    assert not any("$" in word.replace("$$", "") for word in plain), plain
    return [word.replace("$$", "$") for word in plain]
