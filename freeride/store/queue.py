"""The durable queue. Any number of agents and clients, on any number of nodes, may use one at once.

tasks/ID/task.json    the record. Only the holder of tasks/ID/lock writes it, always by a rename
tasks/ID/environment  the submitter's variables, until the task is done or cancelled
tasks/ID/shards.json  instead of both, for a task that was submitted in shards: their ids
tasks/ID/watch.json   instead of the record, for `submit --each`: see watches.py
index/open/ID         the task has not ended. Making this entry is what accepts a task
index/running/ID      someone ran it when it was last written; if its lock is free, they died
index/cancel/ID       for whoever holds its lock, or takes it next
index/watching/ID     a watch that has not been cancelled
index/held/ID         see held_paths.py
index/keys/HASH       a link to the id that was submitted with this key
index/needs/HASH      what a command needed when it last ran
index/identity        a link to a random word, once the store has served a cluster
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, get_args

import msgspec

from freeride.errors import FreeRideError
from freeride.store.ids import SHARDED_PREFIX, TASK_PREFIX, is_id, is_sharded, is_watch
from freeride.store.records import (
    ENDED_TASKS_KEPT,
    ID_DIGITS,
    RECORD_VERSION,
    Needs,
    Record,
    Request,
    Shard,
    State,
    TaskId,
    from_version_1,
)
from freeride.system import durable, leftovers
from freeride.system.paths import make_private, require_private

FORMAT_VERSION = 1  # of every file here but the record
MAX_UNFINISHED_TASKS = 20_000
# A task that is not running may be locked for a moment, by an agent that checks it or is storing its end.
CLAIM_PATIENCE_S = 3.0
CHECKPOINT_FOLDER = "checkpoint"

Index = Literal["open", "running", "cancel", "watching", "held", "keys", "needs"]
_MADE = re.compile(rf"(\d+)\.(t{ID_DIGITS})\.(\w*)")


class Made(NamedTuple):
    """A task that a watch has made."""

    number: int
    task_id: str
    path_hash: str

    @property
    def name(self) -> str:
        return f"{self.number}.{self.task_id}.{self.path_hash}"


class _Environment(msgspec.Struct):
    variables: dict[str, str]


class _Shards(msgspec.Struct):
    ids: Annotated[list[TaskId], msgspec.Meta(min_length=1)]


class UnknownTask(FreeRideError):
    def __init__(self, task_id: str) -> None:
        super().__init__(f"no task has the id {task_id[:80]!r}: `freeride status` lists them")


def require_room(unfinished: int, added: int = 1) -> None:
    if unfinished + added > MAX_UNFINISHED_TASKS:
        raise FreeRideError(f"the queue is full at {MAX_UNFINISHED_TASKS:,} tasks: wait for some, or cancel them")


class Store:
    """Its methods raise OSError when the disk fails them."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FreeRideError(
                f"cannot use {self.root}: {error.strerror}; mend that, or set FREERIDE_STATE_DIR"
            ) from error

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in ("tasks", "index"):
            make_private(self.root / folder)
        for index in get_args(Index):
            (self.root / "index" / index).mkdir(exist_ok=True)

    def identity(self, *, make: bool = False) -> str | None:
        """Tells whether two nodes see the same store, whatever their paths to it."""
        link = self.root / "index" / "identity"
        if make:
            with contextlib.suppress(FileExistsError):
                link.symlink_to(secrets.token_hex(16))
        with contextlib.suppress(OSError):
            return os.readlink(link)
        return None

    def directory(self, task_id: str) -> Path:
        if not is_id(task_id):
            raise UnknownTask(task_id)
        return self.root / "tasks" / task_id

    def entry(self, index: Index, name: str = "") -> Path:
        return self.root / "index" / index / name

    def listed(self, index: Index) -> set[str]:
        return set(_ids_in(self.entry(index)))

    def newest_ids(self, count: int) -> list[str]:
        return [each for each in self.all_ids() if each.startswith(TASK_PREFIX)][-count:]

    def all_ids(self) -> list[str]:
        """Of tasks, sharded tasks and watches, each kind in the order of its age."""
        return sorted(_ids_in(self.root / "tasks"))

    def read(self, task_id: str) -> Record:
        path = self.directory(task_id) / "task.json"
        try:
            version, fields = self.read_file(task_id, path.name, {1: dict[str, Any], RECORD_VERSION: dict[str, Any]})
            record = Record.from_json(from_version_1(fields) if version == 1 else fields)
        except msgspec.ValidationError as error:
            raise durable.Damaged(path, error) from error
        if record.id != task_id:
            raise durable.Damaged(path, "it holds another task's id")
        return record

    def parts(self, task_id: str) -> list[str]:
        """The ids of its shards, or of the tasks that a watch has made so far, or else its own."""
        if is_watch(task_id):
            made_ids = (made.task_id for made in self.made_by(task_id))
            return [each for each in made_ids if (self.directory(each) / "task.json").exists()]
        if not is_sharded(task_id):
            return [task_id]
        _, shards = self.read_file(task_id, "shards.json", {FORMAT_VERSION: _Shards})
        return list(shards.ids)

    def made_by(self, watch_id: str) -> list[Made]:
        try:
            matches = map(_MADE.fullmatch, os.listdir(self.directory(watch_id) / "made"))
        except FileNotFoundError:
            raise UnknownTask(watch_id) from None
        return sorted(Made(int(match[1]), match[2], match[3]) for match in matches if match)

    def is_cancelled_watch(self, watch_id: str) -> bool:
        return (self.directory(watch_id) / "cancelled").exists()

    def write_environment(self, task_id: str, environment: dict[str, str]) -> None:
        durable.write_json(self.directory(task_id) / "environment", FORMAT_VERSION, {"variables": environment})

    def write_record(self, record: Record) -> None:
        """Only for a new task, or the holder of its lock."""
        durable.write_json(self.directory(record.id) / "task.json", RECORD_VERSION, record.to_json())

    def environment(self, task_id: str) -> dict[str, str]:
        path = self.directory(task_id) / "environment"
        return dict(durable.read_checked(path, {FORMAT_VERSION: _Environment}).variables)

    def listing(self, task_id: str | None) -> tuple[list[Record], dict[str, str]]:
        """That task's records, or else all that are unfinished or new, oldest first.

        With them comes what is wrong with each record that cannot be read, by its id.
        """
        records, problems = [], {}
        task_ids = self.parts(task_id) if task_id else {*self.listed("open"), *self.newest_ids(ENDED_TASKS_KEPT)}
        for each in task_ids:
            try:
                records.append(self.read(each))
            except UnknownTask:
                continue
            except FreeRideError as error:
                problems[each] = str(error)
        return sorted(records, key=lambda record: record.submitted_ns), problems

    def read_file(self, task_id: str, name: str, type_by_version: Mapping[int, Any]) -> tuple[int, Any]:
        path = self.directory(task_id) / name
        try:
            require_private(self.root / "tasks")
            return durable.read_with_version(path, type_by_version)
        except FileNotFoundError:
            raise UnknownTask(task_id) from None
        except (IsADirectoryError, NotADirectoryError, PermissionError) as error:  # the disk itself is sound
            raise durable.Damaged(path, error.strerror) from error

    def id_for_key(self, key: str) -> str | None:
        try:
            task_id = os.readlink(self._key_link(key))
            parts = self.parts(task_id)
            # Its submitter may have died just before it made these entries.
            if not is_watch(task_id):
                for part in parts:
                    if not self.read(part).has_ended:
                        self.entry("open", part).touch()
            elif not self.is_cancelled_watch(task_id):
                self.entry("watching", task_id).touch()
        except FileNotFoundError:
            return None
        except UnknownTask:  # its folder was removed
            self._key_link(key).unlink(missing_ok=True)
            return None
        return task_id

    def link_key(self, key: str, task_id: str) -> None:
        """Raises FileExistsError if the key is taken."""
        self._key_link(key).symlink_to(task_id)
        durable.sync_directory(self.entry("keys"))

    def _key_link(self, key: str) -> Path:
        return self.entry("keys", hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest())

    def add(self, request: Request, environment: dict[str, str], key: str | None = None, shards: int = 1) -> str:
        """The task is on the disk when this returns."""
        self.create()
        made: list[str] = []
        try:
            if shards == 1:
                made.append(self._add_record(request, environment))
            else:
                made.append(self.new_folder(SHARDED_PREFIX))
                for index in range(shards):
                    shard = dataclasses.replace(request, shard=Shard(made[0], index, shards))
                    made.append(self._add_record(shard, environment))
                durable.write_json(self.directory(made[0]) / "shards.json", FORMAT_VERSION, {"ids": made[1:]})
            durable.sync_directory(self.root / "tasks")
            if key is not None:
                self.link_key(key, made[0])
            for task_id in made[-shards:]:
                self.entry("open", task_id).touch()
            durable.sync_directory(self.entry("open"))
        except BaseException as error:
            for task_id in made:
                shutil.rmtree(self.directory(task_id), ignore_errors=True)
            if isinstance(error, FileExistsError) and key is not None:  # another submit was quicker
                return self.id_for_key(key) or self.add(request, environment, key, shards)
            raise
        return made[0]

    def new_folder(self, prefix: str) -> str:
        """Returns its id."""
        while True:
            task_id = f"{prefix}{int(time.time()):08x}{secrets.token_hex(3)}"
            with contextlib.suppress(FileExistsError):
                self.directory(task_id).mkdir(mode=0o700)
                return task_id

    def _add_record(self, request: Request, environment: dict[str, str]) -> str:
        record = Record(self.new_folder(TASK_PREFIX), request, time.time_ns())
        try:
            self.write_environment(record.id, environment)
            self.write_record(record)
        except BaseException:
            shutil.rmtree(self.directory(record.id), ignore_errors=True)
            raise
        return record.id

    def claim(self, task_id: str, patience_s: float = 0.0) -> "Claim | None":
        """None while someone else holds the task. What its last holder left undone is finished first."""
        self.read(task_id)
        deadline_s = time.monotonic() + patience_s
        with contextlib.ExitStack() as on_failure:
            lock = on_failure.enter_context((self.directory(task_id) / "lock").open("a+b"))
            while not try_lock(lock):
                if time.monotonic() >= deadline_s:
                    return None
                time.sleep(0.01)
            claim = Claim(self, lock, self.read(task_id))
            claim.recover()
            on_failure.pop_all()
        return claim

    def cancel(self, task_id: str) -> None:
        """A task that is running ends once its agent sees the entry. A failed one only loses its environment."""
        has_ended = self.read(task_id).has_ended
        if not has_ended:
            self.entry("cancel", task_id).touch()
        if claim := self.claim(task_id):  # taking the claim carries out the cancel
            with claim:
                if claim.record.has_ended:
                    (claim.directory / "environment").unlink(missing_ok=True)

    def reopen(self, task_id: str, environment: dict[str, str]) -> "Claim":
        """Queues a failed or cancelled task again. `environment` is used if its own has been erased."""
        claim = self.claim(task_id, CLAIM_PATIENCE_S)
        if claim is None:
            raise FreeRideError(f"task {task_id} is running: cancel it first")
        with contextlib.ExitStack() as on_failure:
            record = on_failure.enter_context(claim).record
            if record.state is State.DONE:
                raise FreeRideError(f"task {task_id} is done: submit it again to repeat it")
            if record.has_ended:
                if not (claim.directory / "environment").exists():
                    self.write_environment(task_id, environment)
                self.entry("open", task_id).touch()
                durable.sync_directory(self.entry("open"))
                afresh = {"failures": 0, "overruns": 0, "granted_ns": 0, "used_ns": 0, "least_bytes": {}}
                claim.save(record.moved_to(State.QUEUED, reason=None, exit_code=None, **afresh))
            on_failure.pop_all()
        return claim

    def remembered_needs(self, request: Request) -> Needs:
        with contextlib.suppress(OSError, FreeRideError):
            needs: Needs = durable.read_checked(self.entry("needs", request.signature), {FORMAT_VERSION: Needs})
            return needs
        return Needs()

    def remember_needs(self, request: Request, needs: Needs) -> None:
        with contextlib.suppress(OSError):  # they can be measured again
            durable.write_json(self.entry("needs", request.signature), FORMAT_VERSION, dataclasses.asdict(needs))


