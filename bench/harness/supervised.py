"""A task under its supervisor alone, as it is while its agent is stopped."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from freeride.bus.page import Page
from freeride.system import binaries


class Supervised:
    def __init__(self, page: Page, owner: int, command: Sequence[object], log: Path, **variables: str) -> None:
        page.clear_slot(owner)
        self.slot = page.slot(owner)
        self._log = Path(f"{log}0")
        self._log.write_bytes(b"")
        environment = {
            "LD_PRELOAD": str(binaries.GATE_LIBRARY),
            "FREERIDE_PAGE": str(page.path),
            "FREERIDE_OWNER": str(owner),
            "FREERIDE_GATED": "1",
            "PYTHONUNBUFFERED": "1",
        }
        self.supervisor = subprocess.Popen(
            [binaries.SUPERVISOR, "-1", log, "0", *map(str, command)],
            env=os.environ | environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = int(self.supervisor.stdout.readline())

    def output(self) -> str:
        return self._log.read_text()

    def has_ended(self) -> bool:
        """Only then is its output whole: the supervisor may copy the last of it after the task has gone."""
        return self.supervisor.poll() is not None

    def __enter__(self) -> "Supervised":
        return self

    def __exit__(self, *exception: object) -> None:
        self.supervisor.communicate()  # the end of its input tells it to kill the task
