"""`--lend-unused`: when a device with no trainer counts as unused."""

import enum
from collections import deque
from dataclasses import dataclass

from freeride.agents.policy.memory import FREEING_NS, G, M
from freeride.agents.policy.model import Unused

# A trainer's process holds its GPU for a while after it has left the page.
TRAINER_ENDING_NS = 10_000_000_000
# Any CUDA context takes more than this.
LEAST_PROGRAM_BYTES = 256 * M
# What a task's process may hold unnoticed, where NVML does not list it.
UNSEEN_BYTES = 1 * G


class Others(enum.Enum):
    """Who uses a device, side tasks apart."""

    NOBODY = enum.auto()
    HARMLESS = enum.auto()  # tasks only have to wait: it is a launched program with its guard, or the device is a core
    STRANGER = enum.auto()


class UnusedClock:
    def __init__(self, after_ns: int, now_ns: int) -> None:
        self._after_ns = after_ns
        self._used_at_ns = now_ns
        self._trainer_ends_by_ns = 0

    def observe(self, now_ns: int, has_trainer: bool, others: Others) -> Unused:
        if has_trainer:
            self._trainer_ends_by_ns = now_ns + TRAINER_ENDING_NS
        if not has_trainer and others is Others.NOBODY:
            return Unused.YES if now_ns >= self._used_at_ns + self._after_ns else Unused.NOT_YET
        self._used_at_ns = now_ns
        if others is Others.STRANGER and now_ns >= self._trainer_ends_by_ns:
            return Unused.TAKEN
        return Unused.NOT_YET


@dataclass(frozen=True)
class GpuUsers:
    """One look through NVML. In a container it may hide other processes, or list ours under the host's pids."""

    now_ns: int
    unknown_pids: int  # how many it lists that are not known to be a task's
    unlisted_pids: int  # how many of the tasks' it does not list
    used_bytes: int  # by all programs
    side_bytes: int


class GpuUse:
    """Tells whether anyone but side tasks is on a GPU. A task that has just ended may still show in NVML."""

    def __init__(self) -> None:
        self._recent: deque[GpuUsers] = deque()
        self._had_excess = False

    def has_others(self, look: GpuUsers) -> bool:
        self._recent.append(look)
        while self._recent[0].now_ns < look.now_ns - FREEING_NS:
            self._recent.popleft()
        unlisted_pids = max(each.unlisted_pids for each in self._recent)
        own_bytes = max(each.side_bytes for each in self._recent) + unlisted_pids * UNSEEN_BYTES
        had_excess = self._had_excess
        self._had_excess = look.used_bytes > own_bytes + LEAST_PROGRAM_BYTES
        # One look alone may be a task caught between an allocation and its report.
        return look.unknown_pids > unlisted_pids or (had_excess and self._had_excess)
