"""The entry in `status` for an id that serves several ordinary tasks: that of a sharded task, or of a watch."""

from collections import Counter
from typing import Any

from freeride.store import watches
from freeride.store.queue import Store
from freeride.store.records import FINAL_STATES, Record, State, is_skipped

Entry = dict[str, Any]

# The whole is in the first of these that any of its tasks is in.
_PRECEDENCE = (State.RUNNING, State.STARTING, "paused", State.QUEUED, State.FAILED, State.CANCELLED, State.DONE)


def describe_sharded(whole_id: str, shards: list[Entry]) -> Entry:
    leading = _leading(shards)
    states = Counter(shard["state"] for shard in shards)
    telling = next((shard for shard in shards if shard["state"] == State.FAILED), leading)
    reasons = [f"shard {telling['shard']}: {telling['reason']}"] if telling["reason"] else []
    if leading["state"] not in FINAL_STATES:
        reasons.insert(0, f"{states[State.DONE]} of {len(shards)} shards are done")
    totals = [shard["steps"] if shard["state"] == State.DONE else shard["total"] for shard in shards]
    return leading | {
        "id": whole_id,
        "shard": None,
        "shard_of": None,
        "node": None,
        "device": None,
        "pid": None,
        "steps": sum(shard["steps"] for shard in shards),
        "total": None if None in totals else sum(totals) or None,
        "attempts": max(shard["attempts"] for shard in shards),
        "granted_s": sum(shard["granted_s"] for shard in shards),
        "used_s": sum(shard["used_s"] for shard in shards),
        "swapped_bytes": sum(shard["swapped_bytes"] for shard in shards),
        "remaining_s": _remaining_s(shards),
        "reason": "; ".join(reasons) or None,
    }


def _remaining_s(shards: list[Entry]) -> float | None:
    """Known once every shard that is left is running."""
    left_s = [shard["remaining_s"] for shard in shards if shard["state"] not in FINAL_STATES]
    return None if None in left_s else max(left_s, default=None)


def describe_watch(store: Store, watch_id: str, tasks: list[Entry], *, is_cancelled: bool) -> Entry:
    """Between two paths it counts as queued. Its steps are its tasks that are done."""
    watch = watches.read(store, watch_id)
    unfinished = [task for task in tasks if task["state"] not in FINAL_STATES]
    counts = Counter("skipped" if is_skipped(task["state"], task["reason"]) else task["state"] for task in tasks)
    tally = ", ".join(f"{count} {state}" for state, count in sorted(counts.items())) or "no task yet"
    reasons = [f"{'watched' if is_cancelled else 'watching'} {watch.pattern}: {tally}"]
    if not is_cancelled:
        reasons += _what_it_waits_for(watches.read_pending(store, watch_id))
    state = State.CANCELLED.value if is_cancelled else State.QUEUED.value
    if unfinished:
        state = _leading(unfinished)["state"]
    return Record(watch_id, watch.request, watch.submitted_ns).describe() | {
        "state": state,
        "steps": counts[State.DONE],
        "granted_s": sum(task["granted_s"] for task in tasks),
        "used_s": sum(task["used_s"] for task in tasks),
        "swapped_bytes": sum(task["swapped_bytes"] for task in tasks),
        "reason": "; ".join(reasons),
    }


def _what_it_waits_for(pending: watches.Pending) -> list[str]:
    if pending.problem:
        return [f"it cannot go on: {pending.problem}"]
    if not pending.paths:
        return []
    others = f" and {len(pending.paths) - 1:,} more" if len(pending.paths) > 1 else ""
    return [f"waiting for {pending.paths[0]}{others} to be written and settle"]


def _leading(tasks: list[Entry]) -> Entry:
    return min(tasks, key=lambda task: _PRECEDENCE.index(task["state"]))
