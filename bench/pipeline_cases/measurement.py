"""Measures one case. In a round, each arm of a group has a block, and the trainer has one alone."""

import statistics
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

from harness import common

from freeride.bus import native
from freeride.bus.switch import Switch
from freeride.demo.comparison import are_identical, mean_and_margin
from freeride.demo.side_work import OWNER
from pipeline_cases.cases import SCALES, Arm, Case
from pipeline_cases.pipeline import STAGE, ReplayingPipeline
from pipeline_cases.results import Results
from pipeline_cases.rig import Rig
from pipeline_cases.tasks import FreeFigures, results_in

ARMS_IN_A_GROUP = 5
LEARNING_CONTROLS = ("freeride", "no notifications")  # the others share the first one's forecasts, or use none
LEAST_RANDOM_LEARNING_ITERATIONS = 3
REST_S = 0.2  # a task that has just drawn the GPU's whole power leaves the clock low for a moment

Block = dict[str, Any]


def groups_of(case: Case, programs: list[str]) -> list[list[Arm]]:
    """A group's rounds all come before the next group's, so that its rows need not wait for theirs."""
    arms = [Arm(program, control) for program in programs for control in case.controls]
    return [arms[first : first + ARMS_IN_A_GROUP] for first in range(0, len(arms), ARMS_IN_A_GROUP)]


def least_seconds(case: Case, programs: list[str], rounds: int) -> float:
    """What the timed blocks take, with nothing for starting, learning or comparing."""
    scale = SCALES[case.scale]
    blocks = rounds * sum(1 + len(group) for group in groups_of(case, programs))
    return blocks * scale.iterations * scale.iteration_s


