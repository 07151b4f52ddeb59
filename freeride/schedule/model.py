"""A pipeline job's times, and the order in which its stages work."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from freeride.errors import FreeRideError

MAX_STAGES = 256
MAX_STAGE_MICRO_BATCHES = 65_536
MAX_TIME_MS = 1e9


class Op(NamedTuple):
    kind: str  # F: forward; B: the input's gradient; W: the weights' gradient
    micro_batch: int


Schedule = list[list[Op]]
"""One list a stage. In a schedule with no W, B includes W."""


@dataclass(frozen=True)
class Job:
    """Link i joins stages i and i + 1, and is the same both ways.

    A message occupies its direction of a link for `link_transfer_ms`, and arrives `link_delay_ms` later. With
    `serial_links` it occupies the link during the delay too. A micro-batch is in flight on a stage from the start of
    its F to the end of its W.
    """

    micro_batches: int
    forward_ms: tuple[float, ...]
    backward_ms: tuple[float, ...]
    weight_ms: tuple[float, ...]
    link_delay_ms: tuple[float, ...]
    max_in_flight: tuple[int, ...] | None = None
    link_transfer_ms: tuple[float, ...] | None = None
    serial_links: bool = False

    def __post_init__(self) -> None:
        require_size(self.stages, self.micro_batches)
        _require_times("forward time", self.forward_ms, self.stages, "stage")
        _require_times("backward time", self.backward_ms, self.stages, "stage")
        _require_times("weight time", self.weight_ms, self.stages, "stage")
        _require_times("link delay", self.link_delay_ms, self.stages - 1, "link")
        if self.link_transfer_ms is not None:
            _require_times("transfer time", self.link_transfer_ms, self.stages - 1, "link")
        if self.max_in_flight is not None:
            _require_length("cap on micro-batches in flight", self.max_in_flight, self.stages, "stage")
            if min(self.max_in_flight) < 1:
                raise FreeRideError("a cap on micro-batches in flight must be at least 1")

    @property
    def stages(self) -> int:
        return len(self.forward_ms)

    @property
    def caps(self) -> list[int]:
        """The most micro-batches that each stage can have in flight."""
        return [min(cap, self.micro_batches) for cap in self.max_in_flight or [self.micro_batches] * self.stages]

    @property
    def link_latency_ms(self) -> list[float]:
        """From a message's departure to its arrival."""
        transfers_ms = self.link_transfer_ms or [0.0] * (self.stages - 1)
        return [delay_ms + transfer_ms for delay_ms, transfer_ms in zip(self.link_delay_ms, transfers_ms, strict=True)]

    @property
    def link_busy_ms(self) -> list[float]:
        """From a message's departure until the next one may follow it."""
        return self.link_latency_ms if self.serial_links else list(self.link_transfer_ms or [0.0] * (self.stages - 1))


def splits_backward(schedule: Schedule) -> bool:
    return any(op.kind == "W" for ops in schedule for op in ops)


def peak_in_flight(schedule: Schedule) -> list[int]:
    change = {"F": 1, "W" if splits_backward(schedule) else "B": -1}
    return [max(itertools.accumulate((change.get(op.kind, 0) for op in ops), initial=0)) for ops in schedule]


def require_size(stages: int, micro_batches: int) -> None:
    if not 1 <= stages <= MAX_STAGES:
        raise FreeRideError(f"a job has from 1 to {MAX_STAGES} stages, not {stages}")
    if micro_batches < 1:
        raise FreeRideError(f"a job has at least 1 micro-batch, not {micro_batches}")
    if stages * micro_batches > MAX_STAGE_MICRO_BATCHES:
        raise FreeRideError(
            f"stages × micro-batches may be at most {MAX_STAGE_MICRO_BATCHES:,}, not {stages * micro_batches:,}"
        )


def _require_length(name: str, values: Sequence[float], count: int, each: str) -> None:
    if len(values) != count:
        raise FreeRideError(f"give one {name} a {each}: {count}, not {len(values)}")


def _require_times(name: str, times_ms: Sequence[float], count: int, each: str) -> None:
    _require_length(name, times_ms, count, each)
    for time_ms in times_ms:
        if not 0 <= time_ms <= MAX_TIME_MS:
            raise FreeRideError(f"a {name} must be from 0 to {MAX_TIME_MS:,.0f} ms, not {time_ms:g}")
