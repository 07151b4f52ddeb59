"""What the ranks report of an iteration, and the model of the job that follows from it."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from freeride.adapt import monitor
from freeride.adapt.monitor import Direction, Link
from freeride.schedule.model import Job

CHANGE_TO_REPLAN = 0.2


class Report(NamedTuple):
    """One rank's iteration."""

    stage: int
    plan_number: int  # 0 is the stock schedule
    shape: int  # changes when the size or number of the micro-batches may have
    micro_batches: int
    forward_ms: float
    backward_ms: float
    weight_ms: float  # 0 if the backward was whole
    busy_span_ms: float
    whole_cap: int  # the most micro-batches in flight with a whole backward; 0 if it must be split
    split_cap: int  # the same with a split backward; 0 if it cannot be split
    link: Link | None = None  # to the next stage


@dataclass(frozen=True)
class Observation:
    """An iteration of the whole job. Replicas share one plan, so each figure is that of the worst."""

    plan_number: int
    shape: int
    micro_batches: int
    iteration_ms: float
    forward_ms: tuple[float, ...]
    backward_ms: tuple[float, ...]  # with W
    weight_shares: tuple[float, ...]  # W's share of the backward
    whole_caps: tuple[int, ...]
    split_caps: tuple[int, ...]
    forward_links: tuple[Direction, ...]
    backward_links: tuple[Direction, ...]
    replica_links: tuple[list[Link], ...]  # for each two neighbouring stages, the link of every replica

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Observation":
        first = reports[0]
        stages = [[each for each in reports if each.stage == stage] for stage in sorted({r.stage for r in reports})]
        slowest = [max(stage, key=lambda r: r.forward_ms + r.backward_ms + r.weight_ms) for stage in stages]
        links = tuple([report.link for report in stage if report.link] for stage in stages[:-1])
        return cls(
            first.plan_number,
            first.shape,
            first.micro_batches,
            iteration_ms=max(report.busy_span_ms for report in reports),
            forward_ms=tuple(r.forward_ms for r in slowest),
            backward_ms=tuple(r.backward_ms + r.weight_ms for r in slowest),
            weight_shares=tuple(r.weight_ms / (r.backward_ms + r.weight_ms) if r.weight_ms else 0.0 for r in slowest),
            whole_caps=tuple(min(first.micro_batches, *(r.whole_cap for r in stage)) for stage in stages),
            split_caps=tuple(min(first.micro_batches, *(r.split_cap for r in stage)) for stage in stages),
            forward_links=tuple(_slowest(link.forward for link in replicas) for replicas in links),
            backward_links=tuple(_slowest(link.backward for link in replicas) for replicas in links),
            replica_links=links,
        )

    @property
    def links(self) -> list[Link]:
        return [link for replicas in self.replica_links for link in replicas]

    @property
    def slow_links(self) -> list[Link]:
        limit_ms = monitor.slow_above_ms(self.forward_ms)
        return [link for link in self.links if link.latency_ms > limit_ms]

    @property
    def slow_stages(self) -> list[int]:
        return monitor.slow_stages([sum(times) for times in zip(self.forward_ms, self.backward_ms, strict=True)])

    def job(self, splits: Sequence[bool]) -> Job:
        """`splits` says on which stages the backward is split."""
        weight_ms, caps = [], []
        for stage, split in enumerate(splits):
            weight_ms.append(self.backward_ms[stage] * self.weight_shares[stage] if split else 0.0)
            caps.append(self.split_caps[stage] if split else self.whole_caps[stage])
        if not any(splits):
            caps[-1] = 1  # more gains nothing there, and DeepSpeed keeps one loss
        return Job(
            self.micro_batches,
            self.forward_ms,
            backward_ms=tuple(whole - weight for whole, weight in zip(self.backward_ms, weight_ms, strict=True)),
            weight_ms=tuple(weight_ms),
            max_in_flight=tuple(caps),
            link_delay_ms=tuple(link.delay_ms for link in self.forward_links),
            link_transfer_ms=tuple(link.transfer_ms for link in self.forward_links),
            return_delay_ms=tuple(link.delay_ms for link in self.backward_links),
            return_transfer_ms=tuple(link.transfer_ms for link in self.backward_links),
        )

    def resembles(self, other: "Observation") -> bool:
        return (self.whole_caps, self.split_caps) == (other.whole_caps, other.split_caps) and all(
            math.isclose(ours, theirs, rel_tol=CHANGE_TO_REPLAN, abs_tol=monitor.LEAST_SLOW_MS)
            for ours, theirs in zip(self._times_ms(), other._times_ms(), strict=True)
        )

    def _times_ms(self) -> list[float]:
        times_ms = [*self.forward_ms, *self.backward_ms]
        times_ms += [whole * share for whole, share in zip(self.backward_ms, self.weight_shares, strict=True)]
        for link in self.forward_links + self.backward_links:
            # A transfer that is shorter than an op forms no queue, and is as good as a delay.
            times_ms += [link.latency_ms, max(link.transfer_ms, min(self.forward_ms))]
        return times_ms


def steadied(recent: Sequence[Observation]) -> Observation:
    """Too much slack costs no time, so a delay that comes and goes is planned for at its worst."""
    return replace(
        recent[-1],
        forward_links=tuple(map(_slowest, zip(*(seen.forward_links for seen in recent), strict=True))),
        backward_links=tuple(map(_slowest, zip(*(seen.backward_links for seen in recent), strict=True))),
        forward_ms=tuple(map(statistics.median, zip(*(seen.forward_ms for seen in recent), strict=True))),
        backward_ms=tuple(map(statistics.median, zip(*(seen.backward_ms for seen in recent), strict=True))),
    )


def _slowest(directions: Iterable[Direction]) -> Direction:
    return max(directions, key=lambda direction: direction.latency_ms)
