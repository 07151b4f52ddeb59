"""Measures side work beside real DeepSpeed pipelines, under FreeRide and under the baselines."""

import contextlib
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freeride.agents.temporary import private_directory, running_agent
from freeride.bus.page import Bubble, Page, Preemption
from freeride.demo.plan import Plan
from freeride.demo.side_work import OWNER, WARM_STEPS, SideWork, Submitted, Uncontrolled
from freeride.errors import FreeRideError
from freeride.hooks.waits import WORTH_LENDING_NS
from freeride.system import devices
from freeride.system.paths import Paths
from harness import common, mps, workloads
from harness.comparison import Comparison
from harness.lending import long_wait
from harness.pipeline import TimedPipeline

MANAGED_CONTROLS = ("freeride", "whole-steps", "sigstop")
CONTROLS = (*MANAGED_CONTROLS, "none", "mps")
LEARNING_ITERATIONS = 12
BASELINE_ITERATIONS = 3
COMPUTE_ITERATIONS = 3
FREE_TIMING_S = 2.0
NVML_WINDOW_S = 1.2

Managed = dict[tuple[str, str], tuple[Path, Submitted]]  # by task and control: its agent's folder, and the task
Row = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    plans: dict[str, Plan]  # by a label of the rig
    rigs_of_task: dict[str, list[str]]
    pairs: int
    iterations: int
    controls: tuple[str, ...] = ("freeride",)
    baseline_pairs: int = 3
    steps_differ: bool = False  # a task's very steps are then timed on the free device, so it gets one row only


class Preemptions:
    """Collects from the page when each lease closed, when the GPU fell idle, and when the trainer came back."""

    def __init__(self, device: str) -> None:
        self._page = Page(Paths.from_environment().page(device))
        self._first_count = self._page.fields.bubble_count
        self._first_granted_ns = self._page.slot(OWNER).granted_ns
        self._first_leases = self._page.slot(OWNER).leases
        self._bubbles: dict[int, Bubble] = {}  # by epoch
        self._preemptions: dict[int, Preemption] = {}

    def collect(self) -> None:
        self._bubbles |= {bubble.epoch: bubble for bubble in self._page.bubbles_since(self._first_count)}
        for preemption in self._page.last_preemptions(OWNER):
            if preemption.epoch in self._bubbles:
                self._preemptions[preemption.epoch] = preemption

    def shares(self, idle_s: float) -> dict[str, float]:
        """Where harvest is lost: the idle time that lay in waits worth lending, and the part that was leased."""
        lengths_ns = [bubble.close_ns - bubble.open_ns for bubble in self._bubbles.values()]
        offered_ns = sum(length_ns for length_ns in lengths_ns if length_ns >= WORTH_LENDING_NS)
        granted_ns = self._page.slot(OWNER).granted_ns - self._first_granted_ns
        return {"offered_share": offered_ns / 1e9 / idle_s, "granted_share": granted_ns / 1e9 / idle_s}

    def result(self) -> dict[str, Any]:
        pairs = [(self._bubbles[epoch], preemption) for epoch, preemption in self._preemptions.items()]
        if not pairs:
            return {}  # the host never got a wait queued behind running work, so no preemption was marked
        margins_ns = [bubble.open_ns + bubble.forecast_ns - preemption.lease_end_ns for bubble, preemption in pairs]
        overruns_ns = [max(0, preemption.idle_ns - bubble.close_ns) for bubble, preemption in pairs]
        latencies_ns = [preemption.idle_ns - preemption.closed_ns for _, preemption in pairs]
        return {
            "overrun": common.percentiles_us(overruns_ns),
            "close_to_idle": common.percentiles_us(latencies_ns),  # the preemption latency
            "lead_us": round(statistics.median(margins_ns) / 1000),  # the safety margin
            "leases": self._page.slot(OWNER).leases - self._first_leases,
        }


