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
    """Link i joins stages i and i + 1. Activations cross it after an F, and gradients come back after a B.

    A message occupies its direction of a link for `link_transfer_ms`, and arrives `link_delay_ms` later. With
    `serial_links` it occupies the link during the delay too. The way back is the same, unless `return_delay_ms` or
    `return_transfer_ms` is given. A micro-batch is in flight on a stage from the start of its F to the end of its W.
    """

    micro_batches: int
    forward_ms: tuple[float, ...]
    backward_ms: tuple[float, ...]
    weight_ms: tuple[float, ...]
    link_delay_ms: tuple[float, ...]
    max_in_flight: tuple[int, ...] | None = None
    link_transfer_ms: tuple[float, ...] | None = None
    serial_links: bool = False
    return_delay_ms: tuple[float, ...] | None = None
    return_transfer_ms: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        require_size(self.stages, self.micro_batches)
        _require_times("forward time", self.forward_ms, self.stages, "stage")
        _require_times("backward time", self.backward_ms, self.stages, "stage")
        _require_times("weight time", self.weight_ms, self.stages, "stage")
        for kind in "FB":
            _require_times("link delay", self._delays_ms(kind), self.stages - 1, "link")
            _require_times("transfer time", self._transfers_ms(kind), self.stages - 1, "link")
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
    def has_instant_links(self) -> bool:
        return not any(self.latency_ms("F") + self.latency_ms("B"))

    def with_instant_links(self) -> "Job":
        no_delays_ms = (0.0,) * (self.stages - 1)
        return Job(
            self.micro_batches, self.forward_ms, self.backward_ms, self.weight_ms, no_delays_ms, self.max_in_flight
        )

    def latency_ms(self, kind: str) -> list[float]:
        """By link: from the departure of an F's or a B's result to its arrival."""
        return list(map(sum, zip(self._delays_ms(kind), self._transfers_ms(kind), strict=True)))

    def busy_ms(self, kind: str) -> list[float]:
        """By link: from the departure of an F's or a B's result until the next one may follow it."""
        return self.latency_ms(kind) if self.serial_links else list(self._transfers_ms(kind))

    def _delays_ms(self, kind: str) -> tuple[float, ...]:
        if kind == "B" and self.return_delay_ms is not None:
            return self.return_delay_ms
        return self.link_delay_ms

    def _transfers_ms(self, kind: str) -> tuple[float, ...]:
        if kind == "B" and self.return_transfer_ms is not None:
            return self.return_transfer_ms
        return (0.0,) * (self.stages - 1) if self.link_transfer_ms is None else self.link_transfer_ms


def receiver_of(stage: int, kind: str, stages: int) -> int | None:
    """The stage to which an op of this kind sends its result."""
    receiver = {"F": stage + 1, "B": stage - 1}.get(kind)
    return receiver if receiver in range(stages) else None


def sender_of(stage: int, kind: str, stages: int) -> int | None:
    """The stage from which an op of this kind gets its input."""
    sender = {"F": stage - 1, "B": stage + 1}.get(kind)
    return sender if sender in range(stages) else None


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