class Measurement:
    def __init__(self, name: str, case: Case, rig: Rig, pipeline: ReplayingPipeline) -> None:
        self._name = name
        self._case = case
        self._scale = SCALES[case.scale]
        self._rig = rig
        self._pipeline = pipeline

    def run(self, rounds: int, results: Results) -> None:
        self._learn_the_forecasts()
        for group in groups_of(self._case, self._rig.programs_of(self._case)):
            blocks = self._run_rounds(group, rounds)
            for arm in group:
                if self._rig.has_failed(arm.program):
                    continue
                with self._dropping_the_program_if_it_fails(arm):
                    row = {"case": self._name, "program": arm.program, "control": arm.control}
                    row |= _summarise(blocks[None], blocks[arm], self._rig.free[arm.program], self._scale.iterations)
                    row |= self._compare_results(arm)
                    results.add_row(row, alone=blocks[None], beside=blocks[arm])

    def _dropping_the_program_if_it_fails(self, arm: Arm) -> AbstractContextManager[None]:
        return self._rig.dropping_the_program_if_it_fails(arm.program, self._rig.task_of(self._case, arm.program))

    def _learn_the_forecasts(self) -> None:
        iterations = self._scale.learning_iterations
        if self._case.is_random:
            iterations = max(iterations, LEAST_RANDOM_LEARNING_ITERATIONS)
        for control in self._case.controls:
            programs = self._rig.programs_of(self._case)
            if programs and control in LEARNING_CONTROLS:
                arm = Arm(programs[0], control)
                with self._dropping_the_program_if_it_fails(arm):
                    self._block_beside(arm, iterations, seed=0)

    def _run_rounds(self, group: list[Arm], rounds: int) -> dict[Arm | None, list[Block]]:
        """The blocks alone are under None."""
        blocks: dict[Arm | None, list[Block]] = defaultdict(list)
        order = [None, *group]
        for number in range(1, rounds + 1):
            for arm in order:
                if block := self._block(arm, seed=number):
                    blocks[arm].append(block)
                    label = " ".join(arm) if arm else "alone"
                    common.say(f"{self._name}, round {number}, {label}: {block['seconds']:.4f} s")
            order.reverse()  # so that drift cancels
        return blocks

    def _block(self, arm: Arm | None, seed: int) -> Block | None:
        """None if the arm's program has failed. No task has work queued after a block."""
        iterations = self._scale.iterations
        if arm is None:
            self._prepare(iterations, seed, forecasts=None)
            return self._pipeline.order("replay", iterations=iterations, notifies=False)[STAGE]
        if not self._rig.has_failed(arm.program):
            with self._dropping_the_program_if_it_fails(arm):
                return self._block_beside(arm, iterations, seed)
        return None

    def _prepare(self, iterations: int, seed: int, forecasts: str | None) -> None:
        self._pipeline.order(
            "prepare",
            iterations=iterations,
            seconds={"forward": self._scale.forward_s, "backward": 2 * self._scale.forward_s},
            seed=seed if self._case.is_random else None,
            spins=self._case.spins,
            forecasts=forecasts,
        )

    def _block_beside(self, arm: Arm, iterations: int, seed: int) -> Block:
        task = self._rig.task_of(self._case, arm.program)
        fields = task.page.fields
        notifies = arm.control != "no notifications"
        steps_before, time_slices_before = task.steps(), fields.time_slices
        self._pipeline.order("lend_to", directory=task.directory)
        if arm.control == "default slices":
            fields.time_slices = native.SLICES_IGNORED
        if arm.control == "paused":
            self._pipeline.order("idle", seconds=0.06)  # so that it has work queued
            task.turn(Switch.PAUSED)
            time.sleep(REST_S)
        self._prepare(iterations, seed, forecasts=f"{self._case} {notifies}")
        task.client.status()  # the agent then knows of the trainer
        first_bubble = fields.bubble_count
        block = self._pipeline.order("replay", iterations=iterations, notifies=notifies)[STAGE]
        bubbles = task.page.bubbles_since(first_bubble)
        block["bubbles"] = [(bubble.open_ns, bubble.forecast_ns, bubble.close_ns) for bubble in bubbles]
        slot = task.page.slot(OWNER)
        block["task"] = {"margin_ns": slot.margin_ns, "slice_us": slot.slice_us, "stream_changes": slot.stream_changes}
        if arm.control == "default slices":
            fields.time_slices = time_slices_before
        if arm.control == "paused":
            task.turn(Switch.ON)
        block["outside_s"] = task.hold()
        block["steps"] = task.steps() - steps_before
        return block

    def _compare_results(self, arm: Arm) -> dict[str, Any]:
        task = self._rig.task_of(self._case, arm.program)
        self._pipeline.order("lend_to", directory=task.directory)
        self._pipeline.order("start_afresh")
        losses_identical = None
        if arm.control == "freeride":
            alone = self._pipeline.losses_with_every_rank_real(hooked=False)
            beside = self._pipeline.losses_with_every_rank_real(hooked=True)
            losses_identical = are_identical(alone, beside)
        task.hold()
        task.steps()  # raises if it has ended
        free, lent = self._rig.free[arm.program].results, results_in(task.output())
        common_steps = free.keys() & lent.keys()
        return {
            "losses_identical": losses_identical,
            "results_identical": all(lent[step] == free[step] for step in common_steps),
            "results_compared": len(common_steps),
            "sharing": task.client.status()["devices"][0]["sharing"],
        }


def _summarise(alone: list[Block], beside: list[Block], free: FreeFigures, iterations: int) -> dict[str, Any]:
    """Each list has one block a round."""
    rounds = list(zip(alone, beside, strict=True))

    def rises(key: str) -> list[float]:
        usual = statistics.fmean(block[key] for block in alone)
        return [(shared[key] - base[key]) / usual for base, shared in rounds]

    slowdown, margin = mean_and_margin(rises("seconds"))
    work_s = sum(block["steps"] * free.step_s - block["outside_s"] for block in beside)
    idle_s = sum(block["idle_s"] for block in alone)
    alone_s = sum(block["seconds"] for block in alone)
    timed_iterations = len(rounds) * iterations
    return {
        "slowdown": slowdown,
        "slowdown_low": slowdown - margin,
        "slowdown_high": slowdown + margin,
        "harvest": work_s / idle_s,
        "net_gain": work_s / alone_s - slowdown,
        "compute_slowdown": statistics.fmean(rises("compute_s")),
        "compute_alone_s": [block["compute_s"] for block in alone],  # with steady times, a rise spoils the row
        "bubble_share": idle_s / alone_s,
        "iteration_ms": alone_s / timed_iterations * 1000,
        "timed_iterations": timed_iterations,
        "free_step_ms": free.step_s * 1000,
        "gpu_busy_share": free.gpu_busy_share,
        "weights_identical": all(base["weights"] == shared["weights"] for base, shared in rounds),
    }
