"""The agent's answers to clients."""

import asyncio
import contextlib
from time import monotonic_ns
from typing import Any

from freeride.agents.node import Node
from freeride.agents.policy import run_limits, scheduler
from freeride.agents.policy.model import Device, Task, Trainer
from freeride.bus import messages, trainer_status
from freeride.bus.capacity import Capacity, check_fit
from freeride.bus.iterations import PPM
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
                    "devices": [_describe_device(node, device) for device in node.scheduler.devices.values()],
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
        devices=[_describe_device(node, device) for device in node.scheduler.devices.values()],
        tasks=_describe_tasks(node, node.scheduler.placed_tasks),
        bids=node.scheduler.bids(),
    )


async def _find(node: Node, task_ids: list[str]) -> list[Task]:
    """Also those that ended long ago, or that were submitted elsewhere a moment ago."""
    known, store_worker = node.scheduler.tasks, node.store_worker
    stored = {each: await store_worker.do(store_worker.store.read, each) for each in task_ids if each not in known}
    if new := [record.id for record in stored.values() if not record.has_ended]:
        node.handle(await store_worker.do(store_worker.load, new))
    return [known.get(each) or Task(stored.get(each) or store_worker.store.read(each), Needs()) for each in task_ids]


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


def _describe_device(node: Node, device: Device) -> dict[str, Any]:
    agent, watch = node.agents[device.id], node.watches.get(device.id)
    fields, budget = agent.page.fields, agent.budget
    estimate = budget.estimate if budget else None
    low, high = estimate.bounds() if estimate else (None, None)
    if budget is None:
        verdict = "no budget: --max-slowdown is off"
    elif not fields.marks_iterations:
        verdict = "no budget: no iterations are marked (see freeride.step)"
    else:
        verdict = budget.verdict()
    knows_memory = watch is not None and watch.trainer_memory.is_learned
    has_trainer = device.view.trainer in (Trainer.LENDING, Trainer.SEVERAL)
    described = trainer_status.read(node.paths, device.id)
    described["remark"] = "; ".join(filter(None, (device.view.obstacle, described["remark"]))) or None
    return described | {
        "id": device.id,
        "trainer": has_trainer,
        "bubbles": fields.bubble_count,
        "bubble_s": fields.bubble_total_ns / 1e9,
        "budget": verdict,
        "max_slowdown": budget.max_slowdown if budget and fields.marks_iterations else None,
        "slowdown": estimate.slowdown if estimate else None,
        "slowdown_low": low,
        "slowdown_high": high,
        "lent_share": budget.lent_ppm / PPM if budget and fields.marks_iterations else 1.0,
        "trainer_peak_bytes": watch.trainer_memory.peak_bytes if watch and knows_memory else None,
        "room_bytes": max(0, watch.room_bytes) if watch and knows_memory else None,
        "sharing": node.sharing.describe(agent),
        "guarded": has_trainer and bool(fields.is_guarded),
    }
