"""The cases with a trainer: a block of cycles with no FreeRide at all, and one with the same waits beside a task.

Each block has new processes, since a guard cannot be unloaded and two trainers that fill the card do not fit together.
"""

import contextlib
import math
import random
import statistics
from dataclasses import dataclass, field
from typing import Any

from harness import common

from freeride.agents.policy.long_waits import FEWEST_FOR_A_FORECAST, SWAPS_TIMED
from freeride.errors import FreeRideError
from freeride.system import devices
from idle_cases import rollouts, side_task
from idle_cases.rollouts import Cycle, Rollouts

RATE = 0.5
TIMED_STEPS = 30
SHORT_WAITS_S = (0.4, 0.6)


@dataclass(frozen=True)
class Plan:
    framework: str
    waits_s: tuple[float, float]
    train_s: float
    rounds: int
    cycles: int  # in each block
    short_waits: int  # after them, because a 99th percentile needs more waits than there is time for
    timing_s: float
    agent_options: tuple[str, ...]
    peak_bytes: int = 0
    cached_bytes: int = 0
    task_bytes: int = 0


@dataclass
class Block:
    cycles: list[Cycle] = field(default_factory=list)
    short_cycles: list[Cycle] = field(default_factory=list)
    task_steps: list[int] = field(default_factory=list)  # finished in each cycle of either kind
    work_with_no_wait_s: float = 0.0  # a GPU that has rested may be faster, whatever FreeRide does
    swapped_bytes: int = 0
    attempts: int = 0
    task_results: dict[int, side_task.Step] = field(default_factory=dict)


def warm_up(trainer: Rollouts, train_s: float) -> int:
    """Returns how many steps take `train_s`."""
    trainer.cycle(0, 3)
    step_s = trainer.cycle(0, TIMED_STEPS).work_s / TIMED_STEPS
    return max(1, round(train_s / step_s))


