"""What the commands print. Users' text never reaches a terminal as markup or control codes."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from freeride.bus.messages import SCHEMA_VERSION
from freeride.report import wording
from freeride.units import format_size, format_steps

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def plain(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def plain_lines(text: str) -> str:
    return "".join(character if character in "\n\r\t" else plain(character) for character in text)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"schema_version": SCHEMA_VERSION} | report, indent=2))


def table_lines(header: list[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Plain columns that are never cut short, since ids are copied from them."""
    lines = [header, *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_table(header: list[str], rows: Iterable[Sequence[object]]) -> None:
    print(*table_lines(header, rows), sep="\n")


def _device_row(device: dict[str, Any]) -> list[object]:
    notes = [note for note in (device.get("unhooked"), device.get("remark")) if note]
    notes.append(device["budget"])
    if device["sharing"] != "isolated":
        notes.append(device["sharing"])
    if device["trainer"] and "guarded" in device and device["id"].startswith("GPU-"):
        notes.append("guarded" if device["guarded"] else "not guarded: start the trainer with `freeride launch`")
    trainer = "yes" if device["trainer"] else "no trainer"
    return [
        device["id"],
        "unhooked" if device.get("unhooked") else trainer,
        device["bubbles"],
        f"{device['bubble_s']:.1f} s",
        None if device["room_bytes"] is None else format_size(device["room_bytes"]),
        wording.slowdown(device),
        "; ".join(notes),
    ]


def _task_row(task: dict[str, Any]) -> list[object]:
    steps = format_steps(task["steps"], task["total"])
    name = f"{task['name']} {task['shard']}" if task.get("shard") else task["name"]
    return [task["id"], name, task["state"], task["device"], steps, task["reason"] or ""]


def print_tasks(tasks: list[dict[str, Any]]) -> None:
    print_table(["TASK", "NAME", "STATE", "DEVICE", "STEPS", "REASON"], map(_task_row, tasks))


def print_status(status: dict[str, Any], *, is_filtered: bool = False) -> None:
    if status.get("paused"):
        print("Paused. `freeride resume` goes on.\n")
    if status["devices"]:
        header = ["DEVICE", "TRAINER", "BUBBLES", "BUBBLE TIME", "ROOM", "SLOWDOWN", "NOTE"]
        print_table(header, map(_device_row, status["devices"]))
        print()
    unreadable = status.get("unreadable", [])
    if status["tasks"]:
        print_tasks(status["tasks"])
    elif is_filtered:
        print("No task is in that state.")
    elif not unreadable:
        print("No tasks. Add one with `freeride submit`.")
    for entry in unreadable:
        print(plain(f"Task {entry['id']} is set aside: {entry['reason']}"))
