"""`freeride top`: this node's devices and tasks, live."""

import contextlib
import shutil
import sys
import textwrap
import time
from collections import Counter, deque
from typing import Any

from freeride.bus import control, messages
from freeride.cli import output, report
from freeride.errors import NoAgent
from freeride.report import wording
from freeride.report.accounts import is_too_noisy, ratio
from freeride.store.history_reader import Run
from freeride.store.records import FINAL_STATES
from freeride.system.paths import Paths
from freeride.units import format_size, format_steps

REFRESH_S = 1.0
LOOKS_KEPT = 11
# A long queue takes the agent a while to describe, and watching must stay a small part of its work.
MOST_OF_THE_AGENTS_TIME = 0.05
BAR_CELLS = 10
DEVICE_CELLS = 10
COLOURS = {"█": "blue", "▒": "yellow", "·": "dim"}
LEGEND = "█ training  ▒ side work  · idle"


def top(as_json: output.JsonFlag = False) -> None:
    """Watch this node's devices, bubbles, tasks, harvest and slowdown, until Ctrl-C.

    With --json, or with no terminal, it prints one view, counted since the agent started.

    Example: freeride top
    """
    paths = Paths.from_environment()
    looks: deque[Run] = deque(maxlen=LOOKS_KEPT)
    view = _look(paths, looks)
    if as_json:
        output.print_json(view)
    elif not sys.stdout.isatty():
        print(*_lines(view), sep="\n")
    else:
        with contextlib.suppress(KeyboardInterrupt):
            _keep_showing(paths, looks, view)


def _keep_showing(paths: Paths, looks: deque[Run], view: dict[str, Any]) -> None:
    from rich.live import Live
    from rich.text import Text

    lines, asked_s = _lines(view), 0.0
    with Live(screen=True, auto_refresh=False) as screen:
        while True:
            text = Text("\n".join([f"{LEGEND}    Ctrl-C leaves", *lines]), no_wrap=True)
            for cell, colour in COLOURS.items():
                text.highlight_regex(f"{cell}+", colour)
            screen.update(text, refresh=True)
            time.sleep(max(REFRESH_S, min(asked_s / MOST_OF_THE_AGENTS_TIME, 30)))
            start_s = time.monotonic()
            try:
                lines, asked_s = _lines(_look(paths, looks)), time.monotonic() - start_s
            except NoAgent as error:
                lines, asked_s = [output.plain(str(error))], 0.0


def _counts(run: Run | None) -> dict[str, Counter[str]]:
    """By a device's id, and by a task's."""
    counts: dict[str, Counter[str]] = {}
    for device in run.devices if run else []:
        counts[device.id] = device.totals
        for work in device.tasks:
            counts.setdefault(work.id, Counter()).update(work.totals)
    return counts


def _look(paths: Paths, looks: deque[Run]) -> dict[str, Any]:
    status, run = control.ask(paths, messages.Status(None)), report.live_run(paths)
    if run is None or (looks and looks[0].id != run.id):
        looks.clear()
    earlier = looks[0] if looks else None
    if run:
        looks.append(run)
    now, before = _counts(run), _counts(earlier)
    recent = {key: counts - before.get(key, Counter()) for key, counts in now.items()}
    stages = {device.id: device.stage for device in run.devices} if run else {}
    for device in status["devices"]:
        counts = recent.get(device["id"], Counter())
        device |= {
            "stage": stages.get(device["id"]),
            "bubble_share": ratio(counts["bubble_ns"], counts["trained_ns"]),
            "mean_bubble_ms": ratio(counts["bubble_ns"] / 1e6, counts["bubbles"]),
            "lent": ratio(counts["lent_ns"], counts["bubble_ns"]),
            "harvest": ratio(counts["used_ns"], counts["bubble_ns"]),
            "watts": ratio(counts["energy_mj"] * 1e6, counts["energy_ns"]),
        }
    for task in status["tasks"]:
        task["lent_s"] = None
        if task["id"] in now:
            counts = now[task["id"]]
            task["lent_s"] = (counts["lent_ns"] + counts["free_lent_ns"]) / 1e9
            task["used_s"] = (counts["used_ns"] + counts["free_used_ns"]) / 1e9
    return dict(status) | {"window_s": (run.updated_ns - earlier.updated_ns) / 1e9 if run and earlier else None}


