"""A device's waits as the device reaches them. This is the one place where the hooks' threads meet.

The trainer's thread, the thread that follows its GPU, the one that receives notifications and the timer all call in
here. Each takes the lock, asks the current wait what to do, and does it to the page.
"""

import contextlib
import ctypes
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns
from typing import Protocol

import zmq

from freeride.bus import events, messages
from freeride.bus.page import Page, Role, has_agent
from freeride.hooks import resources, signals
from freeride.hooks.cache import Cache
from freeride.hooks.iterations import Iterations
from freeride.hooks.waits import ANCHOR_NS, Close, Command, Offer, Revise, Wait
from freeride.system.devices import core_of
from freeride.system.paths import Paths, require_private

LOOK_FOR_STALLS_NS = 100_000_000
REPORT_MEMORY_NS = 250_000_000

# Their locks tell the agent that this process, though detached, still has its memory.
former_pages: dict[Path, Page] = {}


class Owner(Protocol):
    """What the timer needs of the lender."""

    def has_run_dry(self) -> bool: ...

    def runs_ahead(self) -> bool: ...

    def end_if_abandoned(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Timeline:
    """It lasts for as long as the trainer is attached and its agent lives."""

    def __init__(self, page: Page, paths: Paths, device: str, owner: Owner) -> None:
        self.page = page
        self.lends = self._has_started = False
        self._is_gpu = core_of(device) is None
        self._owner = owner
        self._lock = threading.RLock()
        self._current: Wait | None = None
        self._terms_in_page: tuple[int, ...] | None = None  # the last offer, but for its forecast
        self._anchor_ns = self._report_at_ns = self._next_epoch = 0
        self._iterations = Iterations()
        self._cache = Cache(page, device)
        self._wake = queue.SimpleQueue[bool]()  # False ends the timer
        self._socket = events.connect_publisher(paths.events_endpoint)
        # Past pyzmq's Python wrapper, which costs as much again when the caches are cold.
        self._send = super(zmq.Socket, self._socket).send
        self._encode = messages.bubble_encoder(device)

    @classmethod
    def find(cls, paths: Paths, device: str, owner: Owner) -> "Timeline | None":
        with signals.ignoring(FileNotFoundError):
            require_private(paths.live)
            if has_agent(path := paths.page(device)):
                resources.require_spare()
                return cls(Page(path), paths, device, owner)
        return None

    def start(self) -> None:
        threading.Thread(target=self._keep_time, name="freeride-timer", daemon=True).start()
        self._claim()
        self._has_started = True

    def _claim(self) -> None:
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

    def is_current(self) -> bool:
        """Not if a signal handler's exception cut start() or end() short."""
        is_held = self.page.is_claimed_by_another
        return self._has_started and is_held(Role.AGENT) and (self.lends or is_held(Role.TRAINER))

    def disown(self) -> None:
        """In a forked child, which a signal handler may have made in the middle of any of these methods."""
        self._lock = threading.RLock()
        self.lends = False
        self.page.resign()

    def end(self) -> None:
        self._has_started = False
        with self._lock:
            self._current = None
            self._leave_the_page()
        self._wake.put(False)

    def _leave_the_page(self) -> None:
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

    def mark_iteration(self, number: int, marker: object) -> None:
        if self.lends:
            self._iterations.mark(self.page, number, monotonic_ns(), marker)

    def report_memory(self, wait: Wait, read_bytes: Callable[[], tuple[int, int]]) -> None:
        """Only in a long wait, where it costs the trainer nothing."""
        is_long = wait.forecast.length_ns >= ANCHOR_NS or wait.forecast.is_erratic
        if is_long and wait.start_ns >= self._report_at_ns:
            self._report_at_ns = wait.start_ns + REPORT_MEMORY_NS
            self.page.fields.reserved_bytes, self.page.fields.peak_reserved_bytes = read_bytes()

    def arrive(self, wait: Wait) -> None:
        with self._lock:
            if wait.is_over or not self.lends:
                return
            self._current = wait
            self._carry_out(wait, wait.arrive(monotonic_ns(), self._anchor_ns))

    def update(self) -> None:
        with self._lock:
            if wait := self._current:
                self._carry_out(wait, wait.update(monotonic_ns()))

    def leave(self, wait: Wait, *, learn: bool = True) -> None:
        """It may be called again, after an exception has cut it short."""
        with self._lock:
            had_a_lease = wait.on_stream and wait.is_open and bool(self.page.owner)
            self._close(wait)
            if self._current is wait:
                self._current = None
            was_over, wait.is_over = wait.is_over, True
            if learn and not was_over and self.lends:
                now_ns = monotonic_ns()
                if wait.leave(now_ns, had_a_lease=had_a_lease):
                    self._anchor_ns = now_ns

    def _carry_out(self, wait: Wait, command: Command) -> None:
        if not self.lends:
            return
        if isinstance(command, Offer):
            wait.is_open = True
            self._offer(command)
        elif isinstance(command, Revise):
            self.page.revise(command.end_ns)
        elif isinstance(command, Close):
            self._close(wait)
        if wait.look_at_ns:
            self._wake.put(True)

    def _close(self, wait: Wait) -> None:
        if wait.is_open and self.lends:
            self.page.close()
            wait.is_open = False

    def _offer(self, offer: Offer) -> None:
        page, fields, forecast_ns = self.page, self.page.fields, offer.forecast_ns
        terms, epoch = offer[1:], fields.word >> 32
        # With cold caches, each field takes microseconds. A silence since the last offer has overwritten them.
        if terms != self._terms_in_page or epoch != self._next_epoch:
            self._terms_in_page = None
            fields.erratic_after_ns, fields.transfer_ns = offer.erratic_after_ns, offer.transfer_ns
            fields.takes_turns, fields.is_notified = offer.takes_turns, offer.is_notified
            fields.slice_us = offer.slice_ns // 1000
            self._terms_in_page = terms
        self._next_epoch = epoch + 2
        if open_ns := page.open(epoch, forecast_ns):
            self._send(self._encode(epoch + 1, open_ns, forecast_ns))
            page.announce()

    def _keep_time(self) -> None:
        try:
            tick_ns = 0
            while self._sleep_until(tick_ns):
                wait, now_ns = self._current, monotonic_ns()
                if wait and 0 < wait.look_at_ns <= now_ns:
                    self.update()
                if now_ns >= tick_ns:
                    tick_ns = now_ns + LOOK_FOR_STALLS_NS
                    self._owner.end_if_abandoned()
                    self._lend_if_stalled()
                    if self.lends:
                        self._cache.look(may_have_receives_posted=self._owner.runs_ahead())
        except Exception as error:
            self._owner.fail(error)

    def _sleep_until(self, tick_ns: int) -> bool:
        wait = self._current
        wake_ns = min(tick_ns, wait.look_at_ns or tick_ns) if wait else tick_ns
        with contextlib.suppress(queue.Empty):
            return self._wake.get(timeout=max(0, wake_ns - monotonic_ns()) / 1e9)
        return True

    def _lend_if_stalled(self) -> None:
        wait = self._current
        if wait and wait.has_stalled(monotonic_ns()) and (wait.on_stream or self._owner.has_run_dry()):
            with self._lock:
                if wait is self._current and wait.has_stalled(monotonic_ns()):
                    self._carry_out(wait, wait.lend_the_stall(monotonic_ns()))


@functools.cache
def _say_how_to_get_the_guard() -> None:
    logging.getLogger("freeride").warning(
        "FreeRide cannot guard this trainer's GPU memory, so a sudden rise in it can fail beside a side task. "
        "Put `freeride launch --` in front of the command."
    )


def _is_guarded() -> bool:
    process = ctypes.CDLL(None)
    return hasattr(process, "fr_guard_is_active") and ctypes.c_bool.in_dll(process, "fr_guard_is_active").value
