"""The status of tasks, in which a task that was submitted in shards also has an entry as a whole."""

from typing import Any

from freeride.bus import messages
from freeride.client.connection import Connection, TaskStatus
from freeride.errors import FreeRideError
from freeride.store import sharded
from freeride.store.queue import is_sharded
from freeride.store.records import describe_unreadable


def from_the_agent(connection: Connection, task_id: str | None) -> dict[str, Any]:
    report = dict(connection.ask(messages.Status(None if is_sharded(task_id or "") else task_id)))
    return report | {"tasks": _with_wholes(connection, report["tasks"], task_id)}


def as_one(task_id: str, parts: list[TaskStatus]) -> TaskStatus:
    return sharded.describe(task_id, parts) if is_sharded(task_id) else parts[0]


def _with_wholes(connection: Connection, tasks: list[TaskStatus], wanted_id: str | None) -> list[TaskStatus]:
    """Puts an entry for each sharded task before those of its shards."""
    if wanted_id is not None and not is_sharded(wanted_id):
        return tasks
    known, listing = {task["id"]: task for task in tasks}, []
    for task_id in [wanted_id] if wanted_id else dict.fromkeys(task.get("shard_of") or task["id"] for task in tasks):
        if task_id in known:
            listing.append(known[task_id])
            continue
        try:
            with connection.store() as store:
                shards = [known.get(part) or store.read(part).describe() for part in store.parts(task_id)]
            listing += [sharded.describe(task_id, shards), *shards]
        except FreeRideError:
            if wanted_id:
                raise
            listing += [task for task in tasks if task.get("shard_of") == task_id]
    return listing


def from_the_store(connection: Connection, task_id: str | None) -> dict[str, Any]:
    with connection.store() as store:
        records, problems = store.listing(task_id)
    tasks = _with_wholes(connection, [record.describe() for record in records], task_id)
    return {"tasks": tasks, "unreadable": describe_unreadable(problems), "devices": []}
