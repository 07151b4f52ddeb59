"""A transport that waits as NCCL does: on the GPU a call returns at once, and a kernel spins until the others come.

Data and flags lie in shared memory, where ranks on a CPU poll them. With real NCCL on one GPU, the other ranks'
kernels would take time slices too.
"""

import itertools
import mmap
import os
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed

SLOT_BYTES = 2**19
SOURCE = r"""
extern "C" __global__ void await_count(const volatile long long* flag, long long count) {
    const long long most_cycles = 60000000000ll;  // a rank that has died must not hold the GPU for ever
    for (long long start = clock64(); *flag < count && clock64() - start < most_cycles;) {}
}
extern "C" __global__ void set_count(volatile long long* flag, long long count) {
    __threadfence_system();
    *flag = count;
}"""
WRITTEN, READ = 0, 1


class _Transport:
    """Each pair of ranks has a slot of one message in each direction."""

    def __init__(self, path: str, on_gpu: bool) -> None:
        self._rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._others = [rank for rank in range(ranks) if rank != self._rank]
        slots_bytes = ranks * ranks * SLOT_BYTES
        with open(path, "a+b") as file:
            file.truncate(slots_bytes + mmap.PAGESIZE)
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        torch.distributed.barrier()
        if self._rank == 0:
            os.unlink(path)
        self._slots = memory[:slots_bytes].view(ranks, ranks, SLOT_BYTES)
        self._flags = memory[slots_bytes:].numpy().view(np.int64)[: ranks * ranks * 16].reshape(ranks, ranks, 2, 8)
        self._counts: dict[tuple[int, int], Any] = defaultdict(lambda: itertools.count(1))
        self._kernels = None
        if on_gpu:
            import cupy

            cupy.cuda.runtime.hostRegister(memory.data_ptr(), len(memory), 0)
            self._kernels = {name: cupy.RawKernel(SOURCE, name) for name in ("await_count", "set_count")}
            for kernel in self._kernels.values():
                kernel.compile()

    def _do(self, name: str, flag: np.ndarray, count: int) -> None:
        if self._kernels:
            self._kernels[name]((1,), (1,), (np.uint64(flag.ctypes.data), np.int64(count)))
        elif name == "set_count":
            flag[0] = count
        else:
            while flag[0] < count:
                os.sched_yield()

    def _move(self, tensor: torch.Tensor, source: int, target: int) -> None:
        count, flags = next(self._counts[source, target]), self._flags[source, target]
        slot = self._slots[source, target, : tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        if source == self._rank:
            self._do("await_count", flags[READ], count - 1)
            slot.copy_(tensor.detach(), non_blocking=True)
            self._do("set_count", flags[WRITTEN], count)
        else:
            self._do("await_count", flags[WRITTEN], count)
            tensor.data.copy_(slot, non_blocking=True)
            self._do("set_count", flags[READ], count)

    def send(self, tensor: torch.Tensor, dst: int, **_: object) -> None:
        self._move(tensor, self._rank, dst)

    def recv(self, tensor: torch.Tensor, src: int, **_: object) -> None:
        self._move(tensor, src, self._rank)

    def broadcast(self, tensor: torch.Tensor, src: int, group: Any = None, **_: object) -> None:
        if torch.distributed.get_world_size(group) > 1:
            for target in self._others if src == self._rank else [self._rank]:
                self._move(tensor, src, target)

    def all_reduce(
        self, tensor: torch.Tensor, op: Any = torch.distributed.ReduceOp.SUM, group: Any = None, **_: object
    ) -> None:
        if torch.distributed.get_world_size(group) == 1:
            return
        if op != torch.distributed.ReduceOp.SUM:
            raise ValueError(f"the rig's trainer only sums, and this transport was asked for {op}")
        parts = tensor.detach().expand(len(self._others) + 1, *tensor.shape).clone()
        for other in self._others:
            self.send(tensor, other)
        for other in self._others:
            self.recv(parts[other], other)
        tensor.data.copy_(parts.sum(0))


def install(on_gpu: bool) -> None:
    transport = _Transport(f"/dev/shm/freeride-{os.environ['MASTER_PORT']}-{os.getppid()}", on_gpu)
    for name in ("send", "recv", "all_reduce", "broadcast"):
        setattr(torch.distributed, name, getattr(transport, name))
    if on_gpu:
        torch.distributed.get_backend = lambda group=None: "nccl"
