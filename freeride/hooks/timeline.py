"""A device's waits as the device reaches them. This is the one place where the hooks' threads meet.

The trainer's thread, the thread that follows its GPU, the one that receives notifications and the timer all call in
here. Each takes the lock, asks the current wait what to do, and does it to the page.
"""

import contextlib
import queue
import threading
from time import monotonic_ns
from typing import Protocol

from freeride.hooks.link import Link
from freeride.hooks.waits import Close, Command, Offer, Revise, Wait

LOOK_FOR_STALLS_NS = 100_000_000


class Owner(Protocol):
    """What the timer needs of the lender."""

    def has_run_dry(self) -> bool: ...

    def end_if_abandoned(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Timeline:
    """It lasts as long as its link to an agent."""

    def __init__(self, link: Link, owner: Owner) -> None:
        self.link = link
        self._lock = threading.RLock()
        self._current: Wait | None = None
        self._anchor_ns = 0
        self._wake = queue.SimpleQueue[bool]()  # False ends the timer
        self._owner = owner
        self._has_started = False

    def start(self) -> None:
        threading.Thread(target=self._keep_time, name="freeride-timer", daemon=True).start()
        self.link.claim()
        self._has_started = True

    def is_current(self) -> bool:
        """Not if a signal handler's exception cut start() or end() short."""
        return self._has_started and self.link.is_current()

    def disown(self) -> None:
        """In a forked child, which a signal handler may have made in the middle of any of these methods."""
        self._lock = threading.RLock()
        self.link.lends = False
        self.link.page.resign()

    def end(self) -> None:
        self._has_started = False
        with self._lock:
            self._current = None
            self.link.drop()
        self._wake.put(False)

    def arrive(self, wait: Wait) -> None:
        with self._lock:
            if wait.is_over or not self.link.lends:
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
            had_a_lease = wait.is_open and bool(self.link.page.owner)
            self._carry_out(wait, Close())
            if self._current is wait:
                self._current = None
            was_over, wait.is_over = wait.is_over, True
            if learn and not was_over and self.link.lends:
                now_ns = monotonic_ns()
                if wait.leave(now_ns, had_a_lease=had_a_lease):
                    self._anchor_ns = now_ns

    def _carry_out(self, wait: Wait, command: Command) -> None:
        if not self.link.lends:
            return
        if isinstance(command, Offer):
            wait.is_open = True
            self.link.offer(command)
        elif isinstance(command, Revise):
            self.link.page.revise(command.end_ns)
        elif isinstance(command, Close) and wait.is_open:
            self.link.page.close()
            wait.is_open = False
        if wait.look_at_ns:
            self._wake.put(True)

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
