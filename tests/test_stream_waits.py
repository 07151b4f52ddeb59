"""Late posting and notices, with a real page and real sockets. The test's own thread plays the GPU."""

import os
import socket
import threading
import time
from types import SimpleNamespace

import msgpack
import pytest

from freeride.agents.policy.lending import MIN_OVERDUE_NS
from freeride.hooks import stream_waits, waits
from freeride.hooks.forecast import Site, TransferTime
from freeride.hooks.link import Link
from freeride.hooks.neighbours import Neighbours
from freeride.hooks.stream_waits import READY, Exchange, StreamWait
from freeride.hooks.waits import Track
from tests.helpers import CORE, eventually
from tests.programs.frameworks.host_latch import HostLatch

MS = 10**6
pytestmark = pytest.mark.lane("sleepy")


@pytest.fixture
def link(page, paths):
    made = Link.find(paths, CORE)
    yield made
    made.drop()


def draw_stop():
    return HostLatch().draw(0)


def taught(*lengths_ms):
    site = Site()
    for length_ms in lengths_ms:
        site.record(length_ms * MS, 0, 0)
    return site


def arrived(link, site, due_ns=None, size_bytes=4, late=True):
    wait = StreamWait(Track(), link, site, Exchange(TransferTime(size_bytes), due_ns, late))
    if late:
        wait.plan_late_post(draw_stop)
    wait.arrive()
    return wait


def held_ms(wait):
    wait._stop.queue()
    return (time.monotonic_ns() - wait.start_ns) / MS


def test_with_no_notice_a_call_is_posted_a_little_before_its_forecast_ends(link, page):
    wait = arrived(link, taught(*[200] * 8), due_ns=lambda: None)
    assert page.owner == 1
    assert 190 * MS < page.open_bubble().forecast_ns < 200 * MS
    assert 190 < held_ms(wait) < 2000


def test_a_notice_closes_the_bubble_and_posts_the_call_at_once(link, page):
    news = [None]
    wait = arrived(link, taught(*[9000] * 8), due_ns=lambda: news[0])
    threading.Timer(0.05, lambda: (news.insert(0, READY), wait.hear())).start()
    assert 50 <= held_ms(wait) < 4000
    assert page.open_bubble() is None


def test_a_neighbour_that_has_already_come_is_not_waited_for(link, page):
    wait = arrived(link, taught(*[9000] * 8), due_ns=lambda: READY)
    assert held_ms(wait) < 4000
    assert page.fields.bubble_count == page.epoch % 2 == 0


def test_a_promise_moves_the_end_of_an_erratic_wait(link, page):
    news, site = [None], taught(*range(100, 220, 10))
    assert not arrived(link, site, due_ns=lambda: None)._stop  # no notice has come yet
    page.close()
    site.trust_in_notices = 1
    wait = arrived(link, site, due_ns=lambda: news[0])
    news[0] = wait.start_ns + 400 * MS
    wait.hear()
    assert 390 * MS < page.open_bubble().forecast_ns < 400 * MS
    assert held_ms(wait) > 390


@pytest.fixture
def clock(monkeypatch):
    simulated = SimpleNamespace(now_ns=MS)
    for module in (waits, stream_waits):
        monkeypatch.setattr(module, "monotonic_ns", lambda: simulated.now_ns)
    return simulated


def delays_ms(link, clock, lengths_ms, seen_after_ms=0.25, site=None):
    """What late posts add to waits of these lengths, and None for each that is posted at once.

    A call that finds the others there is seen to end `seen_after_ms` after it is posted.
    """
    site, found = site or Site(), []
    for length_ms in lengths_ms:
        wait = StreamWait(Track(), link, site, Exchange(TransferTime(4), None, True))
        stop = wait.plan_late_post(lambda: SimpleNamespace(opened_ns=0, open_at=lambda _: None))
        due_ns = clock.now_ns + int(length_ms * MS)
        wait.arrive()
        link.page.revoke(link.page.fields.word)  # as the task's supervisor would
        if stop:
            stop.opened_ns = wait._post_by_ns
        clock.now_ns = max(due_ns, wait._post_by_ns + int(seen_after_ms * MS))
        wait.leave()
        found.append((clock.now_ns - due_ns) / MS if stop else None)
    return found


def test_a_steady_wait_that_is_known_is_always_posted_late_and_never_delayed(link, clock):
    assert delays_ms(link, clock, [40] * 200) == [None] * 4 + [0] * 196


def test_a_long_first_run_does_not_become_the_forecast(link, clock):
    assert not any(delays_ms(link, clock, [47] + [41] * 50))


def test_a_wait_that_shrinks_is_delayed_only_twice(link, clock):
    delays = delays_ms(link, clock, [40] * 20 + [30] * 50)
    assert sum(map(bool, delays)) == 2
    assert delays[-10:].count(0) >= 9


