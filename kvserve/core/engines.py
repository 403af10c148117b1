"""The registry of engines. It lives here since profiles name them, and are read before any is loaded."""

import re
from typing import NamedTuple

from kvserve.core.names import did_you_mean


class Registration(NamedTuple):
    package: str
    """Its folder in `kvserve.backends`."""
    loads_gguf: bool
    """It loads GGUF files, and not Hugging Face checkpoints."""
    spellings: tuple[str, ...] = ()
    """Other names that people use, without spaces or punctuation."""


# Among the engines for one format, `backend: auto` tries them in this order.
ENGINES = {
    "vllm": Registration("vllm", loads_gguf=False),
    "sglang": Registration("sglang", loads_gguf=False),
    "llamacpp": Registration("llamacpp", loads_gguf=True, spellings=("llamaserver",)),
    "llamacpp-python": Registration("llamacpp_python", loads_gguf=True),
}
BACKENDS = tuple(ENGINES)


def parse_backend(value: object) -> str:
    written = re.sub(r"[\s._-]", "", str(value).lower())
    names = (name for name, each in ENGINES.items() if written in (name.replace("-", ""), *each.spellings))
    if name := "auto" if written == "auto" else next(names, None):
        return name
    hint = did_you_mean(str(value).lower(), BACKENDS)
    raise ValueError(f"unknown backend {value!r}{hint}; write {', '.join(BACKENDS)} or auto")
