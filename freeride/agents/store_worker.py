"""The agent's side of the store. It works on one thread of its own, since shared storage can stall."""

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from freeride.agents.policy.events import Loaded
from freeride.agents.watch_threads import WatchThreads
from freeride.errors import FreeRideError
from freeride.store import runs
from freeride.store.queue import Claim, Store, UnknownTask
from freeride.store.records import ENDED_TASKS_KEPT, Needs, Record, State

# A folder's time stamp is coarse, and NFS may cache it. So the queue is also listed for a while after each change,
# and now and then regardless.
RECENT_CHANGE_NS = 3_000_000_000
LIST_AT_LEAST_EVERY_S = 60
# Up to so many tasks of other nodes are all checked in each scan, for an agent that has died.
ALL_LOOKED_AT_UP_TO = 64
REREAD_IN_A_SCAN = 64

Result = TypeVar("Result")
log = logging.getLogger("freeride")


class StoreWorker:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = ThreadPoolExecutor(1, "store")
        # Used on that thread alone.
        self._watches = WatchThreads(store)
        self._held: set[str] = set()  # the tasks that this agent runs
        self._open: set[str] = set()  # the unfinished tasks that the scheduler has been told of
        self._elsewhere: set[str] = set()  # the tasks that others run
        self._unreadable: dict[str, str] = {}  # what is wrong with each
        # Records that others wait for, or that could not be read. No index shows that one was damaged or mended.
        self._to_reread: dict[str, None] = {}
        self._stamp_ns = 0
        self._listed_s = 0.0

    async def do(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def history(self) -> Loaded:
        return self.load(set(self.store.newest_ids(ENDED_TASKS_KEPT)) - self.store.listed("open"))

    def scan(self) -> tuple[Loaded, set[str]]:
        """What others have changed, and which of the tasks held here are to be cancelled."""
        store = self.store
        self._watches.tend()
        cancelled, elsewhere = store.listed("cancel"), store.listed("running") - self._held
        for task_id in cancelled - self._held:
            self._recover(task_id)
        changed = cancelled | self._look_for_the_dead(elsewhere) | (elsewhere ^ self._elsewhere)
        self._elsewhere = elsewhere
        changed |= self._next_to_reread()
        stamp_ns, now_s = store.entry("open").stat().st_mtime_ns, time.monotonic()
        is_fresh = stamp_ns != self._stamp_ns or abs(time.time_ns() - stamp_ns) < RECENT_CHANGE_NS
        if is_fresh or now_s > self._listed_s + LIST_AT_LEAST_EVERY_S:
            self._stamp_ns, self._listed_s = stamp_ns, now_s
            listed = store.listed("open")
            changed |= listed ^ self._open
            for task_id in listed - self._open - self._held:
                record = self._read(task_id)
                if record and record.state is not State.QUEUED:  # its holder may have died before it wrote the index
                    self._recover(task_id)
        return self.load(changed), cancelled & self._held

    def _next_to_reread(self) -> set[str]:
        task_ids = list(itertools.islice(self._to_reread, REREAD_IN_A_SCAN))
        for task_id in task_ids:
            self._to_reread[task_id] = self._to_reread.pop(task_id)  # to the back
        return set(task_ids)

    def cancelled_here(self, task_ids: list[str]) -> list[str]:
        return [each for each in self._held.intersection(task_ids) if self.store.entry("cancel", each).exists()]

    def _look_for_the_dead(self, elsewhere: set[str]) -> set[str]:
        """Queues again the tasks whose agents have died. Returns the ids that it checked.

        In a large cluster many nodes do this, so each checks only a sample, which shrinks as more tasks run.
        """
        order = random.sample(sorted(elsewhere), len(elsewhere))
        count = math.ceil(ALL_LOOKED_AT_UP_TO**2 / max(1, len(order)))
        for looked_at, task_id in enumerate(order):
            if looked_at >= count:
                return set(order[:looked_at])
            if self._recover(task_id):  # others may have died with it
                count += ALL_LOOKED_AT_UP_TO
        return elsewhere

    def _recover(self, task_id: str) -> bool:
        with contextlib.suppress(FreeRideError, OSError):
            if claim := self.store.claim(task_id):
                claim.close()
                return True
        return False

    def _read(self, task_id: str) -> Record | None:
        was_unreadable = self._unreadable.pop(task_id, None) is not None
        try:
            record = self.store.read(task_id)
        except UnknownTask:  # its folder was removed by hand
            for index in ("open", "running", "cancel"):
                self.store.entry(index, task_id).unlink(missing_ok=True)
            self._open.discard(task_id)
            self._to_reread.pop(task_id, None)
            return None
        except FreeRideError as error:
            if not was_unreadable:
                log.warning("passing over a task: %s", error)
            self._unreadable[task_id] = str(error)
            self._to_reread[task_id] = None
            return None
        if record.has_ended:
            self._to_reread.pop(task_id, None)
        return record

    def load(self, task_ids: Iterable[str]) -> Loaded:
        found = {each: self._read(each) for each in sorted(set(task_ids) - self._held)}
        earlier = {
            each for record in found.values() if record and not record.has_ended for each in record.prerequisites
        }
        found |= {each: self._read(each) for each in earlier - found.keys() - self._held}
        records = [record for record in found.values() if record]
        for record in records:
            if record.has_ended:
                self._open.discard(record.id)
            else:
                self._open.add(record.id)
                if record.id in earlier:
                    self._to_reread[record.id] = None
        lost = {each: self._unreadable.get(each) for each, record in found.items() if record is None}
        return Loaded([(record, self._needs(record)) for record in records], lost)

    def _needs(self, record: Record) -> Needs:
        is_known = record.has_ended or record.measured.memory_bytes
        return record.measured if is_known else self.store.remembered_needs(record.request)

    def begin(self, task_id: str, device: str, gated: bool) -> Claim | Record:
        """Claims the task and stores its start. If it has ended or someone else has it, returns its record."""
        try:
            claim = self.store.claim(task_id)
        except FreeRideError:
            self._to_reread[task_id] = None
            raise
        if claim is None:
            self._elsewhere.add(task_id)
            return self.store.read(task_id)
        with contextlib.ExitStack() as on_failure:
            if on_failure.enter_context(claim).record.state is not State.QUEUED:
                return claim.record
            runs.begin(claim, device, gated=gated)
            on_failure.pop_all()
        self._held.add(task_id)
        return claim

    def finish(self, claim: Claim, record: Record) -> None:
        """If this raises, the claim is still held."""
        claim.save(record)
        if record.state is State.DONE or (record.state is State.QUEUED and record.measured.memory_bytes):
            self.store.remember_needs(record.request, record.measured)
        claim.close()
        self._held.discard(record.id)
        if record.has_ended:
            self._open.discard(record.id)
            self._to_reread.pop(record.id, None)
            if record.request.watched:
                self._watches.release_held_paths()

    def abandon(self, task_id: str, reason: str) -> Loaded:
        if self._read(task_id) and (claim := self.store.claim(task_id, patience_s=1.0)):
            with claim:
                if claim.record.state is State.QUEUED:
                    claim.save(claim.record.moved_to(State.FAILED, reason=reason))
        return self.load([task_id])
