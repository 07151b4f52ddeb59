"""Messages between ranks, beside the trainer's own transport. A send never blocks, and a receive needs no posting.

Each message arrives once and in order, however often the connection breaks. The sender numbers its messages, keeps
them until they are confirmed, and sends those again on a new connection. The receiver drops what it has had.
"""

import atexit
import contextlib
import math
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import psutil
import zmq
from zmq.utils.monitor import recv_monitor_message

# TCP waits ever longer between its own tries, so it would notice a link's return late. A new connection does not.
BROKEN_AFTER_MS = 2000
CONNECT_TIMEOUT_MS = 500
RETRY_AFTER_S = 0.1
KEEPALIVE_S = 5
# How long a process that exits waits for its last messages to be confirmed.
EXIT_PATIENCE_S = 1
EXIT_PATIENCE_FOR_PAYLOADS_S = 60

_CONFIRM, _GOODBYE = "confirm", "goodbye"

Handler = Callable[[int, Any, zmq.Frame | None], None]


class Address(NamedTuple):
    endpoints: list[str]  # one for each interface, the preferred first
    secret: str  # known only through the job's store; a message without it is dropped unread


class _Peer:
    """What one rank has sent to another and had from it, and its connection there."""

    def __init__(self, own_rank: int, address: Address) -> None:
        self._own_rank, self._address = own_rank, address
        self._outbox: zmq.Socket[bytes] | None = None
        self._sent = self._failures = 0
        self.events: zmq.Socket[bytes] | None = None  # of the connection
        self.connect_at_s = 0.0
        self.unconfirmed: deque[list[Any]] = deque()
        self.received = 0
        self.has_left = False

    def send(self, kind: str, body: Any = None, payload: Any = None) -> None:
        if self.has_left:
            return
        self._sent += 1
        frames = self._frames(self._sent, kind, body)
        if payload is not None:
            frames.append(payload)
        self.unconfirmed.append(frames)
        self._write(frames)

    def confirm(self) -> None:
        self._write(self._frames(0, _CONFIRM, self.received))

    def note_confirmed(self, count: int) -> None:
        while len(self.unconfirmed) > self._sent - count:
            self.unconfirmed.popleft()

    def connect(self, context: zmq.Context[Any]) -> None:
        self.disconnect(linger_ms=0)
        self.connect_at_s = time.monotonic() + (CONNECT_TIMEOUT_MS + BROKEN_AFTER_MS) / 1000  # if no event comes
        self._outbox = context.socket(zmq.PUSH)
        self._outbox.setsockopt(zmq.TCP_MAXRT, BROKEN_AFTER_MS)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self.events = self._outbox.get_monitor_socket(events, f"inproc://events-{secrets.token_hex(8)}")
        endpoints = self._address.endpoints
        self._outbox.connect(endpoints[self._failures % len(endpoints)])
        self._failures += 1  # until it has succeeded
        self.confirm()
        for frames in self.unconfirmed:
            self._write(frames)

    def handle_event(self) -> None:
        assert self.events
        if recv_monitor_message(self.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._failures, self.connect_at_s = 0, math.inf
            return
        self.disconnect(linger_ms=0)
        self.connect_at_s = math.inf if self.has_left else time.monotonic() + RETRY_AFTER_S

    def disconnect(self, linger_ms: int) -> None:
        if self._outbox and self.events:
            self._outbox.disable_monitor()
            self._outbox.close(linger_ms)
            self.events.close()
        self._outbox = self.events = None

    def _frames(self, number: int, kind: str, body: Any) -> list[Any]:
        return [self._address.secret.encode(), msgpack.packb((self._own_rank, number, kind, body))]

    def _write(self, frames: list[Any]) -> None:
        if self._outbox:
            with contextlib.suppress(zmq.Again):  # the connection has just broken
                self._outbox.send_multipart(frames, zmq.NOBLOCK, copy=False)


class Transport:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._context = zmq.Context()
        options = {
            zmq.SNDHWM: 0,
            zmq.RCVHWM: 0,
            zmq.LINGER: 0,
            zmq.RECONNECT_IVL: -1,  # ZeroMQ's own new connection would hide the messages that were lost
            zmq.CONNECT_TIMEOUT: CONNECT_TIMEOUT_MS,
            zmq.TCP_KEEPALIVE: 1,
            zmq.TCP_KEEPALIVE_IDLE: KEEPALIVE_S,
            zmq.TCP_KEEPALIVE_INTVL: KEEPALIVE_S,
        }
        for option, value in options.items():
            self._context.setsockopt(option, value)
        self._inbox = self._context.socket(zmq.PULL)
        self.address = Address([], secrets.token_hex(16))
        for host in _own_hosts():
            self._inbox.bind(f"tcp://{host}:*")
            self.address.endpoints.append(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT))
        self._peers: dict[int, _Peer] = {}
        self._handlers: dict[str, Handler] = {}
        self._lock = threading.Lock()  # for the peers, and for closing
        self._closed = False
        self._give_up_at_s = math.inf
        self._wake = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="freeride-transport", daemon=True)
        atexit.register(self._flush_at_exit, os.getpid())  # so early that it runs after those who post

    def on(self, kind: str, handler: Handler) -> None:
        """Handlers run on the transport's thread, in the order in which each peer posted."""
        self._handlers[kind] = handler

    def open(self, peers: Mapping[int, Address]) -> None:
        self._peers = {rank: _Peer(self._rank, address) for rank, address in peers.items()}
        self._thread.start()

    def post(self, peer: int, kind: str, body: Any = None, payload: Any = None) -> None:
        """From any thread. `payload` is a buffer that nobody writes to again."""
        with self._lock:
            if not self._closed:
                self._peers[peer].send(kind, body, payload)

    def has_ended(self, peer: int) -> bool:
        """Whether nothing more will come from it. A broken connection is no end."""
        return self._peers[peer].has_left or not self._thread.is_alive()

    def close(self, patience_s: float = EXIT_PATIENCE_FOR_PAYLOADS_S) -> None:
        """Returns at once. What has been posted is still sent, for as long as `patience_s`."""
        with self._lock:
            if self._closed:
                return
            self._closed, self._give_up_at_s = True, time.monotonic() + patience_s
            for peer in self._peers.values():
                peer.send(_GOODBYE)
            os.eventfd_write(self._wake, 1)
        if self._thread.ident is None:
            self._release()

    def _flush_at_exit(self, pid: int) -> None:
        if os.getpid() != pid or not self._thread.is_alive():
            return
        self.close()
        with self._lock:
            has_payloads = any(frames[2:] for peer in self._peers.values() for frames in peer.unconfirmed)
        self._thread.join(EXIT_PATIENCE_FOR_PAYLOADS_S if has_payloads else EXIT_PATIENCE_S)

    def _serve(self) -> None:
        try:
            while not self._is_done():
                self._serve_once()
        finally:
            self._release()

    def _is_done(self) -> bool:
        is_flushed = self._closed and not any(peer.unconfirmed for peer in self._peers.values())
        return is_flushed or time.monotonic() >= self._give_up_at_s

    def _serve_once(self) -> None:
        peers = self._peers.values()
        with self._lock:
            for peer in peers:
                if peer.connect_at_s <= time.monotonic():
                    peer.connect(self._context)
        connected = {peer.events: peer for peer in peers if peer.events}
        sources: list[Any] = [self._inbox, self._wake, *connected]
        due_s = min([self._give_up_at_s, *(peer.connect_at_s for peer in peers)])
        timeout_s = None if due_s == math.inf else max(0.001, due_s - time.monotonic())
        for ready in zmq.select(sources, [], [], timeout_s)[0]:
            if ready is self._inbox:
                self._deliver(self._inbox.recv_multipart(copy=False))
            elif ready in connected:
                with self._lock:
                    connected[ready].handle_event()
            else:
                os.eventfd_read(self._wake)

    def _deliver(self, frames: list[zmq.Frame]) -> None:
        if len(frames) < 2 or not secrets.compare_digest(frames[0].bytes, self.address.secret.encode()):
            return
        sender, number, kind, body = msgpack.unpackb(frames[1].bytes)
        peer = self._peers[sender]
        with self._lock:
            if kind == _CONFIRM:
                peer.note_confirmed(body)
                return
            is_new = number == peer.received + 1
            if is_new:
                peer.received = number
            peer.confirm()
            if is_new and kind == _GOODBYE:
                peer.has_left = True
                peer.unconfirmed.clear()
                return
        if is_new and not self._closed:
            self._handlers[kind](sender, body, frames[2] if len(frames) > 2 else None)

    def _release(self) -> None:
        with self._lock:
            self._closed = True
            for peer in self._peers.values():
                peer.disconnect(linger_ms=CONNECT_TIMEOUT_MS)  # for the last confirmation
        os.close(self._wake)
        self._context.destroy()


def _own_hosts() -> list[str]:
    """On the interfaces that the trainer's own sockets are told to use, else on the one that leads to its master."""
    interfaces = psutil.net_if_addrs()
    wanted = ",".join(os.environ.get(name, "") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"))
    prefixes = filter(None, wanted.partition("^")[0].replace("=", "").split(","))
    names = [name for prefix in prefixes for name in sorted(interfaces) if name.startswith(prefix)]
    hosts = [address.address for name in names for address in interfaces[name] if address.family == socket.AF_INET]
    if hosts:
        return list(dict.fromkeys(hosts))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((os.environ.get("MASTER_ADDR") or socket.gethostname(), 1))  # looks up a route; sends nothing
        return [route.getsockname()[0]]
