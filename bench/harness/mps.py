"""A private MPS daemon, for the baseline that shares the GPU by client priority."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator

from freeride.errors import FreeRideError

CONTROL = "nvidia-cuda-mps-control"


def _tell(command: str, variables: dict[str, str]) -> str:
    return subprocess.run(
        [CONTROL], input=command + "\n", env=os.environ | variables, text=True, capture_output=True, timeout=60
    ).stdout


@contextlib.contextmanager
def daemon(gpu: str) -> Iterator[dict[str, str]]:
    """Yields the variables that make a process its client."""
    with tempfile.TemporaryDirectory(prefix="freeride-mps-") as directory:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
        subprocess.run([CONTROL, "-d"], env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": gpu}, check=True)
        try:
            yield variables
        finally:
            _tell("quit", variables)


def require_clients(variables: dict[str, str], pids: list[int]) -> None:
    """A client that cannot reach the daemon runs without MPS, and says nothing."""
    servers = _tell("get_server_list", variables).split()
    clients = " ".join(_tell(f"get_client_list {server}", variables) for server in servers).split()
    if missing := [pid for pid in pids if str(pid) not in clients]:
        raise FreeRideError(f"processes {missing} did not join the MPS server")
