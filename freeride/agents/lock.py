"""Takes a FREERIDE_DIR for this agent alone, and clears up after it."""

import contextlib
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from freeride.bus import switch
from freeride.errors import FreeRideError
from freeride.store import mounts
from freeride.store.queue import Store
from freeride.system import binaries
from freeride.system.paths import SHARED_MEMORY, Paths, live_prefix, make_private, require_private

# Clients hold the lock for an instant when they look for an agent.
LOCK_PATIENCE_S = 0.5
ABANDONED_AFTER_S = 60

log = logging.getLogger("freeride")


class AgentLock:
    """The live directory can be removed under an agent, as systemd's RemoveIPC does when its user logs out."""

    def __init__(self, paths: Paths, lock: BinaryIO) -> None:
        self.paths = paths
        self.is_lost = self.starts_again = False
        self._lock = lock

    def holds_the_lock(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self._lock.fileno()), self.paths.lock.stat())
        return False

    def check(self, devices: Iterable[str]) -> bool:
        """Returns is_lost."""
        needed = (self.paths.gate_link, *map(self.paths.page, devices))
        self.is_lost |= not self.holds_the_lock() or not all(map(os.path.lexists, needed))
        return self.is_lost


@contextlib.contextmanager
def occupy(paths: Paths) -> Iterator[AgentLock]:
    try:
        paths.make_home()
        Store(paths.state).create()
        lock = _lock(paths)
        switch.copy_to_live(paths)
    except OSError as error:
        raise FreeRideError(f"cannot use {error.filename}: {error.strerror}; set FREERIDE_DIR") from error
    with lock:
        agent_lock = AgentLock(paths, lock)
        try:
            _sweep_abandoned()
            _link(paths)
            if option := mounts.option_that_keeps_locks_local(paths.state):
                log.warning(
                    "%s is mounted with %s: give each node a FREERIDE_STATE_DIR of its own", paths.state, option
                )
            yield agent_lock
        finally:
            if agent_lock.holds_the_lock() and not agent_lock.starts_again:  # else it may be another agent's by now
                shutil.rmtree(paths.live, ignore_errors=True)
                with contextlib.suppress(OSError):
                    paths.home.rmdir()  # only if nothing is kept in it


def _link(paths: Paths) -> None:
    # LD_PRELOAD cannot hold a path with a space, so the gate gets a link too.
    for link, target in ((paths.gate_link, binaries.GATE_LIBRARY), (paths.state_link, paths.state)):
        try:
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        except OSError as error:
            raise FreeRideError(f"the agent cannot use {paths.live}: {error.strerror}") from error


def try_lock(path: Path, kind: int) -> BinaryIO | None:
    """For an empty file in the live directory, which an agent removes as it leaves."""
    with contextlib.ExitStack() as on_failure, contextlib.suppress(BlockingIOError, FileNotFoundError):
        lock = on_failure.enter_context(path.open("wb"))
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # else an agent just left with it
            on_failure.pop_all()
            return lock
    return None


def _lock(paths: Paths) -> BinaryIO:
    deadline_s = time.monotonic() + LOCK_PATIENCE_S
    while time.monotonic() < deadline_s:
        make_private(paths.live)
        if lock := try_lock(paths.lock, fcntl.LOCK_EX):
            return lock
        time.sleep(0.01)
    raise FreeRideError(f"an agent is already running for {paths.home}: use that one, or set another FREERIDE_DIR")


def _sweep_abandoned() -> None:
    """Removes what this user's killed agents left in shared memory."""
    for directory in SHARED_MEMORY.glob(f"{live_prefix()}*"):
        with contextlib.suppress(OSError, FreeRideError), Path(directory, "agent.lock").open("rb") as lock:
            require_private(directory)
            if time.time() - os.fstat(lock.fileno()).st_mtime > ABANDONED_AFTER_S:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)
