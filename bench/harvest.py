"""Slowdown and harvest beside a real DeepSpeed pipeline, with the baselines. docs/benchmarks.md has the method.

Example: python bench/harvest.py --tasks pagerank --controls freeride --stages 1
"""

import argparse
import contextlib
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import common
import mps
import workloads

from freeride.agents.device import OWNER
from freeride.bus import devices
from freeride.bus.page import Bubble, Drain, Page
from freeride.bus.paths import Paths
from freeride.demo.comparison import Comparison
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.processes import private_directory, running_agent
from freeride.demo.side_work import WARM_STEPS, SideWork, Submitted, Uncontrolled
from freeride.hooks.lender import Lender

MANAGED_CONTROLS = ("freeride", "whole-steps", "sigstop")
CONTROLS = (*MANAGED_CONTROLS, "none", "mps")
LEARNING_ITERATIONS = 12
BASELINE_ITERATIONS = 3
FREE_TIMING_S = 2.0
NVML_WINDOW_S = 1.2

Managed = dict[tuple[str, str], tuple[Path, Submitted]]


class Drains:
    """Collects from the page when each lease closed, when the GPU fell idle, and when the trainer came back."""

    def __init__(self, device: str) -> None:
        self._page = Page(Paths.from_environment().page(device))
        self._first_count = self._page.fields.bubble_count
        self._first_leases = self._page.slot(OWNER).leases
        self._bubbles: dict[int, Bubble] = {}
        self._drains: dict[int, Drain] = {}

    def collect(self) -> None:
        self._bubbles |= {bubble.epoch: bubble for bubble in self._page.bubbles_since(self._first_count)}
        for drain in self._page.last_drains(OWNER):
            if drain.epoch in self._bubbles:
                self._drains[drain.epoch] = drain

    def result(self) -> dict[str, Any]:
        pairs = [(self._bubbles[epoch], drain) for epoch, drain in self._drains.items()]
        leads_ns = [bubble.open_ns + bubble.forecast_ns - drain.lease_end_ns for bubble, drain in pairs]
        return {
            "overrun": common.percentiles_us([max(0, drain.idle_ns - bubble.close_ns) for bubble, drain in pairs]),
            "close_to_idle": common.percentiles_us([drain.idle_ns - drain.closed_ns for _, drain in pairs]),
            "lead_us": round(statistics.median(leads_ns) / 1000),
            "leases": self._page.slot(OWNER).leases - self._first_leases,
        }


