"""Finds a link's delay from when the stages at its two ends computed, each by its own clock."""

import bisect
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# A link is slow above both of these.
LEAST_SLOW_MS = 2.0
SLOW_SHARE_OF_FORWARD = 0.25
SLOW_STAGE_RATIO = 1.5
ECHOES_KEPT = 8
ECHO_LIFE_MS = 10_000  # clocks drift apart by up to 0.1 ms a second

Spans = dict[str, list[tuple[float, float]]]
"""For each of F, B and W: every micro-batch's start and end in one iteration, in ms."""


class Echo(NamedTuple):
    sent_ms: float
    answered_ms: float  # by the other rank's clock
    back_ms: float


class ClockOffset:
    """How far another rank's clock is ahead, by the quickest of the latest round trips."""

    def __init__(self) -> None:
        self._echoes: deque[Echo] = deque(maxlen=ECHOES_KEPT)

    def add(self, echo: Echo) -> None:
        self._echoes.append(echo)

    @property
    def is_known(self) -> bool:
        return bool(self._echoes)

    @property
    def ms(self) -> float:
        fresh = (echo for echo in self._echoes if echo.back_ms > self._echoes[-1].back_ms - ECHO_LIFE_MS)
        best = min(fresh, key=lambda echo: echo.back_ms - echo.sent_ms)
        return best.answered_ms - (best.sent_ms + best.back_ms) / 2


def link_delay_ms(upstream: Spans, downstream: Spans, downstream_ahead_ms: float) -> float:
    """The least time from an op's end to the start of the op that needs its result, in either direction.

    Each such gap is the delay plus the time for which the message lay waiting. A slow stage makes messages wait on
    their way to it, but its neighbour is then ready for those that come from it.
    """
    forward_ms = min(start - end for (_, end), (start, _) in zip(upstream["F"], downstream["F"], strict=True))
    backward_ms = min(start - end for (_, end), (start, _) in zip(downstream["B"], upstream["B"], strict=True))
    return max(0.0, min(forward_ms - downstream_ahead_ms, backward_ms + downstream_ahead_ms))


def typical_ms(spans: Spans, kind: str) -> float:
    return statistics.median([end - start for start, end in spans[kind]] or [0.0])


def most_in_flight(spans: Spans) -> int:
    ends_ms = [end for _, end in spans["W"] or spans["B"]]
    return max(begun - bisect.bisect_right(ends_ms, start) for begun, (start, _) in enumerate(spans["F"], 1))


def slow_links(delays_ms: Sequence[float], forward_ms: Sequence[float]) -> list[int]:
    limit_ms = max(LEAST_SLOW_MS, SLOW_SHARE_OF_FORWARD * statistics.median(forward_ms))
    return [link for link, delay_ms in enumerate(delays_ms) if delay_ms > limit_ms]


def slow_stages(work_ms: Sequence[float]) -> list[int]:
    def is_slow(stage: int) -> bool:
        others_ms = statistics.median([*work_ms[:stage], *work_ms[stage + 1 :]])
        return work_ms[stage] > max(SLOW_STAGE_RATIO * others_ms, others_ms + LEAST_SLOW_MS)

    return list(filter(is_slow, range(len(work_ms))))
