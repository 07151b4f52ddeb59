"""GPU timing by events. torch and CuPy both use the default stream here."""

import functools
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import cupy
import torch

from freeride.tasks import kernels

_HEAD_START_CYCLES = 100_000_000


def _event() -> Any:
    event = cupy.cuda.Event()
    event.record()
    return event


def elapsed_ms(work: Callable[[], object]) -> float:
    start = _event()
    work()
    end = _event()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end)


def median_ms(work: Callable[[], object], in_a_row: int = 10) -> float:
    """The host's launch time counts wherever it holds the GPU up."""
    work()
    return statistics.median(elapsed_ms(lambda: [work() for _ in range(in_a_row)]) for _ in range(5)) / in_a_row


@functools.cache
def _copy_bytes_per_ms() -> float:
    source, target = torch.rand(2**28, device="cuda"), torch.empty(2**28, device="cuda")
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source))


def floor_ms(bytes_moved: int) -> float:
    return bytes_moved / _copy_bytes_per_ms()


def longest_launch_us(build: Callable[[], Callable[[], object]]) -> float:
    """`build` compiles its kernels afresh, and returns the work to time."""
    spans = []
    compile_module = kernels.compile_module

    class Timed:
        def __init__(self, inner: Any) -> None:
            vars(self)["inner"] = inner

        def __setattr__(self, name: str, value: object) -> None:
            setattr(self.inner, name, value)

        def get_function(self, name: str) -> "Timed":
            return Timed(self.inner.get_function(name))

        def __call__(self, *arguments: Any, **options: Any) -> None:
            start = _event()
            self.inner(*arguments, **options)
            spans.append((start, _event()))

    with mock.patch.object(
        kernels, "compile_module", lambda *given, **defines: Timed(compile_module(*given, **defines))
    ):
        work = build()
        work()
    spans.clear()
    torch.cuda._sleep(_HEAD_START_CYCLES)  # with the launches queued behind this, events see no host time
    work()
    torch.cuda.synchronize()
    return 1000 * max(cupy.cuda.get_elapsed_time(*span) for span in spans)
