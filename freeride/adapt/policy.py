"""Decides, from each iteration's measurements, which schedule the job runs. It has no I/O and no clock."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from freeride.adapt.delegations import Delegations
from freeride.adapt.observation import Observation, steadied
from freeride.errors import FreeRideError
from freeride.schedule import planner, transfer_order
from freeride.schedule.model import Schedule
from freeride.schedule.schedules import one_f_one_b
from freeride.schedule.simulator import simulate

GAIN_TO_ADAPT = 0.05
GAIN_TO_REPLAN = 0.03
UNMEASURED_WEIGHT_SHARE = 0.5
# The rest count iterations.
REMEMBERED = 3
TRIAL = 3
# Delegated transfers take another path than the trainer's own, so now and then the other is measured again.
RECHECK_AFTER = 200


class Plan(NamedTuple):
    number: int
    shape: int
    schedule: Schedule
    splits: list[bool]  # by stage; on the others B includes W, and W is skipped
    predicted_ms: float
    receives: transfer_order.Receives
    delegated: list[int]  # each link by its upstream rank


class Policy:
    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._plans_made = 0
        self._shape = 0
        self._delegations = Delegations()
        self._weight_shares: dict[int, float] = {}
        self._recent: deque[Observation] = deque(maxlen=REMEMBERED)
        self._last_stock: Observation | None = None  # the last one that was planned for
        self._planned_for: Observation | None = None
        self._age = 0  # iterations seen since the last change between stock and adapted
        self._best_adapted_ms = math.inf

    def observe(self, seen: Observation) -> Plan | None:
        """The plan from now on; None is the stock schedule."""
        if seen.shape != self._shape:
            self._shape, self._last_stock = seen.shape, None
            self._switch(None)
        if seen.plan_number != (self.plan.number if self.plan else 0):
            return self.plan  # that iteration began before the last decision took effect
        self._age += 1
        self._weight_shares |= {stage: share for stage, share in enumerate(seen.weight_shares) if share}
        shares = (self._weight_shares.get(stage, UNMEASURED_WEIGHT_SHARE) for stage in range(len(seen.forward_ms)))
        seen = replace(seen, weight_shares=tuple(shares))
        self._delegations.observe(seen)
        if self.plan is None:
            self._consider_adapting(seen)
        else:
            self._review(self.plan, seen)
        if self.plan is None:
            self._delegations.clear()
        return self.plan

    def _consider_adapting(self, seen: Observation) -> None:
        if not seen.slow_links:
            self._last_stock = None
            return
        if not self._delegations.ranks:
            return
        if self._last_stock and self._last_stock.resembles(seen) and self._age < RECHECK_AFTER:
            return
        self._last_stock = seen
        best = self._best_plan(seen)
        self._switch(best if best and best.predicted_ms < (1 - GAIN_TO_ADAPT) * seen.iteration_ms else None)
        self._recent.append(seen)

    def _review(self, plan: Plan, seen: Observation) -> None:
        assert self._last_stock
        self._best_adapted_ms = min(self._best_adapted_ms, seen.iteration_ms)
        if self._age == TRIAL and self._best_adapted_ms > self._last_stock.iteration_ms:
            self._switch(None)  # and not again while things look the same
        elif not self._delegations.ranks or self._age >= RECHECK_AFTER:
            self._switch(None)
            self._last_stock = None
        else:
            self._recent.append(seen)
            self._consider_replanning(plan, steadied(self._recent))

    def _consider_replanning(self, plan: Plan, seen: Observation) -> None:
        assert self._planned_for
        if plan.delegated != self._delegations.ranks:
            self._plans_made += 1
            self.plan = plan._replace(number=self._plans_made, delegated=self._delegations.ranks)
        if seen.resembles(self._planned_for):
            return
        current_ms, best = _time_ms(seen, plan), self._best_plan(seen)
        if best and best.predicted_ms < (1 - GAIN_TO_REPLAN) * current_ms:
            self.plan = best
        elif current_ms == math.inf:
            self._switch(None)

    def _switch(self, plan: Plan | None) -> None:
        self.plan, self._age, self._best_adapted_ms = plan, 0, math.inf
        self._recent.clear()

    def _best_plan(self, seen: Observation) -> Plan | None:
        self._planned_for = seen
        self._plans_made += 1
        return min(self._candidates(seen), key=lambda plan: plan.predicted_ms, default=None)

    def _candidates(self, seen: Observation) -> Iterator[Plan]:
        """A split backward takes more memory, so where that is short a deeper warm-up may do better."""
        if all(seen.whole_caps):
            yield self._plan(seen, splits=[False] * len(seen.whole_caps))
        if any(seen.split_caps):
            yield self._plan(seen, splits=[cap > 0 for cap in seen.split_caps])

    def _plan(self, seen: Observation, splits: list[bool]) -> Plan:
        job = seen.job(splits)
        schedule = planner.plan(job) if any(splits) else one_f_one_b(job, planner.plan_warm_ups(job))
        predicted_ms = simulate(job, schedule).iteration_ms
        receives = transfer_order.receives(job, schedule)
        return Plan(self._plans_made, seen.shape, schedule, splits, predicted_ms, receives, self._delegations.ranks)


def _time_ms(seen: Observation, plan: Plan) -> float:
    try:
        return simulate(seen.job(plan.splits), plan.schedule).iteration_ms
    except FreeRideError:  # it no longer fits in memory
        return math.inf
