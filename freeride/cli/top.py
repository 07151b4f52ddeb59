"""`freeride top`: this node's devices and tasks, live."""

import contextlib
import sys
import time
from collections import Counter, deque
from typing import Any

from freeride.bus import control, messages
from freeride.cli import output, report
from freeride.errors import NoAgent
from freeride.report import wording
from freeride.report.accounts import ratio
from freeride.store.history_reader import Run
from freeride.store.records import FINAL_STATES
from freeride.system.paths import Paths
from freeride.units import format_size, format_steps

REFRESH_S = 1.0
LOOKS_KEPT = 11
# A long queue takes the agent a while to describe, and watching must stay a small part of its work.
MOST_OF_THE_AGENTS_TIME = 0.05
BAR_CELLS = 20
COLOURS = {"█": "blue", "▒": "yellow", "·": "dim"}
LEGEND = "█ training  ▒ lent  · idle"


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
            text = Text("\n".join([*lines[:1], f"{LEGEND}    Ctrl-C leaves", *lines[1:]]), no_wrap=True)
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
            "harvest": ratio(counts["lent_ns"], counts["bubble_ns"]),
            "watts": ratio(counts["energy_mj"] * 1e6, counts["energy_ns"]),
        }
    for task in status["tasks"]:
        task["lent_s"] = now[task["id"]]["lent_ns"] / 1e9 if task["id"] in now else None
    return dict(status) | {"window_s": (run.updated_ns - earlier.updated_ns) / 1e9 if run and earlier else None}


def _bar(device: dict[str, Any]) -> str | None:
    if not device["trainer"] or device["bubble_share"] is None:
        return "no bubbles yet" if device["trainer"] else "no trainer"
    idle = round(min(1.0, device["bubble_share"]) * BAR_CELLS)
    lent = round(idle * min(1.0, device["harvest"] or 0))
    return "█" * (BAR_CELLS - idle) + "▒" * lent + "·" * (idle - lent)


def _lines(view: dict[str, Any]) -> list[str]:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    states = Counter(task["state"] for task in view["tasks"])
    window = "since the agent started" if view["window_s"] is None else "of the last ten looks"
    tally = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    lines = [f"{'PAUSED. ' * view['paused']}Shares {window}; harvest is time lent. Tasks: {tally}.", ""]
    lines += output.table_lines(
        ["DEVICE", "STAGE", "TIME", "IDLE", "BUBBLE MS", "HARVEST", "SLOWDOWN", "ROOM", "WATTS", "NOTE"],
        (
            [
                *(each["id"][:12], each["stage"], _bar(each), wording.percent(each["bubble_share"])),
                *(shown(each["mean_bubble_ms"], ".1f"), wording.percent(each["harvest"])),
                wording.slowdown(each),
                None if each["room_bytes"] is None else format_size(each["room_bytes"]),
                *(shown(each["watts"], ".0f"), each["unhooked"] or each["budget"] * each["trainer"]),
            ]
            for each in view["devices"]
        ),
    )
    unfinished = sorted((t for t in view["tasks"] if t["state"] not in FINAL_STATES), key=lambda t: not t["device"])
    rows = [
        [
            *(task["id"], task["name"][:40], task["state"], task["device"] and task["device"][:12]),
            format_steps(task["steps"], task["total"]),
            *(None if task["lent_s"] is None else wording.duration(task["lent_s"]), task["reason"] or ""),
        ]
        for task in unfinished[: wording.MOST_TASKS_SHOWN]
    ]
    if rows:
        lines += ["", *output.table_lines(["TASK", "NAME", "STATE", "DEVICE", "STEPS", "LENT", "REASON"], rows)]
    return lines
