"""A stand-in replays its rank's script. It sleeps for each computation, and follows the other ranks on the board.

On the GPU it makes only the calls that the real stage takes part in, each once that need not spin, and it waits for
none of them. So the real stage meets real NCCL, and a side task that holds the GPU delays no stand-in's progress.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from freeride.hooks.peers.notifications import Peers
from pipeline_cases import script
from pipeline_cases.board import FINISHED, POSTED, Board
from pipeline_cases.script import Operation, Post, Step, Wait

SPIN_S = 0.001


class StandIn:
    def __init__(self, steps: list[Step], board: Board, real_rank: int, post_counts: list[int]) -> None:
        self._steps = steps
        self._board = board
        self._rank, self._real_rank = torch.distributed.get_rank(), real_rank
        self._post_counts = post_counts
        self._works: list[Any] = []
        self._makes_calls = True
        self._iteration = 0
        self._inputs: dict[int, list[torch.Tensor]] = {}

    def prepare(self, iterations: int, *, makes_calls: bool) -> None:
        """A collective overwrites its input, and copying that later would be GPU work."""
        self._makes_calls = makes_calls
        if not makes_calls:
            return
        for step in self._steps:
            if isinstance(step, Post) and step.operations[0].is_collective:
                self._inputs[step.number] = [step.operations[0].tensor.clone() for _ in range(iterations)]

    def finish(self) -> None:
        while self._works:
            if work := self._works.pop(0):
                work.wait()

    def replay(self, draw_s: Callable[[str], float], peers: Peers | None, batch: int) -> None:
        """With `peers`, it sends the notifications that a hooked rank does."""
        free_at_s, has_looked = time.perf_counter(), False
        for position, step in enumerate(self._steps):
            if isinstance(step, str):
                free_at_s += draw_s(step)
                if peers and not has_looked:  # by now the real stage has begun its batch
                    self._sleep_until(free_at_s - 2 * SPIN_S)
                    has_looked = peers.transport.refresh(listen=False)
                self._sleep_until(free_at_s)
            elif isinstance(step, Post):
                self._post(step, peers, batch)
            else:
                free_at_s = max(free_at_s, self._wait(step))
                if peers:
                    peers.promise(batch, position)
        self._iteration += 1

    def _sleep_until(self, end_s: float) -> None:
        time.sleep(max(0.0, end_s - SPIN_S - time.perf_counter()))
        while time.perf_counter() < end_s:
            self._board.pause()

    def _count(self, rank: int, number: int) -> int:
        return self._iteration * self._post_counts[rank] + number

    def _make(self, operations: list[Operation], post: Post) -> None:
        operations = [each for each in operations if self._real_rank in each.peers]
        if operations and self._makes_calls:
            self._works.append(script.make(operations, post.is_fused))

    def _post(self, post: Post, peers: Peers | None, batch: int) -> None:
        self._board.counters[POSTED, self._rank] = self._count(self._rank, post.number)
        self._make([each for each in post.operations if each.name == "send"], post)
        if peers and (addresses := [each for each in post.tells if peers.transport.reaches(each.rank)]):
            peers.tell(batch, addresses)

    def _wait(self, wait: Wait) -> float:
        """Returns when it ended, or 0 if the peers were there. The host's own time lies under the next computation."""
        post, board = wait.post, self._board
        needs = [(rank, self._count(rank, number)) for each in post.needs for rank, number in each.items()]
        has_waited = any(board.counters[POSTED, rank] < count for rank, count in needs)
        for rank, count in needs:
            board.wait_for(POSTED, rank, count)
        first, ended_s = post.operations[0], time.perf_counter()
        if not first.is_collective:
            self._make([each for each in post.operations if each.name == "recv"], post)
            return ended_s if has_waited else 0.0
        if self._makes_calls:
            self._make([dataclasses.replace(first, tensor=self._inputs[post.number].pop())], post)
        board.wait_for(FINISHED, self._real_rank, self._count(self._real_rank, post.needs[0][self._real_rank]))
        return time.perf_counter()