class Bench:
    def __init__(self, options: Experiment, device: str, directory: Path) -> None:
        self._options = options
        self._device = device
        self._on_gpu = devices.core_of(device) is None
        self._directory = directory
        self._workloads: dict[str, workloads.Workload] = {}
        self._programs: dict[str, Uncontrolled] = {}
        self.trainers: dict[str, dict[str, float]] = {}
        self.free: dict[str, dict[str, Any]] = {}
        self.rows: list[dict[str, Any]] = []

    def run(self) -> None:
        """Everything starts at once, which saves minutes, and is then held while the others are measured."""
        controls = self._options.controls
        with contextlib.ExitStack() as stack:
            pipelines = self._start_pipelines(stack, {})
            names = self._options.rigs_of_task
            with ThreadPoolExecutor() as pool:
                prepared = pool.map(lambda name: workloads.prepare(name, self._directory, on_gpu=self._on_gpu), names)
                self._workloads = dict(zip(names, prepared, strict=True))
            programs = self._programs = self._start_uncontrolled(stack, {})
            managed = self._start_managed(stack)
            _warm_up(self._device, programs, managed, pipelines)
            for rig, pipeline in pipelines.items():
                self.trainers[rig] = {f"{name}_ms": s * 1000 for name, s in pipeline.time_parts(10).items()}
                common.say(f"{rig} alone: {self.trainers[rig]}")
            if not self._options.steps_differ:
                self.free = {name: time_on_free_device(self._device, name, each) for name, each in programs.items()}
            for (name, control), (directory, task) in managed.items():
                os.environ["FREERIDE_DIR"] = str(directory)
                self._measure(pipelines, name, control, task)
                task.close()
            if "none" in controls:
                for name, program in programs.items():
                    self._measure(pipelines, name, "none", program)
        if "mps" in controls:
            self._measure_under_mps()

    def _start_pipelines(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> dict[str, TimedPipeline]:
        return {rig: stack.enter_context(TimedPipeline(plan, environment)) for rig, plan in self._options.plans.items()}

    def _start_uncontrolled(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> dict[str, Uncontrolled]:
        return {
            name: stack.enter_context(workload.start_uncontrolled(self._device, **environment))
            for name, workload in self._workloads.items()
        }

    def _start_managed(self, stack: contextlib.ExitStack) -> Managed:
        """Each task has an agent of its own, so the trainer lends to one at a time."""
        managed = {}
        controls = [control for control in MANAGED_CONTROLS if control in self._options.controls]
        for control in controls:
            agent_options = [] if control == "freeride" else ["--max-slowdown=off"]
            for name, workload in self._workloads.items():
                if control == "whole-steps" and workload.is_script:
                    continue  # a script has no steps that FreeRide could see
                directory = stack.enter_context(private_directory())
                stack.enter_context(running_agent([self._device], *agent_options))
                task = workload.submit(self._device, imperative=control == "sigstop", gate=control == "freeride")
                managed[name, control] = directory, task
        return managed

    def _measure_under_mps(self) -> None:
        with mps.daemon(self._device) as variables, contextlib.ExitStack() as stack:
            pipelines = self._start_pipelines(stack, variables)
            programs = self._start_uncontrolled(stack, variables | {"CUDA_MPS_CLIENT_PRIORITY": "1"})
            _warm_up(self._device, programs, {}, pipelines)
            trainers = [pipeline.ranks[stage] for pipeline in pipelines.values() for stage in pipeline.plan.real_stages]
            mps.require_clients(variables, [child.process.pid for child in (*trainers, *programs.values())])
            for name, program in programs.items():
                self._measure(pipelines, name, "mps", program)

    def _measure(self, pipelines: dict[str, TimedPipeline], name: str, control: str, work: SideWork) -> None:
        for rig in self._options.rigs_of_task[name]:
            idle_s = self.trainers[rig]["idle_ms"] / 1000
            measure = self._under_freeride if control == "freeride" else self._under_a_baseline
            row = {"task": name, "rig": rig, "control": control, **measure(pipelines[rig], name, work, idle_s)}
            self.rows.append(row)
            common.say(json.dumps(row))

    def _free_step_s(self, name: str, steps: range) -> float:
        if self._options.steps_differ:
            self.free[name] = _time_these_steps(self._device, self._programs[name], steps)
        return self.free[name]["step_ms"] / 1000

    def _under_a_baseline(self, pipeline: TimedPipeline, name: str, work: SideWork, idle_s: float) -> Row:
        if work.needs_hooks:
            pipeline.train(BASELINE_ITERATIONS, hooked=True)
        comparison = Comparison(pipeline, [work], BASELINE_ITERATIONS)
        for _ in range(self._options.baseline_pairs):
            comparison.run_pair()
        return comparison.result(idle_s, self._free_step_s(name, comparison.steps))

    def _under_freeride(self, pipeline: TimedPipeline, name: str, work: SideWork, idle_s: float) -> Row:
        pipeline.train(LEARNING_ITERATIONS, hooked=True)
        preemptions = Preemptions(self._device) if self._on_gpu else None
        comparison = Comparison(pipeline, [work], self._options.iterations)
        for _ in range(self._options.pairs):
            comparison.run_pair()
            if preemptions:
                preemptions.collect()
        row: Row = comparison.result(idle_s, self._free_step_s(name, comparison.steps))
        row["steps_by_pair"] = comparison.steps_by_pair
        row["control_iterations"] = comparison.control_iterations
        if preemptions:
            row |= preemptions.result()
            row |= preemptions.shares(idle_s * comparison.shared_iterations)
            row["compute_slowdown"] = comparison.compute_slowdown(COMPUTE_ITERATIONS)
        return row


def time_on_free_device(device: str, name: str, program: Uncontrolled) -> dict[str, Any]:
    program.resume()
    time.sleep(NVML_WINDOW_S)
    busy_share = devices.gpu_busy_share(device) if devices.core_of(device) is None else None
    program.time_steps(FREE_TIMING_S)
    found = {"step_ms": program.step_s * 1000, "gpu_busy_share": busy_share}
    common.say(f"{name} on the free device: {found}")
    return found


def _time_these_steps(device: str, program: Uncontrolled, steps: range) -> dict[str, Any]:
    if program.steps() > steps.start or not steps:
        raise FreeRideError(f"steps {steps.start} to {steps.stop} cannot be timed from step {program.steps()} on")
    program.resume()
    (first, start_s), (last, end_s) = program.reach(steps.start), program.reach(steps.stop)
    busy_share = devices.gpu_busy_share(device) if devices.core_of(device) is None else None
    program.hold()
    return {"step_ms": (end_s - start_s) / (last - first) * 1000, "gpu_busy_share": busy_share}


def _warm_up(
    device: str, programs: dict[str, Uncontrolled], managed: Managed, pipelines: dict[str, TimedPipeline]
) -> None:
    """This process plays a trainer in one long wait, until each task has got through its start-up."""
    waits: dict[Submitted, contextlib.ExitStack] = {}
    for path, task in managed.values():
        waits[task] = contextlib.ExitStack()
        waits[task].enter_context(long_wait(device, Paths.from_environment({"FREERIDE_DIR": str(path)})))
    cold: list[Uncontrolled | Submitted] = [*programs.values(), *waits]
    while cold:
        time.sleep(0.1)
        for work in [work for work in cold if work.steps() >= WARM_STEPS]:
            cold.remove(work)
            if isinstance(work, Submitted):
                waits[work].close()
            else:
                work.hold()
    for task in waits:
        task.hold()
    for pipeline in pipelines.values():
        pipeline.warm_up()
    common.say("everything has started")


def result_cells(row: dict[str, Any]) -> list[str]:
    return [common.slowdown_cell(row), f"{row['harvest']:.1%}", f"{row['net_gain']:.1%}"]
