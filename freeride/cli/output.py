"""What the commands print. Users' text never reaches a terminal as markup or control codes."""

import json
import sys
import time
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from freeride.bus.messages import SCHEMA_VERSION

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def plain(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def plain_lines(text: str) -> str:
    return "".join(character if character in "\n\r\t" else plain(character) for character in text)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"schema_version": SCHEMA_VERSION} | report, indent=2))


def print_table(header: list[str], rows: Iterable[list[object]]) -> None:
    """Plain columns that are never cut short, since ids are copied from them."""
    lines = [header, *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def progress_text(steps: int, total: int | None) -> str:
    return f"{steps}/{total}" if total else str(steps)


def print_status(status: dict[str, Any]) -> None:
    print_table(
        ["DEVICE", "TRAINER", "BUBBLES", "BUBBLE TIME"],
        (
            [
                device["id"],
                "yes" if device["trainer"] else "no trainer",
                device["bubbles"],
                f"{device['bubble_s']:.1f} s",
            ]
            for device in status["devices"]
        ),
    )
    print()
    if not status["tasks"]:
        print("No tasks. Add one with `freeride submit`.")
        return
    print_table(
        ["TASK", "NAME", "STATE", "DEVICE", "STEPS", "REASON"],
        (
            [
                *(task["id"], task["name"], task["state"], task["device"]),
                *(progress_text(task["steps"], task["total"]), task["reason"] or ""),
            ]
            for task in status["tasks"]
        ),
    )


class StepPrinter:
    """Progress on stderr: rewritten in place on a terminal, a line now and then elsewhere."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._interval_s = 0.2 if self._on_terminal else 10.0
        self._due_s = time.monotonic() + min(self._interval_s, 1.0)

    def __call__(self, steps: int, total: int | None) -> None:
        if (now_s := time.monotonic()) >= self._due_s:
            self._due_s = now_s + self._interval_s
            print(f"step {progress_text(steps, total)}", end="\x1b[K\r" if self._on_terminal else "\n", file=sys.stderr)
