"""An agent that `freeride launch` starts, and that stays for as long as any launch on the node needs it.

Each launch holds a shared lock, which its command inherits. The agent leaves once it can take that lock for itself.
"""

import contextlib
import fcntl
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import BinaryIO

from freeride.agents import restarter
from freeride.agents.lock import try_lock
from freeride.bus import control, messages
from freeride.errors import FreeRideError, NoAgent
from freeride.system import task_environment
from freeride.system.paths import Paths, make_private

START_PATIENCE_S = 90
FLAG = "--for-launches"


class Launches:
    """For the agent. It keeps each lock file open, since a launch still holds one that has been removed."""

    def __init__(self, paths: Paths) -> None:
        self._path = paths.live / "launches.lock"
        self._files: dict[int, BinaryIO] = {}

    def watch(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (inode := self._path.stat().st_ino) not in self._files:
                self._files[inode] = self._path.open("rb")

    def any_is_left(self) -> bool:
        self.watch()
        for inode, file in list(self._files.items()):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._files.pop(inode).close()
        return bool(self._files)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def claim_if_none_is_left(self) -> BinaryIO | None:
        """While the agent holds the result, a new launch waits for it to go, and then starts another."""
        return None if self.any_is_left() else try_lock(self._path, fcntl.LOCK_EX)


def join(paths: Paths, agent_options: Sequence[str]) -> tuple[BinaryIO, bool]:
    """Returns the launch's lock once an agent answers, and whether this launch started it."""
    deadline_s = time.monotonic() + START_PATIENCE_S

    def lock(name: str, kind: int) -> BinaryIO:
        while time.monotonic() < deadline_s:
            paths.make_home()
            make_private(paths.live)
            if taken := try_lock(paths.live / name, kind):
                return taken
            time.sleep(0.02)
        raise FreeRideError(f"no agent was ready in {START_PATIENCE_S} s")

    held = lock("launches.lock", fcntl.LOCK_SH)
    with lock("start.lock", fcntl.LOCK_EX):
        if starts := not control.agent_is_running(paths):
            _start(paths, agent_options, deadline_s)
    return held, starts


def _start(paths: Paths, options: Sequence[str], deadline_s: float) -> None:
    has_ended, lifeline = os.pipe()
    with (paths.live / "agent.log").open("a+b") as log, open(has_ended, "rb"):
        # Through a process that exits at once, so that the agent is no child of the training command.
        if (pid := os.fork()) == 0:
            try:
                agent = [sys.executable, "-P", "-m", "freeride.agents", FLAG, *options]
                command = [sys.executable, "-I", "-S", restarter.__file__, json.dumps(agent)]
                environment = task_environment.inheritable(os.environ)
                subprocess.Popen(
                    command, stdin=lifeline, stdout=log, stderr=log, env=environment, start_new_session=True
                )
            finally:
                os._exit(0)
        os.close(lifeline)
        os.waitpid(pid, 0)
        while time.monotonic() < deadline_s:
            with contextlib.suppress(NoAgent):
                control.ask(paths, messages.Reload([]), deadline_s - time.monotonic())
                return
            if select.select([has_ended], [], [], 0.02)[0] and not control.agent_is_running(paths):
                log.seek(0)
                lines = log.read().decode(errors="replace").splitlines() or ["no output"]
                raise FreeRideError(f"the agent did not start ({lines[-1].removeprefix('freeride: ')})")
    raise FreeRideError(f"no agent was ready in {START_PATIENCE_S} s")
