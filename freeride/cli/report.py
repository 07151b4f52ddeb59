"""`freeride report`, and the files that `freeride profile` writes too."""

import contextlib
import math
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from freeride.bus import control
from freeride.cli import output
from freeride.errors import FreeRideError
from freeride.report import accounts, html_page, trace, wording
from freeride.store import history_reader, history_writer, logs
from freeride.store.queue import Store
from freeride.system.paths import Paths
from freeride.units import parse_duration_s

MOST_OUTPUT_CHARACTERS = 120


def _above_zero(number: float | None) -> float | None:
    if number is not None and not (math.isfinite(number) and 1e-9 < number < 1e9):
        raise typer.BadParameter("give a number above zero")
    return number


def _writable(path: Path | None) -> Path | None:
    if path and (os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK)):
        raise typer.BadParameter(f"cannot write a file at {path}")
    return path


def _positive(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, callback=_above_zero, help=meaning)


Price = Annotated[float | None, _positive("DOLLARS", "What an hour of one training GPU costs.")]
HtmlFile = Annotated[Path | None, typer.Option(metavar="FILE", callback=_writable, help="Write a page with timelines.")]
TraceFile = Annotated[Path | None, typer.Option(metavar="FILE", callback=_writable, help="Write a Perfetto trace.")]


def report(
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only agents that have recorded since then.")
    ] = None,
    price: Price = None,
    side_price: Annotated[
        float | None, _positive("DOLLARS", "An hour of the GPU that side work would need otherwise.")
    ] = None,
    side_speed: Annotated[float, _positive("RATIO", "That GPU's speed at it, where the training GPU's is 1.")] = 1.0,
    step_time: Annotated[
        list[str] | None, typer.Option(metavar="TASK=TIME", help="A task's step on the free device. Repeatable.")
    ] = None,
    html: HtmlFile = None,
    trace: TraceFile = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Show what was idle, what side tasks won, and what that cost the training. It needs no agent.

    Example: freeride report --since 24h --price 3.50 --html report.html
    """
    if side_price and not price:
        raise FreeRideError("--side-price is compared with --price: give both")
    terms = accounts.Terms(price, side_price, side_speed, dict(map(_step_time, step_time or [])))
    since_ns = time.time_ns() - int(parse_duration_s(since) * 1e9) if since else 0
    paths = Paths.from_environment()
    live, store = live_run(paths), Store(paths.state)
    if live and not os.environ.get("FREERIDE_STATE_DIR"):
        with contextlib.suppress(OSError):
            store = Store(paths.state_link.readlink())
    with store.explaining_errors():
        found, problems = history_reader.load(history_writer.folder(store.root), live, since_ns)
    for problem in problems:
        print(f"freeride: passing over a file: {output.plain(problem)}", file=sys.stderr)
    if not found:
        where = f"{store.root} holds no training" + f" of the last {since}" * bool(since)
        raise FreeRideError(f"{where}: train under `freeride launch` first, or set FREERIDE_STATE_DIR")
    settled = accounts.settle(found, terms)
    if unknown := terms.step_s.keys() - {task[key] for task in settled["tasks"] for key in ("id", "name")}:
        raise FreeRideError(f"no task here has the name or id {min(unknown)!r}: `freeride report` lists them")
    for index, task in enumerate(settled["tasks"]):
        task |= {"state": None, "last_output": None}
        if index < wording.MOST_TASKS_SHOWN:
            with contextlib.suppress(FreeRideError, OSError):
                task["state"] = store.read(task["id"]).state.value
                task["last_output"] = logs.last_line(store.directory(task["id"]))[:MOST_OUTPUT_CHARACTERS] or None
    show("FreeRide report", wording.of_accounts(settled), settled if as_json else None, found, html, trace)


def _step_time(text: str) -> tuple[str, float]:
    task, _, length = text.rpartition("=")
    if not task or not (step_s := parse_duration_s(length)):
        raise FreeRideError(f"{text!r} is not a step time: give a task's name or id and a time, such as pagerank=3.5ms")
    return task, step_s


def live_run(paths: Paths) -> history_reader.Run | None:
    with contextlib.suppress(FileNotFoundError):
        return history_reader.read(history_writer.live_file(paths)) if control.agent_is_running(paths) else None
    return None


def show(
    title: str,
    summary: wording.Summary,
    as_json: dict[str, Any] | None,
    found: list[history_reader.Run],
    html_file: Path | None,
    trace_file: Path | None,
) -> None:
    if as_json is not None:
        output.print_json(as_json)
    else:
        blocks = [map(output.plain, summary.headline), *(output.table_lines(*table) for table in summary.tables)]
        print(*("\n".join(lines) for lines in [*blocks, map(output.plain, summary.notes)]), sep="\n\n")
    if html_file:
        _write(html_file, html_page.render(title, summary, found))
    if trace_file:
        _write(trace_file, trace.render(found))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise FreeRideError(f"cannot write {path}: {error.strerror}") from error
