import contextlib
import dataclasses
import itertools
import json
import random
import runpy
import statistics
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freeride.errors import FreeRideError
from freeride.schedule.graph import Graph
from freeride.schedule.greedy import greedy
from freeride.schedule.model import Job, Op, peak_in_flight
from freeride.schedule.planner import lower_bound_ms, plan, plan_warm_ups
from freeride.schedule.schedules import gpipe, one_f_one_b, stock_warm_ups, zero_bubble
from freeride.schedule.simulator import simulate
from tests.helpers import ROOT

pytestmark = pytest.mark.lane("untimed")

solve = runpy.run_path(str(ROOT / "bench/exact_schedule.py"))["solve"]
ROUNDING = 1 + 1e-12
SLOW_LINK = Job(12, *[(10,) * 4] * 3, (0, 0, 60))


@st.composite
def jobs(draw):
    stages = draw(st.integers(1, 5))
    times_ms = st.integers(0, 20) | st.floats(0, 60)

    def each(values, count):
        return st.tuples(*[values] * count)

    return Job(
        draw(st.integers(1, 10)),
        *(draw(each(times_ms, stages)) for _ in "FBW"),
        draw(each(times_ms, stages - 1)),
        draw(st.none() | each(st.integers(1, 8), stages)),
        draw(st.none() | each(times_ms, stages - 1)),
        draw(st.booleans()),
        draw(st.none() | each(times_ms, stages - 1)),
        draw(st.none() | each(times_ms, stages - 1)),
    )


def capped_job(seed, stages, micro_batches):
    draw = random.Random(seed)
    times_ms = [tuple(draw.randint(5, 15) for _ in range(stages)) for _ in "FBW"]
    delays_ms = tuple(draw.randint(0, 40) for _ in range(stages - 1))
    return Job(micro_batches, *times_ms, delays_ms, (draw.randint(stages, 2 * stages),) * stages)


def time_ms(job, schedule):
    """Infinite for a schedule that is over the cap or deadlocks."""
    with contextlib.suppress(FreeRideError):
        return simulate(job, schedule).iteration_ms
    return float("inf")


@settings(max_examples=80)
@given(jobs())
def test_a_plan_is_valid_within_the_cap_and_never_worse(job):
    current = greedy(job, "WFB")
    schedule = plan(job, current)
    for ops, kind in itertools.product(schedule, "FBW"):
        assert [op.micro_batch for op in ops if op.kind == kind] == list(range(job.micro_batches))
    assert all(peak <= cap for peak, cap in zip(peak_in_flight(schedule), job.caps, strict=True))
    rivals = [current, one_f_one_b(job), zero_bubble(job), zero_bubble(dataclasses.replace(job, max_in_flight=None))]
    iteration_ms = simulate(job, schedule).iteration_ms
    assert lower_bound_ms(job) / ROUNDING <= iteration_ms <= min(time_ms(job, rival) for rival in rivals) * ROUNDING


@settings(max_examples=80)
@given(jobs())
def test_every_move_leaves_a_valid_schedule_whose_time_the_graph_knows(job):
    graph, draw = Graph(job, greedy(job)), random.Random(0)
    for _ in range(10):
        assert graph.iteration_ms == pytest.approx(simulate(job, graph.schedule(graph.snapshot())).iteration_ms)
        if moves := list(graph.moves(draw)):
            graph.try_move(draw.choice(moves))


@settings(max_examples=80)
@given(jobs())
def test_warm_ups_are_within_the_cap_and_never_worse(job):
    schedule = one_f_one_b(job, plan_warm_ups(job))
    assert simulate(job, schedule).iteration_ms <= time_ms(job, one_f_one_b(job))


def test_warm_ups_deepen_only_as_far_as_the_link_needs():
    assert plan_warm_ups(dataclasses.replace(SLOW_LINK, link_delay_ms=(0, 0, 0))) == [4, 3, 2, 1]
    assert plan_warm_ups(SLOW_LINK) == [8, 7, 6, 1]
    assert time_ms(SLOW_LINK, one_f_one_b(SLOW_LINK, [8, 7, 6, 1])) == 15 * 30 + 2 * 60


