"""Bubble events: each trainer publishes, the node's agent subscribes. Any of them may be lost."""

import asyncio
import functools
import os
from collections.abc import Callable

import zmq

MAX_EVENT_BYTES = 4096
_BURST = 256


def connect_publisher(endpoint: str) -> zmq.Socket[bytes]:
    """A PUB socket never blocks: with no reader, or a slow one, it drops."""
    socket = _context_of(os.getpid()).socket(zmq.PUB)
    socket.setsockopt(zmq.LINGER, 0)
    socket.connect(endpoint)
    return socket


@functools.cache
def _context_of(_pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Not zmq's global instance, which the trainer's own code may end; and never a parent's, which aborts a fork."""
    return zmq.Context()


class Subscriber:
    """Calls back straight from the loop's poller, which saves the future that zmq.asyncio makes per message."""

    def __init__(self, endpoint: str, receive: Callable[[bytes], None]) -> None:
        self._receive = receive
        self._socket = _context_of(os.getpid()).socket(zmq.SUB)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_EVENT_BYTES)
        self._socket.subscribe(b"")
        self._socket.bind(endpoint)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.FD, self._drain)
        self._drain()

    def _drain(self) -> None:
        for _ in range(_BURST):
            if self._socket.closed:
                return
            try:
                data = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            self._receive(data)
        self._loop.call_soon(self._drain)  # the descriptor signals only once, and requests need a turn

    def close(self) -> None:
        self._loop.remove_reader(self._socket.FD)
        self._socket.close(0)
