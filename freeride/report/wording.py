"""The accounts and the gain estimate in words, for the terminal and the page. Each of those escapes the text itself."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from freeride.report.accounts import is_too_noisy
from freeride.report.gain_estimate import KINDS, LEAST_ITERATIONS
from freeride.system.devices import core_of
from freeride.units import format_size

LEAST_MORE_ROOM_BYTES = 2**30
MOST_TASKS_SHOWN = 50
PIPELINE_FOUND_WITHIN_S = 2  # the agent asks for a trainer's stage once a second


class Table(NamedTuple):
    header: list[str]
    rows: Sequence[Sequence[object]]  # None is shown as a dash


class Summary(NamedTuple):
    headline: list[str]
    tables: list[Table]
    notes: list[str]


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def duration(seconds: float) -> str:
    if abs(seconds) >= 3600:
        return f"{seconds / 3600:,.1f} h"
    if abs(seconds) >= 120:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"


def energy(joules: float) -> str:
    if abs(joules) >= 3.6e6:
        return f"{joules / 3.6e6:,.2f} kWh"
    if abs(joules) >= 1000:
        return f"{joules / 3600:.1f} Wh"
    return f"{joules:.3g} J"


def slowdown(account: dict[str, Any]) -> str | None:
    if account["slowdown"] is None:
        return None
    if is_too_noisy(account):
        return "too noisy to tell"
    return f"{account['slowdown']:.1%} ({account['slowdown_low']:.1%} to {account['slowdown_high']:.1%})"


def _figure(number: float) -> str:
    """With two decimals, or as many as two significant digits need."""
    decimals = max(2, 1 - math.floor(math.log10(abs(number)))) if number else 2
    return f"{number:,.{decimals}f}"


def _dollars(amount: float) -> str:
    sign = "-" if amount < 0 else ""
    return f"{sign}${_figure(abs(amount))}"


def _known(show: Callable[[Any], str], value: Any) -> str | None:
    return None if value is None else show(value)


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _unit(devices: list[dict[str, Any]]) -> str:
    return "core" if all(core_of(device["id"]) is not None for device in devices) else "GPU"


def _without_empty_columns(table: Table) -> Table:
    kept = [index for index in range(len(table.header)) if any(row[index] is not None for row in table.rows)]
    return Table([table.header[index] for index in kept], [[row[index] for index in kept] for row in table.rows])


def _headline(total: dict[str, Any], unit: str) -> list[str]:
    lines = [
        f"Idle: {percent(total['bubble_share'] or 0)} of {duration(total['trained_s'])} of {unit} time in training."
    ]
    side_hours = (total["side_work_s"] + total["untrained_used_s"]) / 3600
    side_work = f"Won: {_figure(side_hours)} {unit} hours of side work, before its cost."
    if total["net_gain_hours"] is None:
        advice = "It takes about 90 iterations beside a task, with a budget."
        lines += [side_work, f"Cost: unknown, and so is the net gain. {advice}"]
    elif is_too_noisy(total):
        advice = "The interval narrows as the training goes on."
        lines += [side_work, f"Cost: too noisy to tell, and so is the net gain. {advice}"]
    else:
        low, high = (_figure(total[f"net_gain_hours_{end}"]) for end in ("low", "high"))
        won = f"Net gain: {_figure(total['net_gain_hours'])} {unit} hours"
        if low != high:
            won += f" ({low} to {high})"
        won += f", {percent(total['net_gain'] or 0)} of the training's"
        lines.append(won + (f", or {money}." if (money := _known(_dollars, total["net_gain_dollars"])) else "."))
        cost = f"a slowdown of {slowdown(total)} beside tasks, {duration(total['lost_s'])} of {unit} time"
        lines.append(f"Cost: {'no side task ran' if total['slowdown'] is None else cost}.")
        if total["slowdown"] is not None and total["net_gain_hours_low"] < 0 < total["net_gain_hours_high"]:
            lines.append("It is too early to tell a gain from a loss: the interval narrows as the training goes on.")
    if total["silent_s"]:
        lines.append(
            f"Of the idle time, {duration(total['silent_s'])} was silence: the GPU had no work, in no known wait."
        )
    if total["untrained_used_s"]:
        spent = duration(total["untrained_used_s"])
        lines.append(f"Of the side work, {spent} ran with no trainer. That counts in the hours, and in no percentage.")
    if total["paper_saving"] is not None and not is_too_noisy(total):
        lines.append(f"The paper's saving, net of slowdown: {percent(total['paper_saving'])} of the training's bill.")
    if total["energy_j"] is not None:
        lines.append(f"Energy: {energy(total['energy_j'])}, training included.")
    return lines


def _task_energy(task: dict[str, Any], key: str) -> str | None:
    if task[key] is None:
        return None
    per_step, per_s = task[f"{key}_per_step"], task[f"{key}_per_side_s"]
    each = f", {energy(per_step)} a step" if task["steps"] else f", {energy(per_s)} a second" if per_s else ""
    return energy(task[key]) + each


def of_accounts(report: dict[str, Any]) -> Summary:
    devices = [
        [
            *(each["node"], each["id"][:12], each["stage"], duration(each["trained_s"])),
            *(percent(each["bubble_share"]), duration(each["lent_s"]), duration(each["side_work_s"])),
            percent(each["harvest"]),
            *(slowdown(each), None if is_too_noisy(each) else percent(each["net_gain"])),
            _known(energy, each["energy_j"]),
        ]
        for each in report["devices"]
    ]
    tasks = [
        [
            *(each["id"], each["name"], each.get("state"), each["steps"]),
            *(duration(each[key]) for key in ("lent_s", "used_s", "side_work_s")),
            *(_task_energy(each, "energy_j"), _task_energy(each, "extra_energy_j"), each.get("last_output")),
        ]
        for each in report["tasks"][:MOST_TASKS_SHOWN]
    ]
    header = ["NODE", "DEVICE", "STAGE", "TRAINED", "IDLE", "LENT", "SIDE WORK", "HARVEST", "SLOWDOWN", "NET GAIN"]
    header += ["ENERGY"]
    task_header = ["TASK", "NAME", "STATE", "STEPS", "LENT", "USED", "SIDE WORK", "WHOLE GPU", "EXTRA ENERGY"]
    task_header += ["LAST OUTPUT"]
    tables = [_without_empty_columns(t) for t in (Table(header, devices), Table(task_header, tasks)) if t.rows]
    notes = [
        f"From {moment(report['from_s'])} to {moment(report['until_s'])}. The newest task comes first.",
        "Measured: time in training, in bubbles, lent and used; steps; any slowdown (with its 95% interval) or energy.",
        "Unknown: what the hooks themselves cost, since the control iterations have them too.",
    ]
    if any(task["side_work_from"] == "lent time" for task in report["tasks"]):
        estimate = "Estimated: side work is the time lent that a task had work for, as if at full speed."
        notes.insert(2, f"{estimate} Harvest and gain follow. See --step-time.")
    if report["total"]["energy_j"] is not None:
        notes.append("Extra energy is estimated against the power drawn while the device trained with no task.")
    if (hidden := len(report["tasks"]) - MOST_TASKS_SHOWN) > 0:
        notes.append(f"{hidden} earlier tasks are listed only with --json.")
    return Summary(_headline(report["total"], _unit(report["devices"])), tables, notes)


def limits_of_profile(profile: dict[str, Any], failure: int | None) -> list[str]:
    """What a reader must know before the figures. `failure` is the exit status of a command that failed by itself."""
    devices = profile["devices"]
    lines = [] if failure is None else [f"The command failed with status {failure}: its own output says why."]
    short_count = sum(device["bubble_share"] is None for device in devices)
    if short_count == len(devices):
        lines.append(f"Too little training was seen for any figure: it takes {LEAST_ITERATIONS + 1} whole steps.")
    elif short_count:
        lines.append(f"The figures leave out {short_count} of the {len(devices)} devices, which trained too little.")
    has_no_step = not any(device["iterations"] for device in devices)
    if any(device["stage"] is not None for device in devices) or (failure is not None and has_no_step):
        return lines
    if reason := next((device["unhooked"] for device in devices if device["unhooked"]), None):
        lines.append(f"The training could not be hooked: {reason}.")
    elif all(device["trained_s"] < PIPELINE_FOUND_WITHIN_S for device in devices):
        lines.append("No pipeline was found, though one can be missed in so short a run.")
    else:
        lines.append("No pipeline was found.")
    if any(core_of(device["id"]) is None for device in devices):
        return [
            *lines,
            "Watched: waits for a DataLoader, writes of checkpoints, freeride.bubble(), and a GPU's longer silences.",
            "Not watched: waits for other ranks, as in DDP's all-reduce or FSDP's gathers, and short host work.",
        ]
    return [
        *lines,
        "Watched: waits for a DataLoader, writes of checkpoints, and waits that are marked with freeride.bubble().",
        "Not watched: waits for other ranks, as in DDP's all-reduce or ZeRO's and FSDP's gathers, and other host work.",
    ]


def _profile_figures(profile: dict[str, Any]) -> list[str]:
    if profile["most_hours_a_day"] is None:
        return []
    unit = _unit(profile["devices"])
    at_least = "at least " if all(device["stage"] is None for device in profile["devices"]) else ""
    most = f"Could be won: at most {profile['most_hours_a_day']:.1f} {unit} hours a day on this node"
    return [
        f"Idle: {at_least}{percent(profile['bubble_share'] or 0)} of the training's {unit} time.",
        most + (f", or {money}." if (money := _known(_dollars, profile["most_dollars_a_day"])) else "."),
    ]


def _more_room(devices: list[dict[str, Any]]) -> list[str]:
    more_bytes = [each["long_wait_room_bytes"] - each["room_bytes"] for each in devices if each["long_wait_room_bytes"]]
    if max(more_bytes, default=0) < LEAST_MORE_ROOM_BYTES:
        return []
    return [f"With --lend-memory, up to {format_size(max(more_bytes))} more would fit on a GPU in the long waits."]


def of_gain_estimate(profile: dict[str, Any], asks_for_a_fit: bool, failure: int | None = None) -> Summary:
    devices = profile["devices"]
    headline = limits_of_profile(profile, failure) + _profile_figures(profile) + _more_room(devices)
    verdicts = {True: "yes", False: "no", None: "unknown" if asks_for_a_fit else None}
    stages = [
        [
            *(each["stage"], each["id"][:12], duration(each["trained_s"]), each["iterations"] or None),
            *(percent(each["bubble_share"]), percent(each["most_gain"])),
            *(_known(format_size, each[key]) for key in ("trainer_peak_bytes", "room_bytes", "host_room_bytes")),
            *(verdicts[each["fits"]], each["unhooked"]),
        ]
        for each in devices
    ]
    kinds = [
        [
            *(each["stage"], each["id"][:12], kind["kind"], kind["count"]),
            *(_known("{:.1f} ms".format, kind[key]) for key in ("median_ms", "longest_ms")),
            *(percent(kind["share"]), KINDS[kind["kind"]]),
        ]
        for each in devices
        for kind in each["kinds"]
    ]
    header = ["STAGE", "DEVICE", "WATCHED", "ITERATIONS", "IDLE", "AT MOST", "TRAINER PEAK", "GPU ROOM", "HOST ROOM"]
    tables = [
        Table([*header, "TASK FITS", "NOT HOOKED"], stages),
        Table(["STAGE", "DEVICE", "BUBBLE", "COUNT", "MEDIAN", "LONGEST", "SHARE", "WHERE"], kinds),
    ]
    notes = [
        "Measured: bubbles and memory. Room is what tasks may have, after a margin for the trainer.",
        "Estimated: the gain is the bubbles less 0.6 ms each to hand back. Real tasks win less, at some slowdown.",
    ]
    if any(core_of(each["id"]) is None and each["room_bytes"] is None and each["trained_s"] for each in devices):
        notes.append(
            "Unknown: a GPU's room, until the trainer's memory has been steady for a second. Train for longer."
        )
    return Summary(headline, [_without_empty_columns(table) for table in tables if table.rows], notes)
