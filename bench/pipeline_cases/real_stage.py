"""The real stage's calls while the stand-ins replay. Its stream writes on the board as it comes to each.

A call then goes to NCCL, or to the spinning transport, which waits as NCCL does with no other rank on the GPU: a kernel
spins until the peers come, on a second stream unless the call is a blocking collective, and once for a fused batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.distributed_c10d import Work

from pipeline_cases import script
from pipeline_cases.board import FINISHED, POSTED, Board
from pipeline_cases.script import Operation, Post

SOURCE = r"""
extern "C" __global__ void await_counts(const volatile unsigned* posted,
                                        unsigned a, unsigned b, unsigned c, unsigned d) {
    const long long most_cycles = 60000000000ll;  // a rank that has died must not hold the GPU for ever
    const long long start = clock64();
    while ((posted[0] < a || posted[1] < b || posted[2] < c || posted[3] < d) && clock64() - start < most_cycles) {}
}"""


class _SpinningWork(Work):
    done: torch.cuda.Event


class RealStage:
    def __init__(self, posts: list[Post], board: Board, post_counts: list[int], *, on_gpu: bool) -> None:
        self.spins = False
        self._posts = posts
        self._board = board
        self._post_counts = post_counts
        self._rank = torch.distributed.get_rank()
        self._count = 0
        if on_gpu:
            import cupy

            board.show_to_the_gpu()
            self._kernel = cupy.RawKernel(SOURCE, "await_counts")
            self._kernel.compile()
            self._second_stream = torch.cuda.Stream()
            streams = torch.cuda.current_stream(), self._second_stream
            self._for_cupy = {stream: cupy.cuda.ExternalStream(stream.cuda_stream) for stream in streams}

    def post(self, operations: list[Operation], is_fused: bool) -> Any:
        iteration, index = divmod(self._count, len(self._posts))
        post = self._posts[index]
        if [each.name for each in operations] != [each.name for each in post.operations]:
            raise RuntimeError(f"call {post.number} is not the one that was recorded")
        self._count += 1
        self._board.write_in_stream_order(POSTED, self._rank, self._count)
        work = self._spin(operations, post, iteration) if self.spins else script.make(operations, is_fused)
        if operations[0].is_collective:
            self._board.write_in_stream_order(FINISHED, self._rank, self._count)
        return work

    def wait(self, work: Any, wait_for_it: Callable[[], Any]) -> Any:
        if isinstance(work, _SpinningWork):
            work.done.wait()
            return True
        return wait_for_it()

    def _spin(self, operations: list[Operation], post: Post, iteration: int) -> Any:
        counts = np.zeros(len(self._post_counts), np.uint32)
        for needs in post.needs:
            for rank, number in needs.items():
                counts[rank] = iteration * self._post_counts[rank] + number
        own_stream = torch.cuda.current_stream()
        stream = own_stream if operations[0].is_collective else self._second_stream
        if stream is not own_stream:
            stream.wait_stream(own_stream)
        self._kernel((1,), (1,), (np.uint64(self._board.on_gpu), *counts), stream=self._for_cupy[stream])
        with torch.cuda.stream(stream):
            for made, recorded in zip(operations, post.operations, strict=True):
                if made.name != "send":
                    made.tensor.data.copy_(recorded.result)
        if stream is own_stream:
            return None
        work = _SpinningWork()
        work.done = stream.record_event()
        return work
