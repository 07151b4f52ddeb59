"""The link monitor and the policy, against simulated pipelines."""

import dataclasses

import pytest

from freeride.adapt import monitor, policy, status
from freeride.adapt.memory import MemoryBudget
from freeride.adapt.monitor import Direction, Link, Ping, Timings
from freeride.adapt.observation import Observation, Report
from freeride.adapt.policy import Policy
from freeride.schedule.model import Job, peak_in_flight
from freeride.schedule.planner import plan as best_plan
from freeride.schedule.schedules import gpipe, one_f_one_b, zero_bubble
from freeride.schedule.simulator import simulate

pytestmark = pytest.mark.lane("untimed")

HEALTHY, SLOW = (0, 0, 0), (0, 0, 60)
CLOCK_STEP_MS = 1000  # each stage's clock is so far ahead of the one before


def job_with(delays_ms, op_ms=(10,) * 4, **links):
    return Job(12, op_ms, op_ms, op_ms, delays_ms, **links)


def timings_of(job, schedule):
    spans = [{kind: [] for kind in "FBW"} for _ in range(4)]
    for op in sorted(simulate(job, schedule).ops, key=lambda op: op.micro_batch):
        ahead_ms = CLOCK_STEP_MS * op.stage
        spans[op.stage][op.kind].append((op.start_ms + ahead_ms, op.end_ms + ahead_ms))
    return [Timings(CLOCK_STEP_MS * stage, own, {}, {}) for stage, own in enumerate(spans)]


def measure(timings, link, ping_ms=(0, 0), clock_error_ms=0):
    ping = Ping(0, CLOCK_STEP_MS + ping_ms[0], sum(ping_ms))
    return monitor.directions(*timings[link : link + 2], CLOCK_STEP_MS + clock_error_ms, ping)


@pytest.mark.parametrize("order", [one_f_one_b, zero_bubble])
@pytest.mark.parametrize("delays_ms", [HEALTHY, SLOW, (30, 5, 0)])
@pytest.mark.parametrize("slow_stage", [None, 0, 1, 3])
def test_the_monitor_finds_each_delay_whichever_stage_is_slow(order, delays_ms, slow_stage):
    job = job_with(delays_ms, tuple(40 if stage == slow_stage else 10 for stage in range(4)))
    timings = timings_of(job, order(job))
    for link, delay_ms in enumerate(delays_ms):
        assert measure(timings, link, (delay_ms, delay_ms)) == (Direction(delay_ms), Direction(delay_ms))
    work_ms = [sum(monitor.typical_ms(own.spans, kind) for kind in "FBW") for own in timings]
    assert monitor.slow_stages(work_ms) == ([] if slow_stage is None else [slow_stage])
    assert [monitor.most_in_flight(own.spans) for own in timings] == peak_in_flight(order(job))


@pytest.mark.parametrize("order", [one_f_one_b, gpipe])
@pytest.mark.parametrize("link", range(3))
@pytest.mark.parametrize(
    "expected",
    [
        (Direction(), Direction(0, 28)),
        (Direction(0, 28), Direction()),
        (Direction(), Direction(40)),
        (Direction(15, 21), Direction(5, 25)),
    ],
)
def test_the_monitor_tells_the_directions_apart_and_bandwidth_from_delay(order, link, expected):
    def on_the_link(value):
        return tuple(value if each == link else 0 for each in range(3))

    forward, backward = expected
    job = job_with(
        on_the_link(forward.delay_ms),
        link_transfer_ms=on_the_link(forward.transfer_ms),
        return_delay_ms=on_the_link(backward.delay_ms),
        return_transfer_ms=on_the_link(backward.transfer_ms),
    )
    timings = timings_of(job, order(job))
    assert measure(timings, link, (forward.delay_ms, backward.delay_ms)) == expected
    assert {measure(timings, other) for other in range(3) if other != link} == {(Direction(), Direction())}


def test_a_delegated_link_is_measured_by_its_arrivals_even_when_the_plan_hides_it():
    job = job_with((0, 0, 7), link_transfer_ms=(0, 0, 21))
    timings = timings_of(job, best_plan(job))
    arrivals_ms, free_ms = [], 0
    for _, end_ms in timings[2].spans["F"]:
        free_ms = max(free_ms, end_ms) + 21
        arrivals_ms.append(free_ms + 7 + CLOCK_STEP_MS)
    timings[3] = timings[3]._replace(arrivals_ms={"F": arrivals_ms}, message_bytes={"F": 1000})
    assert measure(timings, 2, (7, 7))[0] == Direction(7, 21, 1000)


