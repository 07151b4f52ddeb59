"""Turns a trainer's waits into bubbles, and never waits for an agent.

Its methods may raise, so the trainer's thread calls them through shielded(), with fail() to take the failure.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns
from typing import Any, TypeVar

from freeride.bus import native
from freeride.errors import FreeRideError
from freeride.hooks import gpu, signals, status
from freeride.hooks.timeline import Timeline, former_pages
from freeride.hooks.waits import Sharing, Sites, StreamWait, Transfer, Wait
from freeride.system.devices import core_of
from freeride.system.paths import Paths

LOOK_FOR_AGENT_NS = 100_000_000
CHECK_AGENT_NS = 500_000_000
NEVER_NS = 2**63

Result = TypeVar("Result")

log = logging.getLogger("freeride")
_warned: set[str] = set()


def warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        log.warning("FreeRide lends nothing, and training goes on: %s", reason)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # It says that this thread is in the hooks. Unlike a flag, no exception can leave it set.
        self.inside: Any = threading.RLock()


_thread = _ThreadState()


def shielded(
    on_failure: Callable[[Exception], object], action: Callable[..., Result], *arguments: Any
) -> Result | None:
    """The way into the hooks, from which only a signal handler's own exception reaches the trainer.

    None if `action` failed, or if a signal handler has interrupted the hooks and come into them again.
    """
    inside = _thread.inside
    if inside._is_owned():
        return None
    with inside:
        try:
            return action(*arguments)
        except Exception as error:
            signals.pass_on_if_the_trainers(error)
            on_failure(error)
    return None


class Ticket:
    """Its holder is in a wait. A signal handler's exception can keep that from being ended, but drops the ticket."""


@dataclass(slots=True)
class _HostsWait:
    wait: Wait
    timeline: Timeline
    ticket: weakref.ref[Ticket]
    key: Hashable


