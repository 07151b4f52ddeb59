"""A thread for work that must not hold up the trainer.

Python joins a ThreadPoolExecutor's threads at exit with no time limit, so one that waited for a hung GPU would keep the
trainer from exiting. multiprocessing's ThreadPool would fix the trainer's start method. Hence this small executor.
"""

import atexit
import functools
import os
import queue
import threading
from collections.abc import Callable

EXIT_PATIENCE_S = 5


class DaemonExecutor:
    """Runs calls one at a time, in the order in which they were submitted."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._waiting: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        atexit.register(self._finish_at_exit, os.getpid())

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        self._waiting.put(functools.partial(function, *arguments))

    def shutdown(self) -> None:
        """Returns at once. What was submitted before still runs."""
        self._waiting.put(None)

    def _finish_at_exit(self, pid: int) -> None:
        if os.getpid() == pid:
            self.shutdown()
            self._thread.join(EXIT_PATIENCE_S)

    def _run(self) -> None:
        while call := self._waiting.get():
            try:
                call()
            except Exception as error:
                self._on_error(error)
            del call  # it may hold a tensor