@pytest.mark.parametrize("clock_error_ms", [-8, 8])
def test_a_wrong_clock_offset_makes_no_healthy_link_slow(clock_error_ms):
    job = job_with(HEALTHY)
    assert measure(timings_of(job, one_f_one_b(job)), 2, clock_error_ms=clock_error_ms) == (Direction(), Direction())


def test_a_stage_that_begins_late_is_no_slow_link():
    job = job_with(HEALTHY, (10, 10, 10, 40))
    timings = timings_of(dataclasses.replace(job, link_delay_ms=(0, 0, 50), return_delay_ms=HEALTHY), gpipe(job))
    timings[3] = timings[3]._replace(start_ms=timings[3].spans["F"][0][0])
    assert measure(timings, 2) == (Direction(), Direction())


def test_a_clock_offset_comes_from_the_quickest_fresh_ping():
    offset = monitor.ClockOffset()
    for ping in ((0, 900, 0), (20_000, 20_501, 20_002), (21_000, 21_560, 21_061)):
        offset.add(Ping(*ping))
    assert offset.ms == 500


def observation(plan, job, time_ms, caps):
    op_ms = (10, 10, 10) if plan and any(plan.splits) else (10, 20, 0)
    links = [Link(link, link + 1, Direction(ms), Direction(ms)) for link, ms in enumerate(job.link_delay_ms)]
    return Observation.of(
        [
            Report(stage, plan.number if plan else 0, 1, 12, *op_ms, time_ms, *caps, link)
            for stage, link in enumerate([*links, None])
        ]
    )


def run(trace, *, delegated=None, adapted_penalty=1, caps=lambda _: (12, 12)):
    """Each iteration's plan and time. `delegated` replaces the delays of the delegated links."""
    deciding, plans, times_ms = Policy(), [None, None], []
    for number, delays_ms in enumerate(trace):
        plan = plans[number]
        if plan and delegated:
            delays_ms = tuple((delegated if link in plan.delegated else delays_ms)[link] for link in range(3))
        job = job_with(delays_ms)
        time_ms = simulate(job, plan.schedule if plan else one_f_one_b(job)).iteration_ms
        times_ms.append(time_ms * (adapted_penalty if plan else 1))
        plans.append(deciding.observe(observation(plan, job, times_ms[-1], caps(number))))
    return plans[:-2], times_ms


def switches(plans):
    return [number for number in range(1, len(plans)) if plans[number] is not plans[number - 1]]


def test_it_adapts_after_two_slow_iterations_and_returns_after_four_healthy_ones():
    plans, times_ms = run([HEALTHY] * 3 + [SLOW] * 7 + [HEALTHY] * 8)
    assert switches(plans) == [5, 14]
    assert times_ms[2:7] == [450, 1170, 1170, 450, 450]


def test_the_delay_of_the_way_through_the_host_does_not_hide_a_recovery():
    assert switches(run([SLOW] * 4 + [HEALTHY] * 8, delegated=(5, 5, 5))[0])[:2] == [2, 6]


def test_with_a_whole_backward_it_deepens_the_warm_up():
    assert run([SLOW] * 3, caps=lambda _: (12, 0))[1] == [1170, 1170, 570]


def test_a_delay_that_comes_and_goes_causes_one_switch():
    assert switches(run([SLOW, HEALTHY, (0, 0, 50)] * 10)[0]) == [2]


def test_a_link_that_seems_a_little_slow_once_causes_no_switch():
    assert switches(run([(0, 4, 0), HEALTHY] * 4)[0]) == []
    assert switches(run([(0, 4, 0)] * 4)[0]) == [3]


def test_links_that_seem_a_little_slow_in_turns_cause_no_switch():
    assert switches(run([(0, 4, 0), (4, 0, 0)] * 4)[0]) == []


@pytest.mark.parametrize(("first", "iterations", "expected"), [(0, 1, {(2,)}), (4, 1, {(2,)}), (4, 2, {(2,), (1, 2)})])
def test_beside_a_slow_link_one_that_seems_a_little_slow_is_not_delegated_at_first_sight(first, iterations, expected):
    narrow, busy_host = (0, 0, 22), (0, 7, 22)
    plans, _ = run([narrow] * first + [busy_host] * iterations + [narrow] * 4)
    assert {tuple(plan.delegated) for plan in plans if plan} == expected


