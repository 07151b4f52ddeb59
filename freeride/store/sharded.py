"""A task that was submitted in shards. Each shard is an ordinary task; the whole has only an id and a list of them."""

from collections import Counter
from typing import Any

from freeride.store.records import FINAL_STATES, State

Entry = dict[str, Any]

# The whole is in the first of these that any shard is in.
_PRECEDENCE = (State.RUNNING, State.STARTING, "paused", State.QUEUED, State.FAILED, State.CANCELLED, State.DONE)


def describe(whole_id: str, shards: list[Entry]) -> Entry:
    """The whole's entry in `status`, from the entries of all its shards."""
    leading = min(shards, key=lambda shard: _PRECEDENCE.index(shard["state"]))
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
        "remaining_s": None,
        "reason": "; ".join(reasons) or None,
    }
