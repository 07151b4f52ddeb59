"""Ends the processes of a run whose supervisor was killed before it could."""

import contextlib
import os
import time

import psutil

from freeride.bus import mps, task_environment

_PATIENCE_S = 5.0


def _marked(run: str) -> dict[psutil.Process, dict[str, str]]:
    found = {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid() and (variables := process.environ()).get(task_environment.RUN) == run:
                found[process] = variables
    return found


def end(run: str | None) -> None:
    """`run` is the random mark that only that run's processes carry in their environment."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while run and (processes := _marked(run)) and time.monotonic() < deadline_s:
        for process, variables in processes.items():
            with contextlib.suppress(psutil.Error):
                is_mps = variables.get(task_environment.SHARING) == "mps"
                if is_mps:
                    process.resume()  # the server hangs if it is asked to end a stopped client
                if not is_mps or mps.Daemon(variables[mps.PIPE_VARIABLE]).end_client(process.pid):
                    process.kill()
        time.sleep(0.02)
