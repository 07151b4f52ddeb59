"""Measures the slowdown while training, and lends fewer iterations when it is over the budget.

A block is the iterations up to and including a control. Within it, lent iterations are compared with the
controls, so drift cancels. Had side work no effect, the controls would be a fair draw from the block, and so the
spread of the others gives the error of even one control. A stall of the trainer's own widens the interval, and is
not taken for harm.
"""

import math
from collections import deque
from typing import NamedTuple

from freeride.bus.iterations import MOST_LENT_PPM, PPM, is_control
from freeride.bus.page import Iteration

BLOCKS_KEPT = 64
# Several windows are looked at after every block, so a verdict asks for more than the 95% that is reported.
WINDOWS = (1, 2, 4, 8, 16, 32, 64)
VERDICT_Z, REPORT_Z = 2.6, 1.96
FEWEST_IN_A_BLOCK = 10
LEAST_LENT_PPM = 500
AIM = 0.5  # of the budget, after a back-off


class Estimate(NamedTuple):
    slowdown: float
    error: float

    def bounds(self, z: float = REPORT_Z) -> tuple[float, float]:
        return self.slowdown - z * self.error, self.slowdown + z * self.error


class _Block(NamedTuple):
    """Sums over its iterations, in nanoseconds."""

    alone: float
    extra: float
    variance: float
    lent: int
    iterations: int


def _mean_and_squares(lengths_ns: list[int]) -> tuple[float, float]:
    mean = sum(lengths_ns) / max(1, len(lengths_ns))
    return mean, sum((length - mean) ** 2 for length in lengths_ns)


def _block(lent_ns: list[int], control_ns: list[int]) -> _Block:
    (lent_mean, lent_squares), (control_mean, control_squares) = map(_mean_and_squares, (lent_ns, control_ns))
    lent_count, control_count = len(lent_ns), len(control_ns)
    count = lent_count + control_count
    spread = (lent_squares + control_squares) / (count - 2)
    variance = spread * lent_count * (1 + lent_count / control_count)
    return _Block(control_mean * count, (lent_mean - control_mean) * lent_count, variance, lent_count, count)


def _estimate(blocks: list[_Block]) -> Estimate:
    alone_ns = sum(block.alone for block in blocks)
    variance = sum(block.variance for block in blocks)
    slowdown = sum(block.extra for block in blocks) / alone_ns
    return Estimate(slowdown, math.sqrt(variance) / alone_ns * max(1, 1 + slowdown))  # the divisor errs too


class Budget:
    def __init__(self, max_slowdown: float) -> None:
        self.max_slowdown = max_slowdown
        self.lent_ppm = MOST_LENT_PPM
        self.estimate: Estimate | None = None  # at the present share, or else at the one before
        self._blocks: deque[_Block] = deque(maxlen=BLOCKS_KEPT)
        self._lent_ns: list[int] = []
        self._control_ns: list[int] = []

    def add(self, iteration: Iteration) -> None:
        """For iterations in which the device had side work."""
        (self._lent_ns if iteration.lent else self._control_ns).append(iteration.length_ns)
        count = len(self._lent_ns) + len(self._control_ns)
        if is_control(iteration.number) and self._control_ns and count >= FEWEST_IN_A_BLOCK:
            self._blocks.append(_block(self._lent_ns, self._control_ns))
            self._lent_ns, self._control_ns = [], []
            self._judge(list(self._blocks))

    def verdict(self) -> str:
        """For `status`."""
        if self.lent_ppm < MOST_LENT_PPM:
            return f"backed off: {self.lent_ppm / PPM:.1%} of iterations are lent"
        if self.estimate is None:
            return "measuring: too few iterations beside a task"
        if self.estimate.bounds()[1] > self.max_slowdown:
            return "measuring: too noisy so far to tell if the budget holds"
        return "no slowdown above the budget found"

    def forget_iterations(self) -> None:
        """Another trainer's iterations have another length. The share stays, until they show that it can rise."""
        self._lent_ns, self._control_ns = [], []
        self._blocks.clear()

    def _judge(self, blocks: list[_Block]) -> None:
        self.estimate = _estimate(blocks)
        for recent in (_estimate(blocks[-size:]) for size in WINDOWS if size <= len(blocks)):
            if recent.bounds(VERDICT_Z)[0] > self.max_slowdown:
                self.estimate = recent
                self._lend(self.lent_ppm * AIM * self.max_slowdown / recent.slowdown)
                return
        if self.lent_ppm == MOST_LENT_PPM:
            return
        for size in (size for size in WINDOWS if size <= len(blocks)):
            # Scaled up from the iterations that were in fact lent, which at a small share are few.
            lent, count = sum(block.lent for block in blocks[-size:]), sum(block.iterations for block in blocks[-size:])
            doubled = lent and 2 * self.lent_ppm / PPM * count / lent
            if lent and doubled * _estimate(blocks[-size:]).bounds(1.0)[1] < self.max_slowdown * (1 + AIM) / 2:
                self._lend(2 * self.lent_ppm)
                return

    def _lend(self, ppm: float) -> None:
        self.lent_ppm = min(max(LEAST_LENT_PPM, int(ppm)), MOST_LENT_PPM)
        self._blocks.clear()
