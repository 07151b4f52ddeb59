"""Policy for one device's bubbles: events in, commands out, time as a field.

A forecast bubble needs no decision when it opens. The heir named here owns it from its first instant,
and that task's supervisor ends the lease. What is left to decide is the lead, and overdue waits.
"""

from collections import deque
from dataclasses import dataclass

from freeride.bus.native import NOBODY

RECENT_BUBBLES = 64
RECENT_DRAINS = 120
DEFAULT_LEAD_NS = 200_000
UNMEASURED_GATE_LEAD_NS = 600_000
# What a task's rare long kernels may overrun. To cover them in full would cost harvest in every bubble.
RARE_OVERRUN_NS = 300_000
# The trainer's own close ends an overdue lease, and then it waits for a drain. That has to be rare.
MIN_OVERDUE_NS = 4_000_000
CORE_OVERDUE_NS = 1_000_000  # a core is handed back at once
SHORT_LEASE_NS = (10_000_000, 100_000_000)


@dataclass(frozen=True)
class BubbleSeen:
    """This bubble is open now. It may be reported any number of times."""

    epoch: int
    open_ns: int
    forecast_ns: int
    now_ns: int


@dataclass(frozen=True)
class TaskChanged:
    owner: int
    gated: bool = False


@dataclass(frozen=True)
class TrainerChanged:
    lends: bool


@dataclass(frozen=True)
class DrainsMeasured:
    """How long the GPU ran on after each of the task's last leases."""

    lengths_ns: tuple[int, ...]


@dataclass(frozen=True)
class SetHeir:
    """Also ends any lease of someone else."""

    owner: int


@dataclass(frozen=True)
class SetLead:
    owner: int
    lead_ns: int


@dataclass(frozen=True)
class SetLongest:
    forecast_ns: int


@dataclass(frozen=True)
class Grant:
    epoch: int
    owner: int
    until_ns: int  # 0: the forecast end, less the lead


@dataclass(frozen=True)
class LookAgain:
    at_ns: int


Event = BubbleSeen | TaskChanged | TrainerChanged | DrainsMeasured
Command = SetHeir | SetLead | SetLongest | Grant | LookAgain


class Lending:
    def __init__(self, *, is_core: bool) -> None:
        self._is_core = is_core
        self._owner = NOBODY
        self._trainer_lends = False
        self._epoch = 0
        self._heir_is_new = False
        self._forecasts_ns: deque[int] = deque([0], maxlen=RECENT_BUBBLES)
        self._longest_ns = 0

    @property
    def _heir(self) -> int:
        return self._owner if self._trainer_lends else NOBODY

    def handle(self, event: Event) -> list[Command]:
        match event:
            case BubbleSeen():
                return self._note_forecast(event) + self._lend(event)
            case TaskChanged(owner, gated):
                self._owner, self._heir_is_new = owner, True
                lead = SetLead(owner, UNMEASURED_GATE_LEAD_NS if gated else DEFAULT_LEAD_NS)
                return [SetHeir(NOBODY)] if owner == NOBODY else [lead, SetHeir(self._heir)]
            case TrainerChanged(lends):
                self._trainer_lends, self._heir_is_new = lends, True
                return [SetHeir(self._heir)]
            case DrainsMeasured(lengths_ns):
                if self._owner == NOBODY or len(lengths_ns) < 4:
                    return []
                ordered_ns = sorted(lengths_ns)
                lead_ns = max(ordered_ns[len(ordered_ns) * 9 // 10], ordered_ns[-2] - RARE_OVERRUN_NS)
                # Capped, or a task with long kernels would get no lease, and so never a better lead.
                return [SetLead(self._owner, max(DEFAULT_LEAD_NS, min(lead_ns, self._longest_ns // 2)))]

    def _note_forecast(self, bubble: BubbleSeen) -> list[Command]:
        if bubble.epoch == self._epoch:
            return []
        self._epoch = bubble.epoch
        self._forecasts_ns.append(bubble.forecast_ns)
        previous_ns, self._longest_ns = self._longest_ns, max(self._forecasts_ns)
        return [SetLongest(self._longest_ns)] if self._longest_ns != previous_ns else []

    def _lend(self, bubble: BubbleSeen) -> list[Command]:
        if self._heir == NOBODY:
            return []
        patience_ns = CORE_OVERDUE_NS if self._is_core else max(MIN_OVERDUE_NS, bubble.forecast_ns // 8)
        overdue_ns = bubble.open_ns + bubble.forecast_ns + patience_ns
        if bubble.now_ns >= overdue_ns:
            # The longer a wait has lasted, the longer it is likely to go on.
            shortest_ns, longest_ns = SHORT_LEASE_NS
            lease_ns = min(max(shortest_ns, (bubble.now_ns - bubble.open_ns) // 4), longest_ns)
            return [Grant(bubble.epoch, self._heir, bubble.now_ns + lease_ns), LookAgain(bubble.now_ns + lease_ns // 2)]
        if not self._heir_is_new:
            return [LookAgain(overdue_ns)]
        self._heir_is_new = False  # this bubble may have opened before the heir was named
        return [Grant(bubble.epoch, self._heir, 0), LookAgain(overdue_ns)]
