"""A trainer's connection to the agent of its device, for as long as both live."""

import ctypes
import functools
import logging
import os
from pathlib import Path

import zmq

from freeride.bus import events, messages
from freeride.bus.devices import core_of
from freeride.bus.page import Page, Role, has_agent
from freeride.bus.paths import Paths, require_private
from freeride.hooks import resources, shield
from freeride.hooks.waits import Offer

# Their locks tell the agent that this process, though detached, still has its memory.
former_pages: dict[Path, Page] = {}


class Link:
    def __init__(self, page: Page, paths: Paths, device: str) -> None:
        self.page = page
        self.lends = False
        self._is_gpu = core_of(device) is None
        self._socket = events.connect_publisher(paths.events_endpoint)
        # Past pyzmq's Python wrapper, which costs as much again when the caches are cold.
        self._send = super(zmq.Socket, self._socket).send
        self._encode = messages.bubble_encoder(device)

    def claim(self) -> None:
        """With two trainers on a device, one's wait is not idle time. Neither lends it."""
        page, fields = self.page, self.page.fields
        if not page.claim(Role.TRAINER):
            page.claim(Role.RIVAL)
            return
        page.start_afresh()
        if fields.trainer_pid != os.getpid():
            fields.marks_iterations = fields.reserved_bytes = fields.peak_reserved_bytes = 0
            fields.trainer_pid = os.getpid()
        fields.is_guarded = _is_guarded()
        self.lends = True
        if self._is_gpu and not fields.is_guarded:
            _say_how_to_get_the_guard()

    @classmethod
    def find(cls, paths: Paths, device: str) -> "Link | None":
        with shield.ignoring(FileNotFoundError):
            require_private(paths.live)
            if has_agent(path := paths.page(device)):
                resources.require_spare()
                return cls(Page(path), paths, device)
        return None

    def is_current(self) -> bool:
        page = self.page
        return page.is_claimed_by_another(Role.AGENT) and (self.lends or page.is_claimed_by_another(Role.TRAINER))

    def offer(self, offer: Offer) -> None:
        """Any thread, but never two at once."""
        page, fields, forecast_ns = self.page, self.page.fields, offer.forecast_ns
        fields.erratic_after_ns, fields.transfer_ns = offer.erratic_after_ns, offer.transfer_ns
        fields.takes_turns, fields.is_notified = offer.takes_turns, offer.is_notified
        fields.slice_us = offer.slice_ns // 1000
        epoch = fields.word >> 32
        if open_ns := page.open(epoch, forecast_ns):
            self._send(self._encode(epoch + 1, open_ns, forecast_ns))
            page.announce()

    def drop(self) -> None:
        if self.lends:
            self.page.start_afresh()
        self.lends = False
        self._socket.close()
        self.page.claim(Role.FORMER)
        self.page.give_up(Role.TRAINER)
        self.page.give_up(Role.RIVAL)
        earlier = former_pages.get(self.page.path)
        if earlier and earlier is not self.page:
            earlier.resign()
        former_pages[self.page.path] = self.page


@functools.cache
def _say_how_to_get_the_guard() -> None:
    logging.getLogger("freeride").warning(
        "FreeRide cannot guard this trainer's GPU memory, so a sudden rise in it can fail beside a side task. "
        "Put `freeride launch --` in front of the command."
    )


def _is_guarded() -> bool:
    process = ctypes.CDLL(None)
    return hasattr(process, "fr_guard_is_active") and ctypes.c_bool.in_dll(process, "fr_guard_is_active").value
