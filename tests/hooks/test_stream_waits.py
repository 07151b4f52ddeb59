"""When a wait under NCCL is lent, and with what time slice. The policy is pure, so time here is a number."""

import random

import pytest

from freeride.hooks import waits
from freeride.hooks.waits import Arrival, Close, Offer, Revise, Sharing, Site, StreamWait, Transfer, TransferTime

pytestmark = pytest.mark.lane("untimed")
MS = 10**6
START_NS = 1000 * MS
ISOLATED, NO_SLICES, MPS = Sharing(False, True), Sharing(False, False), Sharing(True, True)
LARGE_BYTES = 2**25


def taught(*lengths_ms, notified=False):
    site = Site()
    for length_ms in lengths_ms:
        site.record(length_ms * MS, 0, 0)
    site.trust_in_notifications = int(notified)
    return site


class Peer:
    """One transfer, and what its peer has said."""

    def __init__(self, size_bytes=4, *, is_send=False, notifies=True, takes_ms=None):
        self.said, time = None, TransferTime(size_bytes)
        if takes_ms:
            time.record(takes_ms * MS * 4 // 5)
        self.transfer = Transfer(time, is_send, lambda: self.said, notifies, START_NS)

    def comes(self, after_ms):
        self.said = Arrival(START_NS + after_ms * MS, has_come=True)
        return self.said.at_ns


def begin(site, own, others=(), sharing=ISOLATED):
    wait = StreamWait(site, [each.transfer for each in own], [each.transfer for each in others], sharing)
    return wait, carry_out(wait, wait.arrive(START_NS, 0))


def carry_out(wait, command):
    wait.is_open = isinstance(command, Offer) or (wait.is_open and not isinstance(command, Close))
    return command


def test_a_notified_wait_has_a_long_slice_until_its_peer_comes():
    peer = Peer()
    wait, offer = begin(taught(*[200] * 8, notified=True), [peer])
    assert offer == Offer(
        200 * MS, 202_048_000, 0, takes_turns=True, slice_ns=waits.NOTIFIED_SLICE_NS, is_notified=True
    )
    assert isinstance(wait.update(peer.comes(50)), Close)
    assert wait.look_at_ns == 0


def test_a_notification_counts_though_the_transfer_was_quicker():
    site, peer = taught(*[40] * 8), Peer()
    wait, offer = begin(site, [peer])
    wait.leave(START_NS + 40 * MS, had_a_lease=False)
    peer.comes(41)
    assert (offer.is_notified, begin(site, [Peer()])[1].is_notified) == (False, True)


def test_a_peer_that_has_already_come_is_not_waited_for():
    (peer := Peer()).comes(-5)
    assert isinstance(begin(taught(*[200] * 8, notified=True), [peer])[1], Close)


def test_a_receive_for_our_send_takes_the_gpu_back_and_the_rest_of_the_wait_is_lent_again():
    send, receive = Peer(LARGE_BYTES, is_send=True, takes_ms=3), Peer(LARGE_BYTES, takes_ms=3)
    wait, offer = begin(taught(*[200] * 8, notified=True), [send, receive])
    assert offer.slice_ns == waits.NOTIFIED_SLICE_NS
    assert isinstance(carry_out(wait, wait.update(send.comes(50))), Close)
    assert wait.look_at_ns == START_NS + 53 * MS
    assert carry_out(wait, wait.update(wait.look_at_ns)).forecast_ns == 147 * MS
    assert isinstance(wait.update(receive.comes(190)), Close)


def test_a_send_that_is_still_under_way_delays_the_bubble():
    (earlier := Peer(LARGE_BYTES, is_send=True, takes_ms=3)).comes(-100)
    wait, command = begin(taught(*[200] * 8, notified=True), [Peer()], [earlier])
    assert isinstance(command, Close)
    assert wait.update(wait.look_at_ns).forecast_ns == 197 * MS


def test_a_small_send_does_not_keep_a_fused_wait_from_ending():
    send, receive = Peer(is_send=True), Peer()
    wait, _ = begin(taught(*[200] * 8, notified=True), [send, receive])
    assert isinstance(wait.update(receive.comes(50)), Close)
    assert wait.look_at_ns == 0


def test_a_promise_moves_the_end_of_an_erratic_wait():
    peer = Peer()
    wait, offer = begin(taught(*range(100, 220, 10), notified=True), [peer])
    assert offer.erratic_after_ns  # it is lent to its very end
    peer.said = Arrival(START_NS + 400 * MS, has_come=False)
    assert wait.update(START_NS + MS) == Revise(START_NS + 400 * MS)


@pytest.mark.parametrize(
    ("site", "parts", "sharing", "slice_ms"),
    [
        (taught(*[640] * 8), 1, ISOLATED, 64),
        (taught(*[640] * 3), 1, ISOLATED, 10),
        (taught(*range(640, 1240, 50)), 1, ISOLATED, 690 / 64),
        (taught(*[640] * 8), 2, ISOLATED, 10),
        (taught(*[40] * 3), 1, ISOLATED, 0),
        (taught(*[640] * 8), 1, NO_SLICES, 0),
        (taught(*[640] * 8), 1, MPS, 0),
    ],
    ids=["steady", "new", "erratic", "fused", "short", "no slices", "mps"],
)
def test_with_no_notifications_the_slice_is_long_only_where_a_surprise_is_rare(site, parts, sharing, slice_ms):
    own = [Peer(LARGE_BYTES, is_send=bool(index), notifies=False, takes_ms=1) for index in range(parts)]
    wait, offer = begin(site, own, sharing=sharing)
    offer = wait.update(wait.look_at_ns) if wait.look_at_ns else offer
    assert (offer.slice_ns, offer.takes_turns) == (slice_ms * MS, sharing is not MPS)


def run_unnotified(lengths_ms, seen_after_ms=0.1):
    """For each wait: how many ms the task delayed it, and whether its slice was long.

    A peer that comes during a lease is met when the slice or the lease ends. That is seen `seen_after_ms` later.
    """
    site, found = Site(), []
    for length_ms in lengths_ms:
        wait, offer = begin(site, [Peer(notifies=False)])
        came_ns, slice_ns = int(length_ms * MS), offer.slice_ns or waits.DRIVERS_SLICE_NS
        next_turn_ns = came_ns + -came_ns % slice_ns
        end_ns = min(next_turn_ns, offer.forecast_ns) + int(seen_after_ms * MS) if came_ns < offer.forecast_ns else 0
        end_ns = max(came_ns, end_ns, min(offer.forecast_ns, came_ns) + int(seen_after_ms * MS))
        wait.leave(START_NS + end_ns, had_a_lease=came_ns < offer.forecast_ns and next_turn_ns < offer.forecast_ns)
        found.append(((end_ns - came_ns) / MS, slice_ns == waits.STEADY_SLICE_NS))
    return found


def test_a_steady_wait_always_has_a_long_slice_and_is_never_delayed():
    runs = run_unnotified([400] * 200)
    assert [is_long for _, is_long in runs] == [False] * 4 + [True] * 196
    assert max(delay_ms for delay_ms, _ in runs) == 0


def test_a_wait_that_shrinks_meets_a_long_slice_too_soon_only_once():
    runs = run_unnotified([400] * 20 + [300] * 50)[20:]
    assert [delay_ms > 7 for delay_ms, _ in runs] == [True] + [False] * 49
    assert runs[-10:] == [(0, True)] * 10


@pytest.mark.parametrize("seen_after_ms", [0.25, 0.75, 1.5])
def test_on_a_slow_host_the_delay_does_not_ratchet_up(seen_after_ms):
    runs = run_unnotified([40] * 20 + [30] * 2000, seen_after_ms)
    assert max(delay_ms for delay_ms, _ in runs[60:]) <= seen_after_ms


def test_waits_that_vary_by_half_are_delayed_by_less_than_a_hundredth():
    draws = random.Random(0)
    lengths_ms = [400 * draws.uniform(0.5, 1.5) for _ in range(1000)]
    assert sum(delay_ms for delay_ms, _ in run_unnotified(lengths_ms)) < 0.01 * sum(lengths_ms)


def test_the_turns_that_a_task_took_at_its_end_are_not_learned_as_the_wait():
    for sharing, learned_ms in ((ISOLATED, 47 - 3 * 2.048), (MPS, 47)):
        wait, _ = begin(site := Site(), [Peer(notifies=False)], sharing=sharing)
        wait.leave(START_NS + 47 * MS, had_a_lease=True)
        assert site.longest_ns == pytest.approx(learned_ms * MS, abs=MS / 10)


def test_under_mps_notifications_are_wanted_once_a_large_call_has_twice_ended_early():
    site, wanted = taught(*[9000] * 12), []
    for _ in range(2):
        wait, _ = begin(site, [Peer(LARGE_BYTES, notifies=False, takes_ms=1)], sharing=MPS)
        wait.leave(START_NS + 20 * MS, had_a_lease=False)
        wanted.append(wait.wants_notifications())
    assert wanted == [False, True]


def test_a_call_that_is_all_transfer_is_not_lent():
    site, gradients = Site(), Peer(2**30, notifies=False)
    for _ in range(5):
        wait, offer = begin(site, [gradients])
        assert offer is None or (offer.forecast_ns == 0 and offer.transfer_ns >= 20 * MS)
        assert not wait.has_stalled(START_NS + 20 * MS)
        wait.leave(START_NS + 20 * MS, had_a_lease=False)
