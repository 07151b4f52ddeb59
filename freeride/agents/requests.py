"""The agent's answers to clients."""

import asyncio
import contextlib
import secrets
from typing import Any

from freeride.agents import scheduler
from freeride.agents.node import Node
from freeride.agents.process import log_path
from freeride.bus import messages

MAX_WAIT_MS = 5000
LOG_CHUNK_BYTES = 2**20


async def answer(node: Node, request: messages.Request) -> Any:
    match request:
        case messages.Submit():
            task_id = f"t{secrets.token_hex(5)}"
            node.handle(scheduler.Submitted(task_id, request))
            node.poll()
            return task_id
        case messages.Status(wanted):
            node.poll()
            tasks = list(node.scheduler.tasks.values()) if wanted is None else [node.scheduler.task(wanted)]
            return {
                "schema_version": messages.SCHEMA_VERSION,
                "tasks": [_describe_task(node, task) for task in tasks],
                "devices": [_describe_device(node, device) for device in node.scheduler.devices.values()],
            }
        case messages.Wait(task_ids, timeout_ms):
            tasks = [node.scheduler.task(task_id) for task_id in task_ids]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(node.until_ended(tasks), min(timeout_ms, MAX_WAIT_MS) / 1000)
            return [_describe_task(node, task) for task in tasks]
        case messages.ReadLog(task_id, offset):
            ended = node.scheduler.task(task_id).has_ended
            chunk = await asyncio.to_thread(_read_log, node, task_id, offset)
            return chunk, len(chunk) == LOG_CHUNK_BYTES, ended
        case messages.Cancel(task_id):
            node.poll()
            node.handle(scheduler.CancelRequested(task_id))
            return None


def _read_log(node: Node, task_id: str, offset: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), log_path(node.paths, task_id).open("rb") as file:
        file.seek(offset)
        return file.read(LOG_CHUNK_BYTES)
    return b""


def _describe_task(node: Node, task: scheduler.Task) -> dict[str, Any]:
    return {
        "id": task.id,
        "name": task.request.name,
        "state": task.state.value,
        "device": task.device,
        "pid": task.pid,
        "steps": task.steps,
        "total": task.total,
        "attempts": task.attempts,
        "gated": task.gated,
        "exit_code": task.exit_code,
        "reason": node.scheduler.reason(task),
    }


def _describe_device(node: Node, device: scheduler.Device) -> dict[str, Any]:
    fields = node.agents[device.id].page.fields
    return {
        "id": device.id,
        "trainer": device.trainer is not scheduler.Trainer.ABSENT,
        "bubbles": fields.bubble_count,
        "bubble_s": fields.bubble_total_ns / 1e9,
    }
