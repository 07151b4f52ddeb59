"""What was won and what it cost. None stands for what is not known."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from freeride.store.history_reader import Device, Run

NS_PER_HOUR = 3600e9
Z_95 = 1.96
# NVML's counter moves in steps, about ten a second.
LEAST_BASELINE_NS = 3_000_000_000
# A slowdown is worth showing if its interval reaches no further from it than this, or than half of itself.
WIDEST_MARGIN = 0.05


@dataclass(frozen=True)
class Terms:
    """What only the user knows. Prices are for an hour of one GPU."""

    price: float | None = None
    side_price: float | None = None  # of the GPU that the side work would otherwise run on
    side_speed: float = 1.0  # of that GPU, where this one's is 1
    step_s: Mapping[str, float] = field(default_factory=dict)  # on the free device, by a task's id or name


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _summed(counts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)  # `+` would drop what is negative
    return total


def slowdown(devices: Sequence[Counter[str]]) -> dict[str, float | None]:
    """The stages of a pipeline see the same iterations, so their errors are added up and do not average out."""
    if not (alone_ns := sum(totals["alone_ns"] for totals in devices)):
        return dict.fromkeys(("slowdown", "slowdown_low", "slowdown_high"))
    mean = sum(totals["extra_ns"] for totals in devices) / alone_ns
    error = Z_95 * sum(math.sqrt(max(0, totals["variance_ns2"])) for totals in devices) / alone_ns * max(1, 1 + mean)
    return {"slowdown": mean, "slowdown_low": mean - error, "slowdown_high": mean + error}


def is_too_noisy(account: Mapping[str, Any]) -> bool:
    """Whether the interval of its slowdown is too wide for that, or a gain that follows from it, to mean anything."""
    mean: float | None = account["slowdown"]
    return mean is not None and account["slowdown_high"] - mean > max(WIDEST_MARGIN, mean / 2)


def _lost_ns(shared_ns: int, share: float | None) -> float | None:
    """Side work does not speed training up, so a slowdown below zero wins nothing."""
    if share is None:
        return None if shared_ns else 0.0
    return shared_ns * max(0, share) / (1 + max(0, share))


def _account(devices: Sequence[Counter[str]], terms: Terms) -> dict[str, Any]:
    totals, slowed = _summed(devices), slowdown(devices)
    trained_ns, side_ns = totals["trained_ns"], totals["side_ns"]
    lost_ns, least_ns, most_ns = (_lost_ns(totals["shared_ns"], share) for share in slowed.values())
    won_ns = side_ns + totals["free_used_ns"]
    gain, low, high = (None if ns is None else (won_ns - ns) / NS_PER_HOUR for ns in (lost_ns, most_ns, least_ns))
    net_gain = saving = None
    if lost_ns is not None:
        net_gain = ratio(side_ns - lost_ns, trained_ns - lost_ns)
        if terms.price and terms.side_price:
            worth_ns = terms.side_price / terms.price * side_ns / terms.side_speed
            saving = ratio(worth_ns - lost_ns, trained_ns - lost_ns)
    return slowed | {
        "trained_s": trained_ns / 1e9,
        "iterations": totals["iterations"],
        "bubbles": totals["bubbles"],
        "bubble_s": totals["bubble_ns"] / 1e9,
        "silent_s": totals["silent_ns"] / 1e9,
        "bubble_share": ratio(totals["bubble_ns"], trained_ns),
        "lent_s": totals["lent_ns"] / 1e9,
        "used_s": totals["used_ns"] / 1e9,
        "untrained_used_s": totals["free_used_ns"] / 1e9,
        "side_steps": totals["steps"],
        "side_work_s": side_ns / 1e9,
        "harvest": ratio(side_ns, totals["bubble_ns"]),
        "lost_s": None if lost_ns is None else lost_ns / 1e9,
        "net_gain": net_gain,
        "net_gain_hours": gain,
        "net_gain_hours_low": low,
        "net_gain_hours_high": high,
        "net_gain_dollars": None if gain is None or terms.price is None else gain * terms.price,
        "paper_saving": saving,
        "energy_j": totals["energy_mj"] / 1e3 if totals["energy_ns"] else None,
    }


def _alone_watts(device: Device) -> float | None:
    totals = device.totals
    is_known = totals["alone_energy_ns"] >= LEAST_BASELINE_NS
    return totals["alone_energy_mj"] / totals["alone_energy_ns"] * 1e6 if is_known else None


def _task(task_id: str, name: str, totals: Counter[str]) -> dict[str, Any]:
    energy_j = totals["energy_mj"] / 1e3 if totals["energy_ns"] else None
    extra_j = None if energy_j is None or totals["runs_with_no_baseline"] else totals["extra_mj"] / 1e3
    energies: dict[str, float | None] = {}
    for key, joules in (("energy_j", energy_j), ("extra_energy_j", extra_j)):
        energies[key] = joules
        energies[f"{key}_per_step"] = None if joules is None else ratio(joules, totals["steps"])
        energies[f"{key}_per_side_s"] = None if joules is None else ratio(joules, totals["side_ns"] / 1e9)
    return energies | {
        "id": task_id,
        "name": name,
        "steps": totals["steps"],
        "lent_s": (totals["lent_ns"] + totals["free_lent_ns"]) / 1e9,
        "used_s": (totals["used_ns"] + totals["free_used_ns"]) / 1e9,
        "side_work_s": (totals["side_ns"] + totals["free_used_ns"]) / 1e9,
        "side_work_from": "steps" if totals["is_timed"] else "lent time",
    }


def settle(runs: Sequence[Run], terms: Terms) -> dict[str, Any]:
    """`runs` are newest first. So are the tasks in the result, whose ids begin with the time of their submission."""
    newest: dict[tuple[str, str], Device] = {}
    by_device: dict[tuple[str, str], Counter[str]] = {}
    by_task: dict[tuple[str, str], Counter[str]] = {}
    for run in runs:
        for device in run.devices:
            newest.setdefault((run.node, device.id), device)
            totals = by_device.setdefault((run.node, device.id), Counter())
            totals.update(device.totals, side_ns=device.totals["used_ns"])
            for work in device.tasks:
                own, step_s = work.totals, terms.step_s.get(work.id, terms.step_s.get(work.name))
                is_timed = bool(step_s and own["steps"])
                side_ns = own["used_ns"]
                if step_s and is_timed:  # some of the steps may have been taken with no trainer, at full speed
                    side_ns = max(0, int(own["steps"] * step_s * 1e9) - own["free_used_ns"])
                totals["side_ns"] += side_ns - own["used_ns"]
                task = by_task.setdefault((work.id, work.name), Counter())
                task.update(own, side_ns=side_ns, is_timed=is_timed)
                if (watts := _alone_watts(device)) is not None:
                    task["extra_mj"] += int(own["energy_mj"] - watts * own["energy_ns"] / 1e6)
                elif own["energy_ns"]:
                    task["runs_with_no_baseline"] += 1
    devices = [
        {"node": node, "id": device.id, "name": device.name, "stage": device.stage}
        | _account([by_device[node, device.id]], terms)
        for (node, _), device in newest.items()
    ]
    return {
        "from_s": min((run.started_ns / 1e9 for run in runs), default=None),
        "until_s": max((run.updated_ns / 1e9 for run in runs), default=None),
        "total": _account(list(by_device.values()), terms),
        "devices": devices,
        "tasks": [_task(*key, by_task[key]) for key in sorted(by_task, reverse=True)],
    }
