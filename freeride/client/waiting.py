"""A wait in short slices, so that a change of agent, Ctrl-C or a cancelled coroutine is noticed."""

import abc
import contextlib
import math
import time
from collections.abc import Sequence

from freeride.client.connection import Connection, TaskStatus
from freeride.errors import FreeRideError
from freeride.store import watches, wholes
from freeride.store.ids import is_sharded, is_watch, is_whole
from freeride.store.records import FINAL_STATES, State, is_skipped

SLICE_S = 1.0
# The agent describes each task that it is asked about, and a long queue must not keep it busy.
MOST_ASKED_ABOUT = 1000


def begin(connection: Connection, task_ids: Sequence[str], for_all: bool, timeout_s: float | None) -> "Waiting":
    if for_all and task_ids:
        raise FreeRideError("give either ids or --all, not both")
    return _ForAll(connection, timeout_s) if for_all else _ForSome(connection, timeout_s, task_ids)


class Waiting(abc.ABC):
    def __init__(self, connection: Connection, timeout_s: float | None) -> None:
        self.parts: dict[str, TaskStatus] = {}  # each ordinary task, as it was last seen
        self._connection = connection
        self._deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)

    def one_slice(self) -> list[TaskStatus] | None:
        """The tasks' status, if the wait is over."""
        tasks, what_is_left = self._look(max(0.0, min(SLICE_S, self._deadline_s - time.monotonic())))
        if what_is_left is None:
            return tasks
        if time.monotonic() >= self._deadline_s:
            raise TimeoutError(f"timed out: {what_is_left}")
        return None

    @abc.abstractmethod
    def _look(self, slice_s: float) -> tuple[list[TaskStatus], str | None]: ...

    def _update(self, task_ids: list[str], slice_s: float) -> None:
        if task_ids:
            self.parts |= {task["id"]: task for task in self._connection.statuses_within(task_ids, slice_s)}


class _ForSome(Waiting):
    def __init__(self, connection: Connection, timeout_s: float | None, task_ids: Sequence[str]) -> None:
        super().__init__(connection, timeout_s)
        self._task_ids = connection.resolve(task_ids)
        self._part_ids: dict[str, list[str]] = {}

    def _look(self, slice_s: float) -> tuple[list[TaskStatus], str | None]:
        began_s, cancelled_ids = time.monotonic(), set()
        for task_id in self._task_ids:
            if is_watch(task_id):
                with self._connection.store() as store:
                    if store.is_cancelled_watch(task_id):  # first, since only then is its list of tasks final
                        cancelled_ids.add(task_id)
            if is_watch(task_id) or task_id not in self._part_ids:
                self._part_ids[task_id] = self._connection.parts(task_id)
        every_part = dict.fromkeys(part for parts in self._part_ids.values() for part in parts)
        self._update([part for part in every_part if self._may_change(part)], slice_s)
        tasks = [self._as_one(task_id, task_id in cancelled_ids) for task_id in self._task_ids]
        what_is_left = _first_unfinished(tasks)
        if what_is_left and not _first_unfinished(list(self.parts.values())):  # a watch between two paths
            time.sleep(max(0.0, began_s + slice_s - time.monotonic()))
        return tasks, what_is_left

    def _may_change(self, part_id: str) -> bool:
        """A failed or cancelled task may be retried during the wait."""
        part = self.parts.get(part_id)
        return part is None or not (part["state"] == State.DONE or is_skipped(part["state"], part["reason"]))

    def _as_one(self, task_id: str, is_cancelled: bool) -> TaskStatus:
        parts = [self.parts[part] for part in self._part_ids[task_id]]
        if is_watch(task_id):
            with self._connection.store() as store:
                return wholes.describe_watch(store, task_id, parts, is_cancelled=is_cancelled)
        return wholes.describe_sharded(task_id, parts) if is_sharded(task_id) else parts[0]


class _ForAll(Waiting):
    """For the tasks that are unfinished when it begins, those that come later, and the paths that watches match."""

    def __init__(self, connection: Connection, timeout_s: float | None) -> None:
        super().__init__(connection, timeout_s)
        with connection.store() as store:
            open_ids = store.listed("open")
            self._ignored_ids = set(store.all_ids()) - open_ids

    def _look(self, slice_s: float) -> tuple[list[TaskStatus], str | None]:
        with self._connection.store() as store:
            # The watches come first: what they are doing meanwhile then shows among the tasks.
            busy_ids = [each for each in sorted(store.listed("watching")) if watches.has_backlog(store, each)]
            self._ignored_ids -= store.listed("open")
            present_ids = {each for each in store.all_ids() if not is_whole(each)} - self._ignored_ids
            for task_id in present_ids - self.parts.keys():
                with contextlib.suppress(FreeRideError):  # it is still being stored, or `status` names it as damaged
                    self.parts[task_id] = store.read(task_id).describe()
        known = [task for task in self.parts.values() if task["id"] in present_ids]
        self.parts = {task["id"]: task for task in sorted(known, key=lambda task: task["submitted_at"])}
        unfinished_ids = [task["id"] for task in self.parts.values() if task["state"] not in FINAL_STATES]
        self._update(unfinished_ids[:MOST_ASKED_ABOUT], slice_s)
        tasks = list(self.parts.values())
        if unfinished_ids:  # even if they have just ended, since they may have submitted others
            return tasks, _first_unfinished(tasks) or "the last task has only just ended"
        if busy_ids:
            time.sleep(slice_s)
            return tasks, f"watch {busy_ids[0]} has paths that are still to get a task"
        return tasks, None


def _first_unfinished(tasks: list[TaskStatus]) -> str | None:
    for task in tasks:
        if task["state"] not in FINAL_STATES:
            why = f" ({task['reason']})" if task["reason"] else ""
            return f"task {task['id']} is still {task['state']}{why}"
    return None
