"""How much memory side tasks may have, and how it is shared among them."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from freeride.agents.policy.model import Swap, Task
from freeride.store.records import Memory

M, G = 2**20, 2**30
# What a task is taken to need before anything is known of it.
LEAST_BYTES = {Memory.GPU: 1 * G, Memory.HOST: 128 * M}
GROWTH_MARGIN = 1.1
# A task that has just freed memory may still be counted in the device's total.
FREEING_NS = 1_500_000_000
STEADY_NS = 1_000_000_000
LEARNING_ITERATIONS = 2
LEARNING_UNMARKED_NS = 2_000_000_000
LEARNING_AT_MOST_NS = 120_000_000_000


def headroom_bytes(kind: Memory, total_bytes: int) -> int:
    """Left free, so that a trainer can grow while tasks are being evicted."""
    return max(G, total_bytes // 20) if kind is Memory.GPU else min(max(256 * M, total_bytes // 20), 16 * G)


@dataclass(frozen=True)
class GpuSample:
    now_ns: int
    used_bytes: int  # on the whole GPU
    side_bytes: int
    reserved_bytes: int  # by the trainer's allocator, 0 if it does not say
    peak_reserved_bytes: int
    has_lent: bool
    iterations: int | None  # finished so far; None if it marks none


class TrainerMemory:
    """Learns the peak of one trainer, and of whatever else on its GPU is no side task."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.is_learned = False
        self._side_bytes: deque[tuple[int, int]] = deque()
        self._previous_bytes = self._confirmed_bytes = self._steady_bytes = self._steady_since_ns = 0
        self._first_lent_ns: int | None = None

    def note_ran_out(self, now_ns: int, total_bytes: int) -> None:
        """The trainer wanted more than tasks left it, perhaps too briefly for any sample to show."""
        if side_bytes := max((size_bytes for _, size_bytes in self._side_bytes), default=0):
            self._confirmed_bytes = max(self._confirmed_bytes, total_bytes - side_bytes)
        self.peak_bytes = max(self.peak_bytes, self._confirmed_bytes)
        self.is_learned, self._steady_since_ns = False, now_ns

    def observe(self, sample: GpuSample) -> None:
        now_ns = sample.now_ns
        self._side_bytes.append((now_ns, sample.side_bytes))
        while self._side_bytes[0][0] < now_ns - FREEING_NS:
            self._side_bytes.popleft()
        present_bytes = sample.used_bytes - max(size_bytes for _, size_bytes in self._side_bytes)
        # One sample alone may be a task caught between an allocation and its report.
        self._confirmed_bytes = max(self._confirmed_bytes, min(present_bytes, self._previous_bytes))
        self._previous_bytes = present_bytes
        self.peak_bytes = max(self._confirmed_bytes, present_bytes + sample.peak_reserved_bytes - sample.reserved_bytes)

        if self.peak_bytes > self._steady_bytes * 1.01:
            self._steady_bytes, self._steady_since_ns = self.peak_bytes, now_ns
        if self._first_lent_ns is None:
            self._first_lent_ns = now_ns if sample.has_lent else None
            return
        watched_ns = now_ns - self._first_lent_ns
        if sample.iterations is None:
            has_seen_enough = watched_ns >= LEARNING_UNMARKED_NS
        else:
            has_seen_enough = sample.iterations >= LEARNING_ITERATIONS or watched_ns >= LEARNING_AT_MOST_NS
        self.is_learned |= has_seen_enough and now_ns - self._steady_since_ns >= STEADY_NS


