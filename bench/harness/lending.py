"""Lends a device with no training, so that a task can get through its start-up before anything is measured."""

import contextlib
from collections.abc import Iterator

from freeride.hooks.lender import Lender, Ticket
from freeride.system.paths import Paths


@contextlib.contextmanager
def long_wait(device: str, paths: Paths | None = None) -> Iterator[None]:
    """This process plays a trainer in one wait. Its link then keeps the device's tasks from being evicted."""
    lender, ticket = Lender(paths or Paths.from_environment(), device), Ticket()
    lender.acquire()
    try:
        lender.begin(ticket, "start-up")
        yield
    finally:
        lender.end(ticket)
        lender.release()
