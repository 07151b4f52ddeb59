"""Reads the logs of a task, of its shards, or of a watch's tasks, as they grow."""

import time
from collections.abc import Iterator

from freeride.client.connection import LOOK_EVERY_S, Connection
from freeride.store import logs
from freeride.store.ids import is_watch
from freeride.store.queue import Store
from freeride.store.records import FINAL_STATES, Record, is_skipped


def log_chunks(connection: Connection, task_id: str, *, follow: bool) -> Iterator[bytes]:
    """Where the id serves several tasks, a line in brackets says whose output follows."""
    (task_id,) = connection.resolve([task_id])
    with connection.store() as store:
        reader = _Reader(store, task_id)
    while True:
        with store.explaining_errors():
            is_growing = is_watch(task_id) and not store.is_cancelled_watch(task_id)
            reader.find_new_parts()
            has_printed = False
            for chunk in reader.read_all():
                has_printed = True
                yield chunk
        if not follow or not (is_growing or reader.open_ids):
            return
        if not reader.open_ids:
            time.sleep(LOOK_EVERY_S)
        elif not has_printed:
            for part in connection.statuses_within(reader.open_ids, LOOK_EVERY_S):
                reader.note_state(part["id"], part["state"], part["reason"])


class _Reader:
    def __init__(self, store: Store, task_id: str) -> None:
        self._store = store
        self._task_id = task_id
        self._records: dict[str, Record] = {}
        self._offsets: dict[str, int] = {}  # of the logs that are still to be read
        self._last_lines: dict[str, bytes] = {}  # for each task that has ended, what to print after its log
        self._shown_id = task_id

    @property
    def open_ids(self) -> list[str]:
        return list(self._offsets)

    def find_new_parts(self) -> None:
        if self._records and not is_watch(self._task_id):
            return
        for part in self._store.parts(self._task_id):
            if part not in self._records:
                record = self._records[part] = self._store.read(part)
                self._offsets[part] = 0
                self.note_state(part, record.state, record.reason)

    def note_state(self, part: str, state: str, reason: str | None) -> None:
        if state in FINAL_STATES:
            self._last_lines[part] = _encoded(f"{reason}\n") if is_skipped(state, reason) else b""

    def read_all(self) -> Iterator[bytes]:
        for part in self.open_ids:
            for chunk in filter(None, self._read(part)):
                if self._shown_id != part:
                    yield self._heading(self._records[part])
                    self._shown_id = part
                yield chunk

    def _read(self, part: str) -> Iterator[bytes]:
        while True:
            chunk, self._offsets[part] = logs.read(self._store.directory(part), self._offsets[part])
            yield chunk
            # Short of the end of a segment, a short chunk is all there is for now.
            if not chunk or (len(chunk) < logs.CHUNK_BYTES and self._offsets[part] % logs.SEGMENT_BYTES):
                break
        if part in self._last_lines:
            del self._offsets[part]
            yield self._last_lines[part]

    def _heading(self, record: Record) -> bytes:
        request = record.request
        title = request.watched.path if request.watched else f"shard {request.shard}"
        gap = "" if self._shown_id == self._task_id else "\n"
        return _encoded(f"{gap}[{title}]\n")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
