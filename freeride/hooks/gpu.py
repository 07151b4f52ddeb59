"""Follows a PyTorch trainer's GPU, which reaches a wait long after its host does."""

import atexit
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

EXIT_PATIENCE_S = 5


def current_gpu_index() -> int | None:
    """None unless this process already uses CUDA through torch. Never starts CUDA, or imports torch."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def gpu_uuid(index: int) -> str:
    return f"GPU-{sys.modules['torch'].cuda.get_device_properties(index).uuid}"


def torch_index_of(uuid: str) -> int | None:
    if current_gpu_index() is None:
        return None
    return next((i for i in range(sys.modules["torch"].cuda.device_count()) if gpu_uuid(i) == uuid), None)


def reserved_bytes(index: int) -> tuple[int, int]:
    """What torch's allocator holds, and the most that it has held."""
    reserved = sys.modules["torch"].cuda.memory_stats_as_nested_dict(index).get("reserved_bytes", {}).get("all", {})
    return reserved.get("current", 0), reserved.get("peak", 0)


class GpuQueue:
    """Runs actions, in order, when the GPU reaches them.

    A thread does the waiting. If the trainer synchronised instead, it would post each receive late
    and lose the overlap of transfer and compute.
    """

    def __init__(self, index: int, on_error: Callable[[Exception], None]) -> None:
        self._cuda = sys.modules["torch"].cuda
        self.index = index
        self._on_error = on_error
        self._pending: queue.SimpleQueue[tuple[Any, Callable[[], object]]] = queue.SimpleQueue()
        self._queued = self._finished = 0
        threading.Thread(target=self._run, name="freeride-gpu", daemon=True).start()
        atexit.register(self._let_finish, os.getpid())

    def is_capturing(self) -> bool:
        return bool(self._cuda.is_current_stream_capturing())

    def when_reached(self, action: Callable[[], object], *, spin: bool) -> None:
        """Spinning is exact, and free while the trainer's own thread sleeps in a wait."""
        stream = self._cuda.current_stream(self.index)
        if self._queued == self._finished and stream.query():
            action()
            return
        event = self._cuda.Event(blocking=not spin)
        event.record(stream)
        self._queued += 1
        self._pending.put((event, action))

    def _let_finish(self, pid: int) -> None:
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        deadline_s = time.monotonic() + EXIT_PATIENCE_S
        while os.getpid() == pid and self._finished < self._queued and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def _run(self) -> None:
        try:
            self._cuda.set_device(self.index)  # or this thread would make a context on GPU 0
            while True:
                event, action = self._pending.get()
                event.synchronize()
                action()
                del event, action
                self._finished += 1
        except Exception as error:
            self._on_error(error)