def test_where_a_late_call_cannot_be_told_from_a_timely_one_the_delay_stays_bounded(link, clock):
    delays = delays_ms(link, clock, [40] * 20 + [30] * 400, seen_after_ms=0.75)
    assert max(filter(None, delays[60:])) < 1


def test_a_forecast_that_is_still_settling_asks_for_no_notices(link, clock):
    site = Site()
    for length_ms in (47.7, 45.7, 43.7, *[41.7] * 20):
        delays_ms(link, clock, [length_ms], site=site)
        assert not StreamWait(Track(), link, site, Exchange(TransferTime(4), None, True)).wants_notices()


@pytest.mark.parametrize(("shares_mps", "learned_ms"), [(False, 41), (True, 47)])
def test_the_turns_that_a_task_took_at_its_end_are_not_learned_as_the_wait(link, page, clock, shares_mps, learned_ms):
    page.fields.shares_mps = shares_mps
    wait = arrived(link, site := Site())
    page.lend(page.epoch, time.monotonic_ns() + 60_000 * MS)
    clock.now_ns += 47 * MS
    wait.leave()
    assert site.longest_ns == pytest.approx(learned_ms * MS, abs=MS / 10)


@pytest.mark.parametrize("length_ms", [8, 12, 20, 45])
def test_a_first_run_that_was_learned_too_short_does_not_make_a_steady_wait_erratic(link, page, clock, length_ms):
    site, cut_short = Site(), 0
    for _ in range(12):
        wait = arrived(link, site, late=False)
        page.revoke(page.fields.word)
        if length_ms * MS > page.open_bubble().forecast_ns + page.fields.transfer_ns + MIN_OVERDUE_NS:
            page.lend(page.epoch, time.monotonic_ns() + 60_000 * MS)  # as the agent would
            cut_short += 1
        clock.now_ns += length_ms * MS
        wait.leave()
        assert not wait.wants_notices()
    assert cut_short <= 1


def test_notices_are_wanted_once_a_wait_has_twice_ended_early(link):
    site, wanted = taught(*[9000] * 12), []
    for _ in range(2):
        (wait := arrived(link, site, late=False)).leave()
        wanted.append(wait.wants_notices())
    assert wanted == [False, True]


def test_a_call_is_posted_at_once_if_the_agent_has_gone_by_the_time_the_gpu_gets_there(link):
    wait = StreamWait(Track(), link, taught(*[9000] * 8), Exchange(TransferTime(4), None, True))
    stop = wait.plan_late_post(draw_stop)
    link.drop()
    wait.arrive()
    assert stop.opened_ns


def test_a_call_that_is_all_transfer_is_not_lent(link, page):
    site, gradients = Site(), TransferTime(2**30)
    for _ in range(5):
        wait = StreamWait(Track(), link, site, Exchange(gradients, None, True))
        stop = wait.plan_late_post(draw_stop)
        wait.arrive()
        assert (page.owner, stop) == (0, None)
        time.sleep(0.02)
        assert not wait.has_stalled() or time.monotonic_ns() - wait.start_ns > 50 * MS
        wait.leave()


@pytest.fixture
def pair(page, paths):
    sender, listener = Neighbours(paths, 0, lambda: None), Neighbours(paths, 1, lambda: None)
    assert not sender.mail.refresh(listen=False)
    listener.mail.refresh(listen=True)
    assert sender.mail.refresh(listen=False)
    yield sender, listener
    listener.mail.refresh(listen=False)


def test_notices_are_matched_by_count_and_a_lost_one_spoils_no_other(pair, monkeypatch):
    sender, listener = pair
    first, second, third = (listener.expect(1, "", [0]) for _ in range(3))
    with monkeypatch.context() as lossy:
        lossy.setattr(sender.mail, "send", lambda *_: None)
        sender.tell(1, "", [1])
    sender.tell(1, "", [1])
    eventually(lambda: second() == READY)
    assert (first(), third(), listener.expect(2, "", [0])()) == (None, None, None)


def test_steady_work_before_a_send_is_promised_as_a_duration(pair):
    sender, listener = pair
    for batch in range(1, 13):
        sender.promise(batch, "wait")
        time.sleep(0.02)
        sender.tell(batch, "", [1])
    due_ns, start_ns = listener.expect(13, "", [0]), time.monotonic_ns()
    sender.promise(13, "wait")
    assert eventually(due_ns) >= start_ns + 20 * MS


def test_garbage_is_ignored_and_a_rank_that_stops_listening_is_sent_nothing(pair, paths):
    sender, listener = pair
    (name,) = (name for name in os.listdir(paths.live) if name.endswith("-1"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
        for data in (b"\xc1", msgpack.packb([1]), msgpack.packb([[], {}, 3, 4, "x"]), bytes(2000)):
            other.sendto(data, str(paths.live / name))
    sender.tell(1, "", [1])
    due_ns = listener.expect(1, "", [0])
    eventually(lambda: due_ns() == READY)
    listener.mail.refresh(listen=False)
    assert not sender.mail.refresh(listen=False)
