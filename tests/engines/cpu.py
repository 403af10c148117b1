"""The profile changes that let real vLLM and SGLang serve on a CPU, on loopback alone."""

import tempfile
from pathlib import Path

from kvserve.core.findings import Changes
from tests.support import environment, free_port

_QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


def cpu_changes(backend: str, folder: Path) -> Changes:
    """For `load_profile` or `Profile.with_changes`. `folder` takes scratch files."""
    own = {"vllm": _vllm, "sglang": _sglang}[backend](Path(tempfile.mkdtemp(dir=folder)))
    program = str(environment(f"{backend}-cpu") / "bin" / backend)
    shared = {"backend": backend, "server.port": free_port()}
    return shared | {
        f"backends.{backend}.{key}": value for key, value in {"command": [program], **own}.items()
    }


def _vllm(folder):
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    # Its FP8 cache needs AVX-512 or AMX.
    return {"args": ["--enforce-eager"], "env": _QUIET | variables, "kv_cache.precision": "16bit"}


def _sglang(folder):
    # Its rotary layer imports one function of vLLM's on a CPU, and never calls it.
    (folder / "vllm").mkdir()
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/_custom_ops.py").write_text(
        "def rotary_embedding(*_, **__):\n    raise NotImplementedError\n"
    )
    variables = {"PYTHONPATH": str(folder)}
    return {"args": ["--sleep-on-idle"], "attention_backend": "torch_native", "env": _QUIET | variables}
