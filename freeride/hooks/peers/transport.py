"""Carries notifications between the ranks of a job. They are datagrams: any may be lost, and a send never waits.

ZeroMQ would put two I/O threads on a path where each 100 µs delays the training, and cannot tell a sender that nobody
listens.
"""

import atexit
import contextlib
import hashlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgpack
import psutil

from freeride.errors import FreeRideError
from freeride.hooks import resources, signals
from freeride.system.paths import Paths, require_private

INTERFACE_VARIABLE = "FREERIDE_NOTICES"
MAX_DATAGRAM_BYTES = 512
LOOK_UP_S = 1.0
_SECRET_BYTES = 16

Receive = Callable[[bytes], None]


def _listen(inbox: socket.socket, receive: Receive) -> None:
    def run() -> None:
        with inbox, contextlib.suppress(OSError):
            while (data := inbox.recv(MAX_DATAGRAM_BYTES)) or inbox.family != socket.AF_UNIX:  # empty: it was shut down
                receive(data)

    threading.Thread(target=run, name="freeride-notices", daemon=True).start()


class NodeTransport:
    """Between the ranks on one node, through sockets in the agent's private directory."""

    def __init__(self, paths: Paths, rank: int, receive: Receive) -> None:
        port = os.environ.get("MASTER_PORT")
        job = f"{os.environ.get('MASTER_ADDR')}:{port}" if port else str(os.getppid())
        self._prefix = f"n{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}-"
        self._live = paths.live
        self._own_path = paths.live / f"{self._prefix}{rank}"
        self._receive = receive
        self._inbox: socket.socket | None = None
        self._outbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._addresses: dict[int, str] = {}

    def refresh(self, *, listen: bool) -> bool:
        """Says whether another rank listens."""
        names: set[str] = set()
        with signals.ignoring(OSError, FreeRideError):
            require_private(self._live)
            names = set(os.listdir(self._live))
        listen = listen and bool(names)
        is_bound = self._own_path.name in names
        if self._inbox and not (listen and is_bound):
            self._inbox.shutdown(socket.SHUT_RD)
            self._inbox = None
        if is_bound and not self._inbox:  # also by an earlier run
            self._own_path.unlink(missing_ok=True)
        if listen and not self._inbox:
            with signals.ignoring(OSError, FreeRideError):  # the agent has just left, or descriptors are short
                resources.require_spare()
                inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                inbox.bind(str(self._own_path))
                _listen(inbox, self._receive)
                self._inbox = inbox
        ranks = (name[len(self._prefix) :] for name in names - {self._own_path.name} if name.startswith(self._prefix))
        self._addresses = {int(rank): f"{self._live}/{self._prefix}{rank}" for rank in ranks if rank.isdecimal()}
        return bool(self._addresses)

    def reaches(self, rank: int) -> bool:
        return rank in self._addresses

    def send(self, rank: int, data: bytes) -> None:
        if address := self._addresses.get(rank):
            with signals.ignoring(OSError):
                self._outbox.sendto(data, address)


class NetworkTransport:
    """Between nodes, by UDP. A listener's address, and the secret that it asks for, go through the job's own store."""

    def __init__(self, interface: str, rank: int, receive: Receive) -> None:
        found = [each.address for each in psutil.net_if_addrs().get(interface, ()) if each.family == socket.AF_INET]
        if not found:
            raise FreeRideError(f"{INTERFACE_VARIABLE} must name a network interface with an IPv4 address")
        self._rank = rank
        self._store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        self._outbox = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        inbox, secret = socket.socket(socket.AF_INET, socket.SOCK_DGRAM), os.urandom(_SECRET_BYTES)
        inbox.bind((found[0], 0))
        self._own_address = *inbox.getsockname(), secret
        _listen(inbox, lambda data: receive(data[_SECRET_BYTES:]) if data.startswith(secret) else None)
        self._listens = False
        self._addresses: dict[int, Any] = {}  # of the ranks that this one has had news for; None if one does not listen
        self._stopped = threading.Event()
        self._look_up_thread = threading.Thread(target=self._look_up, name="freeride-addresses", daemon=True)
        self._look_up_thread.start()
        atexit.register(self._stop)

    def refresh(self, *, listen: bool) -> bool:
        self._listens = listen
        return True

    def reaches(self, rank: int) -> bool:
        return self._addresses.setdefault(rank, None) is not None

    def send(self, rank: int, data: bytes) -> None:
        if address := self._addresses.get(rank):
            host, port, secret = address
            with signals.ignoring(OSError):
                self._outbox.sendto(secret + data, (host, port))

    def _look_up(self) -> None:
        published = False
        with contextlib.suppress(RuntimeError):  # the job, and so its store, has ended
            while not self._stopped.wait(LOOK_UP_S):
                if published != self._listens:
                    published = self._listens
                    self._store.set(_address_key(self._rank), msgpack.packb(self._own_address if published else None))
                for rank in list(self._addresses):
                    if self._store.check([_address_key(rank)]):
                        self._addresses[rank] = msgpack.unpackb(self._store.get(_address_key(rank)))

    def _stop(self) -> None:
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        self._stopped.set()
        self._look_up_thread.join(LOOK_UP_S)


def _address_key(rank: int) -> str:
    return f"freeride/notices/{rank}"
