"""Talks to a control daemon of NVIDIA's Multi-Process Service."""

import os
import subprocess
from dataclasses import dataclass

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
DEFAULT_DIRECTORY = "/tmp/nvidia-mps"
_TIMEOUT_S = 30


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

    def tell(self, command: str) -> str | None:
        """None if it does not answer."""
        try:
            return subprocess.run(
                [CONTROL],
                input=f"{command}\n",
                env=os.environ | {PIPE_VARIABLE: self.directory},
                text=True,
                capture_output=True,
                timeout=_TIMEOUT_S,
                check=True,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return None

    def clients(self) -> dict[int, int] | None:
        """The server of each client, by pid. None if it does not answer."""
        if (table := self.tell("ps")) is None:
            return None
        rows = (line.split() for line in table.splitlines())
        return {int(row[0]): int(row[2]) for row in rows if len(row) > 2 and row[0].isdecimal()}

    def end_client(self, pid: int) -> bool:
        """Whether the process may now be killed. With work in flight, that could hang every other client."""
        server = (self.clients() or {}).get(pid)
        return server is None or (self.tell(f"terminate_client {server} {pid}") or "").strip() == "0"
