"""The progress bar of `freeride wait`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from freeride.cli.output import plain
from freeride.report.wording import duration
from freeride.store.records import FINAL_STATES
from freeride.units import format_steps

Tasks = list[dict[str, Any]]
BAR_CELLS = 20


@contextlib.contextmanager
def showing() -> Iterator[Callable[[Tasks], None]]:
    """Yields a function that takes the tasks' status. It draws on standard error, and only if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda tasks: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda tasks: live.update(Text(line(tasks), no_wrap=True, overflow="ellipsis"), refresh=True)


def line(tasks: Tasks) -> str:
    share = sum(map(_share_done, tasks)) / len(tasks) if tasks else 0.0
    filled = int(share * BAR_CELLS)
    bar = f"{'█' * filled}{'·' * (BAR_CELLS - filled)} {int(share * 100):3}%"
    return plain(f"{bar}  {', '.join(filter(None, _notes(tasks)))}")


def _share_done(task: dict[str, Any]) -> float:
    if task["state"] in FINAL_STATES:
        return 1.0
    return min(1.0, float(task["steps"] / task["total"])) if task["total"] else 0.0


def _notes(tasks: Tasks) -> list[str | None]:
    unfinished = [task for task in tasks if task["state"] not in FINAL_STATES]
    notes: list[str | None] = []
    if len(tasks) != 1 or not unfinished:
        notes.append(f"{len(tasks) - len(unfinished)} of {len(tasks)} tasks have ended")
    elif tasks[0]["steps"]:
        notes.append(f"step {format_steps(tasks[0]['steps'], tasks[0]['total'])}")
    left_s = [task.get("remaining_s") for task in unfinished]
    if left_s and None not in left_s:
        notes.append(f"about {duration(max(task['remaining_s'] for task in unfinished))} left")
    elif unfinished:
        leading = next((task for task in unfinished if task["device"]), unfinished[0])
        notes.append(leading["reason"] or leading["state"])
    return notes
