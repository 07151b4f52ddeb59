"""`freeride status ID`: one task in full."""

import time
from typing import Any

from freeride.cli import output
from freeride.client.status import request_of
from freeride.report.wording import duration
from freeride.store import logs, watches
from freeride.store.ids import is_watch, is_whole
from freeride.store.queue import Store
from freeride.store.records import FINAL_STATES
from freeride.units import format_size, format_steps


def print_details(store: Store, task: dict[str, Any]) -> None:
    facts = {label: value for label, value in _facts(store, task).items() if value}
    width = max(map(len, facts))
    for label, value in facts.items():
        print(f"{label:{width}}  {output.plain(value)}")


def _facts(store: Store, task: dict[str, Any]) -> dict[str, str | None]:
    task_id, request = task["id"], request_of(store, task["id"])
    directory = store.directory(task_id)
    submitted = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(task["submitted_at"]))
    memory_bytes = {"on the GPU": task["gpu_memory_bytes"], "on the host": task["host_memory_bytes"]}
    memory_bytes["swapped out"] = task["swapped_bytes"]
    log = f"`freeride logs {task_id}`"
    if not is_whole(task_id):
        file = directory / f"{logs.PREFIX}{logs.segments(directory)[-1]}"
        log = f"{log}, or {file}" if file.exists() else f"{file}, once an agent runs it"
    return {
        "Task": task_id,
        "Name": task["name"],
        "State": task["state"],
        "Reason": task["reason"],
        "Command": task["command"],
        "Directory": request.cwd,
        "Watches": _rule(watches.read(store, task_id)) if is_watch(task_id) else None,
        "Part of": task["shard_of"],
        "Shard": task["shard"],
        "Runs after": " ".join(request.after),
        "Submitted": f"{submitted}, {duration(time.time() - task['submitted_at'])} ago",
        "Priority": str(request.priority) if request.priority else None,
        "Device": task["device"] and f"{task['device']} on {task['node']}",
        "Process": task["pid"] and str(task["pid"]),
        "Attempts": task["attempts"] and str(task["attempts"]),
        "Steps": format_steps(task["steps"], task["total"]) if task["steps"] or task["total"] else None,
        "Time left": None if is_watch(task_id) else _time_left(task),
        "Time lent": task["granted_s"] and f"{duration(task['granted_s'])}, and {duration(task['used_s'])} used",
        "Time limit": duration(request.time_limit_ns / 1e9) if request.time_limit_ns else None,
        "Memory": ", ".join(f"{format_size(size)} {where}" for where, size in memory_bytes.items() if size),
        "Exit code": None if task["exit_code"] is None else str(task["exit_code"]),
        "Log": log,
        "Files": str(directory / "files") if any((directory / "files").glob("*")) else None,
    }


def _time_left(task: dict[str, Any]) -> str | None:
    if task["state"] in FINAL_STATES:
        return None
    if task["remaining_s"] is not None:
        return f"about {duration(task['remaining_s'])}"
    return "not known until it advances" if task["total"] else "not known: it has reported no total of steps"


def _rule(watch: watches.Watch) -> str:
    which = "the newest path" if watch.latest else "each path"
    return f"{watch.pattern}: {which}, once it has not changed for {duration(watch.settle_ns / 1e9)}"
