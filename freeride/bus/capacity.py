"""What a node says that it can hold, and the answer to a client's Check."""

from typing import TypedDict

from freeride.bus import messages
from freeride.errors import FreeRideError
from freeride.units import format_size


class Capacity(TypedDict):
    host_bytes: int
    device_bytes: dict[str, int | None]  # None for a core, and where NVML cannot say


def check_fit(request: messages.Check, nodes: list[Capacity]) -> None:
    """Refuses a task that none of these nodes could ever run."""
    serving = [node for node in nodes if request.device in (None, *node["device_bytes"])]
    if not serving:
        served = ", ".join(list(dict.fromkeys(device for node in nodes for device in node["device_bytes"]))[:32])
        who = "the agent does not serve" if len(nodes) == 1 else "no agent serves"
        raise FreeRideError(f"{who} {request.device}: use one of {served}")
    roomy = [node for node in serving if node["host_bytes"] >= (request.host_memory_bytes or 0)]
    if not roomy:
        where, most_bytes = (
            "this node" if len(nodes) == 1 else "the largest node",
            max(n["host_bytes"] for n in serving),
        )
        raise FreeRideError(f"the task can never fit: {where} allows {format_size(most_bytes)} of host memory")
    totals = [
        size or 0 for node in roomy for each, size in node["device_bytes"].items() if request.device in (None, each)
    ]
    if all(totals) and (request.gpu_memory_bytes or 0) > max(totals):
        raise FreeRideError(
            f"the task can never fit: the largest GPU has {format_size(max(totals))}; ask for less GPU memory"
        )
