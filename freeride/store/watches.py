"""A watch is what `submit --each` leaves in the queue: a pattern, and the request that each matching path gets.

tasks/ID/watch.json        the pattern and the request. It never changes
tasks/ID/cancelled         it makes no more tasks
tasks/ID/pending.json      the paths that have been seen and have no task yet
tasks/ID/made/N.TASK.HASH  its Nth task, and the hash of that task's path. With no hash, the path may get another task
tasks/ID/outputs/HASH      a path that one of its tasks wrote, and which therefore gets no task
"""

import contextlib
import dataclasses
import glob
import hashlib
import itertools
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from freeride.errors import FreeRideError
from freeride.store import contents
from freeride.store.ids import WATCH_PREFIX
from freeride.store.queue import FORMAT_VERSION, Made, Store, UnknownTask
from freeride.store.records import Count, Request
from freeride.system import durable

MAX_WATCHES = 100
MAX_PATHS = 10_000
PLACEHOLDER = "{}"
HIDDEN_PREFIX = ".freeride-"


@dataclass(frozen=True)
class Watch:
    request: Request  # with PLACEHOLDER in its arguments
    pattern: str  # from the request's directory
    settle_ns: Count
    latest: bool
    path_is_in_code: bool  # as in `sh -c 'cat {}'`
    submitted_ns: Count

    def matches(self) -> list[str]:
        found = glob.iglob(self.pattern, root_dir=self.request.cwd, recursive=True)
        paths = {str(Path(path)) for path in itertools.islice(found, MAX_PATHS + 1)}
        if len(paths) > MAX_PATHS:
            raise FreeRideError(f"{self.pattern} matches more than {MAX_PATHS:,} paths: give a narrower pattern")
        return sorted(path for path in paths if f"/{HIDDEN_PREFIX}" not in f"/{path}")

    @property
    def fixed_folder(self) -> Path:
        """The folder that the pattern names before its first wildcard. Every match lies in it."""
        folders = Path(self.pattern).parent.parts
        return Path(*itertools.takewhile(lambda name: not glob.has_magic(name), folders))


@dataclass(frozen=True)
class Pending:
    paths: list[str] = field(default_factory=list)
    problem: str | None = None  # why it cannot make tasks at present


def hash_of(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def add(store: Store, watch: Watch, environment: dict[str, str], key: str | None = None) -> str:
    """The watch is on the disk when this returns."""
    pending = Pending(watch.matches())
    store.create()
    if len(store.listed("watching")) >= MAX_WATCHES:
        raise FreeRideError(f"the queue has {MAX_WATCHES} watches, which is its limit: cancel one")
    watch_id = store.new_folder(WATCH_PREFIX)
    directory = store.directory(watch_id)
    try:
        (directory / "made").mkdir()
        (directory / "outputs").mkdir()
        store.write_environment(watch_id, environment)
        write_pending(store, watch_id, pending)
        durable.write_json(directory / "watch.json", FORMAT_VERSION, dataclasses.asdict(watch))
        durable.sync_directory(directory.parent)
        if key is not None:
            store.link_key(key, watch_id)
        store.entry("watching", watch_id).touch()
        durable.sync_directory(store.entry("watching"))
    except BaseException as error:
        shutil.rmtree(directory, ignore_errors=True)
        if isinstance(error, FileExistsError) and key is not None:  # another submit was quicker
            return store.id_for_key(key) or add(store, watch, environment, key)
        raise
    return watch_id


def read(store: Store, watch_id: str) -> Watch:
    watch: Watch = store.read_file(watch_id, "watch.json", {FORMAT_VERSION: Watch})[1]
    return watch


def read_pending(store: Store, watch_id: str) -> Pending:
    pending: Pending = store.read_file(watch_id, "pending.json", {FORMAT_VERSION: Pending})[1]
    return pending


def write_pending(store: Store, watch_id: str, pending: Pending) -> None:
    durable.write_json(store.directory(watch_id) / "pending.json", FORMAT_VERSION, dataclasses.asdict(pending))


def without_a_task(store: Store, watch_id: str, paths: list[str]) -> list[str]:
    taken = {made.path_hash for made in store.made_by(watch_id)}
    taken.update(os.listdir(store.directory(watch_id) / "outputs"))
    return [path for path in paths if hash_of(path) not in taken]


def has_backlog(store: Store, watch_id: str) -> bool:
    """Whether a path that exists now is still to get its task."""
    if store.is_cancelled_watch(watch_id):
        return False
    watch = read(store, watch_id)
    # The matches come first: a path leaves those that are pending only once its task is in the queue.
    new_paths = without_a_task(store, watch_id, watch.matches())
    pending = read_pending(store, watch_id)
    if pending.problem:
        raise FreeRideError(f"watch {watch_id} cannot go on: {pending.problem}")
    return not all(_is_empty(Path(watch.request.cwd, path)) for path in {*new_paths, *pending.paths})


def _is_empty(path: Path) -> bool:
    with contextlib.suppress(OSError, FreeRideError):  # its task will name the problem
        return os.path.lexists(path) and contents.has_no_file(contents.of(path))
    return False


def allow_another_task(store: Store, watch_id: str, made: Made) -> None:
    """For the path of a task that never read it."""
    folder = store.directory(watch_id) / "made"
    (folder / made.name).rename(folder / made._replace(path_hash="").name)


def note_output(store: Store, watch_id: str, path: str) -> None:
    (store.directory(watch_id) / "outputs" / hash_of(path)).touch()


def cancel(store: Store, watch_id: str) -> None:
    """It makes no more tasks. Those that it has made are the caller's to cancel."""
    directory = store.directory(watch_id)
    if not directory.exists():
        raise UnknownTask(watch_id)
    (directory / "cancelled").touch()
    durable.sync_directory(directory)
    store.entry("watching", watch_id).unlink(missing_ok=True)
    (directory / "environment").unlink(missing_ok=True)  # it may hold secrets


def reopen(store: Store, watch_id: str, environment: dict[str, str]) -> None:
    store.write_environment(watch_id, environment)
    (store.directory(watch_id) / "cancelled").unlink(missing_ok=True)
    store.entry("watching", watch_id).touch()
    durable.sync_directory(store.entry("watching"))
