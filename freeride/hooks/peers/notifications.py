"""A rank tells its peers when its GPU comes to a call, and beforehand how soon it expects to.

A notification names its call by counting: the n-th on a channel between two ranks in a batch. So it needs no clock, and
one that is lost or misplaced spoils nothing later.
"""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic_ns
from typing import NamedTuple

import msgpack

from freeride.errors import FreeRideError
from freeride.hooks import resources, signals
from freeride.hooks.peers import transport
from freeride.hooks.waits import FEWEST_FOR_A_SPREAD, MOST_SITES, WORTH_LENDING_NS, Arrival, Site
from freeride.system.paths import Paths

MOST_ARRIVALS_KEPT = 8192
HAS_COME = 0  # in place of a promised duration

log = logging.getLogger("freeride")


class Address(NamedTuple):
    """Whom a notification is for, or from. Sends and receives have a channel each, and so has each process group."""

    rank: int
    channel: str


_Place = tuple[int, int, str, int]  # the other rank, batch, channel, n


class _Leg(NamedTuple):
    """The work between the end of a wait and the next call that others wait for."""

    addresses: Sequence[Address]
    lengths: Site


class _Counts(Counter[Address]):
    batch = 0

    def draw(self, batch: int, address: Address, step: int = 1) -> _Place:
        if batch != self.batch:
            self.batch = batch
            self.clear()
        place = address.rank, batch, address.channel, self[address]
        self[address] += step
        return place


class Peers:
    def __init__(self, paths: Paths, rank: int, on_news: Callable[[], None]) -> None:
        resources.require_spare()
        self._rank = rank
        self._on_news = on_news
        self._told, self._expected = _Counts(), _Counts()
        self._arrivals: dict[_Place, Arrival] = {}
        self._heard_in_batch: dict[int, int] = {}
        self._legs: dict[Hashable, _Leg] = {}
        self._last_left: tuple[int, Hashable, int] | None = None  # batch, wait, time
        self.transport = _choose_transport(paths, rank, self._receive)

    def expect(self, batch: int, addresses: Sequence[Address]) -> Callable[[], Arrival | None]:
        """For the next call that waits for all of these. The result says when the last of them comes."""
        return partial(self._last_arrival, [self._expected.draw(batch, address) for address in addresses])

    def are_heard(self, batch: int, addresses: Sequence[Address]) -> bool:
        """Whether notifications have come from each in this batch or the last."""
        return all(self._heard_in_batch.get(address.rank, -1) >= batch - 1 for address in addresses)

    def _last_arrival(self, places: list[_Place]) -> Arrival | None:
        arrivals = [arrival for place in places if (arrival := self._arrivals.get(place))]
        if len(arrivals) < len(places):
            return None
        return Arrival(max(each.at_ns for each in arrivals), all(each.has_come for each in arrivals))

    def tell(self, batch: int, addresses: Sequence[Address]) -> None:
        """The device has come to a call that these take part in."""
        for address in addresses:
            self._send(self._told.draw(batch, address), HAS_COME)
        left, self._last_left = self._last_left, None
        if left and left[0] == batch:
            _, wait, left_ns = left
            leg = self._legs.get(wait)
            if leg is None or leg.addresses != addresses:
                if len(self._legs) >= MOST_SITES:
                    del self._legs[next(iter(self._legs))]
                leg = self._legs[wait] = _Leg(addresses, Site())
            leg.lengths.record(monotonic_ns() - left_ns, 0, 0)

    def promise(self, batch: int, wait: Hashable) -> None:
        """The device has left a wait. If the work that follows takes a steady time, whoever waits for it is told."""
        self._last_left = batch, wait, monotonic_ns()
        if (leg := self._legs.get(wait)) and leg.lengths.runs >= FEWEST_FOR_A_SPREAD:
            forecast = leg.lengths.forecast(0, 0)
            if forecast.length_ns >= WORTH_LENDING_NS and not forecast.is_erratic:
                for address in leg.addresses:
                    self._send(self._told.draw(batch, address, step=0), forecast.length_ns)

    def _send(self, place: _Place, in_ns: int) -> None:
        self.transport.send(place[0], msgpack.packb((self._rank, *place[1:], in_ns)))

    def _receive(self, data: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
            rank, batch, channel, count, in_ns = msgpack.unpackb(data)
            place = rank, batch, channel, count
            earlier = self._arrivals.get(place)
            if earlier is None or not earlier.has_come:
                self._arrivals[place] = Arrival(monotonic_ns() + max(0, int(in_ns)), in_ns <= HAS_COME)
            if len(self._arrivals) > MOST_ARRIVALS_KEPT:
                self._arrivals = dict(list(self._arrivals.items())[MOST_ARRIVALS_KEPT // 2 :])
            self._heard_in_batch[int(rank)] = int(batch)
            self._on_news()


def _choose_transport(
    paths: Paths, rank: int, receive: transport.Receive
) -> transport.NodeTransport | transport.NetworkTransport:
    if interface := os.environ.get(transport.INTERFACE_VARIABLE):
        try:
            return transport.NetworkTransport(interface, rank, receive)
        except (FreeRideError, OSError) as error:
            signals.pass_on_if_the_trainers(error)
            log.warning("FreeRide's peer notifications stay on this node: %s", error)
    return transport.NodeTransport(paths, rank, receive)
