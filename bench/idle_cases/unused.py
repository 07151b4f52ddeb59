"""A task's speed under `--lend-unused` with no trainer, over its speed without FreeRide."""

from typing import Any

from harness import common

from idle_cases import side_task


def measure(gpu: str, rounds: int, timing_s: float) -> dict[str, Any]:
    """Processes differ among themselves, so the interval is over pairs of them."""
    attempts, free_runs, lent_runs = [], [], []

    def free_step_s(_: int) -> float:
        with side_task.free(gpu, 0) as task:
            step_s = task.time_steps(timing_s)
            free_runs.append(task.steps())
        common.say(f"a step takes {step_s * 1e3:.2f} ms without FreeRide")
        return step_s

    def lent_step_s(_: int) -> float:
        with side_task.queued(gpu, 0, "--lend-unused=1s") as task:
            step_s = task.time_steps(timing_s)
            lent_runs.append(task.steps())
            attempts.append(task.status()["attempts"])
        common.say(f"a step takes {step_s * 1e3:.2f} ms as a task")
        return step_s

    free_s, lent_s = side_task.in_turns(rounds, free_step_s, lent_step_s)
    row = side_task.with_interval("speed", [free / lent for free, lent in zip(free_s, lent_s, strict=True)])
    row |= {"free_step_s": free_s, "lent_step_s": lent_s, "attempts": max(attempts)}
    return row | side_task.compare(lent_runs, max(free_runs, key=len))
