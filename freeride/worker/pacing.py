"""When a task may take its next step."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic_ns

from freeride.bus import native
from freeride.bus.page import Page
from freeride.units import format_steps

STEP_WINDOW = 8
# This lets a task start to wait for its next lease before the present one ends, so that no signal has to stop it.
PARK_MARGIN_NS = 150_000
# A step counts as hung once it has run for longer than its limit, and for this many times as long as any before it.
FIRST_STEPS_LIMIT_NS = 600_000_000_000
STEP_LIMIT_NS = 30_000_000_000
STEP_LIMIT_FACTOR = 50
FIRST_STEPS = 3
AFTER_AN_OVERRUN_FACTOR = 10


class StepPrinter:
    """Shows progress on stderr. On a terminal it rewrites one line, and elsewhere it adds a line now and then."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._interval_ns = 200_000_000 if self._on_terminal else 10_000_000_000
        self._due_ns = monotonic_ns() + min(self._interval_ns, 1_000_000_000)

    def __call__(self, steps: int, total: int | None) -> None:
        if (now_ns := monotonic_ns()) >= self._due_ns:
            self._due_ns = now_ns + self._interval_ns
            print(f"step {format_steps(steps, total)}", end="\x1b[K\r" if self._on_terminal else "\n", file=sys.stderr)


class Pacer:
    """Never makes a task wait, which suits one that has the device to itself. Subclasses wait for leases."""

    may_run_ahead = True

    def __init__(self, report: Callable[[int, int | None], None]) -> None:
        self.report = report

    def granted_ns(self) -> int:
        """A coarse clock that stands still while the task is paused."""
        return monotonic_ns()

    def running_ns(self) -> int:
        """An exact clock, for timing work that does not wait for a lease."""
        return monotonic_ns()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        yield

    def before_setup(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def outside_steps(self) -> None:
        pass

    def finish(self) -> None:
        pass


class _LeasePacer(Pacer):
    def __init__(self, page: Page, owner: int, step_limit_ns: int | None = None, overruns: int = 0) -> None:
        super().__init__(self._report)
        self._page = page
        self._owner = owner
        self._slot = page.slot(owner)
        self._step_limit_ns = step_limit_ns
        self._leniency: int = AFTER_AN_OVERRUN_FACTOR**overruns
        self._steps = 0
        self._began_ns = 0
        self._longest_ns = 0

    def granted_ns(self) -> int:
        return int(self._slot.granted_ns)

    def running_ns(self) -> int:
        return monotonic_ns() - int(self._slot.stopped_ns)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._slot.saving = 1
        try:
            yield
        finally:
            self._slot.saving = 0

    def _time_the_step(self) -> None:
        least_ns = FIRST_STEPS_LIMIT_NS if self._steps < FIRST_STEPS else STEP_LIMIT_NS
        limit_ns = self._step_limit_ns or self._leniency * max(least_ns, STEP_LIMIT_FACTOR * self._longest_ns)
        self._began_ns = self._slot.granted_ns
        self._slot.step_due_ns = self._began_ns + limit_ns

    def after_step(self) -> None:
        self._steps += 1
        if self._steps > 1:  # the first step warms up
            self._longest_ns = max(self._longest_ns, self._slot.granted_ns - self._began_ns)
        self._slot.step_due_ns = 0

    def outside_steps(self) -> None:
        self._slot.step_due_ns = 0

    def _report(self, steps: int, total: int | None) -> None:
        self._slot.steps = steps
        self._slot.total = total or 0

    def _await_lease(self, need_ns: int) -> None:
        # This blocks an async task's loop too, as SIGSTOP would: between bubbles the whole task is paused.
        while not self._page.await_lease(self._owner, need_ns, True, native.FOREVER):
            pass

    def before_setup(self) -> None:
        self._await_lease(native.NEED_LONGEST)

    def finish(self) -> None:
        self._slot.host = native.HOST_FREE


class GatedPacer(_LeasePacer):
    """The gate can stop a step anywhere, so any step may start."""

    _ran_ahead_after = -1  # the number of the last lease after which a step was queued behind the gate

    def before_step(self) -> None:
        self._await_turn()
        self._time_the_step()

    def _await_turn(self) -> None:
        slot = self._slot
        if slot.host == native.HOST_HELD:
            if self._page.owner == self._owner:
                return
            # One step may queue up behind the shut gate, to start the instant it opens.
            if self._ran_ahead_after != slot.leases:
                self._ran_ahead_after = slot.leases
                return
        self._await_lease(0)


class WholeStepPacer(_LeasePacer):
    """With no gate, a step starts only if it is forecast to fit. One that fits nowhere gets the longest bubble."""

    may_run_ahead = False

    def __init__(self, page: Page, owner: int, step_limit_ns: int | None = None, overruns: int = 0) -> None:
        super().__init__(page, owner, step_limit_ns, overruns)
        self._lengths_ns: deque[int] = deque(maxlen=STEP_WINDOW)
        self._need_ns = native.NEED_LONGEST
        self._started_ns = 0

    def before_step(self) -> None:
        self._await_lease(self._need_ns)
        self._time_the_step()
        self._started_ns = self.running_ns()

    def after_step(self) -> None:
        super().after_step()
        if self._steps == 2:
            self._lengths_ns.clear()  # the first step warms up
        self._lengths_ns.append(max(0, self.running_ns() - self._started_ns))
        lengths_ns = sorted(self._lengths_ns)
        if len(lengths_ns) > 3:
            lengths_ns.pop()  # the longest may be an outlier
        five_percent_ns = lengths_ns[-1] // 20
        self._need_ns = lengths_ns[-1] + five_percent_ns + PARK_MARGIN_NS
