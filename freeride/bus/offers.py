"""What an agent tells the cluster in each round."""

from typing import Any, TypedDict

from freeride.bus.capacity import Capacity

# A bid's device, where the node would have to evict tasks of lower priority.
BY_EVICTION = ""


class Bid(TypedDict):
    """For the first few waiting tasks that ask for the same."""

    kind: str
    turn: list[int]  # of the first; the lowest goes first
    task_ids: list[str]
    merits: dict[str, list[float]]  # of the devices that they fit now; the highest wins
    reason: str  # why they wait


class Offer(TypedDict):
    paused: bool
    capacity: Capacity
    devices: list[dict[str, Any]]  # as in `status`
    tasks: list[dict[str, Any]]  # those placed here, as in `status`
    bids: list[Bid]
