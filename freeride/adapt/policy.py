"""Decides, from each iteration's measurements, which schedule the job runs. It has no I/O and no clock."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from freeride.adapt import monitor
from freeride.errors import FreeRideError
from freeride.schedule import planner
from freeride.schedule.model import Job, Schedule
from freeride.schedule.schedules import one_f_one_b
from freeride.schedule.simulator import simulate

GAIN_TO_ADAPT = 0.05
GAIN_TO_REPLAN = 0.03
CHANGE_TO_REPLAN = 0.2
HEALTHY_SHARE = 0.25  # of the delay that it adapted for: the way through the host adds some of its own
# The rest count iterations.
REMEMBERED = 3
TRIAL = 3
HEALTHY_TO_RETURN = 3
RELAPSE_WITHIN = 2
# Delegated transfers take another path than the trainer's own, so now and then the other is measured again.
RECHECK_AFTER = 200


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
    whole_cap: int  # 0 if the backward must be split
    split_cap: int  # 0 if it cannot be
    link_delay_ms: float = 0.0  # to the next stage
    link_ranks: Sequence[int] = ()


class Plan(NamedTuple):
    number: int
    shape: int
    schedule: Schedule
    splits: Sequence[bool]  # on the other stages B includes W, and W is skipped
    predicted_ms: float


@dataclass(frozen=True)
class Picture:
    """An iteration of the whole job. Replicas share one plan, so each figure is that of the worst."""

    plan_number: int
    shape: int
    micro_batches: int
    iteration_ms: float
    forward_ms: tuple[float, ...]
    backward_ms: tuple[float, ...]  # with W
    weight_shares: tuple[float, ...]
    whole_caps: tuple[int, ...]
    split_caps: tuple[int, ...]
    delays_ms: tuple[float, ...]
    link_ranks: tuple[Sequence[int], ...]

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Picture":
        first = reports[0]
        stages = [[each for each in reports if each.stage == stage] for stage in sorted({r.stage for r in reports})]
        slowest = [max(stage, key=lambda r: r.forward_ms + r.backward_ms + r.weight_ms) for stage in stages]
        links = [max(stage, key=lambda r: r.link_delay_ms) for stage in stages[:-1]]
        return cls(
            first.plan_number,
            first.shape,
            first.micro_batches,
            iteration_ms=max(report.busy_span_ms for report in reports),
            forward_ms=tuple(r.forward_ms for r in slowest),
            backward_ms=tuple(r.backward_ms + r.weight_ms for r in slowest),
            weight_shares=tuple(r.weight_ms and r.weight_ms / (r.backward_ms + r.weight_ms) for r in slowest),
            whole_caps=tuple(min(first.micro_batches, *(r.whole_cap for r in stage)) for stage in stages),
            split_caps=tuple(min(first.micro_batches, *(r.split_cap for r in stage)) for stage in stages),
            delays_ms=tuple(report.link_delay_ms for report in links),
            link_ranks=tuple(report.link_ranks for report in links),
        )

    @property
    def slow_links(self) -> list[int]:
        return monitor.slow_links(self.delays_ms, self.forward_ms)

    @property
    def slow_stages(self) -> list[int]:
        return monitor.slow_stages([sum(times) for times in zip(self.forward_ms, self.backward_ms, strict=True)])

    def job(self, splits: Sequence[bool]) -> Job:
        weight_ms, caps = [], []
        for stage, split in enumerate(splits):
            weight_ms.append(self.backward_ms[stage] * self.weight_shares[stage] if split else 0.0)
            caps.append((self.split_caps if split else self.whole_caps)[stage])
        if not any(splits):
            caps[-1] = 1  # more gains nothing there, and DeepSpeed keeps one loss
        backward_ms = tuple(whole - weight for whole, weight in zip(self.backward_ms, weight_ms, strict=True))
        return Job(self.micro_batches, self.forward_ms, backward_ms, tuple(weight_ms), self.delays_ms, tuple(caps))

    def resembles(self, other: "Picture") -> bool:
        return (self.whole_caps, self.split_caps) == (other.whole_caps, other.split_caps) and all(
            math.isclose(ours, theirs, rel_tol=CHANGE_TO_REPLAN, abs_tol=monitor.LEAST_SLOW_MS)
            for ours, theirs in zip(self._times_ms(), other._times_ms(), strict=True)
        )

    def _times_ms(self) -> tuple[float, ...]:
        weight_ms = (whole * share for whole, share in zip(self.backward_ms, self.weight_shares, strict=True))
        return (*self.forward_ms, *self.backward_ms, *weight_ms, *self.delays_ms)


class Policy:
    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._plans_made = 0
        self._shape = 0
        self._weight_shares: dict[int, float] = {}
        self._recent: deque[Picture] = deque(maxlen=REMEMBERED)
        self._last_stock: Picture | None = None  # the last one that was planned for
        self._planned_for: Picture | None = None
        self._age = 0  # iterations seen since the last change between stock and adapted
        self._best_adapted_ms = math.inf
        self._healthy_streak = 0
        self._healthy_to_return = HEALTHY_TO_RETURN
        self._returned_as_healthy = False

    def observe(self, seen: Picture) -> Plan | None:
        """The plan from now on; None is the stock schedule."""
        if seen.shape != self._shape:
            self._shape, self._last_stock = seen.shape, None
            self._switch(None)
        if seen.plan_number != (self.plan.number if self.plan else 0):
            return self.plan  # that iteration began before the last decision took effect
        self._age += 1
        self._weight_shares |= {stage: share for stage, share in enumerate(seen.weight_shares) if share}
        seen = replace(seen, weight_shares=tuple(self._weight_shares.get(s, 0.5) for s in range(len(seen.forward_ms))))
        if self.plan is None:
            self._consider_adapting(seen)
        else:
            self._review(self.plan, seen)
        return self.plan

    def _consider_adapting(self, seen: Picture) -> None:
        if not seen.slow_links:
            self._last_stock = None
            return
        if self._last_stock and self._last_stock.resembles(seen) and self._age < RECHECK_AFTER:
            return
        # A link that is slow only on the trainer's own path looks healthy when delegated.
        relapsed = self._returned_as_healthy and self._age <= RELAPSE_WITHIN
        self._healthy_to_return = min(4 * self._healthy_to_return, RECHECK_AFTER) if relapsed else HEALTHY_TO_RETURN
        self._last_stock = seen
        best = self._best_plan(seen)
        self._switch(best if best and best.predicted_ms < (1 - GAIN_TO_ADAPT) * seen.iteration_ms else None)
        self._recent.append(seen)

    def _review(self, plan: Plan, seen: Picture) -> None:
        assert self._last_stock and self._planned_for
        self._best_adapted_ms = min(self._best_adapted_ms, seen.iteration_ms)
        looks_healthy = not seen.slow_links or max(seen.delays_ms) < HEALTHY_SHARE * max(self._last_stock.delays_ms)
        self._healthy_streak = self._healthy_streak + 1 if looks_healthy else 0
        if self._age == TRIAL and self._best_adapted_ms > self._last_stock.iteration_ms:
            self._switch(None)  # and not again while things look the same
        elif (healthy := self._healthy_streak >= self._healthy_to_return) or self._age >= RECHECK_AFTER:
            self._switch(None)
            self._last_stock, self._returned_as_healthy = None, healthy
        else:
            self._recent.append(seen)
            seen = _steadied(self._recent)
            if not seen.resembles(self._planned_for):
                current_ms, best = _time_ms(seen, plan), self._best_plan(seen)
                if best and best.predicted_ms < (1 - GAIN_TO_REPLAN) * current_ms:
                    self.plan = best
                elif current_ms == math.inf:
                    self._switch(None)

    def _switch(self, plan: Plan | None) -> None:
        self.plan, self._age, self._healthy_streak, self._best_adapted_ms = plan, 0, 0, math.inf
        self._returned_as_healthy = False
        self._recent.clear()

    def _best_plan(self, seen: Picture) -> Plan | None:
        self._planned_for = seen
        self._plans_made += 1
        return min(self._candidates(seen), key=lambda plan: plan.predicted_ms, default=None)

    def _candidates(self, seen: Picture) -> Iterator[Plan]:
        """A split backward takes more memory, so where that is short a deeper warm-up may do better."""
        choices = [[False] * len(seen.whole_caps)] if all(seen.whole_caps) else []
        choices += [list(map(bool, seen.split_caps))] if any(seen.split_caps) else []
        for splits in choices:
            job = seen.job(splits)
            schedule = planner.plan(job) if any(splits) else one_f_one_b(job, planner.plan_warm_ups(job))
            yield Plan(self._plans_made, seen.shape, schedule, splits, simulate(job, schedule).iteration_ms)


def _steadied(recent: Sequence[Picture]) -> Picture:
    """Too much slack costs no time, so a delay that comes and goes is planned for at its worst."""
    return replace(
        recent[-1],
        delays_ms=tuple(map(max, zip(*(seen.delays_ms for seen in recent), strict=True))),
        forward_ms=tuple(map(statistics.median, zip(*(seen.forward_ms for seen in recent), strict=True))),
        backward_ms=tuple(map(statistics.median, zip(*(seen.backward_ms for seen in recent), strict=True))),
    )


def _time_ms(seen: Picture, plan: Plan) -> float:
    try:
        return simulate(seen.job(plan.splits), plan.schedule).iteration_ms
    except FreeRideError:  # it no longer fits in memory
        return math.inf
