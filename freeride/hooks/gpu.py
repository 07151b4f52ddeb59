"""Follows a PyTorch trainer's GPU, which reaches a wait long after its host does."""

import atexit
import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from freeride.hooks.latch import GpuLatch, Latch, Stop

PATIENCE_S = 5
RELAXED_CAPTURE = 2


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
        self._pending: queue.SimpleQueue[tuple[Any, list[Any], Callable[[], object]]] = queue.SimpleQueue()
        self._queued = self._finished = 0
        self._latch: Latch | None = None
        self._has_asked_for_a_latch = False
        threading.Thread(target=self._run, name="freeride-gpu", daemon=True).start()
        self._pid = os.getpid()
        self._spare_events: tuple[list[Any], list[Any]] = [], []  # by whether they spin
        self._streams: dict[Any, Any] = {}
        self._stream_identity = getattr(sys.modules["torch"]._C, "_cuda_getCurrentStream", self._cuda.current_stream)
        self._stream = self.current_stream()
        self._asking = threading.Lock()
        atexit.register(self._stop)

    def is_capturing(self) -> bool:
        return bool(self._cuda.is_current_stream_capturing())

    def current_stream(self) -> Any:
        """torch's public way makes a new object each time, and takes several times as long."""
        if (identity := self._stream_identity(self.index)) not in self._streams:
            self._streams[identity] = self._cuda.current_stream(self.index)
        return self._streams[identity]

    def when_reached(self, action: Callable[[], object], *, spin: bool) -> None:
        """Spinning is exact, but takes a core until then."""
        self._stream = stream = self.current_stream()
        if self._queued == self._finished and stream.query():
            action()
            return
        spares = self._spare_events[spin]
        event = spares.pop() if spares else self._cuda.Event(blocking=not spin)
        event.record(stream)
        self._enqueue(action, event, spares)

    def _enqueue(self, action: Callable[[], object], event: Any = None, spares: Any = None) -> None:
        self._queued += 1
        self._pending.put((event, spares, action))

    def draw_stop(self) -> Stop | None:
        """For the current stream. None where a call can only be posted at once."""
        if not self._has_asked_for_a_latch:
            # Not in the trainer's thread: pinning memory might wait for a transfer that it has yet to answer.
            self._has_asked_for_a_latch = True
            self._enqueue(self._make_latch)
        if self._latch is None or self._cuda.current_device() != self.index:
            return None
        return self._latch.draw(self.current_stream().cuda_stream)

    def _make_latch(self) -> None:
        with contextlib.suppress(OSError):
            self._latch = GpuLatch(self.index)

    def then(self, action: Callable[[], object]) -> None:
        """Straight after the last action."""
        if self._queued == self._finished:
            action()
        else:
            self._enqueue(action)

    def is_idle(self) -> bool:
        """Any thread. Whether the trainer's stream has run dry."""
        if not self._asking.acquire(blocking=False):
            return False
        try:
            self._enter()
            return self._queued == self._finished and bool(self._stream.query())
        finally:
            self._asking.release()

    def _enter(self) -> None:
        """For a thread of ours, which would else make a context on GPU 0, and could break a graph's capture."""
        self._cuda.set_device(self.index)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE)))

    def let_finish(self) -> None:
        deadline_s = time.monotonic() + PATIENCE_S
        while os.getpid() == self._pid and self._finished < self._queued and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def _stop(self) -> None:
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        if os.getpid() == self._pid:
            self._asking.acquire(timeout=PATIENCE_S)
            self.let_finish()

    def _run(self) -> None:
        try:
            self._enter()
            while True:
                event, spares, action = self._pending.get()
                if event is not None:
                    event.synchronize()
                    spares.append(event)
                action()
                del action
                self._finished += 1
        except Exception as error:
            self._pid = 0  # nothing more will finish
            self._on_error(error)
