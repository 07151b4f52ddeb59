"""One rank's part in adapting, as its training loop sees it: which plan each iteration runs, and how it went."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from freeride.adapt import memory, monitor, transfers
from freeride.adapt.coordinator import Coordinator
from freeride.adapt.op_clock import OpClock
from freeride.adapt.policy import Plan, Report
from freeride.adapt.rendezvous import Card, Rendezvous
from freeride.adapt.status import StatusPublisher
from freeride.adapt.transport import Transport
from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.hooks.patches import Patches

PATIENCE_S = 10.0  # beyond an iteration's own length
MEASURED_FORWARD = 1  # the first may also unshard or cast the weights

log = logging.getLogger("freeride")


class Place(NamedTuple):
    pipeline: Sequence[int]  # its ranks, by stage
    device: torch.device
    layout: str
    splitting: Literal["never", "optional", "always"]


def warn(reason: str) -> None:
    log.warning("FreeRide does not adapt the schedule, and training goes on: %s", reason)


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, FreeRideError) else f"it failed with {error!r}"


def _close(coordinator: Coordinator, delegated: transfers.Transfers) -> None:
    coordinator.close()
    delegated.close()


class Adaptation:
    def __init__(self, place: Place, rendezvous: Rendezvous, predecessor: "Adaptation | None") -> None:
        self.place, self._rendezvous, self._predecessor = place, rendezvous, predecessor
        self.patches = Patches()
        self.plan: Plan | None = None  # of the latest iteration
        self.is_stopping = self.finished = False
        self._stage = place.pipeline.index(rendezvous.rank)
        self.bulletin = StatusPublisher(setting.device_of(place.device))
        on_gpu = place.device.type == "cuda"
        self._room = memory.Room(memory.GpuGauge(place.device) if on_gpu else memory.HostGauge())
        self._idle_stream = torch.cuda.Stream(place.device, priority=-1) if on_gpu else None
        self._transport = Transport(rendezvous.rank)
        self.transfers = transfers.Transfers(self._transport, place.device)
        self._coordinator = Coordinator(rendezvous, self._transport, self.bulletin.post)
        self._close = weakref.finalize(self, _close, self._coordinator, self.transfers)
        self._clock: OpClock | None = None
        self._met = False
        self._number = self._shape = self._micro_batches = 0
        self._last_iteration_s = 0.0

    @contextlib.contextmanager
    def iteration(self, micro_batches: int, *, reshaped: bool = False) -> Iterator[Plan | None]:
        """Goes around each training iteration, and yields its plan: None is the stock schedule."""
        if (self._predecessor and not self._predecessor.finish_if_over()) or self.finish_if_over():
            yield None
            return
        if reshaped or micro_batches != self._micro_batches:
            self._shape, self._micro_batches = self._shape + 1, micro_batches
            self._room.forget_shape()
        start_s = time.monotonic()
        try:
            if self._met:
                self._begin()
            yield self.plan
        except BaseException:
            self._give_up(f"an iteration raised on rank {self._rendezvous.rank}")
            raise
        self._last_iteration_s = time.monotonic() - start_s
        try:
            self._end() if self._met else self._meet()
        except Exception as error:
            self.stop(reason_for(error))

    def timed(
        self, kind: str, run: Callable[..., Any], *, begins: bool = True, ends: bool = True
    ) -> Callable[..., Any]:
        """Wraps a function that is all of an op, or its beginning, or its end."""

        @functools.wraps(run)
        def op(*args: Any, **kwargs: Any) -> Any:
            if (clock := self._clock) is None:
                return run(*args, **kwargs)
            measures = kind == "F" and clock.ended("F") == MEASURED_FORWARD
            if begins and clock.begin(kind) and measures:
                self._room.forward_begins()
            result = run(*args, **kwargs)
            if ends:
                if measures:
                    self._room.forward_ends()
                clock.end(kind)
            return result

        return op

    def stop(self, failure: str | None = None) -> None:
        """Iterations that the others may already count on are still run as planned: two at most."""
        self.is_stopping = True
        if self.finished:
            return
        with contextlib.suppress(RuntimeError):  # the store may have gone, and then so has the job
            if not self._met:
                self._rendezvous.refuse(failure or "the hooks were detached")
            elif not self._coordinator.try_to_leave(failure):
                return
        self._finish(failure)

    def finish_if_over(self) -> bool:
        if not self.finished and self._coordinator.is_over(self._number):
            self._finish(self._coordinator.failure)
        return self.finished

    def _meet(self) -> None:
        if self._idle_stream is not None:
            torch.cuda.synchronize(self.place.device)  # the iteration must truly be over
        layout = f"{self.place.layout}, {len(self.place.pipeline)} stages, {self._micro_batches} micro-batches"
        self._rendezvous.attend(Card(self._transport.address, self._stage, layout), PATIENCE_S + self._last_iteration_s)
        self._coordinator.open(self.place.pipeline)
        self._met = True

    def _begin(self) -> None:
        self.plan, deadline_s = None, time.monotonic() + transfers.TIMEOUT_S
        while not self._coordinator.wait_for_verdict(self._number, PATIENCE_S + self._last_iteration_s):
            self.stop(f"rank {self._rendezvous.rank} did not hear from the others in time")
            if self.finished:
                return
            self._coordinator.require_parent()
            if time.monotonic() > deadline_s:
                raise FreeRideError(f"the other ranks were silent for {transfers.TIMEOUT_S} s")
        plan = self._coordinator.take_verdict(self._number)
        self.plan = plan if plan and plan.shape == self._shape else None
        self._clock = OpClock(self.place.device)

    def _end(self) -> None:
        clock, self._clock = self._clock, None
        number, self._number = self._number, self._number + 1
        if clock is not None:
            clock.stop()
            plan_number = self.plan.number if self.plan else 0
            self._coordinator.report(number, functools.partial(self._measure, clock, plan_number, self._shape))

    def _measure(self, clock: OpClock, plan_number: int, shape: int) -> tuple[monitor.Spans, Report]:
        if self._idle_stream is not None:
            torch.cuda.set_device(self.place.device)
        spans = clock.spans(self._idle_stream)
        self._room.note_iteration(None if plan_number else monitor.most_in_flight(spans))
        whole_cap, split_cap = self._room.caps(stock_splits=self.place.splitting == "always")
        return spans, Report(
            self._stage,
            plan_number,
            shape,
            len(spans["F"]),
            forward_ms=monitor.typical_ms(spans, "F"),
            backward_ms=monitor.typical_ms(spans, "B"),
            weight_ms=monitor.typical_ms(spans, "W"),
            busy_span_ms=(spans["W"] or spans["B"])[-1][1] - spans["F"][0][0],
            whole_cap=whole_cap,
            split_cap=0 if self.place.splitting == "never" else split_cap,
        )

    def _give_up(self, failure: str) -> None:
        """The pipeline is broken already. The closed transport tells those who wait for this rank."""
        if self._met and not self.finished:
            self._coordinator.abandon(failure)
        self.stop(failure)
        self._finish(None)

    def _finish(self, failure: str | None) -> None:
        if self.finished:
            return
        self.is_stopping = self.finished = True
        self.plan = self._clock = self._predecessor = None
        self.patches.undo()
        self._close()
        self.bulletin.withdraw(failure)
        if failure:
            warn(failure)
