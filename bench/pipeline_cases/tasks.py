"""The side programs of pipelines.py: each is timed on the free device, and then runs as a task of its own agent."""

import contextlib
import math
import os
import re
import signal
import sys
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import psutil
from harness import common
from harness.workloads import SubmittedCommand

from freeride.agents.temporary import running_agent
from freeride.bus import switch
from freeride.bus.page import Page
from freeride.client import Client
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.paths import Paths
from freeride.system.processes import Child
from pipeline_cases import side_programs

WARM_STEPS = 12
FREE_TIMING_S = 1.5
STEP_TIMEOUT_S = 30


class ProgramFailed(FreeRideError):
    """The pipeline is unharmed, so the other programs can still be measured."""


class FreeFigures(NamedTuple):
    step_s: float
    gpu_busy_share: float | None
    results: dict[str, str]  # by step


def results_in(output: str) -> dict[str, str]:
    return dict(re.findall(r"^step (\S+) (\S+)\n", output, re.MULTILINE))


def _is_warm(name: str, output: str) -> bool:
    workers = side_programs.WORKERS.get(name)
    prefixes = [f"{number}." for number in range(workers)] if workers else [""]
    return all(f"step {prefix}{WARM_STEPS} " in output for prefix in prefixes)


class FreeRun(Child):
    """With no agent and no gate. It is stopped as soon as it is warm, until it is timed."""

    def __init__(self, name: str, device: str) -> None:
        self._name = name
        self._device = device
        core = devices.core_of(device)
        variables = {
            "CUDA_VISIBLE_DEVICES": device if core is None else "",
            "OMP_NUM_THREADS": "4" if core is None else "1",
        }
        super().__init__([side_programs.__file__, name], variables)
        if core is not None:
            os.sched_setaffinity(self.process.pid, {core})

    def stop_if_warm(self) -> bool:
        self._steps()
        is_warm = _is_warm(self._name, self.output())
        if is_warm:
            os.killpg(self.process.pid, signal.SIGSTOP)
        return is_warm

    def progress(self) -> str:
        return f"{len(results_in(self.output()))} steps"

    def _steps(self) -> int:
        try:
            self.require_alive("the program")
        except FreeRideError as error:
            raise ProgramFailed(str(error)) from error
        return len(results_in(self.output()))

    def _time_of_step(self, number: int) -> float:
        deadline_s = time.monotonic() + STEP_TIMEOUT_S
        while self._steps() < number:
            if time.monotonic() > deadline_s:
                raise ProgramFailed(f"on the free device, it did not come to step {number} in {STEP_TIMEOUT_S} s")
            time.sleep(0.0003)
        return time.perf_counter()

    def time_and_end(self) -> FreeFigures:
        os.killpg(self.process.pid, signal.SIGCONT)
        time.sleep(0.2)
        first = self._steps() + 1
        start_s = self._time_of_step(first)
        time.sleep(FREE_TIMING_S)
        busy_share = devices.gpu_busy_share(self._device) if devices.core_of(self._device) is None else None
        # Workers' steps may end in bursts, so a whole number of bursts is timed.
        workers = side_programs.WORKERS.get(self._name, 1)
        steps = math.ceil((self._steps() + 1 - first) / workers) * workers
        end_s = self._time_of_step(first + steps)
        figures = FreeFigures((end_s - start_s) / steps, busy_share, results_in(self.output()))
        self.close()
        return figures

    def close(self) -> None:
        if self.process.poll() is None:
            workers = psutil.Process(self.process.pid).children(recursive=True)
            os.killpg(self.process.pid, signal.SIGKILL)
            super().close()
            psutil.wait_procs(workers, timeout=1)


class Task:
    """Each has an agent of its own, so that the trainer lends to one at a time."""

    def __init__(self, stack: contextlib.ExitStack, name: str, device: str, mps_variables: dict[str, str]) -> None:
        self._name = name
        self.directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="freeride-"))
        self.paths = Paths.from_environment({"FREERIDE_DIR": self.directory})
        options = ["--max-slowdown=off"]  # one control iteration would move a row this short by many points
        if mps_variables:
            options.append("--sharing=mps")
        with mock.patch.dict(os.environ, mps_variables, FREERIDE_DIR=self.directory):
            stack.enter_context(running_agent([device], *options))
            self.client = Client()
            command = [sys.executable, side_programs.__file__, name]
            self._work = SubmittedCommand(command, count=lambda output: len(results_in(output())))
        self.page = Page(self.paths.page(device))

    def steps(self) -> int:
        try:
            return self._work.steps()
        except FreeRideError as error:
            common.say(self.output()[-2000:])
            raise ProgramFailed(str(error)) from error

    def hold(self) -> float:
        """Lets its queue run empty, and returns the seconds of work that this took."""
        try:
            return self._work.hold()
        except FreeRideError as error:
            raise ProgramFailed(str(error)) from error

    def output(self) -> str:
        return self.client.logs(self._work.id)

    def is_warm(self) -> bool:
        self.steps()  # raises if it has ended
        return _is_warm(self._name, self.output())

    def progress(self) -> str:
        status = self._work.status()
        parts = [f"{len(results_in(self.output()))} steps", status["state"], status["reason"]]
        return ", ".join(part for part in parts if part)

    def turn(self, position: switch.Switch) -> None:
        """As `freeride pause` and `freeride resume` do."""
        switch.turn(self.paths, position)
        self.client.status()

    def close(self) -> None:
        self._work.close()
