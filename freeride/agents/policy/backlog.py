"""The tasks that are ready to start. Those that ask for the same are kept together, so a long queue costs little."""

import bisect
import heapq
from collections import Counter
from collections.abc import Hashable

from freeride.agents.policy.model import Task

# Placement looks no further down the queue than this many kinds of task.
MOST_KINDS_TRIED = 64
# Remembered needs never repeat exactly.
_HINT_STEP_BYTES = 2**28


def turn_of(task: Task) -> tuple[int, int, str]:
    return -task.priority, task.record.submitted_ns, task.id


def _kind_of(task: Task) -> Hashable:
    request = task.record.request
    hints = tuple((kind, size // _HINT_STEP_BYTES) for kind, size in task.remembered.memory_bytes.items())
    sizes = map(str, (request.memory_bytes, task.record.least_bytes))
    return request.device, request.priority, request.whole_id, task.is_swappable, *sizes, hints


class Backlog:
    def __init__(self) -> None:
        self.pinned_to: Counter[str | None] = Counter()
        self._by_kind: dict[Hashable, list[Task]] = {}
        self._kinds: dict[Task, Hashable] = {}

    def add(self, task: Task) -> None:
        kind = self._kinds[task] = _kind_of(task)
        bisect.insort(self._by_kind.setdefault(kind, []), task, key=turn_of)
        self.pinned_to[task.record.request.device] += 1

    def discard(self, task: Task) -> None:
        if (kind := self._kinds.pop(task, None)) is not None:
            alike = self._by_kind[kind]
            del alike[bisect.bisect_left(alike, turn_of(task), key=turn_of)]
            if not alike:
                del self._by_kind[kind]
            self.pinned_to[task.record.request.device] -= 1

    def __contains__(self, task: object) -> bool:
        return task in self._kinds

    def alike(self, task: Task, count: int) -> tuple[str, list[Task]]:
        """A name for its kind that is the same on every node, and the first few of that kind."""
        kind = self._kinds[task]
        return str(kind), self._by_kind[kind][:count]

    def first_like(self, task: Task) -> Task:
        return self._by_kind[self._kinds[task]][0] if task in self._kinds else task

    def heads(self, devices: set[str]) -> list[Task]:
        """The first of each kind that may run on one of `devices`, in their turn."""
        heads = (alike[0] for alike in self._by_kind.values() if alike[0].record.request.device in (None, *devices))
        return heapq.nsmallest(MOST_KINDS_TRIED, heads, key=turn_of)