class Lender:
    """One for each device of a process. A wait lies between begin() and end(), which are given the same ticket."""

    def __init__(self, paths: Paths, device: str) -> None:
        self.failure: str | None = None
        self.paths = paths
        self.device = device
        self._is_gpu = core_of(device) is None
        self._gpu: gpu.GpuQueue | None = None
        self._sites = Sites()
        self._timeline: Timeline | None = None
        self._hosts_wait: _HostsWait | None = None
        self._check_at_ns = self._users = 0

    def acquire(self) -> None:
        self._users += 1
        self._check_agent()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            if self._gpu:
                self._gpu.let_finish()  # its last waits may still be ahead of the GPU
            self._end_timeline()

    def timeline(self) -> Timeline | None:
        """None unless this trainer's waits are wanted."""
        if monotonic_ns() >= self._check_at_ns:
            self._check_agent()
        timeline = self._timeline
        if timeline is None or not timeline.lends or timeline.page.fields.paused:
            return None
        return timeline

    def mark_iteration(self, number: int, marker: object = None) -> None:
        """The trainer's iteration `number` begins. An engine gives itself as `marker`, and step() then has no say."""
        self.timeline()
        if (timeline := self._timeline) is None:
            return
        mark = partial(timeline.mark_iteration, number, marker)
        if self.runs_ahead():
            self.when_reached(mark)
        else:
            mark()

    def runs_ahead(self) -> bool:
        return self._gpu is not None and self._gpu.has_stream_waits

    def follow(self, gpu_index: int) -> gpu.GpuQueue:
        """The trainer's waits are on this GPU's stream, and its host runs ahead of them."""
        self._gpu = self._gpu or gpu.GpuQueue(gpu_index, self.fail)
        self._gpu.has_stream_waits = True
        return self._gpu

    def then(self, action: Callable[[], object]) -> None:
        if self._gpu:
            self._gpu.then(action)
        else:
            action()

    def when_reached(self, action: Callable[[], object], *, spin: bool = False) -> None:
        if self._gpu:
            self._gpu.when_reached(action, spin=spin)
        else:
            action()

    def has_tasks(self) -> bool:
        timeline = self._timeline
        return timeline is not None and bool(timeline.page.fields.run_queue)

    def takes_turns(self) -> bool:
        """Whether a task takes turns with this trainer's spinning kernels. Its waits must then be timed exactly."""
        timeline = self._timeline
        if timeline is None or not self.runs_ahead():
            return False
        return self.has_tasks() and not timeline.page.fields.shares_mps

    def _may_begin(self, key: Hashable) -> Timeline | None:
        """Waits may be nested, and the outermost counts. But no wait lies within itself, so that one has ended."""
        hosts_wait = self._hosts_wait
        if hosts_wait and (hosts_wait.key == key or hosts_wait.ticket() is None):
            self._abandon(hosts_wait)
        return None if self._hosts_wait else self.timeline()

    def begin(self, ticket: Ticket, key: Hashable, expected_ns: int = 0) -> None:
        """For a wait that blocks the host."""
        if (timeline := self._may_begin(key)) is None:
            return
        wait = Wait(self._sites[key], expected_ns)
        queue = self._gpu_queue() if self._is_gpu else None
        if queue is None or wait.is_only_timed:
            self._hosts_wait = _HostsWait(wait, timeline, weakref.ref(ticket), key)
            timeline.arrive(wait)
        elif not queue.is_capturing():
            self._hosts_wait = _HostsWait(wait, timeline, weakref.ref(ticket), key)
            queue.when_reached(partial(self._arrive, wait, timeline), spin=True)

    def begin_on_stream(
        self, ticket: Ticket, key: Hashable, own: Sequence[Transfer], others: Sequence[Transfer], *, since_post: bool
    ) -> bool:
        """For a call that returns at once. Says whether the wait could use notifications.

        With `since_post`, the wait began where the GPU came to the last thing that it was followed to.
        """
        if (timeline := self._may_begin(key)) is None:
            return False
        fields = timeline.page.fields
        has_slices = fields.time_slices in (native.SLICES_UNTESTED, native.SLICES_WORK)
        wait = StreamWait(self._sites[key], own, others, Sharing(bool(fields.shares_mps), has_slices))
        self._hosts_wait = _HostsWait(wait, timeline, weakref.ref(ticket), key)
        arrive = partial(self._arrive, wait, timeline)
        if since_post:
            self.then(arrive)
        else:
            self.when_reached(arrive, spin=self.takes_turns())
        return self.has_tasks() and wait.wants_notifications()

    def end(self, ticket: Ticket) -> bool:
        """False if begin() lent nothing for this ticket."""
        hosts_wait = self._hosts_wait
        if hosts_wait is None or hosts_wait.ticket() is not ticket:
            return False
        wait, timeline = hosts_wait.wait, hosts_wait.timeline
        if wait.on_stream:
            self.when_reached(partial(timeline.leave, wait), spin=self.takes_turns())
        else:
            timeline.leave(wait)
        self._hosts_wait = None
        return True

    def end_if_abandoned(self) -> None:
        """Any thread."""
        hosts_wait = self._hosts_wait
        if hosts_wait is not None and hosts_wait.ticket() is None:
            self._abandon(hosts_wait)

    def _abandon(self, hosts_wait: _HostsWait) -> None:
        hosts_wait.timeline.leave(hosts_wait.wait, learn=False)
        if self._hosts_wait is hosts_wait:
            self._hosts_wait = None

    def has_run_dry(self) -> bool:
        """Any thread."""
        return self._gpu is None or self._gpu.is_idle()

    def hear(self) -> None:
        """Any thread: a peer's notification has come."""
        if timeline := self._timeline:
            timeline.update()

    def _arrive(self, wait: Wait, timeline: Timeline) -> None:
        timeline.arrive(wait)
        if self._gpu:
            timeline.report_memory(wait, partial(gpu.reserved_bytes, self._gpu.index))

    def _gpu_queue(self) -> gpu.GpuQueue | None:
        if self._gpu is None and (index := gpu.torch_index_of(self.device)) is not None:
            self._gpu = gpu.GpuQueue(index, self.fail)
        return self._gpu

    def _check_agent(self) -> None:
        if self.failure is not None:
            return
        try:
            if self._timeline is not None and not self._timeline.is_current():
                self._end_timeline()
            if self._timeline is None and (timeline := Timeline.find(self.paths, self.device, self)):
                self._timeline = timeline
                timeline.start()
        except (FreeRideError, OSError) as error:  # another agent may come that we can talk to
            signals.pass_on_if_the_trainers(error)
            warn_once(str(error))
        self._check_at_ns = monotonic_ns() + (CHECK_AGENT_NS if self._timeline else LOOK_FOR_AGENT_NS)

    def _end_timeline(self) -> None:
        if timeline := self._timeline:
            timeline.end()
        self._timeline = None

    def fail(self, error: Exception) -> None:
        self.failure = f"the hooks failed with {error!r}"
        self._check_at_ns = NEVER_NS
        with signals.ignoring(Exception):
            self._end_timeline()
        warn_once(self.failure)
        status.publish(self.device, unhooked=self.failure)

    def disown(self) -> None:
        """In a forked child, where the page, the socket and CUDA all belong to the parent."""
        self.failure = "this process is a fork of the trainer"
        self._check_at_ns = NEVER_NS
        timeline, self._timeline, self._hosts_wait, self._gpu = self._timeline, None, None, None
        if timeline is not None:
            timeline.disown()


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
