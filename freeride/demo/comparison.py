"""Trains in pairs of blocks, alone and beside side work, from the same weights on the same text."""

import statistics
from collections.abc import Sequence

from freeride.demo.pipeline import Pipeline
from freeride.demo.side_work import SideWork

# The ranks start a block at slightly different moments, so its first iteration is not timed.
UNTIMED = 1


def mean_and_margin(samples: Sequence[float]) -> tuple[float, float]:
    """The margin is that of Student's 95% interval."""
    import scipy.stats

    factor = float(scipy.stats.t.ppf(0.975, len(samples) - 1))
    return statistics.fmean(samples), factor * statistics.stdev(samples) / len(samples) ** 0.5


def are_identical(losses: Sequence[float], others: Sequence[float]) -> bool:
    """To the bit."""
    return [loss.hex() for loss in losses] == [loss.hex() for loss in others]


class Comparison:
    def __init__(self, pipeline: Pipeline, side_work: Sequence[SideWork], iterations: int) -> None:
        self._pipeline = pipeline
        self._side_work = side_work
        self._iterations = iterations
        for work in side_work:
            work.hold()
        self._outside_training_s = 0.0
        self._steps_before = self._steps()
        self.alone_s: list[float] = []  # each block's mean iteration time
        self.shared_s: list[float] = []
        self._alone_iterations_s: list[float] = []
        self._shared_iterations_s: list[float] = []
        self.losses: list[float] = []
        self.losses_identical = True
        self.side_steps = 0

    def run_pair(self) -> None:
        self._pipeline.order("save")
        shared_first = len(self.alone_s) % 2 == 1  # the order alternates, so that drift cancels
        first_losses = self._block(shared=shared_first)
        self._pipeline.order("restore")
        second_losses = self._block(shared=not shared_first)
        if not are_identical(first_losses, second_losses):
            self.losses_identical = False
        self.losses += second_losses
        self.side_steps = self._steps() - self._steps_before

    @property
    def shared_iterations(self) -> int:
        return len(self.shared_s) * (UNTIMED + self._iterations)

    def _steps(self) -> int:
        return sum(work.steps() for work in self._side_work)

    def _block(self, *, shared: bool) -> list[float]:
        present = self._side_work if shared else []
        for work in present:
            work.resume()
        hooked = any(work.needs_hooks for work in present)
        seconds, losses = self._train(UNTIMED + self._iterations, hooked=hooked)
        self._outside_training_s += sum(work.hold() for work in present)
        timed_s = seconds[UNTIMED:]
        if shared:
            self.shared_s.append(statistics.fmean(timed_s))
            self._shared_iterations_s += timed_s
        else:
            self.alone_s.append(statistics.fmean(timed_s))
            self._alone_iterations_s += timed_s
        return losses

    def _train(self, iterations: int, *, hooked: bool) -> tuple[list[float], list[float]]:
        return self._pipeline.train(iterations, hooked=hooked)

    def result(self, idle_s: float, free_step_s: float) -> dict[str, float | int | bool]:
        """`idle_s` is a stage's in one iteration alone; `free_step_s` is a step's time on the free device."""
        pairs = len(self.alone_s)
        alone_s = statistics.fmean(self.alone_s)
        slowdowns = [(shared - alone) / alone_s for shared, alone in zip(self.shared_s, self.alone_s, strict=True)]
        slowdown, margin = mean_and_margin(slowdowns)
        work_s = self.side_steps * free_step_s - self._outside_training_s
        harvest = work_s / (idle_s * self.shared_iterations * len(self._side_work))
        idle_share = idle_s / alone_s
        median_ratio = statistics.median(self._shared_iterations_s) / statistics.median(self._alone_iterations_s)
        return {
            "bubble_share": idle_share,
            "slowdown": slowdown,
            "slowdown_low": slowdown - margin,
            "slowdown_high": slowdown + margin,
            "harvest": harvest,
            "net_gain": idle_share * harvest - slowdown,
            "side_steps": self.side_steps,
            "losses_identical": self.losses_identical,
            "iteration_ms": alone_s * 1000,
            "longest_alone_ms": max(self._alone_iterations_s) * 1000,
            "longest_shared_ms": max(self._shared_iterations_s) * 1000,
            "median_slowdown": median_ratio - 1,
            "timed_iterations": pairs * self._iterations,
        }
