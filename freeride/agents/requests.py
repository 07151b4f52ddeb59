"""The agent's answers to clients."""

import asyncio
import contextlib
from time import monotonic_ns
from typing import Any

from freeride.agents import device_status
from freeride.agents.node import Node
from freeride.agents.policy import run_limits, scheduler
from freeride.agents.policy.model import Task
from freeride.bus import messages
from freeride.bus.capacity import Capacity, check_fit
from freeride.bus.offers import Offer
from freeride.bus.switch import Switch
from freeride.store.queue import require_room
from freeride.store.records import Needs, describe_unreadable

MAX_WAIT_MS = 5000


async def answer(node: Node, request: messages.Request) -> Any:
    store_worker = node.store_worker
    with store_worker.store.explaining_errors():
        match request:
            case messages.Check():
                require_room(node.scheduler.unfinished_count)
                return check_fit(request, [_capacity(node)])
            case messages.Awards(task_ids, valid_ms):
                node.handle(scheduler.Awarded(frozenset(task_ids), monotonic_ns() + valid_ms * 1_000_000))
                if task_ids:
                    node.poll()
                return _offer(node)
            case messages.Reload(task_ids):
                if task_ids:
                    node.handle(await store_worker.do(store_worker.load, task_ids))
                    for task_id in await store_worker.do(store_worker.cancelled_here, task_ids):
                        node.handle(scheduler.CancelRequested(task_id))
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
                node.handle(scheduler.CancelRequested(task_id))
                runs_here = any(task.id == task_id for task in node.scheduler.placed_tasks)
                # A full disk must not keep anyone from ending a task.
                with contextlib.suppress(*[OSError] * runs_here):
                    await store_worker.do(store_worker.store.cancel, task_id)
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
        described.append(entry := (run_limits.progress(task) if task.run else task.record).describe())
        entry["reason"] = reason
        if task.run:
            entry["pid"] = task.run.usage.pid
            if node.scheduler.switch is not Switch.ON and not task.run.leaving:
                entry["state"] = "paused"
    return described
