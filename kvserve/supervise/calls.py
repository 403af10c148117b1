"""Slow requests run in threads, so that the one thread that owns the state never blocks on an engine."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Call(Generic[Result]):
    def __init__(self, work: Callable[[], Result], on_done: Callable[[], None]) -> None:
        self.is_done = False
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=(work, on_done), daemon=True).start()

    def _run(self, work: Callable[[], Result], on_done: Callable[[], None]) -> None:
        try:
            self._result = work()
        except Exception as error:
            self._error = error
        self.is_done = True
        on_done()

    def result(self) -> Result:
        if self._error:
            raise self._error
        return self._result
