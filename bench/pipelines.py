"""Slowdown and harvest under NCCL, three frameworks, and times that change. docs/frameworks.md has the method.

Example: python bench/pipelines.py --cases spinning random --tasks pagerank
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import mps
import rig
import workloads

from freeride.bus import devices
from freeride.bus.mps import PIPE_VARIABLE, Daemon
from freeride.demo.comparison import UNTIMED, Comparison
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.processes import private_directory, running_agent
from freeride.demo.side_work import WARM_STEPS, Submitted
from freeride.errors import FreeRideError

RANK = str(Path(__file__).resolve().parent / "trainers/rank.py")
STAGE = 1
UNDER_MPS = ("deepspeed", "torch", "megatron")
# For each case, what is measured. All but the first are baselines.
CONTROLS = dict.fromkeys(UNDER_MPS, ("freeride",)) | {
    "spinning": ("freeride", "no late posting"),
    "random": ("freeride", "fixed profile"),
    "random-spinning": ("freeride", "no notices"),
}
LEARNING_ITERATIONS = 12
END_PATIENCE_S = 10


def _plan(case: str, device: str) -> Plan:
    if devices.core_of(device) is not None:
        return dataclasses.replace(Plan.on_cores([None, device, None, None]), depth=2)
    plan = dataclasses.replace(Plan.one_gpu_rig(device, STAGE), stand_ins_use_gpu=case in UNDER_MPS)
    return dataclasses.replace(plan, depth=plan.depth // 2) if case.startswith("random") else plan


def _end_as_mps_clients(pipeline: Pipeline, daemon: Daemon) -> None:
    """Killing a client whose kernels still spin could hang the server."""
    for rank in pipeline.ranks:
        with contextlib.suppress(BrokenPipeError):
            rank.process.stdin.close()
    for rank in pipeline.ranks:
        try:
            rank.process.wait(END_PATIENCE_S)
        except subprocess.TimeoutExpired:
            if not daemon.end_client(rank.process.pid):
                rank.process.wait()


class Bench(contextlib.ExitStack):
    def __init__(self, options: argparse.Namespace, device: str) -> None:
        super().__init__()
        self._options, self._device = options, device
        self._on_gpu = devices.core_of(device) is None
        self._pipelines: dict[str, Pipeline] = {}
        self._tasks: dict[tuple[str, bool], tuple[Path, Submitted]] = {}  # by name, and whether under MPS
        self.free: dict[str, dict[str, Any]] = {}
        self.trainers: dict[str, dict[str, float]] = {}
        self.rows: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}

    def _uses_mps(self, case: str) -> bool:
        return self._on_gpu and case in UNDER_MPS

    def run(self) -> None:
        """Everything starts at once, which saves minutes, and is idle while the others are measured."""
        options = self._options
        directory = self.enter_context(private_directory())
        self._mps = self.enter_context(mps.daemon(self._device)) if any(map(self._uses_mps, options.cases)) else {}
        for case in options.cases:
            self._start_pipeline(case)
        with ThreadPoolExecutor() as pool:
            prepared = pool.map(lambda name: workloads.prepare(name, directory, on_gpu=self._on_gpu), options.tasks)
            loads = dict(zip(options.tasks, prepared, strict=True))
        programs = {name: self.enter_context(load.start_uncontrolled(self._device)) for name, load in loads.items()}
        for uses_mps in sorted(set(map(self._uses_mps, options.cases))):
            for name, load in loads.items():
                self._submit(name, load, uses_mps)
        for program in programs.values():
            program.warm_up()
        self._each_case(lambda case: self._pipelines[case].train(2, hooked=False))
        self._let_tasks_start()
        for name, program in programs.items():
            self.free[name] = rig.time_on_free_device(self._device, name, program)
        self._each_case(self._measure_case)

    def _each_case(self, action: Any) -> None:
        for case, pipeline in list(self._pipelines.items()):
            try:
                action(case)
            except FreeRideError as error:
                common.say(f"{case} failed: {error}")
                for rank in (rank for rank in pipeline.ranks if rank.process.poll()):
                    common.say(rank.output()[-1500:])
                self.failures[case] = str(error)
                del self._pipelines[case]
                pipeline.close()

    def _start_pipeline(self, case: str) -> None:
        environment = {"MASTER_PORT": case}  # only names the job: the ranks meet through a file
        if self._uses_mps(case):
            # Four ranks' kernels spin on this GPU, where a real job has one.
            environment |= self._mps | {"NCCL_MAX_NCHANNELS": "1"}
        pipeline = self.enter_context(Pipeline(_plan(case, self._device), environment, (RANK, case)))
        pipeline.order_timeout_s = 90
        if self._uses_mps(case):
            pipeline.callback(_end_as_mps_clients, pipeline, Daemon(self._mps[PIPE_VARIABLE]))
        self._pipelines[case] = pipeline

    def _submit(self, name: str, load: workloads.Workload, uses_mps: bool) -> None:
        """Each task has an agent of its own, so the trainer lends to one at a time."""
        directory = self.enter_context(private_directory())
        os.environ.update(self._mps if uses_mps else {})
        # One of the budget's control iterations would move a row this short by four points.
        self.enter_context(running_agent([self._device], "--max-slowdown=off", *["--sharing=mps"] * uses_mps))
        os.environ.pop(PIPE_VARIABLE, None)
        self._tasks[name, uses_mps] = directory, load.submit(self._device, imperative=False, gate=True)

    def _let_tasks_start(self) -> None:
        """A task joins MPS only if the trainer that it starts beside is a client."""
        hosts = {self._uses_mps(case): pipeline for case, pipeline in self._pipelines.items()}
        cold = {key: value for key, value in self._tasks.items() if key[1] in hosts}
        while cold:
            for (name, uses_mps), (directory, task) in list(cold.items()):
                os.environ["FREERIDE_DIR"] = str(directory)
                hosts[uses_mps].order("idle", seconds=1)
                if task.steps() >= WARM_STEPS:
                    del cold[name, uses_mps]
                    task.hold()
                    if uses_mps:
                        mps.require_clients(self._mps, [task.status()["pid"]])
        common.say("everything has started")

    def _measure_case(self, case: str) -> None:
        pipeline = self._pipelines[case]
        pipeline.order("freeze_heap")
        seconds = pipeline.time_parts(5)
        pipeline.order("stand_in", seconds=seconds)
        pipeline.order("pad", seconds=seconds)
        is_drawn = case.startswith("random")
        for scale in self._options.scales[: 1 if is_drawn else None]:
            pipeline.order("stretch", factor=scale * (2 if is_drawn else 1))  # there, the model's time is the least
            idle_s: dict[int, float] = {}
            for name in self._options.tasks:
                directory, task = self._tasks[name, self._uses_mps(case)]
                os.environ["FREERIDE_DIR"] = str(directory)
                has_baselines = (name, scale) == (self._options.tasks[0], self._options.scales[0])
                for control in CONTROLS[case] if has_baselines else ["freeride"]:
                    row = {"case": case, "scale": scale, "task": name, "control": control}
                    self.rows.append(row | self._measure(case, name, control, task, idle_s, scale))
                    common.say(json.dumps(self.rows[-1]))

    def _measure(
        self, case: str, name: str, control: str, task: Submitted, idle_s: dict[int, float], scale: int
    ) -> dict[str, Any]:
        pipeline, options = self._pipelines[case], self._options
        pairs = options.pairs if control == "freeride" else options.baseline_pairs
        pipeline.hooked_stages = [STAGE] if control in ("no notices", "fixed profile") else list(range(4))
        iterations = max(1, options.iterations // scale)
        if case.startswith("random"):
            pipeline.order("seed", seed=0)
        pipeline.order("forget")
        pipeline.order("handicap", kind=control)
        pipeline.train(LEARNING_ITERATIONS, hooked=True)
        drains = rig.Drains(self._device)
        comparison, pairs_with_notices = Comparison(pipeline, [task], iterations), 0
        for pair in range(pairs):
            if case.startswith("random"):
                pipeline.order("seed", seed=pair + 1)
            comparison.run_pair()
            drains.collect()
            pairs_with_notices += pipeline.order("listens")[STAGE]
        pipeline.order("handicap", kind=None)
        # Times that are drawn idle for as long as the same draws do alone.
        seeds = range(1, pairs + 1) if case.startswith("random") else [0]
        for seed in (seed for seed in seeds if seed not in idle_s):
            parts = pipeline.order("time_parts", iterations=UNTIMED + iterations, seed=seed)[STAGE]
            idle_s[seed] = parts["idle"]
            self.trainers.setdefault(
                f"{case}, scale {scale}", {f"{part}_ms": seconds * 1000 for part, seconds in parts.items()}
            )
        mean_idle_s = sum(idle_s[seed] for seed in seeds) / len(seeds)
        result = comparison.result(mean_idle_s, self.free[name]["step_ms"] / 1000)
        result |= drains.result() | drains.shares(mean_idle_s * comparison.shared_iterations)
        if control == "freeride":
            result["compute_slowdown"] = comparison.compute_slowdown(rig.COMPUTE_ITERATIONS)
        return result | {"pairs_with_notices": pairs_with_notices}


def main() -> None:
    gpus = devices.visible_gpus()
    cases = list(CONTROLS) if gpus else ["deepspeed", "torch", "random"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    tasks = ["resnet50-96"] if gpus else ["pagerank"]
    parser.add_argument("--tasks", nargs="+", choices=workloads.NAMES, default=tasks, help="baselines use the first")
    parser.add_argument("--scales", nargs="+", type=int, choices=range(1, 7), default=[1], help="of a stage's times")
    parser.add_argument("--pairs", type=int, choices=range(2, 1000), metavar="N", default=8, help="pairs of blocks")
    parser.add_argument("--baseline-pairs", type=int, choices=range(2, 1000), metavar="N", default=3)
    parser.add_argument(
        "--iterations", type=int, choices=range(1, 21), metavar="N", default=6, help="a block, at scale 1"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    with Bench(options, gpus[0] if gpus else f"cpu:{max(os.sched_getaffinity(0))}") as bench:
        bench.run()
    if options.json:
        common.print_json({name: getattr(bench, name) for name in ("trainers", "free", "rows", "failures")})
    else:
        header = ["Case", "Scale", "Task", "Control", "Slowdown (95%)", "Harvest", "Net gain", "Compute", "Same losses"]
        cells = (
            [
                *(str(row[key]) for key in ("case", "scale", "task", "control")),
                *rig.result_cells(row),
                f"{row['compute_slowdown']:+.1%}" if "compute_slowdown" in row else "",
                str(row["losses_identical"]),
            ]
            for row in bench.rows
        )
        common.print_markdown(header, list(cells))
    if bench.failures:
        raise FreeRideError(f"these cases failed: {', '.join(bench.failures)}")


if __name__ == "__main__":
    common.run(main)
