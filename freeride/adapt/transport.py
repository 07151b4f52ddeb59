"""Messages between ranks, beside the trainer's own transport. A send never blocks, and a receive needs no posting."""

import atexit
import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import psutil
import zmq

from freeride.errors import FreeRideError

# What a rank sent just before it left may be on its way for this long.
GONE_AFTER_S = 60

Handler = Callable[[int, Any, zmq.Frame | None], None]


class Address(NamedTuple):
    endpoint: str
    secret: str  # known only through the job's store; a message without it is dropped unread


class Transport:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.RECONNECT_IVL, -1)  # a new connection could hide lost messages
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"tcp://{_own_host()}:*")
        self.address = Address(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT), secrets.token_hex(16))
        self._outboxes: dict[int, tuple[zmq.Socket[bytes], bytes]] = {}
        self._monitors: dict[zmq.Socket[bytes], int] = {}
        self._left_at_s: dict[int, float] = {}
        self._handlers: dict[str, Handler] = {}
        self._sending = threading.Lock()
        self._closed = False
        self._wake = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="freeride-transport", daemon=True)
        atexit.register(self._flush_at_exit, os.getpid())  # so early that it runs after those who post

    def on(self, kind: str, handler: Handler) -> None:
        """Handlers run on the transport's thread, in the order in which each peer posted."""
        self._handlers[kind] = handler

    def open(self, peers: Mapping[int, Address]) -> None:
        for peer, address in peers.items():
            outbox = self._context.socket(zmq.PUSH)
            outbox.setsockopt(zmq.LINGER, GONE_AFTER_S * 1000)
            self._monitors[outbox.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)] = peer
            outbox.connect(address.endpoint)
            self._outboxes[peer] = outbox, address.secret.encode()
        self._thread.start()

    def post(self, peer: int, kind: str, body: Any = None, payload: Any = None) -> None:
        """From any thread. `payload` is a buffer that nobody writes to again."""
        outbox, secret = self._outboxes[peer]
        frames = [secret, msgpack.packb((self._rank, kind, body)), *([] if payload is None else [payload])]
        with self._sending, contextlib.suppress(zmq.Again):  # the peer has left
            if not self._closed:
                outbox.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def require_peer(self, peer: int) -> None:
        if time.monotonic() > self._left_at_s.get(peer, float("inf")) + GONE_AFTER_S or not self._thread.is_alive():
            raise FreeRideError(f"rank {self._rank} has lost its connection to rank {peer}")

    def close(self) -> None:
        """Returns at once. What has been posted is still sent."""
        with self._sending:
            if self._closed:
                return
            self._closed = True
            os.eventfd_write(self._wake, 1)
        if self._thread.ident is None:
            self._release()

    def _flush_at_exit(self, pid: int) -> None:
        if os.getpid() == pid and self._thread.is_alive():
            self.close()
            self._thread.join(GONE_AFTER_S)

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._inbox, self._wake, *self._monitors):
            poller.register(source, zmq.POLLIN)
        try:
            while not self._closed:
                for ready, _ in poller.poll():
                    if ready is self._inbox:
                        self._deliver(self._inbox.recv_multipart(copy=False))
                    elif ready in self._monitors:
                        ready.recv_multipart()
                        self._left_at_s.setdefault(self._monitors[ready], time.monotonic())
        finally:
            self._release()

    def _deliver(self, frames: list[zmq.Frame]) -> None:
        if len(frames) > 1 and secrets.compare_digest(frames[0].bytes, self.address.secret.encode()):
            sender, kind, body = msgpack.unpackb(frames[1].bytes)
            self._handlers[kind](sender, body, frames[2] if len(frames) > 2 else None)

    def _release(self) -> None:
        with self._sending:
            self._closed = True
        os.close(self._wake)
        for outbox, _ in self._outboxes.values():
            outbox.disable_monitor()
        self._context.destroy()


def _own_host() -> str:
    """On the interface that the trainer's own sockets are told to use, else on the one that leads to its master."""
    interfaces = psutil.net_if_addrs()
    wanted = ",".join(os.environ.get(name, "") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"))
    for prefix in filter(None, wanted.partition("^")[0].replace("=", "").split(",")):
        for name in sorted(name for name in interfaces if name.startswith(prefix)):
            for address in interfaces[name]:
                if address.family == socket.AF_INET:
                    return address.address
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((os.environ.get("MASTER_ADDR") or socket.gethostname(), 1))  # looks up a route; sends nothing
        return str(route.getsockname()[0])
