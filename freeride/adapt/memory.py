"""How many micro-batches a stage has the memory to hold."""

import ctypes
import os
import resource
from typing import Protocol

import psutil
import torch

from freeride.system import host_memory

HEADROOM_SHARE = 0.1
MEASURE_MARGIN = 1.25
# Until its W, a micro-batch also keeps the gradients that W starts from.
SPLIT_FACTOR = 2


class Gauge(Protocol):
    def allocated_bytes(self) -> int: ...

    def peak_bytes(self) -> int: ...

    def limit_bytes(self) -> int:
        """The most that this process can come to hold, less the headroom."""


class GpuGauge:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _read(self, amount: str, moment: str) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)[amount]["all"][moment])

    def allocated_bytes(self) -> int:
        return self._read("allocated_bytes", "current")

    def peak_bytes(self) -> int:
        return self._read("reserved_bytes", "peak")

    def limit_bytes(self) -> int:
        held_bytes = self._read("reserved_bytes", "current")  # first, so that growth meanwhile is not counted twice
        # Under the guard this counts side tasks' memory as free, and an allocation that needs it waits for them to go.
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        allowed_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(self._device)
        return int(min(allowed_bytes, held_bytes + free_bytes) - HEADROOM_SHARE * allowed_bytes)


class _MallocCounts(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


class HostGauge:
    def __init__(self) -> None:
        self._machine = host_memory.Gauge()
        self._process = psutil.Process()
        self._sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size())
        self._mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)
        if self._mallinfo:
            self._mallinfo.restype = _MallocCounts

    def allocated_bytes(self) -> int:
        counts = self._mallinfo() if self._mallinfo else _MallocCounts()
        return int(counts.uordblks + counts.hblkhd)

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def limit_bytes(self) -> int:
        total_bytes, available_bytes = self._machine.read()
        return int(self._process.memory_info().rss + (available_bytes - HEADROOM_SHARE * total_bytes) / self._sharers)


class MemoryBudget:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._before_forward_bytes = gauge.allocated_bytes()  # a gauge that cannot be read fails here, not in an op
        self._micro_batch_bytes = 0
        self._peak_bytes = 0
        self._fixed_bytes = 0  # all but the micro-batches in flight
        self._stock_in_flight = 1

    def forward_begins(self) -> None:
        self._before_forward_bytes = self._gauge.allocated_bytes()

    def forward_ends(self) -> None:
        kept_bytes = self._gauge.allocated_bytes() - self._before_forward_bytes
        self._micro_batch_bytes = max(self._micro_batch_bytes, kept_bytes)

    def forget_shape(self) -> None:
        self._micro_batch_bytes = 0

    def note_iteration(self, stock_in_flight: int | None) -> None:
        """A peak that an adapted iteration set (None) says nothing of what the trainer needs by itself."""
        peak_bytes = self._gauge.peak_bytes()
        if stock_in_flight is not None:
            self._stock_in_flight = stock_in_flight
            if peak_bytes > self._peak_bytes:
                self._fixed_bytes = peak_bytes - stock_in_flight * self._micro_batch_bytes
        self._peak_bytes = max(self._peak_bytes, peak_bytes)

    def caps(self, *, stock_splits: bool) -> tuple[int, int]:
        """With a whole backward, and with a split one; 0 where the stock schedule's own number would not fit."""
        stock, extra = self._stock_in_flight, 0
        if self._micro_batch_bytes:  # or the allocator does not say, and nothing more is risked
            spare_bytes = self._gauge.limit_bytes() - self._fixed_bytes - stock * self._micro_batch_bytes
            extra = max(0, int(spare_bytes / (MEASURE_MARGIN * self._micro_batch_bytes)))
        if stock_splits:
            return 0, stock + extra // SPLIT_FACTOR
        split = (stock + extra) // SPLIT_FACTOR
        return stock + extra, split if split >= stock else 0