@dataclass(frozen=True)
class Pool:
    """The memory of one GPU, or of the host, that side tasks may have in all, and the tasks that have some."""

    kind: Memory
    room_bytes: int
    tasks: Sequence[Task]
    lendable_bytes: int = 0  # these two are as in DeviceView
    lent_bytes: int = 0
    can_wait_for_swaps: bool = False  # the guard is there, should the trainer grow meanwhile
    as_if_swapped: Collection[Task] = ()
    headroom_bytes: int = 0

    def room_of(self, task: Task) -> int:
        return self.room_bytes + self.lent_bytes * task.is_swappable

    def most_room_of(self, task: Task) -> int:
        return self.room_bytes + self.lendable_bytes * task.is_swappable

    def need_bytes(self, task: Task) -> int:
        """What an earlier run took is only a hint: a task may size itself by the room that it finds."""
        if declared_bytes := task.declared_bytes(self.kind):
            return declared_bytes
        earlier_bytes = task.remembered.memory_bytes.get(self.kind, 0)
        most_bytes = self.room_bytes if earlier_bytes <= self.room_bytes else self.most_room_of(task)
        hint_bytes = min(int(earlier_bytes * GROWTH_MARGIN), most_bytes)
        peak_bytes = int(task.run.peak_bytes.get(self.kind, 0) * GROWTH_MARGIN) if task.run else 0
        return max(LEAST_BYTES[self.kind], hint_bytes, peak_bytes, task.record.least_bytes.get(self.kind, 0))

    def wanted_bytes(self, task: Task) -> int:
        """What a task that has started must have in order to go on, with no margin for growth."""
        usage = task.placed.usage
        promised_bytes = task.declared_bytes(self.kind) or task.record.least_bytes.get(self.kind, 0)
        # While it moves, some of its memory is counted in both places.
        held_bytes = self.kept_bytes(task) + max(usage.swappable_bytes, usage.swapped_bytes)
        return max(min(promised_bytes, self.most_room_of(task)), held_bytes)

    def kept_bytes(self, task: Task) -> int:
        """What a swap leaves on the GPU."""
        return max(0, task.used_bytes(self.kind) - task.placed.usage.swappable_bytes)

    def wanted_on_the_gpu(self, task: Task) -> int:
        return task.used_bytes(self.kind) if task.is_swapped else self.wanted_bytes(task)

    def is_swapped(self, task: Task) -> bool:
        return self.kind is Memory.GPU and (task.is_swapped or task in self.as_if_swapped)

    def _host_copy_bytes(self, task: Task) -> int:
        return task.placed.usage.host_copy_bytes if self.kind is Memory.HOST else 0

    def _occupied_bytes(self, task: Task) -> int:
        return task.used_bytes(self.kind) + self._host_copy_bytes(task)

    def _claimed_bytes(self, task: Task) -> int:
        if not self.is_swapped(task):
            return max(self.need_bytes(task), task.used_bytes(self.kind)) + self._host_copy_bytes(task)
        return self.kept_bytes(task) if task in self.as_if_swapped else task.used_bytes(self.kind)

    def spare_bytes(self, for_task: Task | None = None) -> int:
        room_bytes = self.room_of(for_task) if for_task else self.room_bytes + self.lent_bytes
        return room_bytes - sum(map(self._claimed_bytes, self.tasks))

    def is_unknown(self, task: Task) -> bool:
        known = task.declared_bytes(self.kind) or task.remembered.memory_bytes.get(self.kind) or task.placed.is_measured
        return self.kind is Memory.GPU and not known and not self.is_swapped(task)

    def limits(self) -> dict[Task, int]:
        """What is spare goes to the task that is being measured, or else evenly to all that declared nothing."""
        tasks = [task for task in self.tasks if not self.is_swapped(task)]
        undeclared = [task for task in tasks if not task.declared_bytes(self.kind)]
        growing = [task for task in undeclared if self.is_unknown(task)] or undeclared
        extra_bytes = max(0, self.spare_bytes()) // max(1, len(growing))
        all_used_bytes = sum(map(self._occupied_bytes, self.tasks))
        unused_bytes = max(0, self.room_bytes + self.lent_bytes - all_used_bytes)
        limits = {}
        for task in tasks:
            used_bytes = task.used_bytes(self.kind)
            share_bytes = max(self.need_bytes(task), used_bytes) + extra_bytes * (task in growing)
            most_bytes = min(used_bytes + unused_bytes, max(used_bytes, self.room_of(task)))
            limits[task] = max(1, min(task.declared_bytes(self.kind) or share_bytes, most_bytes))
        return limits

    def victims(self) -> list[Task]:
        """Who must go at once, because the trainer has grown.

        What swaps leave on the GPU may lie in the headroom, since the guard takes it if the trainer comes to need it.
        """
        swapped = [task for task in self.tasks if task.is_swapped and self.can_wait_for_swaps]
        others = [task for task in self.tasks if task not in swapped]
        room_bytes = self.room_bytes + self.lent_bytes
        victims = self._beyond(room_bytes, others)
        room_bytes -= sum(self._held_bytes(task) for task in others if task not in victims)
        return victims + self._beyond(room_bytes + self.headroom_bytes, swapped)

    def _held_bytes(self, task: Task) -> int:
        is_leaving = self.can_wait_for_swaps and task.placed.usage.swap is Swap.LEAVING
        return self.kept_bytes(task) if is_leaving else self._occupied_bytes(task)

    def _beyond(self, room_bytes: int, tasks: list[Task]) -> list[Task]:
        excess_bytes = sum(map(self._held_bytes, tasks)) - room_bytes
        found = []
        for task in sorted(tasks, key=lambda t: (not t.placed.leaving, t.priority, -self._held_bytes(t))):
            if excess_bytes > 0 and self._held_bytes(task):
                found.append(task)
                excess_bytes -= self._held_bytes(task)
        return found
