"""When a task may take its next step."""

from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from freeride.bus import native
from freeride.bus.page import Page

STEP_WINDOW = 8
# Lets the task reach the doorbell before its lease ends, so that it needs no signal.
PARK_MARGIN_NS = 150_000


class Pacer:
    """For a task that has the device to itself."""

    may_run_ahead = True

    def __init__(self, report: Callable[[int, int | None], None]) -> None:
        self.report = report

    def before_setup(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def finish(self) -> None:
        pass


class _LeasePacer(Pacer):
    def __init__(self, page: Page, owner: int) -> None:
        super().__init__(self._report)
        self._page = page
        self._owner = owner
        self._slot = page.slot(owner)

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

    _ran_ahead_after = -1

    def before_step(self) -> None:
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

    def __init__(self, page: Page, owner: int) -> None:
        super().__init__(page, owner)
        self._lengths_ns: deque[int] = deque(maxlen=STEP_WINDOW)
        self._need_ns = native.NEED_LONGEST
        self._steps = 0
        self._started_ns = 0

    def before_step(self) -> None:
        self._await_lease(self._need_ns)
        self._started_ns = monotonic_ns() - self._slot.stopped_ns

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == 2:
            self._lengths_ns.clear()  # the first step warms up
        self._lengths_ns.append(max(0, monotonic_ns() - self._slot.stopped_ns - self._started_ns))
        long_step_ns = sorted(self._lengths_ns)[-2 if len(self._lengths_ns) > 3 else -1]
        self._need_ns = long_step_ns * 21 // 20 + PARK_MARGIN_NS
