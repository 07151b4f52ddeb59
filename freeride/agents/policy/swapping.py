"""Which tasks' GPU memory goes to the host, and which comes back. native/gate/swap.c moves it."""

import dataclasses
from collections.abc import Sequence

from freeride.agents.policy.events import SwapIn, SwapOut
from freeride.agents.policy.memory import Pool
from freeride.agents.policy.model import Device, Swap, Task, Trainer, Usage

# So that whoever it made way for has taken the room first, and a return that failed is not tried again at once.
LEAST_TIME_OUT_NS = 2_000_000_000
# A task keeps its context on a GPU with no trainer for this long, and is then queued for any device.
MOST_TIME_WITH_NO_TRAINER_NS = 600_000_000_000


def observe(task: Task, usage: Usage, now_ns: int) -> None:
    """Before the run takes in `usage`."""
    run = task.placed
    if usage.swap is not run.usage.swap:
        run.swap_changed_at_ns = usage.granted_ns
        if usage.swap is Swap.OUT:
            run.out_since_ns, run.stays_out_until_ns = now_ns, now_ns + LEAST_TIME_OUT_NS
    if run.device.view.trainer is not Trainer.ABSENT or usage.swap is Swap.NONE:
        run.waits_for_a_trainer_until_ns = now_ns + MOST_TIME_WITH_NO_TRAINER_NS


def _begin(task: Task, swap: Swap) -> None:
    run = task.placed
    run.usage, run.swap_changed_at_ns = dataclasses.replace(run.usage, swap=swap), run.usage.granted_ns


def swap_out(task: Task, reason: str) -> list[SwapOut]:
    if task.is_swapped:
        return []
    _begin(task, Swap.LEAVING)
    task.placed.swap_reason = reason
    return [SwapOut(task)]


def swap_in(task: Task) -> SwapIn:
    _begin(task, Swap.RETURNING)
    task.placed.swap_reason = None
    return SwapIn(task)


def _missing_host_bytes(usage: Usage) -> int:
    return max(0, usage.swappable_bytes - usage.pinned_bytes)


def share_the_host(tasks: Sequence[Task], spare_bytes: int) -> None:
    """Sets how much host memory the swaps of each may take: what it needs or holds now, and an even part of the rest.

    A task gives back what it has pinned as that room shrinks.
    """
    usages = [task.placed.usage for task in tasks]
    spare_bytes -= sum(_missing_host_bytes(usage) for usage in usages if usage.swap is Swap.LEAVING)
    provided = []
    for task in sorted(tasks, key=lambda task: -task.priority):
        run = task.placed
        if run.usage.swap is not Swap.NONE:
            continue
        run.swap_room_bytes = 0
        if run.swaps and _missing_host_bytes(run.usage) < spare_bytes:
            spare_bytes -= _missing_host_bytes(run.usage)
            provided.append(run)
    for run in provided:
        run.swap_room_bytes = run.usage.pinned_bytes + _missing_host_bytes(run.usage) + spare_bytes // len(provided)


def crowded_out(pool: Pool) -> list[Task]:
    """Who is swapped out, because the trainer has grown or wants back what it lent."""
    excess_bytes = sum(pool.kept_bytes(task) if task.is_swapped else pool.wanted_bytes(task) for task in pool.tasks)
    excess_bytes -= pool.room_bytes + pool.lent_bytes

    def turn(task: Task) -> tuple[bool, int, int]:
        return pool.wanted_bytes(task) <= pool.room_of(task), task.priority, -pool.wanted_bytes(task)

    found = []
    for task in sorted((task for task in pool.tasks if task.can_swap_now), key=turn):
        if excess_bytes > 0 and (freed_bytes := pool.wanted_bytes(task) - pool.kept_bytes(task)) > 0:
            found.append(task)
            excess_bytes -= freed_bytes
    return found


def next_to_return(device: Device, pool: Pool, now_ns: int) -> tuple[Task, list[Task]] | None:
    """A task that is swapped out, and those that must first make way for it."""
    runs = [task.placed for task in device.tasks]
    if any(run.usage.swap is Swap.LEAVING for run in runs):
        for run in runs:
            if run.stays_out_until_ns > now_ns:
                run.stays_out_until_ns = now_ns + LEAST_TIME_OUT_NS
        return None
    waiting = [task for task in device.tasks if _may_return(task, now_ns)]
    for task in sorted(waiting, key=lambda task: (-task.priority, task.placed.out_since_ns)):
        if (in_the_way := _in_the_way(task, pool)) is not None:
            return task, in_the_way
    return None


def _may_return(task: Task, now_ns: int) -> bool:
    """One that is being evicted comes back too, if there is room, so that it can answer its SIGTERM."""
    run, view = task.placed, task.placed.device.view
    if run.usage.swap is not Swap.OUT or view.obstacle:
        return False
    if run.leaving and view.trainer is Trainer.ABSENT:
        return True
    return view.is_lent and view.knows_trainer and now_ns >= run.stays_out_until_ns


def _in_the_way(task: Task, pool: Pool) -> list[Task] | None:
    """None if their going would not do."""
    others = [other for other in pool.tasks if other is not task]
    missing_bytes = pool.wanted_bytes(task) + sum(map(pool.wanted_on_the_gpu, others)) - pool.room_of(task)
    may_evict = pool.wanted_bytes(task) <= pool.room_bytes  # not for the length of one wait
    found = []
    for other in sorted(others, key=lambda other: (not other.can_swap_now, other.priority)):
        if missing_bytes <= 0 or task.placed.leaving or other.is_swapped:
            continue
        if other.can_swap_now and other.gives_way_to(task):
            missing_bytes -= pool.wanted_bytes(other) - pool.kept_bytes(other)
            found.append(other)
        elif may_evict and other.priority < task.priority:
            missing_bytes -= pool.wanted_bytes(other)
            found.append(other)
    return found if missing_bytes <= 0 else None