def test_a_delay_that_moves_gets_a_new_plan():
    plans, times_ms = run([(0, 0, 10)] * 6 + [(80, 0, 0)] * 8, caps=lambda _: (12, 0))
    assert switches(plans) == [2, 8, 11]
    assert [plans[number].delegated for number in switches(plans)] == [[2], [0, 2], [0]]
    assert times_ms[-1] < times_ms[7]


@pytest.mark.parametrize(("delays_ms", "expected"), [((5, 0, 60), [2]), ((20, 0, 60), [0, 2]), ((40, 0, 400), [0, 2])])
def test_a_link_that_is_a_little_slow_beside_a_much_slower_one_is_not_delegated(delays_ms, expected):
    assert run([delays_ms] * 3)[0][2].delegated == expected


def test_a_link_that_was_slow_once_returns_although_the_way_through_the_host_is_slow():
    plans, _ = run([(20, 0, 60)] + [SLOW] * 8, delegated=(10, 10, 70))
    assert [plans[number].delegated for number in switches(plans)] == [[0, 2], [2]]


def test_links_that_turn_a_little_slow_do_not_keep_the_job_adapted_after_the_slow_one_has_recovered():
    plans, _ = run([SLOW] * 4 + [(4, 4, 4)] * 5)
    assert plans[7].delegated == [2]
    assert plans[8] is None


def test_status_says_which_direction_is_slow_and_which_links_are_delegated():
    plan = run([SLOW] * 3)[0][2]
    seen = observation(plan, job_with(HEALTHY), 450, (12, 12))
    narrow = Link(2, 3, Direction(0.4, 0.5, 10**6), Direction(1, 25, 10**6))
    facts = status.describe(dataclasses.replace(seen, replica_links=(*seen.replica_links[:2], [narrow])), plan)
    assert facts["remark"] == (
        "slow link, rank 2 to 3: 1 ms, and back 26 ms (320 Mbit/s); schedule adapted; "
        "rank 2 to 3 delegated, the other links on the trainer's own transport"
    )
    assert facts["links"][1:] == [
        {"stages": [1, 2], "ranks": [1, 2], "delay_ms": 0, "slow": False, "delegated": False},
        {"stages": [2, 3], "ranks": [2, 3], "delay_ms": 26, "slow": True, "delegated": True},
    ]


def test_a_plan_that_turns_out_slower_is_dropped_until_the_recheck():
    first_end = 2 + policy.TRIAL + 1
    plans, _ = run([SLOW] * (policy.RECHECK_AFTER + 10), adapted_penalty=3)
    assert switches(plans) == [2, first_end, first_end + policy.RECHECK_AFTER + 1]


def test_a_link_that_is_slow_only_for_stock_transfers_is_retried_ever_more_seldom():
    plans, _ = run([SLOW] * 270, delegated=HEALTHY)
    assert switches(plans) == [2, 6, 8, 21, 23, 72, 74, 267, 269]


def test_a_plan_shrinks_with_the_free_memory():
    plans, _ = run([SLOW] * 12, caps=lambda number: (12, 12) if number < 6 else (5, 0))
    assert max(peak_in_flight(plans[7].schedule)) > 5
    assert max(peak_in_flight(plans[8].schedule)) == 5


class Gauge:
    allocated, peak, limit = 0, 1000, 2000

    def allocated_bytes(self):
        return self.allocated

    def peak_bytes(self):
        return self.peak

    def limit_bytes(self):
        return self.limit


def test_the_memory_budget_counts_from_the_stock_peak_and_risks_nothing_unmeasured():
    budget = MemoryBudget(gauge := Gauge())
    assert budget.caps(stock_splits=False) == (1, 0)
    budget.forward_begins()
    gauge.allocated = 100
    budget.forward_ends()
    budget.note_iteration(4)
    assert budget.caps(stock_splits=False) == (12, 6)
    assert budget.caps(stock_splits=True) == (0, 8)
    gauge.peak = 1800
    for stock_in_flight in (None, 4):
        budget.note_iteration(stock_in_flight)
        assert budget.caps(stock_splits=False) == (12, 6)
    gauge.limit = 900
    assert budget.caps(stock_splits=False) == (4, 0)
