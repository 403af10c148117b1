"""Runs a probe: ENGINE_PYTHON THIS_FOLDER PROBE_MODULE QUESTIONS.json REPLIES.jsonl

The probe's `prepare()` imports the engine, and returns the function that answers one question.
"""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

SEALED = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "OMP_NUM_THREADS"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    "CUDA_VISIBLE_DEVICES": "",
    "TOKENIZERS_PARALLELISM": "false",
}
CACHES = (
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_MODULES_CACHE", "TRITON_HOME", "TRITON_CACHE_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"),
)


def main(probe: str, questions: str, replies: str) -> None:
    scratch = Path(replies).parent
    os.environ.update(SEALED, TMPDIR=str(scratch), **dict.fromkeys(CACHES, str(scratch / "caches")))
    # kvserve's packages are found by path, and their __init__ files not run: the engine lacks their imports.
    folder = Path(sys.path.pop(0)).resolve()
    for name, path in (("kvserve", folder.parents[2]), ("kvserve.backends", folder.parents[1])):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    from kvserve.backends.shared.probing.replies import reply_to_all

    reply_to_all(lambda: importlib.import_module(probe).prepare(), Path(questions), Path(replies))
    os._exit(0)  # an orderly exit from torch takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
