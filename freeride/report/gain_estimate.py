"""What a training that ran with no side tasks has to give."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from freeride.report.accounts import ratio
from freeride.store.history_reader import Device, Run
from freeride.system.devices import core_of

KINDS = {
    "fill": "before a step's first forward pass",
    "turn": "before its first backward pass",
    "steady": "between later passes",
    "drain": "after its last pass, the optimizer's collectives included",
    "evaluation": "in an evaluation batch",
    "loader": "waiting for data",
    "checkpoint": "writing a checkpoint",
    "silent": "the GPU had no work, for any other reason; lent with --lend-silent",
    "other": "marked with freeride.bubble(), or not sorted",
}
LEAST_OTHER_SHARE = 0.001
LEAST_ITERATIONS = 5  # of which the first two are warm-up
LEAST_BUBBLES = 10


@dataclass(frozen=True)
class Size:
    """Of a task that the user has in mind."""

    gpu_bytes: int | None = None
    host_bytes: int | None = None


def _kinds(device: Device, totals: Counter[str], bubble_share: float) -> list[dict[str, Any]]:
    if not totals["silences"]:
        return _hooked_kinds(device, bubble_share)
    silent_share = bubble_share * totals["silent_ns"] / totals["bubble_ns"]
    silent = {"kind": "silent", "count": totals["silences"], "share": silent_share}
    silent |= {f"{name}_ms": device.silences[f"{name}_ns"] / 1e6 or None for name in ("median", "longest")}
    has_hooked = totals["bubbles"] > totals["silences"]
    return [*(_hooked_kinds(device, bubble_share - silent_share) if has_hooked else []), silent]


def _hooked_kinds(device: Device, bubble_share: float) -> list[dict[str, Any]]:
    """The trainer's last count is a little older than the agent's, so only its proportions are used."""
    sorted_ns = sum(counts["total_ns"] for counts in device.kinds.values())
    whole_ns = max(device.sorted_ns, sorted_ns)
    if not whole_ns:
        lengths_ms = sorted(bubble.length_us / 1e3 for bubble in device.bubbles)
        if not lengths_ms:
            return []
        lengths: dict[str, float | None] = {"median_ms": lengths_ms[len(lengths_ms) // 2], "longest_ms": lengths_ms[-1]}
        if device.totals["silences"]:
            lengths = dict.fromkeys(lengths)  # the timeline does not say which bubbles were silences
        count = device.totals["bubbles"] - device.totals["silences"]
        return [{"kind": "other", "count": count, "share": bubble_share} | lengths]
    kinds = [
        {"kind": kind, "count": counts["count"], "share": bubble_share * counts["total_ns"] / whole_ns}
        | {"median_ms": counts["median_ns"] / 1e6, "longest_ms": counts["longest_ns"] / 1e6}
        for kind in KINDS
        if (counts := device.kinds.get(kind))
    ]
    if (share := bubble_share * (1 - sorted_ns / whole_ns)) >= LEAST_OTHER_SHARE:
        kinds.append({"kind": "other", "count": None, "share": share, "median_ms": None, "longest_ms": None})
    return kinds


def _fits(device: Device, size: Size) -> bool | None:
    on_gpu = core_of(device.id) is None
    needs = [(size.gpu_bytes if on_gpu else None, device.room_bytes), (size.host_bytes, device.host_room_bytes)]
    verdicts = {None if room is None else need <= room for need, room in needs if need}
    return False if False in verdicts else True if verdicts == {True} else None


def _has_trained_enough(device: Device, has_failed: bool) -> bool:
    if device.totals["iterations"] or device.stage is not None:
        return device.totals["iterations"] >= LEAST_ITERATIONS
    # It marks its waits but no steps, so a failure may have come within the first.
    return device.totals["bubbles"] >= LEAST_BUBBLES and not has_failed


def _device(device: Device, size: Size, price: float | None, has_failed: bool) -> dict[str, Any]:
    totals: Counter[str] = (device.totals - device.warm_up) or device.totals
    if totals["iterations"] < 2:  # too little would be left
        totals = device.totals
    trained_ns = totals["trained_ns"]
    bubble_share, gain = (min(1.0, ratio(totals[key], trained_ns) or 0.0) for key in ("bubble_ns", "usable_ns"))
    seen = {
        "id": device.id,
        "name": device.name,
        "stage": device.stage,
        "unhooked": device.unhooked,
        "trained_s": trained_ns / 1e9,
        "iterations": totals["iterations"],
        "bubbles": totals["bubbles"],
        "bubble_s": totals["bubble_ns"] / 1e9,
        "bubble_share": bubble_share,
        "kinds": _kinds(device, totals, bubble_share),
        "trainer_peak_bytes": device.trainer_peak_bytes,
        "room_bytes": device.room_bytes,
        "long_wait_room_bytes": device.long_wait_room_bytes,
        "host_room_bytes": device.host_room_bytes,
        "most_gain": gain,
        "most_hours_a_day": 24 * gain,
        "most_dollars_a_day": None if price is None else 24 * gain * price,
        "fits": _fits(device, size),
    }
    if _has_trained_enough(device, has_failed):
        return seen
    unknown = (
        "bubble_share",
        "most_gain",
        "most_hours_a_day",
        "most_dollars_a_day",
        "room_bytes",
        "long_wait_room_bytes",
    )
    # The trainer's memory has not reached its peak either, so only a "no" is certain.
    return seen | dict.fromkeys(unknown) | {"kinds": [], "fits": False if seen["fits"] is False else None}


def assess(runs: list[Run], size: Size, price: float | None, *, has_failed: bool = False) -> dict[str, Any]:
    devices = [_device(device, size, price, has_failed) for run in runs for device in run.devices]
    measured = [device for device in devices if device["bubble_share"] is not None]
    hours = sum(device["most_hours_a_day"] for device in measured) if measured else None
    return {
        "bubble_share": ratio(*(sum(device[key] for device in measured) for key in ("bubble_s", "trained_s"))),
        "most_hours_a_day": hours,
        "most_dollars_a_day": None if price is None or hours is None else hours * price,
        "devices": devices,
    }
