"""The side programs of pipelines.py: each is timed on the free device, and then runs as a task of its own agent."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil
from harness import common

from freeride.agents.temporary import running_agent
from freeride.bus import switch
from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.side_work import Submitted
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.paths import Paths
from freeride.system.processes import Child
from pipeline_cases import side_programs

WARM_STEPS = 12
FREE_TIMING_S = 1.5
START_TIMEOUT_S = 240


def results_in(output: str) -> dict[str, str]:
    return dict(re.findall(r"^step (\S+) (\S+)\n", output, re.MULTILINE))


def is_warm(name: str, output: str) -> bool:
    workers = side_programs.WORKERS.get(name)
    prefixes = [f"{number}." for number in range(workers)] if workers else [""]
    return all(f"step {prefix}{WARM_STEPS} " in output for prefix in prefixes)


def until_each(names: list[str], is_ready: Callable[[str], bool], failures: dict[str, str]) -> None:
    """A program that fails, or takes too long, is named in `failures`."""
    waiting, deadline_s = list(names), time.monotonic() + START_TIMEOUT_S
    while waiting:
        time.sleep(0.05)
        for name in list(waiting):
            try:
                if time.monotonic() > deadline_s:
                    raise FreeRideError(f"it was not warm in {START_TIMEOUT_S} s")
                if is_ready(name):
                    waiting.remove(name)
            except FreeRideError as error:
                common.say(f"{name} failed: {error}")
                failures[name] = str(error)
                waiting.remove(name)


class FreeRun(Child):
    """With no agent and no gate. It is stopped as soon as it is warm, until it is timed."""

    def __init__(self, name: str, device: str) -> None:
        self._name = name
        self._device, core = device, devices.core_of(device)
        variables = {
            "CUDA_VISIBLE_DEVICES": device if core is None else "",
            "OMP_NUM_THREADS": "4" if core is None else "1",
        }
        super().__init__([side_programs.__file__, name], variables)
        if core is not None:
            os.sched_setaffinity(self.process.pid, {core})

    def stop_if_warm(self) -> bool:
        self.require_alive("the program")
        if has_warmed := is_warm(self._name, self.output()):
            os.killpg(self.process.pid, signal.SIGSTOP)
        return has_warmed

    def _next_step(self) -> tuple[int, float]:
        count = self.output().count("\n")
        while self.output().count("\n") == count:
            self.require_alive("the program")
            time.sleep(0.0003)
        return len(results_in(self.output())), time.perf_counter()

    def time_and_end(self) -> dict[str, Any]:
        os.killpg(self.process.pid, signal.SIGCONT)
        time.sleep(0.2)
        first, start_s = self._next_step()
        time.sleep(FREE_TIMING_S)
        busy_share = devices.gpu_busy_share(self._device) if devices.core_of(self._device) is None else None
        last, end_s = self._next_step()
        while (last - first) % side_programs.WORKERS.get(self._name, 1):  # workers' steps may end in bursts
            last, end_s = self._next_step()
        found = {
            "step_s": (end_s - start_s) / (last - first),
            "gpu_busy_share": busy_share,
            "results": results_in(self.output()),
        }
        self.close()
        return found

    def close(self) -> None:
        if self.process.poll() is None:
            workers = psutil.Process(self.process.pid).children(recursive=True)
            os.killpg(self.process.pid, signal.SIGKILL)
            super().close()
            psutil.wait_procs(workers, timeout=1)


class Task:
    """Each has an agent of its own, so that the trainer lends to one at a time."""

    def __init__(self, stack: contextlib.ExitStack, name: str, device: str, mps_variables: dict[str, str]) -> None:
        self.directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="freeride-"))
        self.paths = Paths.from_environment({"FREERIDE_DIR": self.directory})
        with mock.patch.dict(os.environ, mps_variables, FREERIDE_DIR=self.directory):
            # One of the budget's control iterations would move a row this short by many points.
            stack.enter_context(running_agent([device], "--max-slowdown=off", *["--sharing=mps"] * bool(mps_variables)))
            self.client = Client()
            self.work = Submitted(
                [sys.executable, side_programs.__file__, name], count=lambda log: len(results_in(log()))
            )
        self.page = Page(self.paths.page(device))

    def output(self) -> str:
        try:
            self.work.steps()
        except FreeRideError:
            common.say(self.client.logs(self.work.id)[-2000:])
            raise
        return self.client.logs(self.work.id)

    def turn(self, position: switch.Switch) -> None:
        """As `freeride pause` and `freeride resume` do."""
        switch.turn(self.paths, position)
        self.client.status()
