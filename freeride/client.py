"""Submits and follows side tasks from Python."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from freeride.bus import control, devices, messages, task_environment
from freeride.bus.paths import Paths
from freeride.errors import FreeRideError
from freeride.units import parse_size_bytes
from freeride.worker import targets

FINAL_STATES = ("done", "failed", "cancelled")
MAX_NAME_LENGTH = 200
MAX_PRIORITY = 10**9
_WAIT_SLICE_S = 1.0
_FOLLOW_INTERVAL_MS = 200

Argument = str | int | float | os.PathLike[str]
TaskStatus = dict[str, Any]


class Client:
    """Talks to the agent of FREERIDE_DIR, as that stood when the client was made. Safe to share between threads.

    Every method raises FreeRideError, with a message for the user, when it cannot do what was asked.
    """

    def __init__(self) -> None:
        self._paths = Paths.from_environment()

    def submit(
        self,
        task: str | Sequence[Argument],
        *arguments: Argument | Sequence[Argument],
        name: str | None = None,
        device: str | int | None = None,
        priority: int = 0,
        gate: bool = True,
        env: Mapping[str, str] | None = None,
        gpu_memory: str | int | None = None,
        host_memory: str | int | None = None,
    ) -> str:
        """Queues a task and returns its id. `task` is NAME or "file.py:function", or a list for any command."""
        words = [
            str(word) for part in (task, *arguments) for word in (part if isinstance(part, list | tuple) else [part])
        ]
        environment = task_environment.inheritable(os.environ) | dict(env or {})
        gpu_memory_bytes = None if gpu_memory is None else parse_size_bytes(gpu_memory)
        host_memory_bytes = None if host_memory is None else parse_size_bytes(host_memory)
        _check_options(words, environment, name, priority)
        iterative = not isinstance(task, list | tuple)
        if iterative:
            targets.check(words[0], words[1:])
        elif shutil.which(words[0], path=environment.get("PATH")) is None:
            raise FreeRideError(f"cannot run {words[0]!r}: no such command, or it is not executable")
        # -P: files in the submitter's directory must not shadow our own imports.
        argv = [sys.executable, "-P", "-m", "freeride.worker", *words] if iterative else words
        request = messages.Submit(
            name=name or Path(words[0]).name[:MAX_NAME_LENGTH],
            argv=[os.fsencode(word) for word in argv],
            cwd=os.getcwdb(),
            environment={os.fsencode(key): os.fsencode(value) for key, value in environment.items()},
            iterative=iterative,
            gate=bool(gate),
            priority=priority,
            device=None if device is None else devices.resolve(device),
            gpu_memory_bytes=gpu_memory_bytes,
            host_memory_bytes=host_memory_bytes,
        )
        return str(control.ask(self._paths, request))

    def status(self, task_id: str | None = None) -> dict[str, Any]:
        """What `freeride status --json` prints."""
        return dict(control.ask(self._paths, messages.Status(task_id)))

    def wait(self, *task_ids: str, timeout: float | None = None) -> list[TaskStatus]:
        """Returns the tasks' status once all have ended, in any way. Raises TimeoutError after `timeout` seconds."""
        waiting = _Waiting(self._paths, task_ids, timeout)
        while (tasks := waiting.one_slice()) is None:
            pass
        return tasks

    def logs(self, task_id: str) -> str:
        """Everything that the task has printed so far."""
        return b"".join(self._log_chunks(task_id, follow=False)).decode(errors="replace")

    def cancel(self, task_id: str) -> None:
        """Asks the task to end, and returns at once. A task that has already ended is left as it is."""
        control.ask(self._paths, messages.Cancel(task_id))

    def _log_chunks(self, task_id: str, *, follow: bool) -> Iterator[bytes]:
        offset = 0
        while True:
            chunk, more, ended = control.ask(self._paths, messages.ReadLog(task_id, offset))
            offset += len(chunk)
            yield chunk
            if more:
                continue
            if ended or not follow:
                return
            control.ask(self._paths, messages.Wait([task_id], _FOLLOW_INTERVAL_MS))


def _check_options(words: list[str], environment: dict[str, str], name: str | None, priority: int) -> None:
    if not words:
        raise FreeRideError("nothing to submit: name a task, or give a command after --")
    if name is not None and len(name) > MAX_NAME_LENGTH:
        raise FreeRideError(f"the name is too long: use at most {MAX_NAME_LENGTH} characters")
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise FreeRideError(f"the priority must be a whole number within ±{MAX_PRIORITY:,}")
    for key, value in environment.items():
        if not key or "=" in key or not isinstance(value, str) or "\0" in key + value:
            raise FreeRideError(f"cannot set the variable {key!r}: give a plain name and a string")
    if any("\0" in word for word in words):
        raise FreeRideError("an argument holds a NUL character, which no program can be given")


class _Waiting:
    """A wait in short slices, so that a dead agent, Ctrl-C or a cancelled coroutine is noticed."""

    def __init__(self, paths: Paths, task_ids: Sequence[str], timeout_s: float | None) -> None:
        self._paths = paths
        self._task_ids = list(task_ids)
        self._deadline_s = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)

    def one_slice(self) -> list[TaskStatus] | None:
        slice_s = max(0.0, min(_WAIT_SLICE_S, self._deadline_s - time.monotonic()))
        tasks: list[TaskStatus] = control.ask(self._paths, messages.Wait(self._task_ids, int(slice_s * 1000)))
        unfinished = [task for task in tasks if task["state"] not in FINAL_STATES]
        if not unfinished:
            return tasks
        if time.monotonic() >= self._deadline_s:
            first = unfinished[0]
            why = f" ({first['reason']})" if first["reason"] else ""
            raise TimeoutError(f"timed out: task {first['id']} is still {first['state']}{why}")
        return None


class AsyncClient:
    """Client's methods as coroutines."""

    def __init__(self) -> None:
        self._client = Client()

    async def submit(
        self, task: str | Sequence[Argument], *arguments: Argument | Sequence[Argument], **options: Any
    ) -> str:
        return await asyncio.to_thread(self._client.submit, task, *arguments, **options)

    async def status(self, task_id: str | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.status, task_id)

    async def wait(self, *task_ids: str, timeout: float | None = None) -> list[TaskStatus]:
        waiting = _Waiting(self._client._paths, task_ids, timeout)
        while (tasks := await asyncio.to_thread(waiting.one_slice)) is None:
            pass
        return tasks

    async def logs(self, task_id: str) -> str:
        return await asyncio.to_thread(self._client.logs, task_id)

    async def cancel(self, task_id: str) -> None:
        await asyncio.to_thread(self._client.cancel, task_id)
