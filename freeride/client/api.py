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
from freeride.client import commands, escapes, submission, waiting
from freeride.client.connection import HINT_TIMEOUT_S, Connection, TaskStatus
from freeride.client.following import log_chunks
from freeride.client.status import from_the_agent, request_of
from freeride.errors import FreeRideError, NoAgent
from freeride.store import held_paths, pruning, watches, wholes
from freeride.store.ids import is_sharded, is_watch
from freeride.store.queue import Store, require_room
from freeride.store.records import MAX_NAME_LENGTH, WORKER_ARGUMENTS, Memory, Request, State, is_skipped
from freeride.store.watches import Watch
from freeride.system import devices, task_environment
from freeride.units import parse_duration_s, parse_size_bytes
from freeride.worker import targets

_IDS_IN_A_MESSAGE = 1000

Argument = str | int | float | os.PathLike[str]


class Client:
    """Uses the set-up that FREERIDE_DIR named when the client was made. Safe to share between threads.

    With `address`, or else FREERIDE_ADDRESS, it uses the Ray cluster whose head is there; "" means this node alone.
    Wherever a method takes an id, a task's name or the start of its id will do.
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
        each: str | os.PathLike[str] | None = None,
        settle: str | float | None = None,
        latest: bool = False,
    ) -> str:
        """Stores a task and returns its id. `task` is NAME or "file.py:function", or a list for any command.

        With the glob pattern `each`, every path that matches gets a task, once it has not changed for `settle`
        (10 s). "{}" in an argument stands for the path. `latest` skips all paths that wait but the newest.
        """
        words = _flattened([task, *arguments])
        environment = task_environment.inheritable(os.environ) | dict(env or {})
        sizes = {Memory.GPU: gpu_memory, Memory.HOST: host_memory}
        iterative = not isinstance(task, list | tuple)
        submission.check_command(words, environment)
        submission.refuse_descriptors([*words, *(env or {}).values()])
        default_name = Path(words[0]).name if iterative else commands.default_name(words, environment.get("PATH"))
        request = Request(
            name=name or default_name[:MAX_NAME_LENGTH],
            argv=[sys.executable, *WORKER_ARGUMENTS, *words] if iterative else words,
            cwd=os.getcwd(),
            iterative=iterative,
            gate=bool(gate),
            priority=priority,
            device=None if device is None else devices.resolve(device),
            memory_bytes={kind: parse_size_bytes(size) for kind, size in sizes.items() if size is not None},
            after=self._earlier_tasks([after] if isinstance(after, str) else after),
            retries=retries,
            time_limit_ns=None if time_limit is None else int(parse_duration_s(time_limit) * 1e9),
            umask=submission.present_umask(),
        )
        submission.check_options(request, key, shards)
        watch = submission.watch_for(request, each, settle, latest, shards)
        with self._connection.store() as store:
            task_id = None if key is None else store.id_for_key(key)
            if task_id is None:
                task_id = self._add(store, request, environment, key, shards, watch)
            # A new task is compared too, since another submit with its key may have been quicker.
            if key is not None:
                differences = submission.differences(request_of(store, task_id), request, is_named=bool(name))
                differences += _other_differences(store, task_id, env or {}, shards, watch)
                if differences:
                    warnings.warn(
                        f"task {task_id} has this key already, and differs in its {', '.join(differences)}: "
                        "nothing new was submitted; use another key for another task",
                        stacklevel=2,
                    )
        return task_id

    def _earlier_tasks(self, after: Sequence[str]) -> list[str]:
        task_ids = self._connection.resolve(after)
        if watch_id := next(filter(is_watch, task_ids), None):
            raise FreeRideError(f"nothing can run after {watch_id}, since a watch is never done: name one of its tasks")
        return list(dict.fromkeys(part for task_id in task_ids for part in self._connection.parts(task_id)))

    def _add(
        self,
        store: Store,
        request: Request,
        environment: dict[str, str],
        key: str | None,
        shards: int,
        watch: Watch | None,
    ) -> str:
        words, search_path = request.words, environment.get("PATH")
        earlier = [store.read(task_id) for task_id in request.after]
        inputs_may_come = not all(record.has_ended for record in earlier)
        if request.iterative:
            targets.check(words[0], words[1:], with_files=not (inputs_may_come or watch), sharded=shards > 1)
        else:
            escapes.refuse(words, search_path)
            submission.refuse_a_program_from_stdin(words, search_path)
            if not inputs_may_come and shutil.which(words[0], path=search_path) is None:
                raise FreeRideError(f"cannot run {words[0]!r}: no such command, or it is not executable")
        has_agent = self._check_with_the_agent(request)
        if shards > 1 or not has_agent:
            require_room(len(store.listed("open")), shards)
        if watch:
            return watches.add(store, watch, environment, key)
        task_id = store.add(request, environment, key, shards)
        if has_agent:
            self._connection.tell_the_agent(*store.parts(task_id))
        return task_id

    def _check_with_the_agent(self, request: Request) -> bool:
        """Returns whether there is one. It refuses a task that could never fit, or one more than the queue holds."""
        sizes = request.memory_bytes
        check = messages.Check(request.device, sizes.get(Memory.GPU), sizes.get(Memory.HOST))
        try:
            self._connection.ask(check, HINT_TIMEOUT_S)
        except NoAgent:
            return False
        return True

    def status(self, task_id: str | None = None, *, state: str | Sequence[str] = ()) -> dict[str, Any]:
        """What `freeride status --json` prints. With `state`, it has only the tasks in that state, or in those."""
        if task_id is not None:
            (task_id,) = self._connection.resolve([task_id])
        return from_the_agent(self._connection, task_id, state)

    def wait(self, *task_ids: str, timeout: float | None = None, all: bool = False) -> list[TaskStatus]:
        """Returns the tasks' status once they have ended, in any way. Raises TimeoutError after `timeout` seconds.

        `all` waits until the queue is empty, and no watch has a path left. It returns the tasks that ended meanwhile.
        """
        wait = waiting.begin(self._connection, task_ids, all, timeout)
        while (tasks := wait.one_slice()) is None:
            pass
        return tasks

    def logs(self, task_id: str) -> str:
        """What the task has printed so far: the last 4 MiB at least, of each shard."""
        return b"".join(log_chunks(self._connection, task_id, follow=False)).decode(errors="replace")

    def cancel(self, task_id: str | None = None, *more_ids: str, all: bool = False) -> list[str]:
        """Asks the tasks to end, and returns their ids at once. A task that has already ended is left as it is.

        `all` means every watch and every unfinished task.
        """
        if all == (task_id is not None):
            raise FreeRideError("give either ids or --all")
        task_ids = self._everything_unfinished() if task_id is None else self._connection.resolve([task_id, *more_ids])
        if more_ids:
            with self._connection.store() as store:
                for each in task_ids:
                    request_of(store, each)  # one wrong id must not leave the work half done
        for watch_id in filter(is_watch, task_ids):
            with self._connection.store() as store:
                watches.cancel(store, watch_id)
        parts = [part for each in task_ids for part in self._connection.parts(each)]
        for part in reversed(dict.fromkeys(parts)):  # or each would make room for the next to start
            try:
                self._connection.ask(messages.Cancel(part), HINT_TIMEOUT_S)
            except NoAgent:
                with self._connection.store() as store:
                    store.cancel(part)
                    held_paths.release_ended(store)
        return task_ids

    def _everything_unfinished(self) -> list[str]:
        with self._connection.store() as store:
            records, _ = store.listing(None)
            return [*sorted(store.listed("watching")), *(record.id for record in records if not record.has_ended)]

    def retry(self, task_id: str) -> None:
        """Queues a failed or cancelled task again, or those of its shards. It goes on from its last checkpoint.

        A watch does so for its tasks, except those that were skipped, and goes on watching if it was cancelled.
        """
        (task_id,) = self._connection.resolve([task_id])
        # The agent knows of an end before the store does, if the disk was full just then.
        parts = self._connection.statuses_within(self._connection.parts(task_id), 0)
        lost = [part for part in parts if part["state"] in (State.FAILED, State.CANCELLED)]
        if is_watch(task_id):
            lost = [part for part in lost if not is_skipped(part["state"], part["reason"])]
        environment = task_environment.inheritable(os.environ)
        with self._connection.store() as store:
            if store.is_cancelled_watch(task_id):
                watches.reopen(store, task_id, environment)
            elif not lost:
                raise FreeRideError(_why_no_retry(task_id, parts))
            for part in lost:
                store.reopen(part["id"], environment).close()
        self._connection.tell_the_agent(*(part["id"] for part in lost))

    def prune(self, older_than: str | float = "7d", *, dry_run: bool = False) -> list[str]:
        """Removes the tasks that ended at least so long ago, with their logs and files, and returns their ids.

        A task stays while another may still start after it. One that has a key keeps its record, and so its key.
        """
        ended_before_s = time.time() - parse_duration_s(older_than)
        with self._connection.store() as store:
            pruned_ids, removed_ids = pruning.prune(store, ended_before_s, dry_run=dry_run)
        for first in range(0, len(removed_ids), _IDS_IN_A_MESSAGE):
            self._connection.tell_the_agent(*removed_ids[first : first + _IDS_IN_A_MESSAGE])
        return pruned_ids


def _flattened(parts: Sequence[Argument | Sequence[Argument]]) -> list[str]:
    words: list[str] = []
    for part in parts:
        words += map(str, part) if isinstance(part, list | tuple) else [str(part)]
    return words


def _why_no_retry(task_id: str, parts: list[TaskStatus]) -> str:
    if is_watch(task_id):
        return f"watch {task_id} is still watching, and none of its tasks has failed or been cancelled"
    state = (wholes.describe_sharded(task_id, parts) if is_sharded(task_id) else parts[0])["state"]
    if state == State.DONE:
        return f"task {task_id} is done: submit it again to repeat it"
    return f"task {task_id} is {state}: only a failed or cancelled task can be retried"


def _other_differences(
    store: Store, task_id: str, variables: Mapping[str, str], shards: int, watch: Watch | None
) -> list[str]:
    """Those that the request itself does not show."""
    found = []
    parts = [task_id] if is_watch(task_id) else store.parts(task_id)
    if len(parts) != shards:
        found.append("shards")
    first_watch = watches.read(store, task_id) if is_watch(task_id) else None
    if _rule_of(first_watch) != _rule_of(watch):
        found.append("--each, --settle or --latest")
    with contextlib.suppress(FileNotFoundError):  # the variables are erased when a task ends
        if not variables.items() <= store.environment(parts[0]).items():
            found.append("variables")
    return found


def _rule_of(watch: Watch | None) -> tuple[str, int, bool] | None:
    return (watch.pattern, watch.settle_ns, watch.latest) if watch else None


class AsyncClient:
    """Client's methods as coroutines."""

    def __init__(self, address: str | None = None) -> None:
        self._client = Client(address)

    async def submit(
        self, task: str | Sequence[Argument], *arguments: Argument | Sequence[Argument], **options: Any
    ) -> str:
        return await asyncio.to_thread(self._client.submit, task, *arguments, **options)

    async def status(self, task_id: str | None = None, *, state: str | Sequence[str] = ()) -> dict[str, Any]:
        return await asyncio.to_thread(self._client.status, task_id, state=state)

    async def wait(self, *task_ids: str, timeout: float | None = None, all: bool = False) -> list[TaskStatus]:
        wait = await asyncio.to_thread(waiting.begin, self._client._connection, task_ids, all, timeout)
        while (tasks := await asyncio.to_thread(wait.one_slice)) is None:
            pass
        return tasks

    async def logs(self, task_id: str) -> str:
        return await asyncio.to_thread(self._client.logs, task_id)

    async def cancel(self, task_id: str | None = None, *more_ids: str, all: bool = False) -> list[str]:
        return await asyncio.to_thread(self._client.cancel, task_id, *more_ids, all=all)

    async def retry(self, task_id: str) -> None:
        await asyncio.to_thread(self._client.retry, task_id)

    async def prune(self, older_than: str | float = "7d", *, dry_run: bool = False) -> list[str]:
        return await asyncio.to_thread(self._client.prune, older_than, dry_run=dry_run)
