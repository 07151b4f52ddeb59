"""Brings every rank's measurements to rank 0, and its decision back.

The ranks form a tree: a stage's parent is the stage before it, and a first stage's is rank 0. The decision on iteration
n + LAG follows from the reports on iteration n, so it arrives before anyone needs it, and nobody begins an iteration
without it. Decisions end with a last message, and every iteration after them is stock.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from freeride.adapt import monitor, op_clock, status
from freeride.adapt.executor import DaemonExecutor
from freeride.adapt.monitor import ClockOffset, Link, Ping, Timings
from freeride.adapt.observation import Observation, Report
from freeride.adapt.policy import Plan, Policy
from freeride.adapt.rendezvous import Rendezvous
from freeride.adapt.transport import Transport

LAG = 2


class Coordinator:
    def __init__(self, rendezvous: Rendezvous, transport: Transport, publish: Callable[[dict[str, Any]], None]) -> None:
        self._rendezvous, self._transport, self._publish = rendezvous, transport, publish
        self._parent: int | None = None
        self._next: int | None = None
        self._children: list[int] = []
        self._executor = DaemonExecutor("freeride-links", self._fail)
        # Only the executor's thread uses these three. Two are by iteration, then by the rank that heads a subtree.
        self._gathered: dict[int, dict[int, tuple[Timings, list[Report]]]] = defaultdict(dict)
        self._pings: dict[int, dict[int, Ping]] = defaultdict(dict)
        self._next_clock = ClockOffset()
        self._policy = Policy()
        self._adaptations_decided = self._adaptations_begun = 0
        self._decided = threading.Condition()
        self._decisions: dict[int, Plan | None] = dict.fromkeys(range(LAG))
        self._newest: Plan | None = None
        self._running: Plan | None = None
        self.ended = False
        self.failure: str | None = None
        transport.on("ping", lambda parent, body, _: transport.post(parent, "pong", (*body, op_clock.now_ms())))
        transport.on("pong", lambda child, body, _: self._executor.submit(self._pong, child, *body, op_clock.now_ms()))
        transport.on("reports", lambda child, body, _: self._executor.submit(self._gather_from_child, child, body))
        transport.on("decision", lambda _parent, body, _: self._announce(*body))
        transport.on("leave", lambda _child, failure, _: self.ask_to_end(failure))
        transport.on("end", lambda _parent, failure, _: self._end(failure))

    def open(self, pipeline: Sequence[int]) -> None:
        rank = self._rendezvous.rank
        stage = pipeline.index(rank)
        children = list(pipeline[stage + 1 : stage + 2])
        self._next = children[0] if children else None
        if rank == 0:
            children += [other for other, member in self._rendezvous.members().items() if member.stage == 0 and other]
        else:
            self._parent = pipeline[stage - 1] if stage else 0
        self._children = children
        members = self._rendezvous.members(children if self._parent is None else [*children, self._parent])
        self._transport.open({peer: member.address for peer, member in members.items()})

    def close(self) -> None:
        self._executor.shutdown()

    def wait_for_decision(self, iteration: int, timeout_s: float) -> bool:
        with self._decided:
            return self._decided.wait_for(lambda: iteration in self._decisions or self.ended, timeout_s)

    def has_lost_parent(self) -> bool:
        return self._parent is not None and self._transport.has_ended(self._parent) and not self.ended

    def take_decision(self, iteration: int) -> Plan | None:
        with self._decided:
            plan = self._decisions.pop(iteration, None)
        if plan and not self._running:
            self._adaptations_begun += 1
        self._running = plan
        self._executor.submit(self._ping_children, iteration)
        return plan

    def is_over(self, iteration: int) -> bool:
        """Whether this iteration and all later ones are stock."""
        with self._decided:
            return self.ended and iteration not in self._decisions

    def report(self, iteration: int, measure: Callable[[], tuple[Timings, Report]]) -> None:
        def measure_and_gather() -> None:
            timings, report = measure()
            self._gather(self._rendezvous.rank, iteration, timings, [report])

        self._executor.submit(measure_and_gather)

    def try_to_leave(self, failure: str | None) -> bool:
        """A rank may leave at once only from the stock schedule, and only by ruling out the next adaptation."""
        if self._running or self._rendezvous.settle(f"adaptation/{self._adaptations_begun}", "never") != "never":
            self.ask_to_end(failure)
            return False
        self.abandon(failure)
        return True

    def abandon(self, failure: str | None) -> None:
        self.ask_to_end(failure)
        self._end(failure)

    def ask_to_end(self, failure: str | None) -> None:
        if self._parent is None:
            self._end(failure)
        else:
            self._transport.post(self._parent, "leave", failure)

    def _fail(self, error: Exception) -> None:
        self.ask_to_end(f"on rank {self._rendezvous.rank}, the link monitor failed with {error!r}")

    def _tell_children(self, kind: str, body: Any) -> None:
        for child in self._children:
            self._transport.post(child, kind, body)

    def _ping_children(self, iteration: int) -> None:
        """At an iteration's start, while no tensor is under way."""
        for child in self._children:
            self._transport.post(child, "ping", (iteration, op_clock.now_ms()))

    def _pong(self, child: int, iteration: int, *times_ms: float) -> None:
        self._pings[iteration][child] = ping = Ping(*times_ms)
        if child == self._next:
            self._next_clock.add(ping)
        self._pass_on()

    def _gather_from_child(self, child: int, body: Any) -> None:
        self._gather(child, *msgspec.convert(body, tuple[int, Timings, list[Report]]))

    def _gather(self, head: int, iteration: int, timings: Timings, reports: list[Report]) -> None:
        self._gathered[iteration][head] = timings, reports
        self._pass_on()

    def _pass_on(self) -> None:
        rank = self._rendezvous.rank
        while self._gathered:
            iteration = min(self._gathered)
            # The pings also prove that decisions can get through, before any but the stock one is given.
            has_all_pings = len(self._pings[iteration]) == len(self._children)
            if not has_all_pings or len(self._gathered[iteration]) <= len(self._children):
                return
            subtrees, pings = self._gathered.pop(iteration), self._pings.pop(iteration)
            timings, (own,) = subtrees.pop(rank)
            if self._next is not None:
                measured = monitor.directions(timings, subtrees[self._next][0], self._next_clock.ms, pings[self._next])
                own = own._replace(link=Link(rank, self._next, *measured))
            reports = [own, *(report for _, subtree in subtrees.values() for report in subtree)]
            if self._parent is None:
                self._decide(iteration + LAG, Observation.of(reports))
            else:
                self._transport.post(self._parent, "reports", (iteration, timings, reports))

    def _decide(self, iteration: int, seen: Observation) -> None:
        before, plan = self._policy.plan, self._policy.observe(seen)
        if plan and not before:
            if self._rendezvous.settle(f"adaptation/{self._adaptations_decided}", "agreed") != "agreed":
                self._end(None)
            self._adaptations_decided += 1
        self._announce(iteration, plan is not None, None if plan is before else plan, status.describe(seen, plan))

    def _announce(self, iteration: int, adapted: bool, new_plan: Sequence[Any] | None, facts: dict[str, Any]) -> None:
        with self._decided:
            if self.ended:
                return
            self._tell_children("decision", (iteration, adapted, new_plan, facts))
            if new_plan:
                self._newest = msgspec.convert(new_plan, Plan)
            self._decisions[iteration] = self._newest if adapted else None
            self._decided.notify_all()
            self._publish(facts)

    def _end(self, failure: str | None) -> None:
        with self._decided:
            if not self.ended:
                self.ended, self.failure = True, failure
                self._tell_children("end", failure)
                self._decided.notify_all()
