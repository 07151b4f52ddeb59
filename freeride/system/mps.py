"""Talks to a control daemon of NVIDIA's Multi-Process Service, through the client in native/mps."""

import ctypes
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from freeride.system import binaries, task_environment

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
DEFAULT_DIRECTORY = "/tmp/nvidia-mps"
_TIMEOUT_S = 30
_MOST_CLIENTS = 1024


@dataclass(frozen=True)
class Daemon:
    directory: str

    def start(self, gpus: list[str]) -> None:
        """It outlives this process."""
        variables = {"CUDA_MPS_LOG_DIRECTORY": self.directory, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        subprocess.run(
            [CONTROL, "-d"],
            env=os.environ | variables | {PIPE_VARIABLE: self.directory},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=_TIMEOUT_S,
        )

    def clients(self) -> dict[int, int] | None:
        """The server of each client, by pid. None if it does not answer."""
        pairs = (ctypes.c_int * 2 * _MOST_CLIENTS)()
        count = self._call("fr_mps_clients", ctypes.c_int, pairs, _MOST_CLIENTS)
        return None if count < 0 else {pair[0]: pair[1] for pair in pairs[:count]}

    def end_client(self, pid: int) -> bool:
        """Whether the process may now be killed. With work in flight, that could hang every other client."""
        server_pid = (self.clients() or {}).get(pid)
        return server_pid is None or bool(self._call("fr_mps_end_client", ctypes.c_bool, pid, server_pid))

    def quit(self) -> None:
        self._call("fr_mps_quit", None)

    def _call(self, name: str, result: Any, *arguments: object) -> Any:
        function = ctypes.CDLL(str(binaries.CORE_LIBRARY))[name]
        function.restype = result
        return function(os.fsencode(self.directory), _TIMEOUT_S * 1000, *arguments)


def join(directory: Path) -> None:
    """Makes this process's children clients of the daemon there, if one answers and the user has named no other."""
    if PIPE_VARIABLE not in os.environ and directory.exists() and Daemon(str(directory)).clients() is not None:
        os.environ[PIPE_VARIABLE] = str(directory)


def kill_safely(process: psutil.Process, variables: Mapping[str, str]) -> None:
    """For a task's process with no supervisor. A client that the daemon does not let go is stopped instead."""
    if variables.get(task_environment.SHARING) == "mps":
        process.resume()  # the server hangs if it is asked to end a stopped client
        if not Daemon(variables[PIPE_VARIABLE]).end_client(process.pid):
            process.suspend()
            return
    process.kill()
