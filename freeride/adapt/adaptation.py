"""One rank's part in adapting, as its training loop sees it: which plan each iteration runs, and how it went."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from freeride.adapt import memory, monitor
from freeride.adapt.coordinator import Coordinator
from freeride.adapt.host_transfers import HostTransfers
from freeride.adapt.observation import Report
from freeride.adapt.op_clock import OpClock
from freeride.adapt.policy import Plan
from freeride.adapt.rendezvous import Member, Rendezvous
from freeride.adapt.status import StatusPublisher
from freeride.adapt.transfers import OwnTransport, PlannedTransfers
from freeride.adapt.transport import Transport
from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.hooks.patches import Patches

PATIENCE_S = 10.0  # beyond an iteration's own length
MEASURED_FORWARD = 1  # the first may also unshard or cast the weights

log = logging.getLogger("freeride")


class Place(NamedTuple):
    """Where a rank stands in its job, and what its framework can do."""

    pipeline: Sequence[int]  # its ranks, by stage
    group: Any  # the process group of the framework's own transfers
    device: torch.device
    layout: str  # the same on all ranks of a job that can adapt
    splitting: Literal["never", "optional", "always"]  # of the backward, into B and W

    @property
    def timeout_s(self) -> float:
        """The job's own, which it may change as it runs."""
        return float(self.group._get_backend(self.device).options._timeout.total_seconds())


def warn(reason: str) -> None:
    log.warning("FreeRide does not adapt the schedule, and training goes on: %s", reason)


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, FreeRideError) else f"it failed with {error!r}"


def _close(coordinator: Coordinator, delegated: HostTransfers) -> None:
    coordinator.close()
    delegated.close()


class Adaptation:
    def __init__(self, place: Place, rendezvous: Rendezvous, predecessor: "Adaptation | None") -> None:
        self.place, self._rendezvous, self._predecessor = place, rendezvous, predecessor
        self.patches = Patches()
        self.plan: Plan | None = None  # of the latest iteration
        self.is_stopping = self.finished = False
        self._stage = place.pipeline.index(rendezvous.rank)
        self.status = StatusPublisher(setting.device_of(place.device))
        on_gpu = place.device.type == "cuda"
        self._memory = memory.MemoryBudget(memory.GpuGauge(place.device) if on_gpu else memory.HostGauge())
        self._idle_stream = torch.cuda.Stream(place.device, priority=-1) if on_gpu else None
        self._transport = Transport(rendezvous.rank)
        self.delegated = HostTransfers(self._transport, place.device, place.timeout_s)
        self._coordinator = Coordinator(rendezvous, self._transport, self.status.publish)
        self._close = weakref.finalize(self, _close, self._coordinator, self.delegated)
        self._clock: OpClock | None = None
        self._transfers: PlannedTransfers | None = None
        self._has_joined = False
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
            self._memory.forget_shape()
        start_s = time.monotonic()
        try:
            if self._has_joined:
                self._begin()
            yield self.plan
        except BaseException:
            self._give_up(f"an iteration raised on rank {self._rendezvous.rank}")
            raise
        self._last_iteration_s = time.monotonic() - start_s
        try:
            if self._has_joined:
                self._end()
            else:
                self._join()
        except Exception as error:
            self.stop(reason_for(error))

    def transfers(self, plan: Plan, own: OwnTransport) -> PlannedTransfers:
        """For the iteration that is under way."""
        self._transfers = PlannedTransfers(plan, self.place.pipeline, self._stage, own, self.delegated)
        return self._transfers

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
                self._memory.forward_begins()
            result = run(*args, **kwargs)
            if ends:
                if measures:
                    self._memory.forward_ends()
                clock.end(kind)
            return result

        return op

    def stop(self, failure: str | None = None) -> None:
        """Iterations that the others may already count on are still run as planned: two at most."""
        self.is_stopping = True
        if self.finished:
            return
        with contextlib.suppress(RuntimeError):  # the store may have gone, and then so has the job
            if not self._has_joined:
                self._rendezvous.refuse(failure or "the hooks were detached")
            elif not self._coordinator.try_to_leave(failure):
                return
        self._finish(failure)

    def finish_if_over(self) -> bool:
        if not self.finished and self._coordinator.is_over(self._number):
            self._finish(self._coordinator.failure)
        return self.finished

    def _join(self) -> None:
        if self._idle_stream is not None:
            torch.cuda.synchronize(self.place.device)  # the iteration must truly be over
        layout = f"{self.place.layout}, {len(self.place.pipeline)} stages, {self._micro_batches} micro-batches"
        self._rendezvous.join(Member(self._transport.address, self._stage, layout), PATIENCE_S + self._last_iteration_s)
        self._coordinator.open(self.place.pipeline)
        self._has_joined = True

    def _begin(self) -> None:
        was_adapted, self.plan = self.plan is not None, None
        self.delegated.timeout_s = timeout_s = self.place.timeout_s
        deadline_s = time.monotonic() + timeout_s
        while not self._coordinator.wait_for_decision(self._number, PATIENCE_S + self._last_iteration_s):
            if not was_adapted:  # the trainer's own transport may well work, and it must not wait for ours
                self.stop(f"rank {self._rendezvous.rank} did not hear from the others in time")
            if self.finished:
                return
            if self._coordinator.has_lost_parent():
                raise FreeRideError("the rank before this one has left the job")
            if time.monotonic() > deadline_s:
                raise FreeRideError(f"the other ranks were silent for the job's time-out of {timeout_s:g} s")
        plan = self._coordinator.take_decision(self._number)
        self.plan = plan if plan and plan.shape == self._shape else None
        self._clock = OpClock(self.place.device)

    def _end(self) -> None:
        clock, self._clock = self._clock, None
        transfers, self._transfers = self._transfers, None
        number, self._number = self._number, self._number + 1
        if clock is not None:
            clock.stop()
            plan_number = self.plan.number if self.plan else 0
            measure = functools.partial(self._measure, clock, transfers, plan_number, self._shape)
            self._coordinator.report(number, measure)

    def _measure(
        self, clock: OpClock, transfers: PlannedTransfers | None, plan_number: int, shape: int
    ) -> tuple[monitor.Timings, Report]:
        if self._idle_stream is not None:
            torch.cuda.set_device(self.place.device)
        start_ms, spans = clock.read(self._idle_stream)
        arrivals_ms, message_bytes = (dict(transfers.arrivals_ms), transfers.message_bytes) if transfers else ({}, {})
        self._memory.note_iteration(None if plan_number else monitor.most_in_flight(spans))
        whole_cap, split_cap = self._memory.caps(stock_splits=self.place.splitting == "always")
        return monitor.Timings(start_ms, spans, arrivals_ms, message_bytes), Report(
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
        if self._has_joined and not self.finished:
            self._coordinator.abandon(failure)
        self.stop(failure)
        self._finish(None)

    def _finish(self, failure: str | None) -> None:
        if self.finished:
            return
        self.is_stopping = self.finished = True
        self.plan = self._clock = self._transfers = self._predecessor = None
        self.patches.undo()
        self._close()
        self.status.withdraw(failure)
        if failure:
            warn(failure)