class Claim:
    """The right to run a task and to write its record. It ends when the last process that has `lock` closes it."""

    def __init__(self, store: Store, lock: BinaryIO, record: Record) -> None:
        self.store = store
        self.lock = lock
        self.record = record
        self.directory = store.directory(record.id)

    def environment(self) -> dict[str, str]:
        return self.store.environment(self.record.id)

    def save(self, record: Record) -> None:
        if record.state in (State.STARTING, State.RUNNING):
            self.store.entry("running", record.id).touch()
        self.store.write_record(record)
        self.record = record
        self._tidy()

    def is_to_be_cancelled(self) -> bool:
        return self.store.entry("cancel", self.record.id).exists()

    def recover(self) -> None:
        record = self.record
        if record.state in (State.STARTING, State.RUNNING):
            leftovers.end(record.run)
            record = record.moved_to(State.QUEUED, reason="interrupted: its agent died", run=None)
        if not record.has_ended and self.is_to_be_cancelled():
            record = record.moved_to(State.CANCELLED, reason=None)
        if record is self.record:
            self._tidy()
        else:
            self.save(record)

    def _tidy(self) -> None:
        record = self.record
        if record.state in (State.DONE, State.CANCELLED):
            (self.directory / "environment").unlink(missing_ok=True)  # it may hold secrets
        if record.state is State.DONE:
            shutil.rmtree(self.directory / CHECKPOINT_FOLDER, ignore_errors=True)
        if record.has_ended:
            self.store.entry("cancel", record.id).unlink(missing_ok=True)
            self.store.entry("open", record.id).unlink(missing_ok=True)
        if record.has_ended or record.state is State.QUEUED:
            self.store.entry("running", record.id).unlink(missing_ok=True)

    def close(self) -> None:
        self.lock.close()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def try_lock(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _ids_in(directory: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError):
        yield from filter(is_id, os.listdir(directory))
