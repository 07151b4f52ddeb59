"""Slowdown and harvest beside NCCL, for three frameworks and for programs that know nothing of FreeRide.

docs/benchmarks.md has the method. Without a GPU, one case runs on a core over gloo, and only shows that the rig works.

Example: python bench/pipelines.py --cases torch-paper programs --programs scoring jax-training
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from harness import common, mps
from harness.lending import long_wait
from pipeline_cases import side_programs
from pipeline_cases.tasks import FreeRun, Task, is_warm, results_in, until_each

from freeride.agents.temporary import private_directory
from freeride.bus import native
from freeride.bus.switch import Switch
from freeride.demo.comparison import mean_and_margin
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.side_work import OWNER
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.mps import PIPE_VARIABLE, Daemon

RANK = str(Path(__file__).resolve().parent / "pipeline_cases/rank.py")
STAGE = 1
END_PATIENCE_S = 10
SETTLING_S = 1.5
ARMS_BETWEEN_ALONE = 5


class Scale(NamedTuple):
    forward_s: float
    iterations: int  # in a block
    learning_iterations: int
    rounds: int


SCALES = {"small": Scale(0.011, 3, 8, 6), "paper": Scale(0.2, 1, 1, 3)}


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    scale: str
    spins: bool = False  # the spinning transport, in place of NCCL
    is_random: bool = False
    controls: tuple[str, ...] = ("freeride", "default slices")
    has_every_program: bool = False
    # "separate": a context for each rank. "ranks": they share one through MPS, and the task has its own.
    # "all": the task shares it too, under --sharing mps.
    contexts: str = "separate"


FRAMEWORKS = ("deepspeed", "torch", "megatron")
CASES = {
    **{f"{each}-{scale}": Case(each, scale) for each in FRAMEWORKS for scale in SCALES},
    **{f"{each}-small-one-context": Case(each, "small", contexts="ranks") for each in FRAMEWORKS},
    **{f"spinning-{scale}": Case("torch", scale, spins=True) for scale in SCALES},
    **{
        f"random-{scale}": Case("torch", scale, spins=True, is_random=True, controls=("freeride", "no notifications"))
        for scale in SCALES
    },
    "programs": Case("torch", "paper", controls=("freeride",), has_every_program=True),
    "programs-small": Case("torch", "small", spins=True, controls=("freeride",), has_every_program=True),
    "paused": Case("torch", "small", spins=True, controls=("paused",), has_every_program=True),
    "mps": Case("torch", "small", controls=("freeride",), contexts="all"),
}


class Arm(NamedTuple):
    program: str
    control: str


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
        self._cases = {name: CASES[name] for name in options.cases}
        self._pipelines: dict[tuple[str, bool], Pipeline] = {}  # by framework, and whether under MPS
        self._tasks: dict[tuple[str, bool], Task] = {}  # by program, and whether under MPS
        self._free: dict[str, dict[str, Any]] = {}
        self.rows: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}

    def _programs_of(self, case: Case) -> list[str]:
        wanted = self._options.programs if case.has_every_program else self._options.programs[:1]
        return [name for name in wanted if name not in self.failures]

    def run(self) -> None:
        """Everything starts at once, which saves minutes, and is idle while the others are measured."""
        self.enter_context(private_directory())
        needs_mps = any(case.contexts != "separate" for case in self._cases.values())
        self._mps = self.enter_context(mps.daemon(self._device)) if needs_mps else {}
        for case in self._cases.values():
            self._start_pipeline(case)
        self._time_on_the_free_device()
        for key, pipeline in list(self._pipelines.items()):
            with self._noting_failure(str(key), key):
                _record(pipeline)
        self._start_tasks()
        for name, case in self._cases.items():
            key = case.framework, case.contexts != "separate"
            if key in self._pipelines:
                with self._noting_failure(name, key):
                    self._measure(name, case, self._pipelines[key])

    @contextlib.contextmanager
    def _noting_failure(self, what: str, key: tuple[str, bool]) -> Any:
        try:
            yield
        except FreeRideError as error:
            common.say(f"{what} failed: {error}")
            self.failures[what] = str(error)
            pipeline = self._pipelines.pop(key)
            for rank in pipeline.ranks:
                common.say(rank.output()[-1500:])
            pipeline.close()

    def _start_pipeline(self, case: Case) -> None:
        key = case.framework, case.contexts != "separate"
        if key in self._pipelines:
            return
        if devices.core_of(self._device) is None:
            plan = dataclasses.replace(Plan.one_gpu_rig(self._device, STAGE), stand_ins_use_gpu=True, depth=1)
        else:
            plan = dataclasses.replace(Plan.on_cores([None, self._device, None, None]), depth=1, rows=1)
        environment = {"MASTER_PORT": str(key), "NCCL_MAX_NCHANNELS": "1"}  # the port only names the job
        environment |= self._mps if key[1] else {}
        if case.framework == "megatron":
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # as its own scripts set it
        pipeline = self._pipelines[key] = self.enter_context(Pipeline(plan, environment, (RANK, case.framework)))
        pipeline.order_timeout_s = 120
        if key[1]:
            pipeline.callback(_end_as_mps_clients, pipeline, Daemon(self._mps[PIPE_VARIABLE]))
        pipeline.send("train", iterations=2, hooked=[])

    def _time_on_the_free_device(self) -> None:
        names = list(dict.fromkeys(name for case in self._cases.values() for name in self._programs_of(case)))
        runs = {name: self.enter_context(FreeRun(name, self._device)) for name in names}
        until_each(names, lambda name: runs[name].stop_if_warm(), self.failures)
        common.say("the programs are warm")
        for key, pipeline in list(self._pipelines.items()):
            with self._noting_failure(str(key), key):
                pipeline.replies()
                pipeline.order_timeout_s = 45
        for name in self.failures.keys() & runs.keys():
            runs.pop(name).close()
        for name, run in runs.items():
            free = self._free[name] = run.time_and_end()
            common.say(f"{name} on the free device: {free['step_s'] * 1000:.1f} ms, busy {free['gpu_busy_share']}")

    def _start_tasks(self) -> None:
        for case in self._cases.values():
            for key in ((name, case.contexts == "all") for name in self._programs_of(case)):
                if key not in self._tasks:
                    self._tasks[key] = Task(self, key[0], self._device, self._mps if key[1] else {})
        waits = {name: self.enter_context(contextlib.ExitStack()) for name, is_shared in self._tasks if not is_shared}
        for name, stack in waits.items():
            stack.enter_context(long_wait(self._device, self._tasks[name, False].paths))

        def stop_if_warm(name: str) -> bool:
            if has_warmed := is_warm(name, self._tasks[name, False].output()):
                waits[name].close()
            return has_warmed

        until_each(list(waits), stop_if_warm, self.failures)
        for (name, is_shared), task in self._tasks.items():
            while is_shared and not is_warm(name, task.output()):  # it joins MPS only beside a trainer that is a client
                self._pipelines["torch", True].order("lend_to", directory=task.directory)
                self._pipelines["torch", True].order("idle", seconds=1)
            if name in self.failures:
                task.work.close()
                continue
            with long_wait(self._device, task.paths):  # the gate timed its launches among all the others' start-ups
                time.sleep(SETTLING_S)
            task.work.hold()
        common.say("everything has started")

    def _block(self, case: Case, pipeline: Pipeline, arm: Arm | None, iterations: int, seed: int) -> dict[str, Any]:
        """Alone, or beside the arm's task. Either way, no task has work queued after it."""
        forward_s = SCALES[case.scale].forward_s
        settings = {
            "iterations": iterations,
            "seconds": {"forward": forward_s, "backward": 2 * forward_s},
            "seed": seed if case.is_random else None,
            "spins": case.spins,
        }
        if arm is None:
            pipeline.order("prepare", **settings, forecasts=None)
            return pipeline.order("replay", iterations=iterations, notifies=False)[STAGE]
        task, notifies = self._tasks[arm.program, case.contexts == "all"], arm.control != "no notifications"
        fields, steps_before = task.page.fields, task.work.steps()
        verdict = fields.time_slices
        pipeline.order("lend_to", directory=task.directory)
        if arm.control == "default slices":
            fields.time_slices = native.SLICES_IGNORED
        if arm.control == "paused":
            pipeline.order("idle", seconds=0.06)  # so that it has work queued
            task.turn(Switch.PAUSED)
        pipeline.order("prepare", **settings, forecasts=f"{case} {notifies}")
        task.client.status()  # the agent then knows of the trainer
        first_bubble = fields.bubble_count
        block = pipeline.order("replay", iterations=iterations, notifies=notifies)[STAGE]
        block["bubbles"] = [bubble[1:] for bubble in task.page.bubbles_since(first_bubble)]
        slot = task.page.slot(OWNER)
        block["task"] = {"margin_ns": slot.margin_ns, "slice_us": slot.slice_us, "stream_changes": slot.stream_changes}
        if arm.control == "default slices":
            fields.time_slices = verdict
        if arm.control == "paused":
            task.turn(Switch.ON)
        return block | {"outside_s": task.work.hold(), "steps": task.work.steps() - steps_before}

    def _measure(self, name: str, case: Case, pipeline: Pipeline) -> None:
        scale = SCALES[case.scale]
        arms = [Arm(program, control) for program in self._programs_of(case) for control in case.controls]
        if not arms:
            return
        for control in (each for each in case.controls if each in ("freeride", "no notifications")):
            learning = max(scale.learning_iterations, 3 * case.is_random)
            self._block(case, pipeline, Arm(arms[0].program, control), learning, seed=0)
        order: list[Arm | None] = []
        for first in range(0, len(arms), ARMS_BETWEEN_ALONE):
            order += [None, *arms[first : first + ARMS_BETWEEN_ALONE]]
        alone: list[list[dict[str, Any]]] = []
        blocks: dict[Arm | None, list[dict[str, Any]]] = defaultdict(list)
        for seed in range(1, (self._options.rounds or scale.rounds) + 1):
            for arm in order if seed % 2 else reversed(order):  # so that drift cancels
                blocks[arm].append(block := self._block(case, pipeline, arm, scale.iterations, seed))
                common.say(f"{name}, round {seed}, {' '.join(arm or ['alone'])}: {block['seconds']:.4f} s")
            alone.append(blocks.pop(None))
        for arm in arms:
            row = {"case": name, "program": arm.program, "control": arm.control}
            row |= _summarise(alone, blocks[arm], self._free[arm.program], scale.iterations)
            row |= self._compare_results(case, pipeline, arm)
            common.say(json.dumps(row))
            self.rows.append(row | {"alone": alone, "blocks": blocks[arm]} if self._options.with_blocks else row)

    def _compare_results(self, case: Case, pipeline: Pipeline, arm: Arm) -> dict[str, Any]:
        """For the losses, all four ranks run their frameworks, with no padding."""
        task = self._tasks[arm.program, case.contexts == "all"]
        pipeline.order("lend_to", directory=task.directory)
        pipeline.order("count_batches_afresh")
        pipeline.hooked_stages, losses = list(range(len(pipeline.ranks))), []
        for hooked in (False, True) if arm.control == "freeride" else ():
            pipeline.order("restore")
            losses.append(list(map(float.hex, pipeline.train(2, hooked=hooked)[1])))
        task.work.hold()
        free, lent = self._free[arm.program]["results"], results_in(task.output())
        return {
            "losses_identical": losses[0] == losses[1] if losses else None,
            "results_identical": all(lent[step] == free[step] for step in lent.keys() & free.keys()),
            "results_compared": len(lent.keys() & free.keys()),
            "sharing": task.client.status()["devices"][0]["sharing"],
        }


