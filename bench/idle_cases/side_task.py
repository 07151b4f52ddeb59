"""Runs fine_tuning.py, on the free GPU or as a task, and reads its steps."""

import abc
import contextlib
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness import common
from harness.common import wait_until

from freeride.agents.temporary import private_directory, running_agent
from freeride.client import Client
from freeride.client.connection import TaskStatus
from freeride.demo.comparison import mean_and_margin
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.paths import Paths
from freeride.system.processes import Child

PROGRAM = str(Path(__file__).with_name("fine_tuning.py"))
G = 2**30
WARM_STEPS = 10
T = TypeVar("T")


class Step(NamedTuple):
    end_ns: int
    loss: str
    weights: str  # a checksum, or empty


class Run(abc.ABC):
    @abc.abstractmethod
    def output(self) -> str:
        """Raises FreeRideError if the program has ended."""

    def describe(self) -> str:
        return f"{len(self.steps())} steps"

    def steps(self) -> dict[int, Step]:
        """By number, so that work which a restart repeats counts once."""
        lines = re.findall(r"^step (\d+) (\d+) (\S+) ?(\S*)\n", self.output(), re.MULTILINE)
        return {int(number): Step(int(end_ns), loss, weights) for number, end_ns, loss, weights in lines}

    def wait_for_step(self, number: int) -> None:
        while (done := len(self.steps())) < number:
            wait_until(lambda: len(self.steps()) > done, lambda: f"the task's step {number} ({self.describe()})")

    def time_steps(self, seconds: float, at_least_to_step: int = 0) -> float:
        """The mean length of a step, once it is warm."""
        self.wait_for_step(WARM_STEPS)
        first = len(self.steps())
        time.sleep(seconds)
        self.wait_for_step(max(first + 1, at_least_to_step))
        steps = self.steps()
        return (steps[len(steps)].end_ns - steps[first].end_ns) / (len(steps) - first) / 1e9


class Free(Run):
    def __init__(self, child: Child) -> None:
        self.pid = child.process.pid
        self._child = child

    def output(self) -> str:
        self._child.require_alive("the task, on the free GPU,")
        return self._child.output()


class Queued(Run):
    def __init__(self, gpu: str, size_bytes: int) -> None:
        self._client = Client()
        cap_bytes = size_bytes + 2 * G if size_bytes else None  # with room for its context
        self._id = self._client.submit(command(size_bytes), device=gpu, gpu_memory=cap_bytes)

    def status(self) -> TaskStatus:
        return self._client.status(self._id)["tasks"][0]

    def describe(self) -> str:
        status = self.status()
        return ", ".join(filter(None, [super().describe(), status["state"], status["reason"]]))

    def output(self) -> str:
        status, output = self.status(), self._client.logs(self._id)
        if status["state"] in ("done", "failed", "cancelled"):
            common.say(output[-2000:])
            raise FreeRideError(f"the task ended early: {status['state']}, {status['reason']}")
        return output


def command(size_bytes: int) -> list[str]:
    return [sys.executable, "-P", PROGRAM, str(size_bytes)]


@contextlib.contextmanager
def leaving_it_empty(gpu: str) -> Iterator[None]:
    """The driver frees a process's memory a little after its end, and the next block may need all of it."""
    free_bytes = devices.gpu_memory(gpu).free_bytes
    yield
    wait_until(lambda: devices.gpu_memory(gpu).free_bytes > free_bytes - G // 4, lambda: "the GPU's memory to be freed")


@contextlib.contextmanager
def own_directory() -> Iterator[Paths]:
    with private_directory():
        paths = Paths.from_environment()
        try:
            yield paths
        finally:
            shutil.rmtree(paths.live, ignore_errors=True)


@contextlib.contextmanager
def free(gpu: str, size_bytes: int) -> Iterator[Free]:
    with leaving_it_empty(gpu), Child([PROGRAM, size_bytes], {"CUDA_VISIBLE_DEVICES": gpu}) as child:
        yield Free(child)


@contextlib.contextmanager
def queued(gpu: str, size_bytes: int, *agent_options: str) -> Iterator[Queued]:
    """With an agent of its own, which ends the task when it leaves."""
    with leaving_it_empty(gpu), own_directory(), running_agent([gpu], *agent_options) as agent:
        try:
            yield Queued(gpu, size_bytes)
        except FreeRideError:
            common.say(f"the agent's log ends:\n{agent.output()[-3000:]}")
            raise


def in_turns(rounds: int, first: Callable[[int], T], second: Callable[[int], T]) -> tuple[list[T], list[T]]:
    """Each is given the round's number. The order alternates, so that drift cancels."""
    firsts, seconds = [], []
    for number in range(rounds):
        turns = [(first, firsts), (second, seconds)]
        for measure, found in reversed(turns) if number % 2 else turns:
            found.append(measure(number))
    return firsts, seconds


def with_interval(name: str, samples: list[float]) -> dict[str, float]:
    mean, margin = mean_and_margin(samples)
    return {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}


def compare(runs: list[dict[int, Step]], alone: dict[int, Step]) -> dict[str, int | bool | None]:
    """As far as `alone` has come. The answer for the weights is None if no run came to a checksum."""
    pairs = [(step, alone[number]) for steps in runs for number, step in steps.items() if number in alone]
    same_weights = [step.weights == other.weights for step, other in pairs if step.weights]
    return {
        "task_steps_compared": len(pairs),
        "task_losses_identical": all(step.loss == other.loss for step, other in pairs),
        "task_weights_identical": all(same_weights) if same_weights else None,
    }
