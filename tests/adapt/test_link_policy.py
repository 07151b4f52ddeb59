"""The link monitor and the policy, against simulated pipelines; and the transport."""

import queue

import pytest
import zmq

from freeride.adapt import monitor, policy, transport
from freeride.adapt.memory import Room
from freeride.adapt.policy import Picture, Policy, Report
from freeride.errors import FreeRideError
from freeride.schedule.model import Job, peak_in_flight
from freeride.schedule.schedules import one_f_one_b, zero_bubble
from freeride.schedule.simulator import simulate
from tests.helpers import eventually

HEALTHY, SLOW = (0, 0, 0), (0, 0, 60)


def job_with(delays_ms, op_ms=(10,) * 4):
    return Job(12, op_ms, op_ms, op_ms, delays_ms)


@pytest.mark.parametrize("order", [one_f_one_b, zero_bubble])
@pytest.mark.parametrize("delays_ms", [HEALTHY, SLOW, (30, 5, 0)])
@pytest.mark.parametrize("slow_stage", [None, 0, 1, 3])
def test_the_monitor_finds_each_delay_whichever_stage_is_slow(order, delays_ms, slow_stage):
    job = job_with(delays_ms, tuple(40 if stage == slow_stage else 10 for stage in range(4)))
    spans = [{kind: [] for kind in "FBW"} for _ in range(4)]
    for op in sorted(simulate(job, order(job)).ops, key=lambda op: op.micro_batch):
        spans[op.stage][op.kind].append((op.start_ms + 1000 * op.stage, op.end_ms + 1000 * op.stage))
    assert tuple(monitor.link_delay_ms(*spans[link : link + 2], 1000) for link in range(3)) == delays_ms
    work_ms = [sum(monitor.typical_ms(own, kind) for kind in "FBW") for own in spans]
    assert monitor.slow_stages(work_ms) == ([] if slow_stage is None else [slow_stage])
    assert list(map(monitor.most_in_flight, spans)) == peak_in_flight(order(job))


def test_a_clock_offset_comes_from_the_quickest_fresh_echo():
    offset = monitor.ClockOffset()
    for echo in ((0, 900, 0), (20_000, 20_501, 20_002), (21_000, 21_560, 21_061)):
        offset.add(monitor.Echo(*echo))
    assert offset.ms == 500


def run(trace, *, delegated=None, adapted_penalty=1, caps=lambda _: (12, 12)):
    """Each iteration's plan and time. `delegated` replaces the delays while adapted."""
    deciding, plans, times_ms = Policy(), [None, None], []
    for number, delays_ms in enumerate(trace):
        plan = plans[number]
        job = job_with(delegated if plan and delegated else delays_ms)
        time_ms = simulate(job, plan.schedule if plan else one_f_one_b(job)).iteration_ms
        times_ms.append(time_ms * (adapted_penalty if plan else 1))
        op_ms = (10, 10, 10) if plan and any(plan.splits) else (10, 20, 0)
        reports = [
            Report(stage, plan.number if plan else 0, 1, 12, *op_ms, times_ms[-1], *caps(number), delay_ms)
            for stage, delay_ms in enumerate((*job.link_delay_ms, 0))
        ]
        plans.append(deciding.observe(Picture.of(reports)))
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


def test_a_delay_that_moves_gets_a_new_plan():
    plans, times_ms = run([(0, 0, 10)] * 6 + [(80, 0, 0)] * 8, caps=lambda _: (12, 0))
    assert switches(plans) == [2, 8]
    assert times_ms[-1] < times_ms[7]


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


def test_room_counts_from_the_stock_peak_and_risks_nothing_unmeasured():
    room = Room(gauge := Gauge())
    assert room.caps(stock_splits=False) == (1, 0)
    room.forward_begins()
    gauge.allocated = 100
    room.forward_ends()
    room.note_iteration(4)
    assert room.caps(stock_splits=False) == (12, 6)
    assert room.caps(stock_splits=True) == (0, 8)
    gauge.peak = 1800
    for stock_in_flight in (None, 4):
        room.note_iteration(stock_in_flight)
        assert room.caps(stock_splits=False) == (12, 6)
    gauge.limit = 900
    assert room.caps(stock_splits=False) == (4, 0)


def test_a_transport_keeps_order_ignores_strangers_and_notices_a_peer_leaving(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second, arrived = transport.Transport(0), transport.Transport(1), queue.SimpleQueue()
    second.on("data", lambda sender, body, payload: arrived.put((sender, body, payload.bytes)))
    first.open({1: second.address})
    second.open({0: first.address})
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.connect(second.address.endpoint)
        stranger.send_multipart([b"not the secret", b"junk"])
    for number in range(50):
        first.post(1, "data", number, bytes([number]) * 100_000)
    monkeypatch.setattr(transport, "GONE_AFTER_S", 0)
    second.require_peer(0)
    first.close()
    assert [arrived.get(timeout=30) for _ in range(50)] == [
        (0, number, bytes([number]) * 100_000) for number in range(50)
    ]

    def is_noticed():
        try:
            second.require_peer(0)
        except FreeRideError:
            return True

    eventually(is_noticed)
    second.close()
