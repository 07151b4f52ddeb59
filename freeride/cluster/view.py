"""Answers a client as one agent would, for the whole cluster: from the shared store, and what the hub has heard."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from freeride.bus import messages
from freeride.bus.capacity import check_fit
from freeride.cluster.hub import Overview
from freeride.cluster.hub_client import HubClient
from freeride.errors import FreeRideError, NoAgent
from freeride.store.queue import Store, require_room
from freeride.store.records import Record, State, describe_unreadable

LOOK_EVERY_S = 0.25
_NO_AGENT = "no agent is in the cluster: start one with `freeride agents --address HOST:PORT`"

log = logging.getLogger("freeride")


class Cluster:
    """With `named_root`, the user's FREERIDE_STATE_DIR, all but a Status works while the head is down."""

    def __init__(self, head: str, named_root: Path | None) -> None:
        self._hub = HubClient(head)
        self._named_root = self._root = named_root

    def root(self) -> Path:
        if self._root is None:
            self._overview()
        assert self._root is not None
        return self._root

    def answer(self, request: messages.Request) -> Any:
        store = Store(self.root())
        with store.explaining_errors():
            match request:
                case messages.Check():
                    self._check(request, store)
                case messages.Reload(task_ids):
                    self._hub.call("announce", task_ids)
                case messages.Cancel(task_id):
                    store.cancel(task_id)
                    with contextlib.suppress(NoAgent):
                        self._hub.call("announce", [task_id])
                case messages.Wait(task_ids, timeout_ms):
                    records = list(map(store.read, task_ids))
                    if not all(record.has_ended for record in records):
                        time.sleep(min(timeout_ms / 1000, LOOK_EVERY_S))
                    return [record.describe() for record in records]
                case messages.Status(task_id):
                    records, problems = store.listing(None) if task_id is None else ([store.read(task_id)], {})
                    status = _status(self._overview(), records, store.listed("open"))
                    return status | {"unreadable": describe_unreadable(problems)}
        return None

    def _overview(self) -> Overview:
        overview: Overview = self._hub.call("overview")
        if (queue := overview["queue"]) and (overview["nodes"] or self._root is None):
            root = self._named_root or Path(queue["path"])
            if Store(root).identity() != queue["identity"]:
                raise FreeRideError(
                    f"{root} is not the cluster's queue: set FREERIDE_STATE_DIR to where its {queue['path']} is mounted"
                )
            self._root = root
        if not overview["nodes"] and self._root is None:
            raise NoAgent(_NO_AGENT)
        return overview

    def _check(self, request: messages.Check, store: Store) -> None:
        try:
            nodes = self._overview()["nodes"].values()
        except NoAgent as error:
            log.warning("freeride: %s; the task goes into the queue in %s", error, store.root)
            raise
        require_room(len(store.listed("open")))
        if nodes:
            check_fit(request, [node["capacity"] for node in nodes])


def _status(overview: Overview, records: list[Record], unfinished: set[str]) -> dict[str, Any]:
    if not (nodes := overview["nodes"]):
        raise NoAgent(_NO_AGENT)
    devices = [device | {"node": name} for name, node in nodes.items() for device in node["devices"]]
    placed = {task["id"]: task | {"node": name} for name, node in nodes.items() for task in node["tasks"]}
    lending = {device["id"] for device in devices if device["trainer"] and not nodes[device["node"]]["paused"]}

    def obstacle(record: Record) -> str:
        for earlier_id in record.request.after:
            if earlier_id in unfinished:
                return f"waiting for task {earlier_id}"
        if not lending or record.request.device not in (None, *lending):
            return f"waiting for a trainer that lends {record.request.device or 'a device'}"
        return overview["reasons"].get(record.id, "waiting for its turn")

    def describe(record: Record) -> dict[str, Any]:
        if record.id in placed and not record.has_ended:
            return placed[record.id]
        if record.state is State.QUEUED:
            return record.describe() | {"reason": "; ".join(filter(None, (record.reason, obstacle(record))))}
        return record.describe()

    return {
        "schema_version": messages.SCHEMA_VERSION,
        "paused": all(node["paused"] for node in nodes.values()),
        "tasks": list(map(describe, records)),
        "devices": devices,
    }
