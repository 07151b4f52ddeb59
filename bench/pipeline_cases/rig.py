"""Starts every pipeline and program that the cases need. Each is then idle while the others are measured."""

import contextlib
import time
from collections.abc import Callable, Iterator

from harness import common, mps
from harness.lending import long_wait

from freeride.agents.temporary import private_directory
from freeride.errors import FreeRideError
from pipeline_cases.cases import Case
from pipeline_cases.pipeline import ReplayingPipeline
from pipeline_cases.results import Results
from pipeline_cases.tasks import FreeFigures, FreeRun, ProgramFailed, Task

START_TIMEOUT_S = 240
PROGRESS_EVERY_S = 15
SETTLING_S = 1.5


class Rig(contextlib.ExitStack):
    def __init__(self, cases: list[Case], programs: list[str], device: str, results: Results) -> None:
        super().__init__()
        self._cases = cases
        self._programs = programs
        self._device = device
        self._results = results
        self._mps_variables: dict[str, str] = {}
        self._pipelines: dict[tuple[str, bool], ReplayingPipeline] = {}  # by framework, and whether under MPS
        self._tasks: dict[str, Task] = {}  # by program
        self._tasks_under_mps: dict[str, Task] = {}
        self.free: dict[str, FreeFigures] = {}

    def pipeline_of(self, case: Case) -> ReplayingPipeline | None:
        """None if it has failed."""
        return self._pipelines.get((case.framework, case.ranks_use_mps))

    def programs_of(self, case: Case) -> list[str]:
        wanted = self._programs if case.has_every_program else self._programs[:1]
        return [name for name in wanted if not self.has_failed(name)]

    def task_of(self, case: Case, program: str) -> Task:
        return self._tasks_under_mps[program] if case.task_uses_mps else self._tasks[program]

    def has_failed(self, program: str) -> bool:
        return program in self._results.failures

    @contextlib.contextmanager
    def dropping_the_pipeline_if_it_fails(self, pipeline: ReplayingPipeline, what: str) -> Iterator[None]:
        try:
            yield
        except FreeRideError as error:
            self._results.add_failure(what, error)
            self._pipelines = {key: each for key, each in self._pipelines.items() if each is not pipeline}
            for rank in pipeline.ranks:
                common.say(rank.output()[-1500:])
            pipeline.close()

    @contextlib.contextmanager
    def dropping_the_program_if_it_fails(self, name: str, running: FreeRun | Task) -> Iterator[None]:
        try:
            yield
        except ProgramFailed as error:
            self._results.add_failure(name, error)
            running.close()

    def start(self) -> None:
        """Everything starts at once, which saves minutes."""
        self.enter_context(private_directory())
        if any(case.ranks_use_mps for case in self._cases):
            self._mps_variables = self.enter_context(mps.daemon(self._device))
        for case in self._cases:
            if self.pipeline_of(case) is None:
                variables = self._mps_variables if case.ranks_use_mps else {}
                pipeline = self.enter_context(ReplayingPipeline(case.framework, self._device, variables))
                self._pipelines[case.framework, case.ranks_use_mps] = pipeline
        self._time_on_the_free_device()
        for pipeline in list(self._pipelines.values()):
            with self.dropping_the_pipeline_if_it_fails(pipeline, pipeline.name):
                pipeline.record()
        self._start_tasks()
        common.say("everything has started")

    def _time_on_the_free_device(self) -> None:
        names = dict.fromkeys(name for case in self._cases for name in self.programs_of(case))
        runs = {name: self.enter_context(FreeRun(name, self._device)) for name in names}
        self._wait_until_warm(runs, lambda name: runs[name].stop_if_warm())
        common.say("the programs are warm")
        for pipeline in list(self._pipelines.values()):
            with self.dropping_the_pipeline_if_it_fails(pipeline, pipeline.name):
                pipeline.wait_until_started()
        for name, run in runs.items():
            if self.has_failed(name):
                continue
            with self.dropping_the_program_if_it_fails(name, run):
                free = run.time_and_end()
                self.free[name] = free
                common.say(f"{name} on the free device: {free.step_s * 1000:.1f} ms, busy {free.gpu_busy_share}")

    def _start_tasks(self) -> None:
        for case in self._cases:
            if self.pipeline_of(case) is None:
                continue
            tasks = self._tasks_under_mps if case.task_uses_mps else self._tasks
            variables = self._mps_variables if case.task_uses_mps else {}
            for name in self.programs_of(case):
                if name not in tasks:
                    tasks[name] = Task(self, name, self._device, variables)
        self._warm_up_in_long_waits()
        self._wait_until_warm(self._tasks_under_mps, self._lend_under_mps)
        for name, task in (*self._tasks.items(), *self._tasks_under_mps.items()):
            if self.has_failed(name):
                continue
            with long_wait(self._device, task.paths):  # the gate timed its launches among all the others' start-ups
                time.sleep(SETTLING_S)
            with self.dropping_the_program_if_it_fails(name, task):
                task.hold()

    def _warm_up_in_long_waits(self) -> None:
        with contextlib.ExitStack() as stack:
            waits = {name: stack.enter_context(contextlib.ExitStack()) for name in self._tasks}
            for name, task in self._tasks.items():
                waits[name].enter_context(long_wait(self._device, task.paths))

            def end_its_wait_if_warm(name: str) -> bool:
                is_warm = self._tasks[name].is_warm()
                if is_warm:
                    waits[name].close()
                return is_warm

            self._wait_until_warm(self._tasks, end_its_wait_if_warm)

    def _lend_under_mps(self, name: str) -> bool:
        """A task joins MPS only beside a trainer that is a client. Says whether it is warm."""
        task, pipeline = self._tasks_under_mps[name], self._pipelines["torch", True]
        pipeline.order("lend_to", directory=task.directory)
        pipeline.order("idle", seconds=1)
        return task.is_warm()

    def _wait_until_warm(self, running: dict[str, FreeRun] | dict[str, Task], is_warm: Callable[[str], bool]) -> None:
        """A program that ends, or takes too long, is dropped."""
        cold = list(running)
        start_s = said_s = time.monotonic()
        while cold:
            time.sleep(0.05)
            for name in list(cold):
                with self.dropping_the_program_if_it_fails(name, running[name]):
                    if is_warm(name):
                        cold.remove(name)
                    elif time.monotonic() > start_s + START_TIMEOUT_S:
                        raise ProgramFailed(f"it was not warm in {START_TIMEOUT_S} s ({running[name].progress()})")
            cold = [name for name in cold if not self.has_failed(name)]
            if cold and time.monotonic() > said_s + PROGRESS_EVERY_S:
                said_s = time.monotonic()
                common.say("not warm yet: " + "; ".join(f"{name} ({running[name].progress()})" for name in cold))
