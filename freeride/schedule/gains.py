"""What lending a timeline's bubbles would win: an estimate, on stated assumptions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from freeride.schedule.simulator import Timeline

HARVEST = 0.85  # towards the low end of what docs/benchmarks.md measures for GPU-bound tasks
SLOWDOWN = 0.01  # the agent's default budget


@dataclass(frozen=True)
class Gains:
    lendable_share: float
    net_gain: float


def assumptions(shortest_bubble_ms: float) -> str:
    return (
        f"tasks fit in memory, use {HARVEST:.0%} of each bubble of {shortest_bubble_ms:g} ms or more,"
        f" and slow training by {SLOWDOWN:.0%}"
    )


def estimate(timeline: Timeline, shortest_bubble_ms: float) -> Gains:
    lendable_ms = sum(bubble_ms for bubble_ms in _bubbles_ms(timeline) if bubble_ms >= shortest_bubble_ms)
    share = lendable_ms / (timeline.stages * timeline.iteration_ms) if lendable_ms else 0.0
    return Gains(share, max(0.0, share * HARVEST - SLOWDOWN))


def _bubbles_ms(timeline: Timeline) -> Iterator[float]:
    """A stage's first and last waits are two bubbles, since the optimizer's step lies between them."""
    for _, ops in itertools.groupby(timeline.ops, key=lambda op: op.stage):
        free_ms = 0.0
        for op in ops:
            yield op.start_ms - free_ms
            free_ms = op.end_ms
        yield timeline.iteration_ms - free_ms