def _record(pipeline: Pipeline) -> None:
    pipeline.order("freeze_heap")
    pipeline.order("learn_the_scripts", described=pipeline.order("record"))
    pipeline.order("save")
    # With no other rank on the GPU, and with the host as far ahead of it as it is in the measured blocks.
    asked = {"forward": SCALES["small"].forward_s, "backward": 2 * SCALES["small"].forward_s, "update": 0.0}
    pipeline.order("prepare", iterations=2, seconds=asked, seed=None, spins=bool(pipeline.plan.gpus), forecasts=None)
    padded_seconds = pipeline.order("replay", iterations=2, notifies=False)[STAGE]["parts_s"]
    own_seconds = {label: max(0.0, padded_seconds[label] - asked[label]) for label in asked}
    pipeline.order("set_own_seconds", seconds=own_seconds)
    common.say(f"recorded: {own_seconds}")


def _summarise(
    alone: list[list[dict[str, Any]]], blocks: list[dict[str, Any]], free: dict[str, Any], iterations: int
) -> dict[str, Any]:
    """Each round has one block beside the task, and one or more alone."""

    def by_round(key: str) -> list[float]:
        return [statistics.fmean(block[key] for block in each) for each in alone]

    def rises(key: str) -> list[float]:
        usual = statistics.fmean(by_round(key))
        return [(block[key] - base) / usual for block, base in zip(blocks, by_round(key), strict=True)]

    slowdown, margin = mean_and_margin(rises("seconds"))
    work_s = sum(block["steps"] * free["step_s"] - block["outside_s"] for block in blocks)
    idle_s, alone_s = sum(by_round("idle_s")), sum(by_round("seconds"))
    return {
        "slowdown": slowdown,
        "slowdown_low": slowdown - margin,
        "slowdown_high": slowdown + margin,
        "harvest": work_s / idle_s,
        "net_gain": work_s / alone_s - slowdown,
        "compute_slowdown": statistics.fmean(rises("compute_s")),
        "bubble_share": idle_s / alone_s,
        "iteration_ms": alone_s / len(alone) / iterations * 1000,
        "timed_iterations": len(blocks) * iterations,
        "free_step_ms": free["step_s"] * 1000,
        "gpu_busy_share": free["gpu_busy_share"],
        "weights_identical": all(
            block["weights"] == each[0]["weights"] for block, each in zip(blocks, alone, strict=True)
        ),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    is_same = row["weights_identical"] and row["results_identical"] and row["losses_identical"] is not False
    return [
        *(row["case"], row["program"], row["control"]),
        f"{row['slowdown']:.2%} ({row['slowdown_low']:.2%} to {row['slowdown_high']:.2%})",
        "" if row["control"] == "paused" else f"{row['harvest']:.1%}",
        *(f"{row['compute_slowdown']:+.2%}", str(is_same)),
    ]


def main() -> None:
    gpus = devices.visible_gpus()
    cases = list(CASES) if gpus else ["torch-small", "deepspeed-small"]
    programs = list(side_programs.PROGRAMS) if gpus else ["threads"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs, help="most cases use the first")
    parser.add_argument(
        "--rounds", type=int, choices=range(2, 1000), metavar="N", help="by default 6, or 3 at paper scale"
    )
    parser.add_argument("--with-blocks", action="store_true", help="add each block's times and bubbles to the JSON")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    with Bench(options, gpus[0] if gpus else f"cpu:{max(os.sched_getaffinity(0))}") as bench:
        bench.run()
        if options.json:
            common.print_json({"rows": bench.rows, "failures": bench.failures})
        else:
            header = ["Case", "Program", "Control", "Slowdown (95%)", "Harvest", "Compute", "Same results"]
            common.print_markdown(header, list(map(_cells, bench.rows)))
    if bench.failures:
        raise FreeRideError(f"these failed: {', '.join(bench.failures)}")


if __name__ == "__main__":
    common.run(main)
