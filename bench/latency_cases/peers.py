"""The far ends of bench/latency.py. Each notes on a shared board when it was reached."""

import asyncio
import ctypes
import itertools
import mmap
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from time import monotonic_ns

import uvloop

import freeride
from freeride.bus import events, native

PAUSE_NS = 6_000_000  # a longer gap in a task's work was the trainer's compute


class Board(ctypes.Structure):
    _fields_ = (
        ("doorbell", ctypes.c_uint32),
        ("received_ns", ctypes.c_uint64),
        ("woken_ns", ctypes.c_uint64),
        ("resumed_ns", ctypes.c_uint64),
    )


def open_board(path: Path) -> Board:
    with path.open("r+b") as file:
        return Board.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(Board)))


def note_resumes(board: Board, beats: Iterable[object]) -> None:
    last_ns = 0
    for _ in beats:
        if (now_ns := monotonic_ns()) - last_ns > PAUSE_NS:
            board.resumed_ns = now_ns
        last_ns = now_ns


@freeride.task
def stepper(ctx: freeride.Context, board: Path) -> None:
    note_resumes(open_board(board), ctx.steps(itertools.count()))


def spinner(board: Board) -> None:
    note_resumes(board, itertools.count())


def sleeper(board: Board) -> None:
    wait, doorbell = native.library(blocking=True).fr_doorbell_wait, ctypes.addressof(board)
    while True:
        wait(doorbell, board.doorbell, native.FOREVER)
        board.woken_ns = monotonic_ns()


def trainer(_board: Board, core: str, bubbles_per_s: str) -> None:
    """Keeps its rate whatever the hooks and sleeps take."""
    os.sched_setaffinity(0, {int(core)})
    period_s, start_s = 1 / float(bubbles_per_s), time.monotonic()
    for number in itertools.count(1):
        freeride.step()
        with freeride.bubble(f"cpu:{core}", period_s):
            time.sleep(max(0.0, start_s + number * period_s - time.monotonic()))


def subscriber(board: Board, endpoint: str) -> None:
    async def listen() -> None:
        events.Subscriber(endpoint, lambda _: setattr(board, "received_ns", monotonic_ns()))
        await asyncio.Event().wait()

    uvloop.run(listen())


if __name__ == "__main__":
    role, board_path, *arguments = sys.argv[1:]
    globals()[role](open_board(Path(board_path)), *arguments)
