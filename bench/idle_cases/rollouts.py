"""Plays the rollout workers that loop.py waits for, and so decides how long each wait lasts."""

import contextlib
import json
import select
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.common import PATIENCE_S, wait_until

from freeride.errors import FreeRideError
from freeride.system.processes import Child

PROGRAM = str(Path(__file__).with_name("loop.py"))


class Cycle(NamedTuple):
    """A wait and the training after it. Both times count from the sending of the order that ends the wait."""

    wait_s: float
    sent_ns: int
    first_kernel_ns: int
    work_s: float
    losses: list[str]

    @property
    def wait_start_ns(self) -> int:
        return self.sent_ns - int(self.wait_s * 1e9)


class Rollouts:
    def __init__(self, trainer: Child, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(PATIENCE_S)
        self._trainer = trainer
        self._connection = connection
        self._answers = connection.makefile()
        self._trained_ns = time.monotonic_ns()

    def cycle(self, wait_s: float, steps: int, rate: float = 0.0) -> Cycle:
        """The wait began when the last training ended, so what the caller does in between takes nothing from it."""
        order = json.dumps({"steps": steps, "rate": rate}).encode() + b"\n"
        time.sleep(max(0.0, wait_s - (time.monotonic_ns() - self._trained_ns) / 1e9))
        sent_ns, line = time.monotonic_ns(), ""
        with contextlib.suppress(OSError):
            self._connection.sendall(order)
            line = self._answers.readline()
        if not line:
            time.sleep(2)  # for its last words
            self._trainer.require_alive("the trainer")
            raise FreeRideError("the trainer does not answer")
        answer = json.loads(line)
        self._trained_ns = answer["trained_ns"]
        work_s = (self._trained_ns - sent_ns) / 1e9
        return Cycle(wait_s, sent_ns, answer["first_kernel_ns"] - sent_ns, work_s, answer["losses"])


@contextlib.contextmanager
def started(gpu: str, framework: str, peak_bytes: int, cached_bytes: int, *, launched: bool) -> Iterator[Rollouts]:
    launch = ["-m", "freeride", "launch", "--", sys.executable, "-P"] if launched else []
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = [PROGRAM, framework, server.getsockname()[1], peak_bytes, cached_bytes]
        with Child([*launch, *arguments], {"CUDA_VISIBLE_DEVICES": gpu}) as trainer:

            def is_calling() -> bool:
                trainer.require_alive("the trainer")
                return bool(select.select([server], [], [], 0)[0])

            wait_until(is_calling, lambda: "the trainer to start")
            with server.accept()[0] as connection:
                yield Rollouts(trainer, connection)
