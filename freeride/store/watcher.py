"""Gives each path that a watch matches its one task. Only the holder of the watch's lock does so."""

import contextlib
import dataclasses
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from freeride.errors import FreeRideError
from freeride.store import contents, held_paths, watches
from freeride.store.contents import Contents
from freeride.store.ids import TASK_PREFIX
from freeride.store.queue import Made, Store, require_room, try_lock
from freeride.store.records import MAX_NAME_LENGTH, SKIPPED, Record, Request, State, WatchedPath
from freeride.system import durable

# No shell or interpreter gives any of these a meaning of its own.
_PLAIN_PATH = re.compile(r"[\w./+=,:-]+")


@dataclass(frozen=True)
class _Sighting:
    fingerprint: int
    since_ns: int  # by the monotonic clock
    modified_ns: int  # of its newest file
    is_empty: bool


class Watcher:
    def __init__(self, store: Store, watch_id: str, lock: BinaryIO) -> None:
        self._store = store
        self._id = watch_id
        self._lock = lock
        self._made_folder = store.directory(watch_id) / "made"
        self._watch = watches.read(store, watch_id)
        self._environment = store.environment(watch_id)
        self._pending = watches.read_pending(store, watch_id)
        self._sightings: dict[str, _Sighting] = {}
        self._made_count = 0
        self._may_be_cut_short = True

    @classmethod
    def claim(cls, store: Store, watch_id: str) -> "Watcher | None":
        """None while someone else watches."""
        with contextlib.ExitStack() as on_failure:
            lock = on_failure.enter_context((store.directory(watch_id) / "lock").open("a+b"))
            if not try_lock(lock):
                return None
            watcher = cls(store, watch_id, lock)
            on_failure.pop_all()
        return watcher

    def close(self) -> None:
        self._lock.close()

    def look(self) -> None:
        """What goes wrong is stored, for `status`, and the next look tries again."""
        try:
            if self._may_be_cut_short:
                self._finish_the_last_task()
            self._look()
        except (OSError, FreeRideError) as error:
            self._may_be_cut_short = True
            self._store_pending(self._pending.paths, str(error))

    def _finish_the_last_task(self) -> None:
        """The last watcher may have died, or found the disk full, halfway through making it."""
        for made in self._store.made_by(self._id)[-1:]:
            directory = self._store.directory(made.task_id)
            if (directory / "task.json").exists():
                with contextlib.suppress(FreeRideError):  # `status` names a damaged record
                    if not self._store.read(made.task_id).has_ended:
                        self._accept(made.task_id)
            elif directory.exists():
                (self._made_folder / made.name).unlink()
                shutil.rmtree(directory)
        self._may_be_cut_short = False

    def _look(self) -> None:
        began_ns = time.monotonic_ns()
        self._made_count = len(self._store.made_by(self._id))
        matches = self._watch.matches()
        paths = watches.without_a_task(self._store, self._id, sorted({*matches, *self._pending.paths}))
        present = [path for path in paths if not self._is_gone(path)]
        for path in sorted(set(paths) - set(present), key=_with_numbers_in_order):
            self._make(path, held_paths.why_removed(path), may_get_another=True)
        self._store_pending(present, self._pending.problem)
        self._skip_tasks_of_removed_paths(matches)
        settled = self._settled_among(present, began_ns)
        if self._watch.latest and settled:
            self._skip_all_before(settled[-1], settled[:-1])
            settled = settled[-1:]
        unfinished_count = len(self._store.listed("open"))
        for added_count, path in enumerate(settled):
            require_room(unfinished_count + added_count)
            if self._store.is_cancelled_watch(self._id):
                return
            self._queue(path)
        self._store_pending(list(self._sightings), None)

    def _store_pending(self, paths: list[str], problem: str | None) -> None:
        if (pending := watches.Pending(paths, problem)) != self._pending:
            watches.write_pending(self._store, self._id, pending)
            self._pending = pending

    def _settled_among(self, paths: list[str], began_ns: int) -> list[str]:
        """Oldest first. The time stamps give only the order, since another machine's clock may have set them."""
        earlier, sightings, changed = self._sightings, {}, []
        for path in paths:
            sighting = _sighting_of(self._contents_of(path))
            if path in earlier and earlier[path].fingerprint == sighting.fingerprint:
                sightings[path] = earlier[path]
            else:
                sightings[path] = sighting
                changed.append(path)
        ended_ns = time.monotonic_ns()  # one time for all, so that paths which were found together settle together
        sightings |= {path: dataclasses.replace(sightings[path], since_ns=ended_ns) for path in changed}
        self._sightings = sightings
        settled = [
            path
            for path, sighting in sightings.items()
            if not sighting.is_empty and began_ns - sighting.since_ns >= self._watch.settle_ns
        ]
        return sorted(settled, key=lambda path: (sightings[path].modified_ns, _with_numbers_in_order(path)))

    def _is_gone(self, path: str) -> bool:
        try:
            Path(self._watch.request.cwd, path).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return True
        return False

    def _contents_of(self, path: str) -> Contents | None:
        """None if it cannot be listed. Its task then fails, and names the cause."""
        with contextlib.suppress(OSError, FreeRideError):
            return contents.of(Path(self._watch.request.cwd, path))
        return None

    def _queued_tasks(self) -> list[Made]:
        queued = self._store.listed("open") - self._store.listed("running")
        return [made for made in self._store.made_by(self._id) if made.task_id in queued]

    def _skip_tasks_of_removed_paths(self, matches: list[str]) -> None:
        hashes = set(map(watches.hash_of, matches))
        for made in self._queued_tasks():
            if made.path_hash not in hashes:
                self._skip_if_not_begun(made, newer_path=None)

    def _skip_all_before(self, newest: str, older: list[str]) -> None:
        for made in self._queued_tasks():
            self._skip_if_not_begun(made, newer_path=newest)
        for path in older:
            self._make(path, _why_passed_over(path, newest))

    def _skip_if_not_begun(self, made: Made, newer_path: str | None) -> None:
        """Either for the sake of a newer path, or if its own is gone."""
        if held_paths.is_held(self._store.directory(made.task_id)):
            return
        try:
            claim = self._store.claim(made.task_id)
        except FreeRideError:  # `status` names a damaged record
            return
        with claim or contextlib.nullcontext():
            if claim is None or claim.record.state is not State.QUEUED or held_paths.is_held(claim.directory):
                return
            assert claim.record.request.watched
            path = claim.record.request.watched.path
            if newer_path is not None:
                claim.save(claim.record.moved_to(State.CANCELLED, reason=_why_passed_over(path, newer_path)))
            elif self._is_gone(path):
                claim.save(claim.record.moved_to(State.CANCELLED, reason=held_paths.why_removed(path)))
                watches.allow_another_task(self._store, self._id, made)

    def _queue(self, path: str) -> None:
        settled = self._contents_of(path)
        if _sighting_of(settled).fingerprint == self._sightings[path].fingerprint:
            self._make(path, why_skipped=None, settled=settled)

    def _make(
        self, path: str, why_skipped: str | None, settled: Contents | None = None, *, may_get_another: bool = False
    ) -> None:
        """The entry in `made` comes before the record, so that no task can exist without one."""
        if self._made_count >= watches.MAX_PATHS:
            raise FreeRideError(f"it has made {watches.MAX_PATHS:,} tasks, which is the limit: submit another watch")
        task_id = self._store.new_folder(TASK_PREFIX)
        made = Made(self._made_count, task_id, "" if may_get_another else watches.hash_of(path))
        (self._made_folder / made.name).touch()
        durable.sync_directory(self._made_folder)
        self._made_count += 1
        record = Record(task_id, self._request_for(path, task_id, settled or {}), time.time_ns())
        if why_skipped:
            self._store.write_record(record.moved_to(State.CANCELLED, reason=why_skipped))
        else:
            if settled:
                contents.write(self._store.directory(task_id) / held_paths.SETTLED_FILE, settled)
            self._store.write_environment(task_id, self._environment)
            self._store.write_record(record)
            self._accept(task_id)
        self._sightings.pop(path, None)

    def _accept(self, task_id: str) -> None:
        durable.sync_directory(self._store.directory(task_id).parent)
        self._store.entry("open", task_id).touch()
        durable.sync_directory(self._store.entry("open"))
        if self._store.is_cancelled_watch(self._id):  # whoever cancelled it may not have seen this task
            self._store.cancel(task_id)

    def _request_for(self, path: str, task_id: str, settled: Contents) -> Request:
        watch, request = self._watch, self._watch.request
        fixed_folder = Path(request.cwd, watch.fixed_folder).resolve()
        source = fixed_folder / Path(path).relative_to(watch.fixed_folder)
        sample_file = next((source / name for name, entry in settled.items() if entry.kind == "file"), None)
        watched = WatchedPath(
            watch_id=self._id,
            path=path,
            root=str(fixed_folder.parent),
            within=str(source.relative_to(fixed_folder.parent)),
            folder=str(held_paths.choose_folder(self._store.directory(task_id), fixed_folder, sample_file)),
        )
        if watch.path_is_in_code and not _PLAIN_PATH.fullmatch(str(watched.held)):
            refusal = (
                f"{watched.held} would be read as code where {{}} stands: give {{}} as an argument of its own, "
                "as in sh -c 'ls \"$1\"' _ {}"
            )
            watched = dataclasses.replace(watched, refusal=refusal)
        program_length = len(request.argv) - len(request.words) + 1
        arguments = [word.replace(watches.PLACEHOLDER, str(watched.held)) for word in request.argv[program_length:]]
        name = f"{request.name} {path}"[:MAX_NAME_LENGTH]
        return dataclasses.replace(request, name=name, argv=request.argv[:program_length] + arguments, watched=watched)


def _sighting_of(found: Contents | None) -> _Sighting:
    entries = found or {}
    modified_ns = max((entry.modified_ns for entry in entries.values()), default=0)
    # A trainer may make the folder long before it writes the first file.
    is_empty = found is not None and contents.has_no_file(found)
    return _Sighting(hash(tuple(entries.items())), 0, modified_ns, is_empty)


def _why_passed_over(path: str, newer_path: str) -> str:
    return f"{SKIPPED}{path} is older than {newer_path}"


def _with_numbers_in_order(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)
