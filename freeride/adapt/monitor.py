"""Measures each direction of a link from when the stages at its two ends computed, each by its own clock."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A link is slow above both of these.
LEAST_SLOW_MS = 2.0
SLOW_SHARE_OF_FORWARD = 0.25
SLOW_STAGE_RATIO = 1.5
CLOCK_DRIFT = 1e-4  # two clocks part by up to 0.1 ms a second

Spans = dict[str, list[tuple[float, float]]]
"""For each of F, B and W: every micro-batch's start and end in one iteration, in ms."""


class Timings(NamedTuple):
    """One rank's iteration, by its own clock."""

    start_ms: float
    spans: Spans
    # For F and B, if their inputs came over a delegated link.
    arrivals_ms: dict[str, list[float]]
    message_bytes: dict[str, int]


class Direction(NamedTuple):
    """A message occupies it for `transfer_ms`, and arrives `delay_ms` later."""

    delay_ms: float = 0.0
    transfer_ms: float = 0.0
    message_bytes: int = 0  # 0 if not known

    @property
    def latency_ms(self) -> float:
        return self.delay_ms + self.transfer_ms


class Link(NamedTuple):
    upstream: int  # ranks
    downstream: int
    forward: Direction
    backward: Direction

    @property
    def latency_ms(self) -> float:
        return max(self.forward.latency_ms, self.backward.latency_ms)


class Ping(NamedTuple):
    sent_ms: float
    answered_ms: float  # by the other rank's clock
    back_ms: float


class ClockOffset:
    """How far another rank's clock is ahead.

    A ping tells that to within half of its round trip, and less well as it ages. So a ping from before a link turned
    slow still shows which direction did. A delay that was always there counts half for each, with the same slack.
    """

    def __init__(self) -> None:
        self._best = Ping(0.0, 0.0, math.inf)

    def add(self, ping: Ping) -> None:
        def error_ms(each: Ping) -> float:
            return (each.back_ms - each.sent_ms) / 2 + CLOCK_DRIFT * (ping.sent_ms - each.sent_ms)

        self._best = min(ping, self._best, key=error_ms)

    @property
    def ms(self) -> float:
        return self._best.answered_ms - (self._best.sent_ms + self._best.back_ms) / 2


def directions(upstream: Timings, downstream: Timings, ahead_ms: float, ping: Ping) -> tuple[Direction, Direction]:
    """Forward and backward. The downstream clock is `ahead_ms` ahead, and `ping` crossed the idle link."""
    forward, backward = _Crossings("F", upstream, downstream), _Crossings("B", downstream, upstream)
    # Nothing arrives before it is sent, whatever the pings say.
    ahead_ms = max(min(ahead_ms, forward.least_gap_ms()), -backward.least_gap_ms())
    forward.correct_clock(ahead_ms)
    backward.correct_clock(-ahead_ms)
    # A direction for which nobody waits cannot be timed. It is taken to be like the other, as far as its gaps allow.
    waited_ms = max(forward.waited_ms(), backward.waited_ms())
    answered_ms = ping.answered_ms - ahead_ms
    return forward.fit(answered_ms - ping.sent_ms, waited_ms), backward.fit(ping.back_ms - answered_ms, waited_ms)


class _Crossings:
    """One direction's messages. On the trainer's own transport, an arrival shows only as the start of the next op."""

    def __init__(self, kind: str, sender: Timings, receiver: Timings) -> None:
        self._kind, self._receiver = kind, receiver
        self._sent_ms = [end for _, end in sender.spans[kind]]
        self._starts_ms = [start for start, _ in receiver.spans[kind]]
        self._arrivals_ms = receiver.arrivals_ms.get(kind) or self._starts_ms

    def correct_clock(self, receiver_ahead_ms: float) -> None:
        self._sent_ms = [sent + receiver_ahead_ms for sent in self._sent_ms]

    def least_gap_ms(self) -> float:
        """Each gap is the latency, plus the time for which the message queued or lay waiting."""
        return min(arrived - sent for sent, arrived in zip(self._sent_ms, self._arrivals_ms, strict=True))

    def waited_ms(self) -> float:
        """How much of the least gap the receiver spent idle. Messages that lie waiting for a slow stage cost none."""
        ends_ms = sorted([self._receiver.start_ms, *(end for ops in self._receiver.spans.values() for _, end in ops)])
        idle_ms = [start - ends_ms[bisect.bisect_right(ends_ms, start) - 1] for start in self._starts_ms]
        return min(self.least_gap_ms(), max(idle_ms[0], statistics.median(idle_ms)))

    def fit(self, ping_ms: float, waited_ms: float) -> Direction:
        """A ping is too small to need bandwidth, so what a tensor takes beyond it is transfer time."""
        latency_ms = max(0.0, self.least_gap_ms())
        delay_ms = min(max(0.0, ping_ms), latency_ms)
        if self._kind in self._receiver.arrivals_ms:
            return Direction(delay_ms, self._typical_transfer_ms(delay_ms), self._receiver.message_bytes[self._kind])
        latency_ms = max(0.0, min(latency_ms, waited_ms))
        # The ping may have taken another route. But no transfer is longer than the time between two arrivals.
        spacings_ms = (later - earlier for earlier, later in itertools.pairwise(self._starts_ms))
        transfer_ms = min([max(0.0, latency_ms - delay_ms), *spacings_ms])
        return Direction(latency_ms - transfer_ms, transfer_ms)

    def _typical_transfer_ms(self, delay_ms: float) -> float:
        transfers_ms, previous_ms = [], -math.inf
        for sent_ms, arrived_ms in zip(self._sent_ms, self._arrivals_ms, strict=True):
            transfers_ms.append(arrived_ms - max(sent_ms + delay_ms, previous_ms))
            previous_ms = arrived_ms
        return max(0.0, statistics.median(transfers_ms))


def typical_ms(spans: Spans, kind: str) -> float:
    return statistics.median([end - start for start, end in spans[kind]] or [0.0])


def most_in_flight(spans: Spans) -> int:
    ends_ms = [end for _, end in spans["W"] or spans["B"]]
    return max(begun - bisect.bisect_right(ends_ms, start) for begun, (start, _) in enumerate(spans["F"], 1))


def slow_above_ms(forward_ms: Sequence[float]) -> float:
    return max(LEAST_SLOW_MS, SLOW_SHARE_OF_FORWARD * statistics.median(forward_ms))


def slow_stages(work_ms: Sequence[float]) -> list[int]:
    def is_slow(stage: int) -> bool:
        others_ms = statistics.median([*work_ms[:stage], *work_ms[stage + 1 :]])
        return work_ms[stage] > max(SLOW_STAGE_RATIO * others_ms, others_ms + LEAST_SLOW_MS)

    return list(filter(is_slow, range(len(work_ms))))
