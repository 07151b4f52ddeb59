"""Turns a trainer's waits into bubbles. Nothing here raises into the trainer, or waits for an agent."""

import logging
import os
from collections.abc import Hashable
from functools import partial
from time import monotonic_ns

from freeride.bus.devices import core_of
from freeride.bus.paths import Paths
from freeride.errors import FreeRideError
from freeride.hooks import gpu
from freeride.hooks.forecast import WORTH_LENDING_NS, Site, Sites
from freeride.hooks.iterations import Iterations
from freeride.hooks.link import Link, former_pages

LOOK_FOR_AGENT_NS = 100_000_000
CHECK_AGENT_NS = 500_000_000
REPORT_MEMORY_NS = 250_000_000
# After this many short runs a wait is only timed. It may be a transfer that the next stage waits for.
SHORT_STREAK = 3
# A wait on a stream cannot be timed from the host, so a short one is tried again now and then.
RETRY_SHORT_EVERY = 16
# Later waits are timed from the end of a bubble this long, which a slow transfer is not mistaken for.
ANCHOR_NS = 3_000_000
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
        self._paths = paths
        self._device = device
        self._may_have_gpu = core_of(device) is None
        self._gpu: gpu.GpuQueue | None = None
        self._sites = Sites()
        self._iterations = Iterations()
        self._link: Link | None = None
        self._check_at_ns = self._report_at_ns = 0
        self._anchor_ns = 0
        self._users = 0
        # The wait under way: link, site, expected_ns, whether on the stream, start if it is only timed.
        self._wait: tuple[Link, Site, int, bool, int] | None = None

    def acquire(self) -> None:
        self._users += 1
        self._check_agent()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._drop_link()

    def mark_iteration(self, number: int, marker: object = None) -> None:
        """The trainer's iteration `number` begins. An engine gives itself as `marker`, and step() then has no say."""
        now_ns = monotonic_ns()
        if now_ns >= self._check_at_ns:
            self._check_agent()
        link = self._link
        if link is not None and link.lends:
            try:
                self._iterations.mark(link.page, number, now_ns, marker)
            except Exception as error:
                self._fail(error)

    def begin(self, key: Hashable, expected_ns: int = 0, on_stream: bool = False) -> bool:
        """`on_stream` is for a call that returns at once and leaves the GPU waiting, as NCCL's do."""
        if self._wait is not None:
            return False
        now_ns = monotonic_ns()
        if now_ns >= self._check_at_ns:
            self._check_agent()
        link = self._link
        if link is None or not link.lends or link.page.fields.paused:
            return False
        try:
            site = self._sites[key]
            if site.short_streak >= SHORT_STREAK and not expected_ns:
                if not on_stream:
                    self._wait = link, site, 0, False, now_ns
                    return True
                site.short_streak += 1
                if site.short_streak % RETRY_SHORT_EVERY:
                    return False
            if not self._may_have_gpu or (queue := self._gpu_queue()) is None:
                self._wait = link, site, expected_ns, False, 0
                self._open(link, site, expected_ns, link.page.fields.word >> 32)
            elif not queue.is_capturing():
                self._wait = link, site, expected_ns, on_stream, 0
                # On a stream, earlier waits are still to be closed, so the ticket is drawn when its turn comes.
                ticket = None if on_stream else link.page.epoch
                queue.when_reached(partial(self._open, link, site, expected_ns, ticket), spin=not on_stream)
        except Exception as error:
            self._fail(error)
        return self._wait is not None

    def end(self) -> None:
        wait, self._wait = self._wait, None
        if wait is None:
            return
        link, site, expected_ns, on_stream, timed_from_ns = wait
        try:
            if timed_from_ns:
                if monotonic_ns() - timed_from_ns >= WORTH_LENDING_NS:
                    site.short_streak = SHORT_STREAK - 1
            elif on_stream and self._gpu:
                self._gpu.when_reached(partial(self._close, link, site, expected_ns), spin=False)
            else:
                self._close(link, site, expected_ns)
        except Exception as error:
            self._fail(error)

    def _open(self, link: Link, site: Site, expected_ns: int, ticket: int | None) -> None:
        if link.lends:
            forecast_ns, by_ns = site.forecast(expected_ns, self._anchor_ns)
            link.offer(link.page.epoch if ticket is None else ticket, forecast_ns, by_ns)
            # In a long wait, this costs the trainer nothing.
            if self._gpu and forecast_ns >= ANCHOR_NS and (now_ns := monotonic_ns()) >= self._report_at_ns:
                self._report_at_ns, fields = now_ns + REPORT_MEMORY_NS, link.page.fields
                fields.reserved_bytes, fields.peak_reserved_bytes = gpu.reserved_bytes(self._gpu.index)

    def _close(self, link: Link, site: Site, expected_ns: int) -> None:
        if link.lends:
            length_ns, now_ns = link.page.close(), monotonic_ns()
            site.record(length_ns, expected_ns, self._anchor_ns and now_ns - self._anchor_ns)
            if length_ns >= ANCHOR_NS:
                self._anchor_ns = now_ns

    def _gpu_queue(self) -> gpu.GpuQueue | None:
        if self._gpu is None and (index := gpu.torch_index_of(self._device)) is not None:
            self._gpu = gpu.GpuQueue(index, self._fail)
        return self._gpu

    def _check_agent(self) -> None:
        if self.failure is not None:
            return
        try:
            if self._link is not None and not self._link.is_current():
                self._drop_link()
            if self._link is None:
                self._link = Link.find(self._paths, self._device)
        except (FreeRideError, OSError) as error:  # another agent may come that we can talk to
            warn_once(str(error))
        except Exception as error:
            self._fail(error)
            return
        self._check_at_ns = monotonic_ns() + (CHECK_AGENT_NS if self._link else LOOK_FOR_AGENT_NS)

    def _drop_link(self) -> None:
        link, self._link, self._anchor_ns = self._link, None, 0
        self._iterations = Iterations()
        if link is not None:
            link.drop()

    def _fail(self, error: Exception) -> None:
        self.failure = f"the hooks failed with {error!r}"
        self._check_at_ns = NEVER_NS
        warn_once(self.failure)
        self._drop_link()

    def disown(self) -> None:
        """In a forked child, where the page, the socket and CUDA all belong to the parent."""
        self.failure = "this process is a fork of the trainer"
        self._check_at_ns = NEVER_NS
        link, self._link, self._wait = self._link, None, None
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
