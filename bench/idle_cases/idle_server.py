"""What an idle server of higher priority leaves to a batch task, and how soon it answers.

One trainer and one batch task go through the same waits before the server comes, beside it, and after it has left.
"""

import contextlib
import math
import random
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from harness import common

from freeride.client import Client
from freeride.errors import FreeRideError
from idle_cases import rollouts, side_task, waits
from idle_cases.rollouts import Cycle, Rollouts

PROGRAM = str(Path(__file__).with_name("server.py"))
# With a budget, one control iteration would take a whole wait from one of the blocks.
AGENT_OPTIONS = ("--lend-silent=200ms", "--max-slowdown=off")


class Measurement:
    def __init__(self, gpu: str, waits_s: tuple[float, float], train_s: float, cycles: int) -> None:
        chance = random.Random(0)
        self._gpu = gpu
        self._waits_s = [chance.uniform(*waits_s) for _ in range(cycles)]
        self._train_s = train_s
        self._steps = 0
        self._losses: list[list[str]] = []
        self._answers: list[bytes] = []

    def run(self) -> dict[str, Any]:
        with (
            side_task.queued(self._gpu, 0, *AGENT_OPTIONS) as task,
            rollouts.started(self._gpu, "torch", 0, 0, launched=True) as trainer,
        ):
            self._steps = waits.warm_up(trainer, self._train_s)
            waits.start_the_task(trainer, task, max(self._waits_s), self._steps)
            before = self._task_steps(trainer, task)
            with self._server(trainer) as port:
                beside = self._task_steps(trainer, task)
                answers = self._time_answers(trainer, port)
            after = self._task_steps(trainer, task)
            attempts = task.status()["attempts"]
        if not all(before + after):
            raise FreeRideError("the batch task finished no step in some waits: give longer --waits")
        shares = [steps / ((first + last) / 2) for first, steps, last in zip(before, beside, after, strict=True)]
        row = side_task.with_interval("harvest_kept", shares) | answers
        return row | {
            "task_steps": {"before": before, "beside": beside, "after": after},
            "attempts": attempts,
            "losses_identical": self._losses == self._losses_alone(),
            "answers_identical": len(set(self._answers)) == 1,
        }

    def _cycle(self, trainer: Rollouts, wait_s: float) -> Cycle:
        cycle = trainer.cycle(wait_s, self._steps, waits.RATE)
        self._losses.append(cycle.losses)
        return cycle

    def _losses_alone(self) -> list[list[str]]:
        common.say("training alone")
        with rollouts.started(self._gpu, "torch", 0, 0, launched=False) as trainer:
            return [trainer.cycle(0, self._steps, waits.RATE).losses for _ in self._losses]

    def _task_steps(self, trainer: Rollouts, task: side_task.Queued) -> list[int]:
        trainer.cycle(0, self._steps)  # so that the first wait begins now
        cycles = [self._cycle(trainer, wait_s) for wait_s in self._waits_s]
        steps = task.steps()
        counts = [len(waits.step_ends_ns(cycle, steps)) for cycle in cycles]
        common.say(f"the batch task's steps in each wait: {counts}")
        return counts

    @contextlib.contextmanager
    def _server(self, trainer: Rollouts) -> Iterator[int]:
        client, wait_s = Client(), max(self._waits_s)
        task_id = client.submit([sys.executable, "-P", PROGRAM], device=self._gpu, priority=1, retries=0)
        for _ in range(math.ceil(common.PATIENCE_S / wait_s)):
            trainer.cycle(wait_s, self._steps)
            if found := re.search(r"^port (\d+)\n", client.logs(task_id), re.MULTILINE):
                break
        else:
            raise FreeRideError(f"the server did not start: {client.logs(task_id)[-2000:]}")
        yield int(found[1])
        client.cancel(task_id)
        client.wait(task_id, timeout=common.PATIENCE_S)

    def _ask(self, port: int, delay_s: float = 0) -> tuple[int, int]:
        """Returns when the request was sent, and when it was answered."""
        time.sleep(delay_s)
        sent_ns = time.monotonic_ns()
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=common.PATIENCE_S)) as connection:
            try:
                connection.request("GET", "/")
                self._answers.append(connection.getresponse().read())
            except OSError as error:
                raise FreeRideError(f"the server does not answer: {error}") from None
        return sent_ns, time.monotonic_ns()

    def _time_answers(self, trainer: Rollouts, port: int) -> dict[str, Any]:
        """One request comes in the middle of each training, and one while the batch task uses the wait after it."""
        after_the_training_s, in_a_wait_s = [], []
        with ThreadPoolExecutor(1) as pool:
            for wait_s in self._waits_s:
                asked = pool.submit(self._ask, port, self._train_s / 2)
                cycle = self._cycle(trainer, 0)
                after_the_training_s.append((asked.result()[1] - cycle.sent_ns) / 1e9 - cycle.work_s)
                sent_ns, answered_ns = self._ask(port, wait_s / 2)
                in_a_wait_s.append((answered_ns - sent_ns) / 1e9)
        return {"answered_after_the_training_s": after_the_training_s, "answered_in_a_wait_s": in_a_wait_s}
