"""Who gets one device's bubbles.

A forecast bubble needs no decision when it opens. The first task in the run queue that can use it owns it from its
first instant, and that task's supervisor ends the lease. What is left to decide is the queue's order, each task's
safety margin, and long waits.
"""

import statistics
from collections import deque
from dataclasses import dataclass

RECENT_BUBBLES = 64
USUAL_OF_BUBBLES = 5
RECENT_PREEMPTIONS = 120
DEFAULT_MARGIN_NS = 200_000
UNMEASURED_GATE_MARGIN_NS = 600_000
# What a task's rare long kernels may overrun. To cover them in full would cost harvest in every bubble.
RARE_OVERRUN_NS = 400_000
# The trainer's own close ends an overdue lease, and then it waits for a preemption. That has to be rare.
MIN_OVERDUE_NS = 4_000_000
CORE_OVERDUE_NS = 1_000_000  # a core is handed back at once
SHORT_LEASE_NS = (10_000_000, 100_000_000)
# A bubble that has lasted this long may change hands.
LONG_BUBBLE_NS = 100_000_000
# The lease of a device with no trainer is renewed at each poll. So it soon ends when the agent is stopped.
FREE_LEASE_NS = 2_000_000_000
# How far the first task in the queue may get ahead before it gives way, and how much a task can save up by not running.
TURN_NS = 30_000_000
MOST_CREDIT_NS = 500_000_000


@dataclass(frozen=True)
class BubbleSeen:
    """This bubble is open now. It may be reported any number of times. native/page/page.h explains the fields."""

    epoch: int
    open_ns: int
    forecast_ns: int
    now_ns: int
    erratic_after_ns: int = 0
    transfer_ns: int = 0


@dataclass(frozen=True)
class TaskAdded:
    owner: int
    gated: bool = False
    priority: int = 0


@dataclass(frozen=True)
class TaskRemoved:
    owner: int


@dataclass(frozen=True)
class TaskLeaving:
    """It goes first, so that it can save its work."""

    owner: int


@dataclass(frozen=True)
class TimeUsed:
    """The time that each owner has had work in its leases, since this was last said."""

    spent_ns: dict[int, int]


@dataclass(frozen=True)
class TrainerChanged:
    lends: bool


@dataclass(frozen=True)
class DeviceFreed:
    """It has no trainer, and is lent without a break."""


@dataclass(frozen=True)
class PreemptionsMeasured:
    """How long the GPU ran on after each of the task's last leases."""

    owner: int
    lengths_ns: tuple[int, ...]
    shares_mps: bool = False


@dataclass(frozen=True)
class SetRunQueue:
    """Also ends any lease of someone else."""

    owners: tuple[int, ...]


@dataclass(frozen=True)
class SetSafetyMargin:
    owner: int
    margin_ns: int


@dataclass(frozen=True)
class SetLongest:
    forecast_ns: int


@dataclass(frozen=True)
class SetUsual:
    forecast_ns: int


@dataclass(frozen=True)
class Grant:
    """To the first task in the run queue that can use it."""

    epoch: int
    until_ns: int  # 0: the forecast end, less the safety margin


@dataclass(frozen=True)
class LookAgain:
    at_ns: int


Event = (
    BubbleSeen | TaskAdded | TaskRemoved | TaskLeaving | TimeUsed | TrainerChanged | DeviceFreed | PreemptionsMeasured
)
Command = SetRunQueue | SetSafetyMargin | SetLongest | SetUsual | Grant | LookAgain


@dataclass
class _Share:
    priority: float
    used_ns: int
    stops_at_once: bool