class Bench:
    def __init__(self, options: argparse.Namespace, device: str, plans: dict[int, Plan], directory: Path) -> None:
        self._options = options
        self._device = device
        self._on_gpu = devices.core_of(device) is None
        self._plans = plans
        self._directory = directory
        self._workloads: dict[str, workloads.Workload] = {}
        self.trainers: dict[int, dict[str, float]] = {}
        self.free: dict[str, dict[str, float | None]] = {}
        self.rows: list[dict[str, Any]] = []

    def run(self) -> None:
        """Everything starts at once, which saves minutes, and is then held while the others are measured."""
        controls = self._options.controls
        with contextlib.ExitStack() as stack:
            pipelines = self._start_pipelines(stack, {})
            for name in self._options.tasks:
                self._workloads[name] = workloads.prepare(name, self._directory, on_gpu=self._on_gpu)
            programs = self._start_uncontrolled(stack, {})
            managed = self._start_managed(stack)
            _warm_up(self._device, programs, managed, pipelines)
            for stage, pipeline in pipelines.items():
                self.trainers[stage] = {f"{name}_ms": s * 1000 for name, s in pipeline.time_parts(10).items()}
                common.say(f"stage {stage} alone: {self.trainers[stage]}")
            for name, program in programs.items():
                self._time_on_free_device(name, program)
            for (name, control), (directory, task) in managed.items():
                os.environ["FREERIDE_DIR"] = str(directory)
                self._measure(pipelines, name, control, task)
                task.close()
            for name, program in programs.items() if "none" in controls else ():
                self._measure(pipelines, name, "none", program)
        if "mps" in controls:
            self._measure_under_mps()

    def _start_pipelines(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> dict[int, Pipeline]:
        return {stage: stack.enter_context(Pipeline(plan, environment)) for stage, plan in self._plans.items()}

    def _start_uncontrolled(self, stack: contextlib.ExitStack, environment: dict[str, str]) -> dict[str, Uncontrolled]:
        return {
            name: stack.enter_context(workload.start_uncontrolled(self._device, **environment))
            for name, workload in self._workloads.items()
        }

    def _start_managed(self, stack: contextlib.ExitStack) -> Managed:
        """Each task has an agent of its own, so the trainer lends to one at a time."""
        managed = {}
        for control in (control for control in MANAGED_CONTROLS if control in self._options.controls):
            for name, workload in self._workloads.items():
                if control == "whole-steps" and workload.is_script:
                    continue  # a script has no steps that FreeRide could see
                directory = stack.enter_context(private_directory())
                stack.enter_context(running_agent([self._device]))
                task = workload.submit(self._device, imperative=control == "sigstop", gate=control == "freeride")
                managed[name, control] = directory, task
        return managed

    def _time_on_free_device(self, name: str, program: Uncontrolled) -> None:
        program.resume()
        time.sleep(NVML_WINDOW_S)
        busy_share = devices.gpu_busy_share(self._device) if self._on_gpu else None
        program.time_steps(FREE_TIMING_S)
        self.free[name] = {"step_ms": program.step_s * 1000, "gpu_busy_share": busy_share}
        common.say(f"{name} on the free device: {self.free[name]}")

    def _measure_under_mps(self) -> None:
        with mps.daemon(self._device) as variables, contextlib.ExitStack() as stack:
            pipelines = self._start_pipelines(stack, variables)
            programs = self._start_uncontrolled(stack, variables | {"CUDA_MPS_CLIENT_PRIORITY": "1"})
            _warm_up(self._device, programs, {}, pipelines)
            trainers = [pipeline.ranks[stage] for stage, pipeline in pipelines.items()]
            mps.require_clients(variables, [child.process.pid for child in (*trainers, *programs.values())])
            for name, program in programs.items():
                self._measure(pipelines, name, "mps", program)

    def _measure(self, pipelines: dict[int, Pipeline], name: str, control: str, work: SideWork) -> None:
        options, is_ours = self._options, control == "freeride"
        for stage, pipeline in pipelines.items():
            if isinstance(work, Submitted):
                pipeline.train(LEARNING_ITERATIONS if is_ours else BASELINE_ITERATIONS, hooked=True)
            drains = Drains(self._device) if is_ours and self._on_gpu else None
            comparison = Comparison(pipeline, [work], options.iterations if is_ours else BASELINE_ITERATIONS)
            for _ in range(options.pairs if is_ours else options.baseline_pairs):
                comparison.run_pair()
                if drains:
                    drains.collect()
            result = comparison.result(self.trainers[stage]["idle_ms"] / 1000, (self.free[name]["step_ms"] or 0) / 1000)
            self.rows.append({"task": name, "stage": stage, "control": control, **result})
            self.rows[-1] |= drains.result() if drains else {}
            common.say(json.dumps(self.rows[-1]))


def _warm_up(device: str, programs: dict[str, Uncontrolled], managed: Managed, pipelines: dict[int, Pipeline]) -> None:
    """This process plays a trainer in one long wait, until each task has got through its start-up."""
    lenders = {
        task: Lender(Paths.from_environment({"FREERIDE_DIR": str(path)}), device) for path, task in managed.values()
    }
    for lender in lenders.values():
        lender.acquire()
        lender.begin("start-up")
    cold: list[Uncontrolled | Submitted] = [*programs.values(), *lenders]
    while cold:
        time.sleep(0.1)
        for work in [work for work in cold if work.steps() >= WARM_STEPS]:
            cold.remove(work)
            if isinstance(work, Submitted):
                lenders[work].end()
                lenders[work].release()
            else:
                work.hold()
    for task in lenders:
        task.hold()
    for pipeline in pipelines.values():
        pipeline.warm_up()
    common.say("everything has started")


def _table_row(row: dict[str, Any]) -> list[str]:
    slowdown = f"{row['slowdown']:.2%} ({row['slowdown_low']:.2%} to {row['slowdown_high']:.2%})"
    cells = [
        row["task"],
        str(row["stage"]),
        row["control"],
        slowdown,
        f"{row['harvest']:.1%}",
        f"{row['net_gain']:.1%}",
    ]
    if "overrun" not in row:
        return [*cells, "", "", ""]
    drain = f"{row['close_to_idle']['p50_us']:.0f} / {row['close_to_idle']['p99_us']:.0f}"
    return [*cells, f"{row['overrun']['p99_us']:.0f}", str(row["lead_us"]), drain]


def _parse_options(has_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks, controls = (workloads.NAMES, CONTROLS) if has_gpu else (["pagerank"], ["freeride", "sigstop", "none"])
    parser.add_argument("--tasks", nargs="+", choices=workloads.NAMES, default=tasks)
    parser.add_argument("--controls", nargs="+", choices=CONTROLS if has_gpu else controls, default=controls)
    parser.add_argument(
        "--stages", nargs="+", type=int, choices=range(4 if has_gpu else 2), default=[1, 3][: 1 + has_gpu]
    )
    parser.add_argument("--pairs", type=int, choices=range(2, 1000), metavar="N", default=10, help="pairs of blocks")
    parser.add_argument("--iterations", type=int, choices=range(1, 21), metavar="N", default=6, help="timed in a block")
    parser.add_argument("--baseline-pairs", type=int, choices=range(2, 1000), metavar="N", default=3)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    return parser.parse_args()


def main() -> None:
    gpus = devices.visible_gpus()
    options = _parse_options(bool(gpus))
    if gpus:
        device, plans = gpus[0], {stage: Plan.one_gpu_rig(gpus[0], stage) for stage in options.stages}
    else:
        cores = [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))]
        device, plans = cores[-1], {stage: Plan.on_cores(cores[-2:][:: 1 if stage else -1]) for stage in options.stages}
    with private_directory() as directory:
        bench = Bench(options, device, plans, directory)
        bench.run()
    rows = sorted(bench.rows, key=lambda row: (row["task"], row["stage"], CONTROLS.index(row["control"])))
    if options.json:
        trainers = [{"stage": stage, **figures} for stage, figures in bench.trainers.items()]
        common.print_json({"trainers": trainers, "free_device": bench.free, "rows": rows})
        return
    header = ["Task", "Stage", "Control", "Slowdown (95%)", "Harvest", "Net gain"]
    common.print_markdown(
        [*header, "Overrun p99, µs", "Lead, µs", "Close to idle p50 / p99, µs"], [_table_row(row) for row in rows]
    )
    print(f"\n{common.hardware()}\nTrainer alone, by stage: {bench.trainers}\nOn the free device: {bench.free}")
    print("Losses identical in every row:", all(row["losses_identical"] for row in rows))


if __name__ == "__main__":
    common.run(main)
