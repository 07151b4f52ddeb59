"""Counters in shared memory, by which the rig's ranks see how far the others have come."""

import ctypes
import mmap
import os
import time

import numpy as np
import torch

from freeride.system import cuda

POSTED, FINISHED, STARTED = range(3)
PATIENCE_S = 30
_PORTABLE_AND_MAPPED = 3


class Board:
    def __init__(self, path: str, ranks: int) -> None:
        with open(path, "a+b") as file:
            file.truncate(mmap.PAGESIZE)
            self.counters = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint32)[: 3 * ranks].reshape(3, ranks)
        self.on_gpu = 0  # the counters' address there
        self._has_cores_to_spin = len(os.sched_getaffinity(0)) > 2 * ranks

    def show_to_the_gpu(self) -> None:
        address, on_gpu = ctypes.c_void_p(self.counters.ctypes.data), ctypes.c_uint64()
        cuda.call("cuMemHostRegister_v2", address, ctypes.c_size_t(mmap.PAGESIZE), _PORTABLE_AND_MAPPED)
        cuda.call("cuMemHostGetDevicePointer_v2", ctypes.byref(on_gpu), address, 0)
        self.on_gpu = on_gpu.value

    def write_in_stream_order(self, row: int, rank: int, count: int) -> None:
        if not self.on_gpu:
            self.counters[row, rank] = count
            return
        address = ctypes.c_uint64(self.on_gpu + 4 * (row * self.counters.shape[1] + rank))
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0))
        cuda.call("cuStreamWriteValue32_v2", stream, address, ctypes.c_uint32(count), 0)

    def wait_for(self, row: int, rank: int, count: int) -> None:
        deadline_s, counters = time.monotonic() + PATIENCE_S, self.counters[row]
        while counters[rank] < count:
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"rank {rank} is at {counters[rank]} of row {row}, and never came to {count}")
            self.pause()

    def pause(self) -> None:
        if not self._has_cores_to_spin:
            time.sleep(0.0002)

    def start_together(self, rank: int) -> None:
        self.counters[STARTED, rank] += 1
        for other in range(self.counters.shape[1]):
            self.wait_for(STARTED, other, int(self.counters[STARTED, rank]))
