"""This process plays a trainer with cold caches, and times its hooks and the hops to other processes."""

import contextlib
import ctypes
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import monotonic_ns

import numpy as np
import psutil

import freeride
from freeride.agents.temporary import private_directory, running_agent
from freeride.bus import events, messages, native
from freeride.demo.side_work import Submitted
from freeride.hooks.lender import Ticket, lender_for
from freeride.system.processes import Child
from latency_cases import peers

COMPUTE_S = 0.010
BUBBLE_S = 0.020
WARM_UP_BUBBLES = 15

_MEMORY = np.ones(2**19)


def compute() -> None:
    end_s = time.perf_counter() + COMPUTE_S
    while time.perf_counter() < end_s:
        np.multiply(_MEMORY, 1.0, out=_MEMORY)


class Rig(contextlib.ExitStack):
    """This process is the trainer, on the core that it lends. Each method takes one sample of one or more figures."""

    def __init__(self, core: int, other_devices: Sequence[str] = ()) -> None:
        super().__init__()
        self.samples_ns: dict[str, list[int]] = defaultdict(list)
        self._core = f"cpu:{core}"
        self._directory = self.enter_context(private_directory())
        self.agent = self.enter_context(running_agent([self._core, *other_devices]))
        self.board_path = self._directory / "board"
        self.board_path.write_bytes(bytes(ctypes.sizeof(peers.Board)))
        self._board = peers.open_board(self.board_path)
        endpoint = f"ipc://{self._directory}/raw"
        self.enter_context(Child([peers.__file__, "subscriber", self.board_path, endpoint]))
        sleeper = self.enter_context(Child([peers.__file__, "sleeper", self.board_path]))
        os.sched_setaffinity(sleeper.process.pid, {core})  # where a task would be
        os.sched_setaffinity(0, {core})
        self._socket = self.enter_context(events.connect_publisher(endpoint))
        self._payload = messages.encode(messages.BubbleOpened(self._core, 1, monotonic_ns(), 20_000_000))
        while not (self._board.received_ns and self._board.woken_ns):
            self.raw_hops()

    def raw_publish(self) -> None:
        compute()
        start_ns = monotonic_ns()
        self._socket.send(self._payload)
        first_ns = monotonic_ns() - start_ns
        time.sleep(BUBBLE_S)
        self.samples_ns["raw_zmq"].append(self._board.received_ns - start_ns)
        start_ns = monotonic_ns()
        self._socket.send(self._payload)
        self.samples_ns["raw_publish"].append(first_ns + monotonic_ns() - start_ns)

    def raw_futex(self) -> None:
        ring, doorbell = native.library().fr_doorbell_ring, ctypes.addressof(self._board)
        compute()
        start_ns = monotonic_ns()
        ring(doorbell)
        time.sleep(BUBBLE_S)
        self.samples_ns["raw_futex"].append(self._board.woken_ns - start_ns)

    def raw_hops(self) -> None:
        self.raw_publish()
        self.raw_futex()

    def _bubble(self) -> tuple[int, int]:
        """When the hook was entered, and the time spent in it."""
        compute()
        start_ns = monotonic_ns()
        with freeride.bubble(self._core):
            opened_ns = monotonic_ns()
            time.sleep(BUBBLE_S)
            closing_ns = monotonic_ns()
        return start_ns, opened_ns - start_ns + monotonic_ns() - closing_ns

    def iterative(self) -> None:
        start_ns, hook_ns = self._bubble()
        self.samples_ns["hook"].append(hook_ns)
        if self._board.resumed_ns > start_ns:
            self.samples_ns["resume_iterative"].append(self._board.resumed_ns - start_ns)

    def imperative(self, process: psutil.Process) -> None:
        start_ns, _ = self._bubble()
        if self._board.resumed_ns > start_ns:
            self.samples_ns["resume_imperative"].append(self._board.resumed_ns - start_ns)
        # Normally the lease has ended by itself. This wait, new to the forecasts, ends long before it should.
        compute()
        lender, ticket = lender_for(self._core), Ticket()
        lender.begin(ticket, object(), int(10 * BUBBLE_S * 1e9))
        time.sleep(BUBBLE_S)
        closing_ns = monotonic_ns()
        lender.end(ticket)
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(1e-5)
        self.samples_ns["pause_imperative"].append(monotonic_ns() - closing_ns)

    def start_task(self, *, imperative: bool) -> Submitted:
        if imperative:
            command = [sys.executable, peers.__file__, "spinner", self.board_path]
            task = Submitted(command, device=self._core, priority=1)
        else:
            task = Submitted(f"{peers.__file__}:stepper", self.board_path, device=self._core, priority=1)
        self._board.resumed_ns = 0
        while not self._board.resumed_ns:
            self._bubble()
            task.steps()  # raises if it has failed
        return task

    def repeat(self, count: int, *takers: Callable[[], None]) -> None:
        """Adds `count` samples from each taker, in turn, after some that are thrown away."""
        kept = {name: len(samples) for name, samples in self.samples_ns.items()}
        self._take(WARM_UP_BUBBLES, takers)
        for name, samples in self.samples_ns.items():
            del samples[kept.get(name, 0) :]
        self._take(count, takers)

    def _take(self, count: int, takers: Sequence[Callable[[], None]]) -> None:
        for _ in range(count):
            for take in takers:
                take()
