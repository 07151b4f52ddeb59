"""Finds the task that a user means by a name, or by the start of an id."""

import contextlib
from collections.abc import Iterable

from freeride.errors import FreeRideError
from freeride.store import watches
from freeride.store.ids import is_id, is_watch
from freeride.store.queue import Store, UnknownTask

MOST_CANDIDATES_NAMED = 10


def resolve(store: Store, texts: Iterable[str]) -> list[str]:
    """A name goes before the start of an id. Names are looked for among the tasks that `status` lists."""
    all_ids, by_name = store.all_ids(), ids_by_name(store)
    resolved = []
    for text in texts:
        if is_id(text):
            resolved.append(text)
            continue
        candidates = by_name.get(text) or [each for each in all_ids if text and each.startswith(text)]
        if not candidates:
            raise UnknownTask(text)
        if len(candidates) > 1:
            raise FreeRideError(f"{text[:80]!r} could mean {_named(store, candidates)}: give one of these ids")
        resolved += candidates
    return resolved


def ids_by_name(store: Store) -> dict[str, list[str]]:
    """The name of a sharded task stands for the whole. Ids are in the order of their age."""
    names = {}
    for record in store.listing(None)[0]:
        shard = record.request.shard
        names[shard.whole_id if shard else record.id] = record.request.name
    for watch_id in filter(is_watch, store.all_ids()):
        with contextlib.suppress(FreeRideError):
            names[watch_id] = watches.read(store, watch_id).request.name
    by_name: dict[str, list[str]] = {}
    for task_id, name in names.items():
        by_name.setdefault(name, []).append(task_id)
    return by_name


def _named(store: Store, candidates: list[str]) -> str:
    named = []
    for task_id in candidates[-MOST_CANDIDATES_NAMED:]:
        try:
            named.append(f"{task_id} ({store.read(task_id).state})")
        except FreeRideError:  # a sharded task or a watch has no record
            named.append(task_id)
    left_out = len(candidates) - len(named)
    return ", ".join(named) + (f", or {left_out:,} more" if left_out else "")
