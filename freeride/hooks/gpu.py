"""Follows a PyTorch trainer's GPU, which reaches a wait long after its host does."""

import atexit
import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from freeride.system import cuda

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


def cached_bytes(index: int) -> int:
    """What it could release: a segment that is partly in use stays."""
    stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict(index)
    reserved, active, split = (
        stats.get(name, {}).get("all", {}).get("current", 0)
        for name in ("reserved_bytes", "active_bytes", "inactive_split_bytes")
    )
    return max(0, int(reserved - active - split))


def release_cache(index: int) -> None:
    """On a thread of ours."""
    _enter(index)
    with contextlib.suppress(RuntimeError):  # the trainer has just begun to capture a graph
        sys.modules["torch"].cuda.empty_cache()


def _enter(index: int) -> None:
    """For a thread of ours, which would else make a context on GPU 0, and could break a graph's capture."""
    sys.modules["torch"].cuda.set_device(index)
    cuda.driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE)))


class GpuQueue:
    """Runs actions, in order, when the GPU reaches them.

    A thread does the waiting. If the trainer synchronised instead, it would post each receive late
    and lose the overlap of transfer and compute.
    """

    def __init__(self, index: int, on_error: Callable[[Exception], None]) -> None:
        self._cuda = sys.modules["torch"].cuda
        self.index = index
        self.has_stream_waits = False  # as under NCCL, where the host does not wait with the GPU
        self._on_error = on_error
        # An action stays here until it has run. One append queues it, so no exception can leave it half queued.
        self._pending: deque[tuple[Any, list[Any], Callable[[], object]]] = deque()
        self._wake = queue.SimpleQueue[None]()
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
        if self.is_capturing():  # a query would end the capture, and an event would become a part of the graph
            self.then(action)
            return
        self._stream = stream = self.current_stream()
        if not self._pending and stream.query():
            action()
            return
        spares = self._spare_events[spin]
        event = spares.pop() if spares else self._cuda.Event(blocking=not spin)
        event.record(stream)
        self._enqueue(action, event, spares)

    def _enqueue(self, action: Callable[[], object], event: Any = None, spares: Any = None) -> None:
        self._pending.append((event, spares, action))
        self._wake.put(None)

    def then(self, action: Callable[[], object]) -> None:
        """Straight after the last action."""
        if self._pending:
            self._enqueue(action)
        else:
            action()

    def is_idle(self) -> bool:
        """Any thread. Whether the trainer's stream has run dry."""
        if not self._asking.acquire(blocking=False):
            return False
        try:
            _enter(self.index)
            stream, captures = self._stream, ctypes.c_int()
            cuda.driver().cuStreamIsCapturing(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(captures))
            return not self._pending and not captures.value and bool(stream.query())
        finally:
            self._asking.release()

    def let_finish(self) -> None:
        deadline_s = time.monotonic() + PATIENCE_S
        self._wake.put(None)
        while os.getpid() == self._pid and self._pending and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def _stop(self) -> None:
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        if os.getpid() == self._pid:
            self._asking.acquire(timeout=PATIENCE_S)
            self.let_finish()

    def _run(self) -> None:
        try:
            _enter(self.index)
            while True:
                self._wake.get()
                while self._pending:
                    self._run_the_first()
        except Exception as error:
            self._pid = 0  # nothing more will finish
            self._on_error(error)

    def _run_the_first(self) -> None:
        event, spares, action = self._pending[0]
        if event is not None:
            event.synchronize()
            spares.append(event)
        action()
        self._pending.popleft()