class Lending:
    def __init__(self, *, is_core: bool) -> None:
        self._is_core = is_core
        self._shares: dict[int, _Share] = {}
        self._run_queue: tuple[int, ...] = ()
        self._is_lent = False
        self._epoch = 0
        self._queue_is_new = False
        self._forecasts_ns: deque[int] = deque([0], maxlen=RECENT_BUBBLES)
        self._longest_ns = self._bubble_count = 0

    def handle(self, event: Event) -> list[Command]:
        match event:
            case BubbleSeen():
                return self._note_forecast(event) + self._lend(event)
            case TaskAdded(owner, gated, priority):
                least_ns = min((share.used_ns for share in self._shares.values()), default=0)
                self._shares[owner] = _Share(priority, least_ns, stops_at_once=gated or self._is_core)
                self._queue_is_new = True
                return [
                    SetSafetyMargin(owner, UNMEASURED_GATE_MARGIN_NS if gated else DEFAULT_MARGIN_NS),
                    *self._order(),
                ]
            case TaskRemoved(owner):
                del self._shares[owner]
                self._queue_is_new = True
            case TaskLeaving(owner):
                self._shares[owner].priority = float("inf")
                self._queue_is_new = True
            case TimeUsed(spent_ns):
                for owner, length_ns in spent_ns.items():
                    self._shares[owner].used_ns += length_ns
                most_ns = max((share.used_ns for share in self._shares.values()), default=0)
                for share in self._shares.values():
                    share.used_ns = max(share.used_ns, most_ns - MOST_CREDIT_NS)
            case TrainerChanged(lends):
                self._is_lent = lends
                self._queue_is_new = True
            case DeviceFreed():
                self._is_lent = True
                self._forecasts_ns.clear()
                self._longest_ns = 0  # so no launch waits for a longer lease
                return [SetLongest(0), SetUsual(FREE_LEASE_NS), *self._order()]
            case PreemptionsMeasured(owner, lengths_ns, shares_mps):
                if len(lengths_ns) < 4:
                    return []
                ordered_ns = sorted(lengths_ns)
                margin_ns = max(ordered_ns[len(ordered_ns) * 9 // 10], ordered_ns[-2] - RARE_OVERRUN_NS)
                if shares_mps:  # a preemption that the trainer catches up with is starved, so the long ones say nothing
                    margin_ns = ordered_ns[len(ordered_ns) // 2] * 3 // 2
                # Capped, or a task with long kernels would get no lease, and so never a better margin.
                return [SetSafetyMargin(owner, max(DEFAULT_MARGIN_NS, min(margin_ns, self._longest_ns // 2)))]
        return self._order()

    def _order(self) -> list[Command]:
        def turn(owner: int) -> tuple[float, int]:
            share = self._shares[owner]
            head_start_ns = TURN_NS if self._run_queue[:1] == (owner,) else 0
            return -share.priority, share.used_ns - head_start_ns

        earlier = self._run_queue
        self._run_queue = tuple(sorted(self._shares, key=turn)) if self._is_lent else ()
        return [] if self._run_queue == earlier else [SetRunQueue(self._run_queue)]

    def _note_forecast(self, bubble: BubbleSeen) -> list[Command]:
        if bubble.epoch == self._epoch:
            return []
        self._epoch = bubble.epoch
        self._forecasts_ns.append(bubble.forecast_ns)
        previous_ns, self._longest_ns = self._longest_ns, max(self._forecasts_ns)
        commands: list[Command] = [SetLongest(self._longest_ns)] if self._longest_ns != previous_ns else []
        self._bubble_count += 1
        if self._bubble_count % USUAL_OF_BUBBLES == 0:
            commands.append(SetUsual(statistics.median_low(list(self._forecasts_ns)[-USUAL_OF_BUBBLES:])))
        return commands

    def _lend(self, bubble: BubbleSeen) -> list[Command]:
        if not self._run_queue:
            return []
        patience_ns = CORE_OVERDUE_NS if self._is_core else max(MIN_OVERDUE_NS, bubble.forecast_ns // 8)
        overdue_ns = bubble.open_ns + bubble.forecast_ns + bubble.transfer_ns + patience_ns
        if bubble.erratic_after_ns and all(share.stops_at_once for share in self._shares.values()):
            overdue_ns = bubble.open_ns + bubble.erratic_after_ns
        if bubble.now_ns >= overdue_ns:
            # The longer a wait has lasted, the longer it is likely to go on.
            shortest_ns, longest_ns = SHORT_LEASE_NS
            lease_ns = min(max(shortest_ns, (bubble.now_ns - bubble.open_ns) // 4), longest_ns)
            return [Grant(bubble.epoch, bubble.now_ns + lease_ns), LookAgain(bubble.now_ns + lease_ns // 2)]
        if not self._queue_is_new and bubble.now_ns - bubble.open_ns < LONG_BUBBLE_NS:
            return [LookAgain(overdue_ns)]
        self._queue_is_new = False  # this bubble may have opened before the task was queued
        return [Grant(bubble.epoch, 0), LookAgain(overdue_ns)]
