"""Submits and follows side tasks from Python."""

import asyncio
import contextlib
import os
import shutil
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from freeride.bus import messages
from freeride.client import escapes, submission
from freeride.client.connection import HINT_TIMEOUT_S, Connection, TaskStatus
from freeride.client.following import log_chunks
from freeride.client.status import as_one, from_the_agent
from freeride.errors import FreeRideError, NoAgent
from freeride.store.queue import Store, require_room
from freeride.store.records import FINAL_STATES, WORKER_ARGUMENTS, Memory, Request, State
from freeride.system import devices, task_environment
from freeride.units import parse_duration_s, parse_size_bytes
from freeride.worker import targets

_WAIT_SLICE_S = 1.0

Argument = str | int | float | os.PathLike[str]


class Client:
    """Uses the set-up that FREERIDE_DIR named when the client was made. Safe to share between threads.

    With `address`, or else FREERIDE_ADDRESS, it uses the Ray cluster whose head is there; "" means this node alone.
    Only status() needs an agent to be running.
    Every method raises FreeRideError, with a message for the user, when it cannot do what was asked.
    """

    def __init__(self, address: str | None = None) -> None:
        self._connection = Connection(address)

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
        after: str | Sequence[str] = (),
        key: str | None = None,
        retries: int | None = None,
        time_limit: str | float | None = None,
        shards: int = 1,
    ) -> str:
        """Stores a task and returns its id. `task` is NAME or "file.py:function", or a list for any command."""
        words = [
            str(word) for part in (task, *arguments) for word in (part if isinstance(part, list | tuple) else [part])
        ]
        environment = task_environment.inheritable(os.environ) | dict(env or {})
        sizes = {Memory.GPU: gpu_memory, Memory.HOST: host_memory}
        iterative = not isinstance(task, list | tuple)
        submission.check_command(words, environment)
        submission.refuse_descriptors([*words, *(env or {}).values()])
        earlier = [
            part for each in ([after] if isinstance(after, str) else after) for part in self._connection.parts(each)
        ]
        request = Request(
            name=name or Path(words[0]).name[: submission.MAX_NAME_LENGTH],
            argv=[sys.executable, *WORKER_ARGUMENTS, *words] if iterative else words,
            cwd=os.getcwd(),
            iterative=iterative,
            gate=bool(gate),
            priority=priority,
            device=None if device is None else devices.resolve(device),
            memory_bytes={kind: parse_size_bytes(size) for kind, size in sizes.items() if size is not None},
            after=list(dict.fromkeys(earlier)),
            retries=retries,
            time_limit_ns=None if time_limit is None else int(parse_duration_s(time_limit) * 1e9),
            umask=submission.present_umask(),
        )
        submission.check_options(request, key, shards)
        with self._connection.store() as store:
            task_id = None if key is None else store.id_for_key(key)
            if task_id is None:
                task_id = self._add(store, request, environment, key, shards)
            # A new task is compared too, since another submit with its key may have been quicker.
            if key is not None and (differences := _differences(store, task_id, request, env or {}, shards)):
                warnings.warn(
                    f"task {task_id} has this key already, and differs in its {', '.join(differences)}: "
                    "nothing new was submitted; use another key for another task",
                    stacklevel=2,
                )
        return task_id

    def _add(self, store: Store, request: Request, environment: dict[str, str], key: str | None, shards: int) -> str:
        words, search_path = request.words, environment.get("PATH")
        inputs_may_come = False in {store.read(task_id).has_ended for task_id in request.after}
        if request.iterative:
            targets.check(words[0], words[1:], with_files=not inputs_may_come, sharded=shards > 1)
        else:
            escapes.refuse(words, search_path)
            submission.refuse_a_program_from_stdin(words, search_path)
            if not inputs_may_come and shutil.which(words[0], path=search_path) is None:
                raise FreeRideError(f"cannot run {words[0]!r}: no such command, or it is not executable")
        if shards > 1:
            require_room(len(store.listed("open")), shards)
        try:
            check = messages.Check(request.device, *map(request.memory_bytes.get, (Memory.GPU, Memory.HOST)))
            self._connection.ask(check, HINT_TIMEOUT_S)
        except NoAgent:
            require_room(len(store.listed("open")))
            return store.add(request, environment, key, shards)
        task_id = store.add(request, environment, key, shards)
        self._connection.tell_the_agent(*store.parts(task_id))
        return task_id

    def status(self, task_id: str | None = None) -> dict[str, Any]:
        """What `freeride status --json` prints."""
        return from_the_agent(self._connection, task_id)

    def wait(self, *task_ids: str, timeout: float | None = None) -> list[TaskStatus]:
        """Returns the tasks' status once all have ended, in any way. Raises TimeoutError after `timeout` seconds."""
        waiting = _Waiting(self._connection, task_ids, timeout)
        while (tasks := waiting.one_slice()) is None:
            pass
        return tasks

    def logs(self, task_id: str) -> str:
        """What the task has printed so far: the last 4 MiB at least, of each shard."""
        return b"".join(log_chunks(self._connection, task_id, follow=False)).decode(errors="replace")

    def cancel(self, task_id: str) -> None:
        """Asks the task to end, and returns at once. A task that has already ended is left as it is."""
        for part in reversed(self._connection.parts(task_id)):  # or each would make room for the next to start
            try:
                self._connection.ask(messages.Cancel(part), HINT_TIMEOUT_S)
            except NoAgent:
                with self._connection.store() as store:
                    store.cancel(part)

    def retry(self, task_id: str) -> None:
        """Queues a failed or cancelled task again, or those of its shards. It goes on from its last checkpoint."""
        # The agent knows of an end before the store does, if the disk was full just then.
        parts = self._connection.statuses_within(self._connection.parts(task_id), 0)
        if not (lost := [part["id"] for part in parts if part["state"] in (State.FAILED, State.CANCELLED)]):
            if (state := as_one(task_id, parts)["state"]) == State.DONE:
                raise FreeRideError(f"task {task_id} is done: submit it again to repeat it")
            raise FreeRideError(f"task {task_id} is {state}: only a failed or cancelled task can be retried")
        with self._connection.store() as store:
            for part in lost:
                store.reopen(part, task_environment.inheritable(os.environ)).close()
        self._connection.tell_the_agent(*lost)


