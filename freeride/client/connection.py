"""The way to the agent, or to the cluster, and to the queue that they share."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from freeride.bus import control, messages
from freeride.cluster import address as cluster_address
from freeride.cluster.view import Cluster
from freeride.errors import FreeRideError, NoAgent
from freeride.store import lookup
from freeride.store.ids import is_id, is_whole
from freeride.store.queue import Store
from freeride.store.records import FINAL_STATES
from freeride.system.paths import Paths

LOOK_EVERY_S = 0.2
# What only saves the agent a look at the store is not worth a long wait.
HINT_TIMEOUT_S = 2.0

TaskStatus = dict[str, Any]


class Connection:
    def __init__(self, address: str | None) -> None:
        self._paths = Paths.from_environment()
        self._names_its_state = bool(os.environ.get("FREERIDE_STATE_DIR"))
        head = cluster_address.chosen(address)
        self._cluster = Cluster(head, self._paths.state if self._names_its_state else None) if head else None

    def ask(self, request: messages.Request, timeout_s: float = control.ANSWER_TIMEOUT_S) -> Any:
        return self._cluster.answer(request) if self._cluster else control.ask(self._paths, request, timeout_s)

    @contextlib.contextmanager
    def store(self) -> Iterator[Store]:
        store = Store(self._cluster.root() if self._cluster else self._local_root())
        with store.explaining_errors():
            yield store

    def _local_root(self) -> Path:
        root = self._paths.state
        if control.agent_is_running(self._paths):
            with contextlib.suppress(OSError):
                root = self._paths.state_link.readlink()
        if self._names_its_state and root != self._paths.state:
            raise FreeRideError(f"the agent keeps its queue in {root}: set FREERIDE_STATE_DIR to that, or unset it")
        return root

    def tell_the_agent(self, *task_ids: str, timeout_s: float = HINT_TIMEOUT_S) -> None:
        with contextlib.suppress(FreeRideError):  # it looks for itself every second
            self.ask(messages.Reload(list(task_ids)), timeout_s)

    def statuses_within(self, task_ids: list[str], most_s: float) -> list[TaskStatus]:
        """The tasks' status, sooner if they all end."""
        with contextlib.suppress(NoAgent):
            return list(self.ask(messages.Wait(task_ids, int(most_s * 1000)), most_s + HINT_TIMEOUT_S))
        with self.store() as store:
            tasks = [store.read(task_id).describe() for task_id in task_ids]
        unfinished = [task for task in tasks if task["state"] not in FINAL_STATES]
        for task in unfinished:
            task["reason"] = "no agent answers on this node"
        if unfinished:
            time.sleep(min(most_s, LOOK_EVERY_S))
        return tasks

    def resolve(self, texts: Sequence[str]) -> list[str]:
        """The ids that these stand for. Each is an id, the start of one, or a task's name."""
        if all(map(is_id, texts)):
            return list(texts)
        with self.store() as store:
            return lookup.resolve(store, texts)

    def parts(self, task_id: str) -> list[str]:
        """The ids of a task's shards, or of a watch's tasks so far, or else its own."""
        if not is_whole(task_id):
            return [task_id]
        with self.store() as store:
            return store.parts(task_id)
