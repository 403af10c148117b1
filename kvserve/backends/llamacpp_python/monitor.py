"""Reading llama-cpp-python's server. It logs as llama.cpp does, and has no health or metrics route."""

from collections.abc import Sequence
from typing import ClassVar

from kvserve.backends.contract.monitor import SHRINK, Ask
from kvserve.backends.llamacpp.monitor import LOADING_CUES, LlamaServerMonitor
from kvserve.core.observation import Observed


class LlamaCppPythonMonitor(LlamaServerMonitor):
    # /v1/models takes the model's lock, and by default cuts the stream that holds it.
    ready_path = "/openapi.json"
    alive_path = "/openapi.json"
    key_variable = "API_KEY"
    logs_requests = False
    cues = LOADING_CUES
    patterns: ClassVar = LlamaServerMonitor.patterns | {"served": r'"POST /v1/\S+ HTTP/[\d.]+" 200'}
    causes: ClassVar = LlamaServerMonitor.causes | {
        r"ValueError: Failed to (?:create llama_context|load model from file)": (
            "The reason is only logged with --verbose true; take --verbose out of backends.NAME.args."
        ),
        r"No module named '(?:uvicorn|fastapi|\w*starlette\w*|pydantic_settings)'": (
            "Its server needs more packages; install kvserve's llamacpp extra."
        ),
        r"Unable to allocate [\d.]+ \w+ for an array": f"{SHRINK}.",
    }

    def __init__(self, argv: Sequence[str] = ()) -> None:
        super().__init__(argv)
        self.metrics_path = None

    def keep_clear_of_clients(self, ask: Ask, clients_wait: bool) -> None:
        if clients_wait or self._all("served"):
            self.routes = ()

    def observe(self, ask: Ask, model: str) -> Observed:
        return self._from_log(self._count("pool"))


MONITOR = LlamaCppPythonMonitor
