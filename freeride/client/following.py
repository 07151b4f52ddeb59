"""Reads the logs of a task's shards as they grow."""

from collections.abc import Iterator

from freeride.client.connection import LOOK_EVERY_S, Connection
from freeride.store import logs
from freeride.store.records import FINAL_STATES


def log_chunks(connection: Connection, task_id: str, *, follow: bool) -> Iterator[bytes]:
    with connection.store() as store:
        records = [store.read(part) for part in store.parts(task_id)]
    offsets = dict.fromkeys((record.id for record in records), 0)
    is_last_round, shown_id = not follow or all(record.has_ended for record in records), task_id
    while True:
        has_more = False
        for record in records:
            while True:
                with store.explaining_errors():
                    chunk, offsets[record.id] = logs.read(store.directory(record.id), offsets[record.id])
                if chunk and shown_id != record.id:
                    yield b"\n" * (shown_id != task_id) + f"[shard {record.request.shard}]\n".encode()
                    shown_id = record.id
                yield chunk
                has_more |= bool(chunk)
                # Short of the end of a segment, a short chunk is all there is for now.
                if not chunk or (len(chunk) < logs.CHUNK_BYTES and offsets[record.id] % logs.SEGMENT_BYTES):
                    break
        if is_last_round:
            return
        if not has_more:
            parts = connection.statuses_within(list(offsets), LOOK_EVERY_S)
            is_last_round = all(part["state"] in FINAL_STATES for part in parts)
