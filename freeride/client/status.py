"""The status of tasks. A sharded task or a watch has an entry as a whole, before those of its own tasks."""

from collections.abc import Sequence
from typing import Any

from freeride.bus import messages
from freeride.client.connection import Connection, TaskStatus
from freeride.errors import FreeRideError
from freeride.store import logs, watches, wholes
from freeride.store.ids import is_watch, is_whole
from freeride.store.queue import Store
from freeride.store.records import Request, State, describe_unreadable

STATES = (*(state.value for state in State), "paused")
MOST_OUTPUT_CHARACTERS = 100


def from_the_agent(connection: Connection, task_id: str | None, state: str | Sequence[str] = ()) -> dict[str, Any]:
    states = _checked(state)
    report = dict(connection.ask(messages.Status(None if is_whole(task_id or "") else task_id)))
    return report | {"tasks": _completed(connection, report["tasks"], task_id, states)}


def from_the_store(connection: Connection, task_id: str | None, state: str | Sequence[str] = ()) -> dict[str, Any]:
    with connection.store() as store:
        records, problems = store.listing(task_id)
    tasks = _completed(connection, [record.describe() for record in records], task_id, _checked(state))
    return {"tasks": tasks, "unreadable": describe_unreadable(problems), "devices": []}


def request_of(store: Store, task_id: str) -> Request:
    if is_watch(task_id):
        return watches.read(store, task_id).request
    return store.read(store.parts(task_id)[0]).request


def _checked(state: str | Sequence[str]) -> Sequence[str]:
    states = [state] if isinstance(state, str) else state
    for each in states:
        if each not in STATES:
            raise FreeRideError(f"{each!r} is not a state: give one of {', '.join(STATES)}")
    return states or STATES


def _completed(
    connection: Connection, tasks: list[TaskStatus], wanted_id: str | None, states: Sequence[str]
) -> list[TaskStatus]:
    """Adds what only the store knows. What the agent has told is still shown if the store cannot be read."""
    try:
        with connection.store() as store:
            for task in tasks:
                if task["state"] == State.STARTING and (line := logs.last_line(store.directory(task["id"]))):
                    last_output = f"last output: {line[:MOST_OUTPUT_CHARACTERS]}"
                    task["reason"] = "; ".join(filter(None, (task["reason"], last_output)))
            if wanted_id is None:
                tasks = _with_all_wholes(store, tasks)
            elif is_whole(wanted_id):
                tasks = _whole_and_parts(store, wanted_id, {task["id"]: task for task in tasks})
            if wanted_id and tasks:
                tasks[0]["command"] = request_of(store, wanted_id).command  # a listing cuts it short
    except FreeRideError:
        if is_whole(wanted_id or ""):
            raise
    return [task for task in tasks if task["state"] in states]


def _with_all_wholes(store: Store, tasks: list[TaskStatus]) -> list[TaskStatus]:
    known, listing = {task["id"]: task for task in tasks}, []
    top_ids = [task.get("shard_of") or task["id"] for task in tasks]
    for task_id in dict.fromkeys([*top_ids, *filter(is_watch, store.all_ids())]):
        if task_id in known:
            listing.append(known[task_id])
            continue
        try:
            listing += _whole_and_parts(store, task_id, known)
        except FreeRideError:  # the whole is damaged, and its tasks are still listed
            listing += [task for task in tasks if task.get("shard_of") == task_id]
    return listing


def _whole_and_parts(store: Store, whole_id: str, known: dict[str, TaskStatus]) -> list[TaskStatus]:
    is_cancelled = store.is_cancelled_watch(whole_id)
    parts = [known.get(part) or store.read(part).describe() for part in store.parts(whole_id)]
    if is_watch(whole_id):
        return [wholes.describe_watch(store, whole_id, parts, is_cancelled=is_cancelled), *parts]
    return [wholes.describe_sharded(whole_id, parts), *parts]
