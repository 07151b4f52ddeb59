"""Turns a trainer's waits into bubbles. Nothing here raises into the trainer, or waits for an agent."""

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic_ns

from freeride.bus.devices import core_of
from freeride.bus.iterations import is_lent
from freeride.bus.paths import Paths
from freeride.errors import FreeRideError
from freeride.hooks import gpu, notes
from freeride.hooks.forecast import Sites
from freeride.hooks.iterations import Iterations
from freeride.hooks.latch import Stop
from freeride.hooks.link import Link, former_pages
from freeride.hooks.stream_waits import Exchange, StreamWait
from freeride.hooks.waits import ANCHOR_NS, Track, Wait

LOOK_FOR_AGENT_NS = 100_000_000
CHECK_AGENT_NS = 500_000_000
REPORT_MEMORY_NS = 250_000_000
LOOK_FOR_STALLS_S = 0.1
NEVER_NS = 2**63

log = logging.getLogger("freeride")
_warned: set[str] = set()


def warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        log.warning("FreeRide lends nothing, and training goes on: %s", reason)


class Lender:
    """One for each device of a process. A wait lies between begin() and, if that was true, end()."""

    def __init__(self, paths: Paths, device: str) -> None:
        self.failure: str | None = None
        self.paths = paths
        self.device = device
        self._may_have_gpu = core_of(device) is None
        self._gpu: gpu.GpuQueue | None = None
        self._sites = Sites()
        self._iterations = Iterations()
        self._link: Link | None = None
        self._track = Track()
        self._wait: Wait | None = None  # the one that the host is in
        self._watchman: threading.Thread | None = None
        self._check_at_ns = self._report_at_ns = self._users = 0
        self._host_is_in_a_lent_iteration = True
        self._runs_ahead = self._spins = False

    def acquire(self) -> None:
        self._users += 1
        self._check_agent()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            if self._gpu:
                self._gpu.let_finish()  # its last waits may still be ahead of the GPU
            self._drop_link()

    def link(self) -> Link | None:
        """None unless this trainer's waits are wanted."""
        if monotonic_ns() >= self._check_at_ns:
            self._check_agent()
        link = self._link
        return link if link is not None and link.lends and not link.page.fields.paused else None

    def mark_iteration(self, number: int, marker: object = None) -> None:
        """The trainer's iteration `number` begins. An engine gives itself as `marker`, and step() then has no say."""
        self.link()
        link, iterations = self._link, self._iterations

        def mark() -> None:
            if link is not None and link.lends:
                iterations.mark(link.page, number, monotonic_ns(), marker)

        if link is not None:
            try:
                self._host_is_in_a_lent_iteration = is_lent(number, link.page.fields.lent_ppm)
                self.when_reached(mark) if self._runs_ahead else mark()
            except Exception as error:
                self.fail(error)

    def follow(self, gpu_index: int) -> gpu.GpuQueue:
        """The trainer's waits are on this GPU's stream, and its host runs ahead of them."""
        self._runs_ahead = True
        self._gpu = self._gpu or gpu.GpuQueue(gpu_index, self.fail)
        return self._gpu

    def then(self, action: Callable[[], object]) -> None:
        self._gpu.then(action) if self._gpu else action()

    def when_reached(self, action: Callable[[], object], *, spin: bool = False) -> None:
        self._gpu.when_reached(action, spin=spin) if self._gpu else action()

    def begin(self, key: Hashable, expected_ns: int = 0) -> bool:
        """For a wait that blocks the host."""
        if self._wait is not None or (link := self.link()) is None:
            return False
        try:
            wait = Wait(self._track, link, self._sites[key], expected_ns)
            queue = self._gpu_queue() if self._may_have_gpu else self._gpu
            if queue is None or wait.is_only_timed:
                self._wait = wait
                wait.arrive()
            elif not queue.is_capturing():
                self._wait = wait
                queue.when_reached(partial(self._arrive, wait, link), spin=True)
        except Exception as error:
            self.fail(error)
        return self._wait is not None

    def begin_on_stream(self, key: Hashable, exchange: Exchange) -> bool:
        """For a call that returns at once. If it is to be posted late, the stream gets a stop in front of it."""
        if self._wait is not None or (link := self.link()) is None:
            return False
        try:
            self._wait = wait = StreamWait(self._track, link, self._sites[key], exchange)
            fields = link.page.fields
            would_take_turns = fields.heirs and self._host_is_in_a_lent_iteration and not fields.shares_mps
            stop = wait.plan_late_post(self._draw_stop) if exchange.may_post_late and would_take_turns else None
            # A sleeping thread sees a wait's ends late and unevenly, which late posts would have to allow for.
            self._spins = bool(would_take_turns)
            self.when_reached(partial(self._arrive, wait, link), spin=self._spins)
            if stop:
                stop.queue()
        except Exception as error:
            self.fail(error)
        return self._wait is not None

    def _draw_stop(self) -> Stop | None:
        return self._gpu.draw_stop() if self._gpu else None

    def end(self) -> None:
        wait, self._wait = self._wait, None
        try:
            if wait is not None:
                self.when_reached(wait.leave, spin=self._spins) if wait.on_stream else wait.leave()
        except Exception as error:
            self.fail(error)

    def wants_notices(self) -> bool:
        """For the wait that the host is in."""
        return isinstance(self._wait, StreamWait) and self._wait.wants_notices()

    def hear(self) -> None:
        """Any thread: a neighbour's notice has come."""
        if wait := self._track.current:
            wait.hear()

    def _arrive(self, wait: Wait, link: Link) -> None:
        wait.arrive()
        # In a long wait, this costs the trainer nothing.
        is_long = wait.forecast.length_ns >= ANCHOR_NS or wait.forecast.is_erratic
        if self._gpu and is_long and wait.start_ns >= self._report_at_ns:
            self._report_at_ns, fields = wait.start_ns + REPORT_MEMORY_NS, link.page.fields
            fields.reserved_bytes, fields.peak_reserved_bytes = gpu.reserved_bytes(self._gpu.index)

    def _gpu_queue(self) -> gpu.GpuQueue | None:
        if self._gpu is None and (index := gpu.torch_index_of(self.device)) is not None:
            self._gpu = gpu.GpuQueue(index, self.fail)
        return self._gpu

    def _look_for_stalls(self) -> None:
        try:
            while self._link is not None:
                wait = self._track.current
                if wait and wait.has_stalled() and (wait.on_stream or self._gpu is None or self._gpu.is_idle()):
                    wait.offer_if_stalled()
                time.sleep(LOOK_FOR_STALLS_S)
        except Exception as error:
            self.fail(error)

    def _check_agent(self) -> None:
        if self.failure is not None:
            return
        try:
            if self._link is not None and not self._link.is_current():
                self._drop_link()
            if self._link is None:
                self._link = Link.find(self.paths, self.device)
            if self._link is not None and not (self._watchman and self._watchman.is_alive()):
                self._watchman = threading.Thread(target=self._look_for_stalls, name="freeride-stalls", daemon=True)
                self._watchman.start()
        except (FreeRideError, OSError) as error:  # another agent may come that we can talk to
            warn_once(str(error))
        except Exception as error:
            self.fail(error)
            return
        self._check_at_ns = monotonic_ns() + (CHECK_AGENT_NS if self._link else LOOK_FOR_AGENT_NS)

    def _drop_link(self) -> None:
        link, self._link, self._iterations = self._link, None, Iterations()
        if link is not None:
            with self._track.lock:
                self._track.anchor_ns = 0
                link.drop()

    def fail(self, error: Exception) -> None:
        self.failure = f"the hooks failed with {error!r}"
        self._check_at_ns = NEVER_NS
        warn_once(self.failure)
        notes.publish(self.device, unhooked=self.failure)
        self._drop_link()

    def disown(self) -> None:
        """In a forked child, where the page, the socket and CUDA all belong to the parent."""
        self.failure = "this process is a fork of the trainer"
        self._check_at_ns = NEVER_NS
        link, self._link, self._wait, self._gpu = self._link, None, None, None
        if link is not None:
            link.page.resign()


_lenders: dict[tuple[Paths, str], Lender] = {}


def lender_for(device: str) -> Lender:
    """Forecasts outlive a detach, so the lender does too."""
    key = Paths.from_environment(), device
    if key not in _lenders:
        _lenders[key] = Lender(*key)
    return _lenders[key]


def _disown_all() -> None:
    for lender in _lenders.values():
        lender.disown()
    while former_pages:
        former_pages.popitem()[1].resign()


os.register_at_fork(after_in_child=_disown_all)
