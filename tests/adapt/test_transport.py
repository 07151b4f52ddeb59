"""The transport between ranks, over connections that break."""

import contextlib
import queue
import random
import socket
import threading
import time

import pytest
import torch
import zmq

from freeride.adapt import host_transfers, transport
from freeride.adapt.host_transfers import HostTransfers
from freeride.adapt.transport import Transport
from freeride.errors import FreeRideError
from tests.helpers import eventually

pytestmark = pytest.mark.lane("untimed")


class Relay:
    """Leads to a transport, and breaks each connection after a random number of bytes, up to `most_bytes`."""

    def __init__(self, target, most_bytes):
        host, port = target.address.endpoints[0].removeprefix("tcp://").split(":")
        self._target, self._draw = (host, int(port)), random.Random(most_bytes)
        self.most_bytes, self.connections = most_bytes, 0
        self.server = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self.server.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                with self.server.accept()[0] as near, contextlib.suppress(OSError):
                    self.connections += 1
                    self._relay(near, self._draw.randint(0, self.most_bytes))

    def _relay(self, near, left_bytes):
        with socket.create_connection(self._target) as far:
            while left_bytes > 0:
                ready = zmq.select([near.fileno(), far.fileno()], [], [])[0]
                source, sink = (near, far) if near.fileno() in ready else (far, near)
                if not (data := source.recv(min(left_bytes, 65536))):
                    return
                sink.sendall(data)
                left_bytes -= len(data)


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(transport, "RETRY_AFTER_S", 0.005)
    monkeypatch.setattr(host_transfers, "CHECK_PEER_S", 0.05)
    made = Transport(0), Transport(1)
    yield made
    for each in made:
        each.close(patience_s=0)


@pytest.fixture
def relay_to():
    with contextlib.ExitStack() as stack:

        def make(target, most_bytes):
            relay = Relay(target, most_bytes)
            stack.enter_context(relay.server)
            stack.callback(relay.server.shutdown, socket.SHUT_RDWR)
            return relay

        yield make


def through(target, *relays):
    return target.address._replace(endpoints=[relay.endpoint for relay in relays])


def send_all_and_leave(first, second):
    """Requires that each message has arrived once and in order by the time that the sender is known to have left."""
    arrived, sent = queue.SimpleQueue(), [(0, number, bytes([number]) * 50_000) for number in range(100)]
    second.on("data", lambda sender, body, payload: arrived.put((sender, body, payload.bytes)))
    for _, number, payload in sent:
        first.post(1, "data", number, payload)
    assert not second.has_ended(0)
    first.close()
    eventually(lambda: second.has_ended(0))
    assert [arrived.get() for _ in range(arrived.qsize())] == sent


def test_it_keeps_order_ignores_strangers_and_notices_a_peer_leaving(pair):
    first, second = pair
    first.open({1: second.address})
    second.open({0: first.address})
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.connect(second.address.endpoints[0])
        stranger.send_multipart([b"not the secret", b"junk"])
    send_all_and_leave(first, second)


def test_each_message_arrives_once_however_often_messages_and_confirmations_are_cut_off(pair, relay_to):
    first, second = pair
    there, back = relay_to(second, 1_000_000), relay_to(first, 600)
    first.open({1: through(second, there)})
    second.open({0: through(first, back)})
    send_all_and_leave(first, second)
    assert there.connections > 5


def test_it_moves_to_the_next_interface_when_the_first_is_down(pair, relay_to):
    first, second = pair
    down, spare = relay_to(second, 0), relay_to(second, 10**12)
    first.open({1: through(second, down, spare)})
    second.open({0: first.address})
    send_all_and_leave(first, second)
    assert down.connections > 0


def test_it_moves_on_from_an_interface_that_accepts_and_never_answers(pair, monkeypatch):
    monkeypatch.setattr(transport, "BROKEN_AFTER_MS", 200)
    first, second = pair
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoints = [f"tcp://127.0.0.1:{silent.getsockname()[1]}", *second.address.endpoints]
        first.open({1: second.address._replace(endpoints=endpoints)})
        second.open({0: first.address})
        send_all_and_leave(first, second)


def test_a_confirmed_message_is_not_kept(pair):
    first, second = pair
    second.on("data", lambda *_: None)
    first.open({1: second.address})
    second.open({0: first.address})
    first.post(1, "data", payload=b"large")
    eventually(lambda: not first._peers[1].unconfirmed)


def test_a_receive_waits_out_a_cut_until_the_jobs_time_out_but_not_for_a_rank_that_has_left(pair, relay_to):
    sender, receiver = (HostTransfers(each, torch.device("cpu"), timeout_s=0.5) for each in pair)
    link, tensor = relay_to(pair[1], 0), torch.zeros(3)
    pair[0].open({1: through(pair[1], link)})
    pair[1].open({0: pair[0].address})
    sender.send(torch.arange(3.0), 1)
    start_s = time.monotonic()
    with pytest.raises(FreeRideError, match=r"time-out of 0\.5 s"):
        receiver.receive(tensor, 0, "test")
    assert time.monotonic() - start_s >= 0.5

    link.most_bytes, sender.timeout_s, receiver.timeout_s = 10**12, 200, 200
    sender.close()
    receiver.receive(tensor, 0, "test")
    assert tensor.tolist() == [0, 1, 2]
    with pytest.raises(FreeRideError, match="rank 0 left"):
        receiver.receive(tensor, 0, "test")