def _differences(store: Store, task_id: str, request: Request, variables: Mapping[str, str], shards: int) -> list[str]:
    parts = store.parts(task_id)
    found = submission.differences(store.read(parts[0]).request, request)
    if len(parts) != shards:
        found.append("shards")
    with contextlib.suppress(FileNotFoundError):  # the variables are erased when a task ends
        if not variables.items() <= store.environment(parts[0]).items():
            found.append("variables")
    return found


class _Waiting:
    """A wait in short slices, so that a change of agent, Ctrl-C or a cancelled coroutine is noticed."""

    def __init__(self, connection: Connection, task_ids: Sequence[str], timeout_s: float | None) -> None:
        self._connection = connection
        self._task_ids = list(task_ids)
        self._parts: dict[str, list[str]] = {}
        self._deadline_s = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)

    def one_slice(self) -> list[TaskStatus] | None:
        slice_s = max(0.0, min(_WAIT_SLICE_S, self._deadline_s - time.monotonic()))
        self._parts = self._parts or {task_id: self._connection.parts(task_id) for task_id in self._task_ids}
        every_part = [part for parts in self._parts.values() for part in parts]
        found = {task["id"]: task for task in self._connection.statuses_within(every_part, slice_s)}
        tasks = [as_one(task_id, [found[part] for part in self._parts[task_id]]) for task_id in self._task_ids]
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

    def __init__(self, address: str | None = None) -> None:
        self._client = Client(address)

    async def submit(
        self, task: str | Sequence[Argument], *arguments: Argument | Sequence[Argument], **options: Any
    ) -> str:
        return await asyncio.to_thread(self._client.submit, task, *arguments, **options)

    async def status(self, task_id: str | None = None) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.status, task_id)

    async def wait(self, *task_ids: str, timeout: float | None = None) -> list[TaskStatus]:
        waiting = _Waiting(self._client._connection, task_ids, timeout)
        while (tasks := await asyncio.to_thread(waiting.one_slice)) is None:
            pass
        return tasks

    async def logs(self, task_id: str) -> str:
        return await asyncio.to_thread(self._client.logs, task_id)

    async def cancel(self, task_id: str) -> None:
        await asyncio.to_thread(self._client.cancel, task_id)

    async def retry(self, task_id: str) -> None:
        await asyncio.to_thread(self._client.retry, task_id)
