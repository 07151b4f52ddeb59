"""Brings every rank's measurements to rank 0, and its verdict back.

The ranks form a tree: a stage's parent is the stage before it, and a first stage's is rank 0. The verdict on iteration
n + LAG follows from the reports on iteration n, so it arrives before anyone needs it, and nobody begins an iteration
without it. Verdicts end with a last message, and every iteration after them is stock.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from freeride.adapt import monitor, status
from freeride.adapt.executor import DaemonExecutor
from freeride.adapt.monitor import ClockOffset, Echo, Spans
from freeride.adapt.op_clock import now_ms
from freeride.adapt.policy import Picture, Plan, Policy, Report
from freeride.adapt.rendezvous import Rendezvous
from freeride.adapt.transport import Transport
from freeride.schedule.model import Op

LAG = 2


class Coordinator:
    def __init__(self, rendezvous: Rendezvous, transport: Transport, publish: Callable[[dict[str, Any]], None]) -> None:
        self._rendezvous, self._transport, self._publish = rendezvous, transport, publish
        self._parent: int | None = None
        self._next: int | None = None
        self._offsets: dict[int, ClockOffset] = {}  # by child
        self._executor = DaemonExecutor("freeride-links", self._fail)
        # By iteration, then by the rank that heads a subtree. Only the executor's thread uses it.
        self._gathered: dict[int, dict[int, tuple[Spans, list[Report]]]] = defaultdict(dict)
        self._policy = Policy()
        self._adaptations_decided = self._adaptations_begun = 0
        self._news = threading.Condition()
        self._verdicts: dict[int, Plan | None] = dict.fromkeys(range(LAG))
        self._newest: Plan | None = None
        self._running: Plan | None = None
        self.ended = False
        self.failure: str | None = None
        transport.on("call", lambda parent, sent_ms, _: transport.post(parent, "echo", (sent_ms, now_ms())))
        transport.on(
            "echo",
            lambda child, body, _: self._executor.submit(self._note_echo, child, Echo(body[0], body[1], now_ms())),
        )
        transport.on("reports", lambda child, body, _: self._executor.submit(self._gather, child, *body))
        transport.on("verdict", lambda _parent, body, _: self._announce(*body))
        transport.on("leave", lambda _child, failure, _: self.ask_to_end(failure))
        transport.on("end", lambda _parent, failure, _: self._end(failure))

    def open(self, pipeline: Sequence[int]) -> None:
        rank = self._rendezvous.rank
        stage = pipeline.index(rank)
        children = list(pipeline[stage + 1 : stage + 2])
        self._next = children[0] if children else None
        if rank == 0:
            children += [other for other, card in self._rendezvous.cards().items() if card.stage == 0 and other]
        else:
            self._parent = pipeline[stage - 1] if stage else 0
        self._offsets = {child: ClockOffset() for child in children}
        cards = self._rendezvous.cards(children if self._parent is None else [*children, self._parent])
        self._transport.open({peer: card.address for peer, card in cards.items()})

    def close(self) -> None:
        self._executor.shutdown()

    def wait_for_verdict(self, iteration: int, timeout_s: float) -> bool:
        with self._news:
            return self._news.wait_for(lambda: iteration in self._verdicts or self.ended, timeout_s)

    def require_parent(self) -> None:
        if self._parent is not None:
            self._transport.require_peer(self._parent)

    def take_verdict(self, iteration: int) -> Plan | None:
        with self._news:
            plan = self._verdicts.pop(iteration, None)
        self._adaptations_begun += plan is not None and self._running is None
        self._running = plan
        self._executor.submit(self._call_children)
        return plan

    def is_over(self, iteration: int) -> bool:
        """Whether this iteration and all later ones are stock."""
        with self._news:
            return self.ended and iteration not in self._verdicts

    def report(self, iteration: int, measure: Callable[[], tuple[Spans, Report]]) -> None:
        def measure_and_gather() -> None:
            spans, report = measure()
            self._gather(self._rendezvous.rank, iteration, spans, [report])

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
        for child in self._offsets:
            self._transport.post(child, kind, body)

    def _call_children(self) -> None:
        for child in self._offsets:
            self._transport.post(child, "call", now_ms())

    def _note_echo(self, child: int, echo: Echo) -> None:
        self._offsets[child].add(echo)
        self._pass_on()

    def _gather(self, head: int, iteration: int, spans: Spans, reports: Sequence[Sequence[Any]]) -> None:
        self._gathered[iteration][head] = spans, [Report(*report) for report in reports]
        self._pass_on()

    def _pass_on(self) -> None:
        # The echo also proves that verdicts can get through, before any but the stock one is given.
        while self._gathered and all(offset.is_known for offset in self._offsets.values()):
            iteration = min(self._gathered)
            if len(self._gathered[iteration]) <= len(self._offsets):
                return
            subtrees = self._gathered.pop(iteration)
            spans, (own,) = subtrees.pop(self._rendezvous.rank)
            if self._next is not None:
                delay_ms = monitor.link_delay_ms(spans, subtrees[self._next][0], self._offsets[self._next].ms)
                own = own._replace(link_delay_ms=delay_ms, link_ranks=(self._rendezvous.rank, self._next))
            reports = [own, *(report for _, subtree in subtrees.values() for report in subtree)]
            if self._parent is None:
                self._decide(iteration + LAG, Picture.of(reports))
            else:
                self._transport.post(self._parent, "reports", (iteration, spans, reports))

    def _decide(self, iteration: int, seen: Picture) -> None:
        before, plan = self._policy.plan, self._policy.observe(seen)
        if plan and not before:
            if self._rendezvous.settle(f"adaptation/{self._adaptations_decided}", "agreed") != "agreed":
                self._end(None)
            self._adaptations_decided += 1
        self._announce(iteration, plan is not None, None if plan is before else plan, status.describe(seen, plan))

    def _announce(self, iteration: int, adapted: bool, new_plan: Sequence[Any] | None, told: dict[str, Any]) -> None:
        with self._news:
            if self.ended:
                return
            self._tell_children("verdict", (iteration, adapted, new_plan, told))
            if new_plan:
                plan = Plan(*new_plan)
                self._newest = plan._replace(schedule=[[Op(*op) for op in ops] for ops in plan.schedule])
            self._verdicts[iteration] = self._newest if adapted else None
            self._news.notify_all()
            self._publish(told)

    def _end(self, failure: str | None) -> None:
        with self._news:
            if not self.ended:
                self.ended, self.failure = True, failure
                self._tell_children("end", failure)
                self._news.notify_all()
