"""Peer notifications, over real sockets."""

import os
import socket
import time

import msgpack
import pytest

from freeride.hooks.peers import notifications
from freeride.hooks.peers.notifications import Address, Peers
from tests.helpers import eventually

MS = 10**6
pytestmark = pytest.mark.lane("untimed")
TO_LISTENER, FROM_SENDER = [Address(1, ">")], [Address(0, ">")]


def has_come(arrival):
    return eventually(lambda: arrival() and arrival().has_come)


@pytest.fixture
def pair(page, paths):
    sender, listener = Peers(paths, 0, lambda: None), Peers(paths, 1, lambda: None)
    assert not sender.transport.refresh(listen=False)
    listener.transport.refresh(listen=True)
    assert sender.transport.refresh(listen=False)
    yield sender, listener
    listener.transport.refresh(listen=False)


def test_notifications_are_matched_by_count_and_a_lost_one_spoils_no_other(pair, monkeypatch):
    sender, listener = pair
    first, second, third = (listener.expect(1, FROM_SENDER) for _ in range(3))
    with monkeypatch.context() as lossy:
        lossy.setattr(sender.transport, "send", lambda *_: None)
        sender.tell(1, TO_LISTENER)
    sender.tell(1, TO_LISTENER)
    has_come(second)
    assert (first(), third(), listener.expect(2, FROM_SENDER)()) == (None, None, None)


def test_steady_work_before_a_send_is_promised_as_a_duration(pair, monkeypatch):
    sender, listener = pair
    now_ns = time.monotonic_ns()
    monkeypatch.setattr(notifications, "monotonic_ns", lambda: now_ns)  # sleeps are not steady on a busy machine
    for batch in range(1, 13):
        sender.promise(batch, "wait")
        now_ns += 20 * MS
        sender.tell(batch, TO_LISTENER)
        has_come(listener.expect(batch, FROM_SENDER))
    arrival = listener.expect(13, FROM_SENDER)
    sender.promise(13, "wait")
    assert eventually(arrival).at_ns == now_ns + 20 * MS


def test_garbage_is_ignored_and_a_rank_that_stops_listening_is_sent_nothing(pair, paths):
    sender, listener = pair
    (name,) = (name for name in os.listdir(paths.live) if name.endswith("-1"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
        for data in (b"\xc1", msgpack.packb([1]), msgpack.packb([[], {}, 3, 4, "x"]), bytes(2000)):
            other.sendto(data, str(paths.live / name))
    sender.tell(1, TO_LISTENER)
    arrival = listener.expect(1, FROM_SENDER)
    has_come(arrival)
    listener.transport.refresh(listen=False)
    assert not sender.transport.refresh(listen=False)
