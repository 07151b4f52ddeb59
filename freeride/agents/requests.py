"""The agent's answers to clients."""

import asyncio
import contextlib
from time import monotonic_ns, time_ns
from typing import Any

from freeride.agents import device_status
from freeride.agents.node import Node
from freeride.agents.policy import events, run_limits
from freeride.agents.policy.model import Run, Task
from freeride.bus import messages
from freeride.bus.capacity import Capacity, check_fit
from freeride.bus.offers import Offer
from freeride.bus.switch import Switch
from freeride.store.queue import require_room
from freeride.store.records import Needs, State, describe_unreadable

MAX_WAIT_MS = 5000
# A start that takes longer is explained in `status`.
USUAL_START_S = 2.0


async def answer(node: Node, request: messages.Request) -> Any:
    store_worker = node.store_worker
    with store_worker.store.explaining_errors():
        match request:
            case messages.Check():
                require_room(node.scheduler.unfinished_count)
                return check_fit(request, [_capacity(node)])
            case messages.Awards(task_ids, valid_ms):
                node.handle(events.Awarded(frozenset(task_ids), monotonic_ns() + valid_ms * 1_000_000))
                if task_ids:
                    node.poll()
                return _offer(node)
            case messages.Reload(task_ids):
                if task_ids:
                    node.handle(await store_worker.do(store_worker.load, task_ids))
                    for task_id in await store_worker.do(store_worker.cancelled_here, task_ids):
                        node.handle(events.CancelRequested(task_id))
                return node.poll()
            case messages.Status(wanted):
                node.poll()
                everything = sorted(node.scheduler.tasks.values(), key=lambda task: task.record.submitted_ns)
                tasks = everything if wanted is None else await _find(node, [wanted])
                return {
                    "schema_version": messages.SCHEMA_VERSION,
                    "paused": node.scheduler.switch is not Switch.ON,
                    "tasks": _describe_tasks(node, tasks),
                    "unreadable": describe_unreadable(node.scheduler.unreadable if wanted is None else {}),
                    "devices": [device_status.describe(node, device) for device in node.scheduler.devices.values()],
                }
            case messages.Wait(task_ids, timeout_ms):
                tasks = await _find(node, task_ids)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(timeout_ms, MAX_WAIT_MS) / 1000):
                        while not all(task.record.has_ended for task in tasks):
                            await node.until_changed()
                return _describe_tasks(node, tasks)
            case messages.Cancel(task_id):
                node.poll()
                node.handle(events.CancelRequested(task_id))
                runs_here = any(task.id == task_id for task in node.scheduler.placed_tasks)
                try:
                    await store_worker.do(store_worker.store.cancel, task_id)
                except OSError:
                    if not runs_here:  # a full disk must not keep anyone from ending a task
                        raise
                return node.handle(await store_worker.do(store_worker.load, [task_id]))


def _capacity(node: Node) -> Capacity:
    device_bytes = {device.id: device.total_bytes for device in node.scheduler.devices.values()}
    return Capacity(host_bytes=node.host.read().total_bytes, device_bytes=device_bytes)


def _offer(node: Node) -> Offer:
    return Offer(
        paused=node.scheduler.switch is not Switch.ON,
        capacity=_capacity(node),
        devices=[device_status.describe(node, device) for device in node.scheduler.devices.values()],
        tasks=_describe_tasks(node, node.scheduler.placed_tasks),
        bids=node.scheduler.bids(),
    )


async def _find(node: Node, task_ids: list[str]) -> list[Task]:
    """Also those that ended long ago, or that were submitted elsewhere a moment ago."""
    known, store_worker = node.scheduler.tasks, node.store_worker
    # The scheduler may forget an ended task while this waits for the store.
    found = {each: known[each] for each in task_ids if each in known}
    stored = [await store_worker.do(store_worker.store.read, each) for each in task_ids if each not in found]
    if new := [record.id for record in stored if not record.has_ended]:
        node.handle(await store_worker.do(store_worker.load, new))
    found |= {record.id: Task(record, Needs()) for record in stored}
    return [known.get(each, found[each]) for each in task_ids]


def _describe_tasks(node: Node, tasks: list[Task]) -> list[dict[str, Any]]:
    described = []
    for task, reason in zip(tasks, node.scheduler.reasons(tasks), strict=True):
        entry = (run_limits.progress(task) if task.run else task.record).describe() | {"reason": reason}
        if task.run:
            entry |= _describe_run(node, task, entry)
        described.append(entry)
    return described


def _describe_run(node: Node, task: Task, entry: dict[str, Any]) -> dict[str, Any]:
    """What only the agent that runs a task knows of it."""
    run, record = task.placed, task.record
    described: dict[str, Any] = {"pid": run.usage.pid, "swapped_bytes": run.usage.swapped_bytes}
    if run.leaving:
        return described
    if node.scheduler.switch is not Switch.ON:
        return described | {"state": "paused"}
    run_s = (time_ns() - (record.started_ns or 0)) / 1e9
    is_hindered = entry["reason"] not in (None, record.reason)
    if record.state is State.STARTING and run_s > USUAL_START_S:
        reasons = (entry["reason"], f"{_what_a_start_does(task)}, for {run_s:.0f} s so far")
        described["reason"] = "; ".join(filter(None, reasons))
    elif record.state is State.RUNNING and not is_hindered:
        described["remaining_s"] = _remaining_s(run, run_s)
    return described


def _what_a_start_does(task: Task) -> str:
    watched = task.record.request.watched
    if task.placed.usage.pid is not None:
        return "loading on the host (its imports, input and checkpoint), before it first uses the device"
    return f"linking or copying {watched.path}" if watched else "starting its process"


def _remaining_s(run: Run, run_s: float) -> float | None:
    """By the wall clock, at the pace that it has kept since its first steps."""
    if run.first_step is None or run.usage.total is None:
        return None
    first_steps, loading_ns = run.first_step  # it was never held while it loaded
    steps, stepping_s = run.usage.steps - first_steps, run_s - loading_ns / 1e9
    if steps <= 0 or stepping_s <= 0:
        return None
    return max(0, run.usage.total - run.usage.steps) * stepping_s / steps