def start_the_task(trainer: Rollouts, task: side_task.Queued, wait_s: float, steps: int) -> None:
    """In waits of the usual length, since the agent forecasts from them."""
    for _ in range(FEWEST_FOR_A_FORECAST + math.ceil(common.PATIENCE_S / wait_s)):
        trainer.cycle(wait_s, max(1, steps // 10))
        common.say(f"starting the task: {task.describe()}")
        if len(task.steps()) >= side_task.WARM_STEPS:
            return
    raise FreeRideError(f"the task did not start: {task.describe()}")


def step_ends_ns(cycle: Cycle, steps: dict[int, side_task.Step]) -> list[int]:
    """Those that lie in the cycle's wait."""
    return [step.end_ns for step in steps.values() if cycle.wait_start_ns <= step.end_ns <= cycle.sent_ns]


class Measurement:
    def __init__(self, gpu: str, plan: Plan) -> None:
        self._gpu = gpu
        self._plan = plan
        self._steps = 0  # that take the plan's time, as the first block finds out

    def run(self) -> dict[str, Any]:
        plan = self._plan
        alone, beside = side_task.in_turns(plan.rounds, self._alone, self._beside)
        common.say("running the task on the free GPU")
        with side_task.free(self._gpu, plan.task_bytes) as task:
            # Only a task that is swapped has to repeat all its steps: that takes as long as the waits did.
            last_step = max(len(block.task_results) for block in beside) if plan.task_bytes else 0
            step_s = task.time_steps(plan.timing_s, last_step)
            busy_share, free_steps = devices.gpu_busy_share(self._gpu), task.steps()
        row = _trainer_figures(alone, beside) | _task_figures(beside, step_s, free_steps)
        sizes = {name: getattr(plan, name) for name in ("peak_bytes", "cached_bytes", "task_bytes")}
        return row | sizes | {"task_gpu_busy_share": busy_share}

    def _trainer(self, *, launched: bool) -> contextlib.AbstractContextManager[Rollouts]:
        plan = self._plan
        return rollouts.started(self._gpu, plan.framework, plan.peak_bytes, plan.cached_bytes, launched=launched)

    def _alone(self, round_number: int) -> Block:
        common.say(f"round {round_number + 1}: alone")
        with side_task.leaving_it_empty(self._gpu), self._trainer(launched=False) as trainer:
            self._warm_up(trainer)
            return self._measure(trainer, round_number, None)

    def _beside(self, round_number: int) -> Block:
        common.say(f"round {round_number + 1}: beside the task")
        plan = self._plan
        with (
            side_task.queued(self._gpu, plan.task_bytes, *plan.agent_options) as task,
            self._trainer(launched=True) as trainer,
        ):
            self._warm_up(trainer)
            start_the_task(trainer, task, statistics.fmean(plan.waits_s), self._steps)
            for _ in range(SWAPS_TIMED if plan.task_bytes else 0):  # the first is slow, with little pinned yet
                trainer.cycle(statistics.fmean(plan.waits_s), max(1, self._steps // 10))
            block = self._measure(trainer, round_number, task)
            block.attempts, block.task_results = task.status()["attempts"], task.steps()
        return block

    def _warm_up(self, trainer: Rollouts) -> None:
        steps = warm_up(trainer, self._plan.train_s)
        self._steps = self._steps or steps

    def _measure(self, trainer: Rollouts, round_number: int, task: side_task.Queued | None) -> Block:
        plan, block, chance = self._plan, Block(), random.Random(round_number)
        trainer.cycle(0, self._steps)  # so that the first wait follows a whole training, as the others do
        done = len(task.steps()) if task else 0
        for number in range(plan.cycles + plan.short_waits):
            if number < plan.cycles:
                block.cycles.append(cycle := trainer.cycle(chance.uniform(*plan.waits_s), self._steps, RATE))
                times = f"first kernel after {cycle.first_kernel_ns / 1e6:.2f} ms, trained {cycle.work_s:.3f} s"
                common.say(f"waited {cycle.wait_s:.1f} s, {times}" + (f"; task: {task.describe()}" if task else ""))
            else:
                block.short_cycles.append(trainer.cycle(chance.uniform(*SHORT_WAITS_S), 2, RATE))
            if task:  # a training has just ended, so the task stands still
                block.swapped_bytes = max(block.swapped_bytes, task.status()["swapped_bytes"] or 0)
                earlier, done = done, len(task.steps())
                block.task_steps.append(done - earlier)
            if number == plan.cycles - 1:
                block.work_with_no_wait_s = trainer.cycle(0, self._steps).work_s
        return block


def _trainer_figures(alone: list[Block], beside: list[Block]) -> dict[str, Any]:
    """The interval is over pairs of cycles with the same wait. Each round's own mean shows how processes differ."""
    cycle_s = statistics.fmean(cycle.wait_s + cycle.work_s for block in alone for cycle in block.cycles)
    rises = [
        [(later.work_s - cycle.work_s) / cycle_s for cycle, later in zip(first.cycles, second.cycles, strict=True)]
        for first, second in zip(alone, beside, strict=True)
    ]
    all_alone, all_beside = (
        [cycle for block in blocks for cycle in block.cycles + block.short_cycles] for blocks in (alone, beside)
    )
    arms = ("alone", alone), ("beside", beside)
    usual_ns = statistics.median(cycle.first_kernel_ns for cycle in all_alone)
    return side_task.with_interval("slowdown", [rise for of_round in rises for rise in of_round]) | {
        "slowdown_by_round": [statistics.fmean(of_round) for of_round in rises],
        "cycles": sum(map(len, rises)),
        "cycle_s": cycle_s,
        "work_after_a_wait_s": {
            name: statistics.fmean(cycle.work_s for block in blocks for cycle in block.cycles) for name, blocks in arms
        },
        "work_with_no_wait_s": {
            name: statistics.fmean(block.work_with_no_wait_s for block in blocks) for name, blocks in arms
        },
        "first_kernel_alone": common.percentiles_us([cycle.first_kernel_ns for cycle in all_alone]),
        "first_kernel_late": common.percentiles_us([cycle.first_kernel_ns - usual_ns for cycle in all_beside]),
        "first_kernel_late_after_long_waits": common.percentiles_us(
            [cycle.first_kernel_ns - usual_ns for block in beside for cycle in block.cycles]
        ),
        "losses_identical": [cycle.losses for cycle in all_alone] == [cycle.losses for cycle in all_beside],
    }


def _use_of_a_wait(cycle: Cycle, steps: dict[int, side_task.Step]) -> dict[str, float | None]:
    """The task's first and last step in a wait show where the rest of the harvest went."""
    ends_ns = step_ends_ns(cycle, steps)
    return {
        "wait_s": cycle.wait_s,
        "steps": len(ends_ns),
        "to_the_first_step_s": (min(ends_ns) - cycle.wait_start_ns) / 1e9 if ends_ns else None,
        "after_the_last_step_s": (cycle.sent_ns - max(ends_ns)) / 1e9 if ends_ns else None,
    }


def _task_figures(beside: list[Block], step_s: float, free_steps: dict[int, side_task.Step]) -> dict[str, Any]:
    idle_s = sum(cycle.wait_s for block in beside for cycle in block.cycles)
    return side_task.compare([block.task_results for block in beside], free_steps) | {
        "harvest": sum(sum(block.task_steps[: len(block.cycles)]) for block in beside) * step_s / idle_s,
        "by_wait": [_use_of_a_wait(cycle, block.task_results) for block in beside for cycle in block.cycles],
        "waits_with_side_work": sum(steps > 0 for block in beside for steps in block.task_steps),
        "task_step_s": step_s,
        "attempts": max(block.attempts for block in beside),
        "swapped_bytes": max(block.swapped_bytes for block in beside),
    }
