"""Fits a schedule to a job's times, links and cap. The same input gives the same plan on every rank."""

import itertools
import math
from collections.abc import Iterator

from freeride.errors import FreeRideError
from freeride.schedule import search
from freeride.schedule.greedy import greedy
from freeride.schedule.model import Job, Op, Schedule, splits_backward
from freeride.schedule.schedules import one_f_one_b, stock_warm_ups, zero_bubble
from freeride.schedule.simulator import simulate, time_ms

_WARM_UP_OPS_SIMULATED = 16_000
_BISECTIONS = 20


def plan(job: Job, current: Schedule | None = None) -> Schedule:
    """A schedule with a split backward, in which F, B and W each keep micro-batch order.

    It is never slower than `current`, 1F1B or zero-bubble, where those keep that order and fit the cap. It keeps the
    order of `current` unless another is faster.
    """
    bound_ms, best_ms = lower_bound_ms(job), math.inf
    for schedule in _first_guesses(job, current):
        if (iteration_ms := time_ms(job, schedule)) < best_ms:
            best, best_ms = schedule, iteration_ms
        if best_ms <= bound_ms:
            return best
    return search.improve(job, best, bound_ms)


def lower_bound_ms(job: Job) -> float:
    """A stage waits for its first forward, and then has all its work to do."""
    hops_ms = map(sum, zip(job.forward_ms, job.latency_ms("F"), strict=False))
    starts_ms = itertools.accumulate(hops_ms, initial=0.0)
    return max(start + job.micro_batches * work for start, work in zip(starts_ms, _work_ms(job), strict=True))


def plan_warm_ups(job: Job) -> list[int]:
    """Warm-ups for `one_f_one_b`, under the cap, and never slower than the stock ones where those fit.

    Of two that are as fast, it takes the one that needs less memory.
    """
    deepest = list(itertools.accumulate(job.caps, min))
    shallowest = list(map(min, stock_warm_ups(job), deepest))
    costs: dict[tuple[int, ...], tuple[float, int]] = {}

    def cost(warm_ups: list[int]) -> tuple[float, int]:
        key = tuple(warm_ups)
        if key not in costs:
            iteration_ms = time_ms(job, one_f_one_b(job, warm_ups))
            rounded_ms = float(f"{iteration_ms:.9e}")  # so that a rounding error breaks no tie
            costs[key] = rounded_ms, sum(warm_ups)
        return costs[key]

    def descend(warm_ups: list[int]) -> list[int]:
        while True:
            nearby = itertools.takewhile(lambda _: len(costs) < tries, _neighbours(warm_ups, shallowest, deepest))
            if (better := next((each for each in nearby if cost(each) < cost(warm_ups)), None)) is None:
                return warm_ups
            warm_ups = better

    tries = _WARM_UP_OPS_SIMULATED // (2 * job.stages * job.micro_batches)
    starts = [shallowest, list(map(max, _steady_warm_ups(job, deepest), shallowest)), [*deepest[:-1], 1]]
    return min(map(descend, sorted(starts, key=cost)), key=cost)


def _first_guesses(job: Job, current: Schedule | None) -> Iterator[Schedule]:
    if current is not None and _is_usable(job, current):
        yield _split(current)
    if all(warm_up <= cap for warm_up, cap in zip(stock_warm_ups(job), job.caps, strict=True)):
        yield _split(one_f_one_b(job))
    yield zero_bubble(job)
    if not job.has_instant_links:  # or it is zero-bubble again
        yield greedy(job, "BFW")
    yield greedy(job, "FBW")


def _is_usable(job: Job, schedule: Schedule) -> bool:
    try:
        simulate(job, schedule)
    except FreeRideError:
        return False
    chains = ([op.micro_batch for op in ops if op.kind == kind] for ops in schedule for kind in "FBW")
    return all(chain == sorted(chain) for chain in chains)


def _split(schedule: Schedule) -> Schedule:
    if splits_backward(schedule):
        return schedule
    parts = {op: [op, Op("W", op.micro_batch)] if op.kind == "B" else [op] for op in schedule[0]}
    return [[part for op in ops for part in parts[op]] for ops in schedule]


def _work_ms(job: Job) -> list[float]:
    return list(map(sum, zip(job.forward_ms, job.backward_ms, job.weight_ms, strict=True)))


def _steady_warm_ups(job: Job, deepest: list[int]) -> list[int]:
    """The warm-ups that give the shortest period between micro-batches, once the pipeline is full.

    A round trip from stage i to stage k must fit in warm_ups[i] − warm_ups[k] + 1 periods.
    """
    work_ms = _work_ms(job)
    hops_ms = map(sum, zip(work_ms, job.latency_ms("F"), job.latency_ms("B"), strict=False))
    depths_ms = list(itertools.accumulate(hops_ms, initial=0.0))

    def needed(period_ms: float) -> list[int]:
        warm_ups = [1] * job.stages
        for near in reversed(range(job.stages - 1)):
            for far in range(near + 1, job.stages):
                periods = min((depths_ms[far] - depths_ms[near] + work_ms[far]) / period_ms, job.micro_batches)
                warm_ups[near] = max(warm_ups[near], warm_ups[far] + max(math.ceil(periods - 1e-9) - 1, 0))
        return [min(warm_up, job.micro_batches) for warm_up in warm_ups]

    low_ms, high_ms = max(*work_ms, *job.busy_ms("F"), *job.busy_ms("B"), 1e-9), depths_ms[-1] + work_ms[-1]
    best, period_ms = [1] * job.stages, low_ms
    for _ in range(_BISECTIONS):
        warm_ups = needed(period_ms)
        if all(warm_up <= most for warm_up, most in zip(warm_ups, deepest, strict=True)):
            best, high_ms = warm_ups, period_ms
        else:
            low_ms = period_ms
        if high_ms <= low_ms:
            break
        period_ms = (low_ms + high_ms) / 2
    return best


def _neighbours(warm_ups: list[int], shallowest: list[int], deepest: list[int]) -> Iterator[list[int]]:
    """One deeper or shallower on a run of stages, which moves slack from one link to another."""
    for start, stop in itertools.combinations(range(len(warm_ups)), 2):
        for change in (1, -1):
            changed = [warm_up + change * (start <= stage < stop) for stage, warm_up in enumerate(warm_ups)]
            changed = list(map(max, map(min, changed, deepest), shallowest))
            if changed == sorted(changed, reverse=True):
                yield changed
