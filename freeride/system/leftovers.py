"""Ends the processes of a run whose supervisor was killed before it could."""

import contextlib
import os
import time

import psutil

from freeride.system import mps, task_environment

_PATIENCE_S = 5.0


def _has_the_mark(process: psutil.Process, run: str) -> bool:
    """The supervisor puts the mark's first digits in a limit that Linux does not enforce, which every child keeps."""
    with contextlib.suppress(psutil.AccessDenied, ValueError):
        if process.rlimit(psutil.RLIMIT_LOCKS)[1] == int(run[:15], 16):
            return process.status() != psutil.STATUS_ZOMBIE
    return process.environ().get(task_environment.RUN) == run


def _marked(run: str) -> dict[psutil.Process, dict[str, str]]:
    found = {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid() and _has_the_mark(process, run):
                found[process] = process.environ()
    return found


def end(run: str | None) -> None:
    """`run` is the random mark that only that run's processes carry."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while run and (processes := _marked(run)) and time.monotonic() < deadline_s:
        for process, variables in processes.items():
            with contextlib.suppress(psutil.Error):
                mps.kill_safely(process, variables)
        time.sleep(0.02)
