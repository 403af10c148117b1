"""The real command and the real installers, against a local mirror."""

import json
import os
import pty
import resource
import signal
import socket
import ssl
import subprocess
import sys

import pytest

from kvserve.core.storage import engines_dir
from kvserve.installs.store import installed
from tests.hardware.driver import RTX_4090
from tests.installs.mirror import Mirror
from tests.support import kvserve, program
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow

SOURCES = {
    "conda-forge": ["llamacpp"],
    "upstream": ["llamacpp", "--source", "upstream"],
    "wheels": ["vllm", "--variant", "cuda"],
}
each_source = pytest.mark.parametrize("source", SOURCES)
SEES_GPU = {"STANDIN_DEVICES": "  CUDA0: RTX 4090 (24084 MiB, 23000 MiB free)"}


def install(*arguments, **options):
    return kvserve("engines", "install", *arguments, **options)


def begin(source):
    command = [sys.executable, "-m", "kvserve", "engines", "install", *SOURCES[source]]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def left_behind():
    return [path.name for path in engines_dir().glob("*") if path.name != ".lock"]


@pytest.mark.parametrize(
    ("cuda", "card", "source", "build"),
    [
        (None, None, "conda-forge", "cpu_mkl_h0_0"),
        (12, RTX_4090, "conda-forge", "cuda129_h0_0"),
        (13, RTX_4090, "conda-forge", "cuda130_h0_0"),
        (13, RTX_4090.but(capability=(6, 1)), "conda-forge", "cuda129_h0_0"),
        (12, RTX_4090, "upstream", "ubuntu-cuda-12.8-x64"),
    ],
)
def test_a_dry_run_names_the_build_for_the_driver(mirror, driver, cuda, card, source, build):
    driver.show(*filter(None, [card]), cuda=cuda or 13)
    assert f"({build}," in install(*SOURCES[source], "--dry-run").stdout
    assert (mirror.downloads, left_behind()) == ([], [])


def test_an_old_driver_is_refused_before_the_wheels_are_downloaded(mirror, driver):
    driver.show(RTX_4090, cuda=12)
    result = install("vllm")
    assert (result.returncode, mirror.downloads) == (3, [])
    assert "needs driver 580" in result.stderr


def test_a_build_is_kept_only_if_it_sees_the_gpu(mirror, driver):
    """conda-forge lacks this release, so upstream is next."""
    driver.show(RTX_4090)
    assert "does not see the NVIDIA GeForce RTX 4090" in install("llamacpp@1.0.0").stderr
    assert left_behind() == []
    done = json.loads(install("llamacpp@1.0.0", "--json", env=SEES_GPU).stdout)
    assert (done["source"], done["build"]) == ("upstream", "ubuntu-cuda-13.5-x64")
    assert (installed()[0].folder / "libcudart.so").exists()
    assert kvserve("engines", "remove", "llamacpp").returncode == 0
    assert left_behind() == []


@each_source
@pytest.mark.parametrize(("fault", "words"), [("cut", "connection was lost"), ("altered", "hash")])
def test_a_bad_download_leaves_nothing(mirror, source, fault, words):
    mirror.fault = fault
    result = install(*SOURCES[source], env={"UV_HTTP_RETRIES": "0"})
    assert (result.returncode, left_behind()) == (3, [])
    assert words in result.stderr


@each_source
def test_a_disk_that_fills_up_leaves_nothing(mirror, source):
    result = install(
        *SOURCES[source], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**17,) * 2)
    )
    assert (result.returncode, left_behind()) == (3, [])
    assert "The disk is full" in result.stderr


@pytest.mark.parametrize(
    ("source", "number"),
    [("conda-forge", signal.SIGINT), ("upstream", signal.SIGTERM), ("wheels", signal.SIGINT)],
)
def test_an_interrupt_leaves_nothing(mirror, source, number):
    mirror.fault = "stalled"
    with begin(source) as process:
        assert mirror.stalled.wait(120)
        process.send_signal(number)
        try:
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode != 0
    assert left_behind() == []


def test_what_a_killed_install_left_does_not_count_and_is_cleared(mirror):
    mirror.fault = "stalled"
    with begin("wheels") as process:
        assert mirror.stalled.wait(120)
        process.kill()
    assert left_behind()
    assert installed() == []
    mirror.fault = None
    assert install("llamacpp").returncode == 0
    assert sorted(left_behind()) == ["llamacpp-b9222-cpu-conda-forge", "llamacpp-b9222-cpu-conda-forge.json"]


def test_two_installs_at_once_download_once(mirror):
    mirror.fault = "stalled"
    with begin("conda-forge") as first:
        assert mirror.stalled.wait(120)
        with begin("conda-forge") as second:
            has_waited = any("Waiting for another" in line for line in second.stderr)
            mirror.resumed.set()
            assert (has_waited, first.wait(), second.wait()) == (True, 0, 0)
    assert len(mirror.downloads) == len(installed()) == 1


@each_source
def test_with_no_route_it_says_so_and_a_proxy_gives_one(mirror, source):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        env = mirror.variables(f"http://127.0.0.1:{refusing.getsockname()[1]}")
        result = install(*SOURCES[source], env=env)
        assert result.returncode == 3
        assert "cannot be reached" in result.stderr
        result = install(*SOURCES[source], env=env | {"HTTP_PROXY": mirror.address})
    assert result.returncode == 0, result.stderr
    assert mirror.downloads[0].startswith("http://")


@each_source
def test_a_private_certificate_needs_its_ca(mirror, source, tmp_path):
    def issue(name, *options):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command = [program("openssl"), "req", "-x509", *key, *files, *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with Mirror(tls) as private:
        assert "SSL_CERT_FILE" in install(*SOURCES[source], env=private.variables()).stderr
        result = install(
            *SOURCES[source], env=private.variables() | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        )
    assert result.returncode == 0, result.stderr


def test_up_installs_only_after_a_yes(mirror, tmp_path):
    """The pin makes any llama-server on PATH the wrong one."""
    up = [
        "up",
        tiny_model("dense", tmp_path),
        "--backend",
        "llamacpp",
        "--set",
        "backends.llamacpp.release=b7700",
    ]
    result = kvserve(*up, stdin=subprocess.DEVNULL)
    assert result.returncode == 3
    assert result.stderr.startswith("error: llama-server b7700 is not installed")
    assert result.stderr.rstrip().endswith("engines install llamacpp@b7700")
    for answer, count in (("n", 0), ("y", 1)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        subprocess.run([sys.executable, "-m", "kvserve", *up], stdin=terminal, stderr=terminal, timeout=120)
        assert b"Install it? [y/N]" in os.read(keyboard, 2**16)
        assert len(mirror.downloads) == len(installed()) == count
        os.close(keyboard)
        os.close(terminal)