def test_a_delay_one_way_needs_the_warm_ups_of_half_of_it_both_ways():
    one_way = dataclasses.replace(SLOW_LINK, link_delay_ms=(0, 0, 0), return_delay_ms=(0, 0, 120))
    assert plan_warm_ups(one_way) == plan_warm_ups(SLOW_LINK)


def test_a_plan_keeps_a_narrow_direction_busy_from_its_first_message_to_its_last():
    job = dataclasses.replace(SLOW_LINK, link_delay_ms=(0, 0, 0), return_transfer_ms=(0, 0, 50))
    first_departure_ms, way_home_ms = 5 * 10, 4 * 10
    assert time_ms(job, plan(job)) == first_departure_ms + 12 * 50 + way_home_ms


@pytest.mark.parametrize("seed", range(200, 206))
def test_warm_ups_match_an_exhaustive_search(seed):
    job = capped_job(seed, 4, 10)
    ranges = (range(stock, cap + 1) for stock, cap in zip(stock_warm_ups(job), job.caps, strict=True))
    possible = (each for each in itertools.product(*ranges) if list(each) == sorted(each, reverse=True))
    best_ms = min(time_ms(job, one_f_one_b(job, warm_ups)) for warm_ups in possible)
    assert time_ms(job, one_f_one_b(job, plan_warm_ups(job))) == best_ms


def test_plans_are_within_a_percent_of_the_proven_optimum_where_greedy_is_not():
    gaps = {plan: [], greedy: []}
    for job in (capped_job(seed, 3, 6) for seed in range(200, 208)):
        optimum = solve(job, time_ms(job, zero_bubble(job)) + 1, time_limit_s=100)
        assert optimum.is_proven
        assert time_ms(job, optimum.schedule) == pytest.approx(optimum.iteration_ms)
        for planner, each in gaps.items():
            each.append(time_ms(job, planner(job)) / optimum.iteration_ms - 1)
    assert min(gaps[plan]) > -1e-6
    assert statistics.fmean(gaps[plan]) < 0.01 < statistics.fmean(gaps[greedy])


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_agrees_with_trying_every_order(seed):
    job = capped_job(seed, 2, 2)
    pairs = [(Op(one, index), Op(other, index)) for one, other in ("FB", "BW") for index in range(2)]
    orders = [
        list(order)
        for order in itertools.permutations(sorted({op for pair in pairs for op in pair}))
        if all(order.index(one) < order.index(other) for one, other in pairs)
    ]
    best_ms = min(time_ms(job, list(schedule)) for schedule in itertools.product(orders, repeat=2))
    assert solve(job, 1000, time_limit_s=100).iteration_ms == pytest.approx(best_ms)


def test_the_current_schedule_is_kept_unless_another_is_faster_or_it_cannot_be_used():
    current = plan(dataclasses.replace(SLOW_LINK, max_in_flight=(12, 12, 12, 10)))  # another order that is as fast
    assert plan(SLOW_LINK) != current == plan(SLOW_LINK, current)

    capped = dataclasses.replace(SLOW_LINK, max_in_flight=(5,) * 4)
    backwards = [[Op(kind, 11 - index) for kind, index in ops] for ops in plan(capped)]
    for unusable in (current, gpipe(capped), backwards, current[:2], []):
        assert plan(capped, unusable) == plan(capped)


def test_every_process_finds_the_same_plan(monkeypatch):
    job = capped_job(1, 5, 15)
    program = f"from freeride.schedule.planner import Job, plan; print(plan({job!r}))"
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == str(plan(job))


@pytest.mark.exhaustive
def test_the_benchmark_reports_gaps_and_planning_times():
    report = json.loads(
        subprocess.check_output([sys.executable, ROOT / "bench/planner.py", "--cases=2", "--timed-jobs=1", "--json"])
    )
    assert len(report["cases"]) == 2
    assert report["gap_to_bound"]["adaptive"]["mean"] <= report["gap_to_bound"]["greedy"]["mean"]
    assert [row["stages"] for row in report["planning"]] == [4, 8, 64]
