"""Defines a task from a few lines, and stops it with a real signal at a point that it names with at()."""

import os
import shutil
import signal
import textwrap
from pathlib import Path

from tests.attempts import attempt, files_in, finish, log

EVICTED = 128 + signal.SIGTERM
PREAMBLE = '''
import asyncio, collections, csv, dataclasses, itertools, os, random, signal, sys, time
from pathlib import Path
import numpy as np
import freeride

def at(*point):
    """Notes that the task got here, and stops it if the test has asked for that."""
    name = " ".join(map(str, point))
    with open("points", "a") as points:
        print(name, file=points)
    for signal_name in ("SIGTERM", "SIGKILL"):
        if Path(f"{signal_name} at {name}").exists():
            os.remove(f"{signal_name} at {name}")
            signal.raise_signal(signal.Signals[signal_name])

def save(name, value):
    Path("out", str(name)).write_text(repr(value))
'''
TASK = "job.py:job"


def define(body, kind="def"):
    Path("out").mkdir(exist_ok=True)
    body = textwrap.indent(textwrap.dedent(body), "    ")
    Path("job.py").write_text(f"{PREAMBLE}\n@freeride.task\n{kind} job(ctx):{body}")


def stop_at(point, signal_name="SIGTERM"):
    Path(f"{signal_name} at {point}").touch()
    assert attempt(TASK) == (EVICTED if signal_name == "SIGTERM" else -signal.SIGKILL), log()
    assert not Path(f"{signal_name} at {point}").exists()


def undisturbed():
    finish(TASK, folder="undisturbed")
    expected = files_in("out")
    assert expected, "the task writes no file, so there would be nothing to compare"
    shutil.rmtree("out")
    os.mkdir("out")
    Path("points").unlink(missing_ok=True)
    return expected


def points_after_stopping_at(*points, signal_name="SIGTERM"):
    """Checks the files, and returns the points that the last attempts passed."""
    expected = undisturbed()
    for point in points:
        stop_at(point, signal_name)
    Path("points").write_text("")
    finish(TASK)
    assert files_in("out") == expected
    return Path("points").read_text().splitlines()
