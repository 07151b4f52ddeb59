"""Times one iteration's ops on the device that runs them, without making the host wait."""

import time
from typing import Any

import torch

from freeride.adapt.monitor import Spans

ANCHOR_TRIES = 3


def now_ms() -> float:
    return time.monotonic_ns() / 1e6


class OpClock:
    """Ops of one kind come in micro-batch order. One that has begun is not begun again until it has ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._starts: dict[str, list[Any]] = {kind: [] for kind in "FBW"}
        self._ends: dict[str, list[Any]] = {kind: [] for kind in "FBW"}
        self._first: Any = self._mark()
        self._last: Any = None

    def ended(self, kind: str) -> int:
        return len(self._ends[kind])

    def begin(self, kind: str) -> bool:
        is_new = len(self._starts[kind]) == len(self._ends[kind])
        if is_new:
            self._starts[kind].append(self._mark())
        return is_new

    def end(self, kind: str) -> None:
        if len(self._starts[kind]) > len(self._ends[kind]):
            self._ends[kind].append(self._mark())

    def stop(self) -> None:
        self._last = self._mark(blocking=True)

    def read(self, idle_stream: Any) -> tuple[float, Spans]:
        """The iteration's start and its ops, by the host's clock.

        On a GPU this waits for the iteration's end, so call it from another thread.
        """
        if not self._on_gpu:
            return self._first, {kind: list(zip(self._starts[kind], self._ends[kind], strict=True)) for kind in "FBW"}
        self._last.synchronize()
        last_ms = min(self._latest_time_of_last_ms(idle_stream) for _ in range(ANCHOR_TRIES))
        return last_ms - self._first.elapsed_time(self._last), {
            kind: [
                (last_ms - start.elapsed_time(self._last), last_ms - end.elapsed_time(self._last))
                for start, end in zip(self._starts[kind], self._ends[kind], strict=True)
            ]
            for kind in "FBW"
        }

    def _latest_time_of_last_ms(self, idle_stream: Any) -> float:
        """Ties the GPU's clock to the host's, through an event that an idle stream reaches at once."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(idle_stream)
        event.synchronize()
        return now_ms() - float(self._last.elapsed_time(event))

    def _mark(self, *, blocking: bool = False) -> Any:
        if not self._on_gpu:
            return now_ms()
        event = torch.cuda.Event(enable_timing=True, blocking=blocking)
        event.record(torch.cuda.current_stream(self._device))
        return event