def _bar(device: dict[str, Any]) -> str | None:
    if not device["trainer"] or device["bubble_share"] is None:
        return "no bubbles" if device["trainer"] else "no trainer"
    idle = round(min(1.0, device["bubble_share"]) * BAR_CELLS)
    used = round(idle * min(1.0, device["harvest"] or 0))
    return "█" * (BAR_CELLS - idle) + "▒" * used + "·" * (idle - used)


def _wrapped(text: str, columns: int) -> list[str]:
    return textwrap.wrap(output.plain(text), columns, subsequent_indent="  ", max_lines=3, placeholder=" …")


def _clipped(text: str, cells: int) -> str:
    from rich.text import Text

    clipped = Text(output.plain(text))
    clipped.truncate(cells, overflow="ellipsis")
    return clipped.plain


def _device_lines(devices: list[dict[str, Any]], columns: int) -> list[str]:
    rows, notes = [], []
    for device in devices:
        name = device["id"][:DEVICE_CELLS]
        shares = [wording.percent(device[key]) for key in ("bubble_share", "lent", "harvest")]
        slowdown = "noisy" if is_too_noisy(device) else wording.percent(device["slowdown"])
        room = None if device["room_bytes"] is None else format_size(device["room_bytes"])
        watts = None if device["watts"] is None else f"{device['watts']:.0f}"
        rows.append([name, device["stage"], _bar(device), *shares, slowdown, room, watts])
        if note := _note(device):
            notes += _wrapped(f"{name}: {note}", columns)
    header = ["DEVICE", "STAGE", "TIME", "IDLE", "LENT", "USED", "SLOWDOWN", "ROOM", "WATTS"]
    return output.table_lines(header, rows) + notes


def _note(device: dict[str, Any]) -> str | None:
    if device["unhooked"] or not device["trainer"]:
        return device["unhooked"] or None
    parts = [] if device["mean_bubble_ms"] is None else [f"bubbles of {device['mean_bubble_ms']:.1f} ms"]
    if device["slowdown"] is not None:
        parts.append(f"slowdown {wording.slowdown(device)}")
    return "; ".join([*parts, device["budget"]])


def _task_lines(tasks: list[dict[str, Any]], columns: int) -> list[str]:
    header = ["TASK", "STATE", "STEPS", "LENT", "USED"]
    rows = []
    for task in tasks:
        state = task["device"][:DEVICE_CELLS] if task["state"] == "running" and task["device"] else task["state"]
        times = [None if task["lent_s"] is None else wording.duration(task[key]) for key in ("lent_s", "used_s")]
        rows.append([task["id"], state, format_steps(task["steps"], task["total"]), *times])
    # The names come last, and take what room is left.
    first, *lines = output.table_lines([*header, "NAME"], [[*row, "?"] for row in rows])
    name_column = first.index("NAME")
    shown = [first]
    for task, line in zip(tasks, lines, strict=True):
        shown.append(line[:name_column] + _clipped(task["name"], max(1, columns - name_column)))
        if task["reason"]:
            shown.append(_clipped(f"  {task['reason']}", columns))
    return shown


def _lines(view: dict[str, Any]) -> list[str]:
    columns = shutil.get_terminal_size().columns
    states = Counter(task["state"] for task in view["tasks"])
    window = "since the agent started" if view["window_s"] is None else "of the last ten looks"
    tally = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    paused = "PAUSED. " if view["paused"] else ""
    lines = _wrapped(f"{paused}Shares {window}; LENT and USED are of the idle time. Tasks: {tally}.", columns)
    lines += ["", *_device_lines(view["devices"], columns)]
    unfinished = sorted((t for t in view["tasks"] if t["state"] not in FINAL_STATES), key=lambda t: not t["device"])
    if unfinished:
        lines += ["", *_task_lines(unfinished[: wording.MOST_TASKS_SHOWN], columns)]
    return lines
