"""Takes a FREERIDE_DIR for this agent alone, and clears up after it."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from freeride.bus import native
from freeride.bus.paths import SHARED_MEMORY, Paths, live_prefix, make_private, require_private
from freeride.errors import FreeRideError

# Clients hold the lock for an instant when they look for an agent.
LOCK_PATIENCE_S = 0.5
ABANDONED_AFTER_S = 60


@contextlib.contextmanager
def occupy(paths: Paths) -> Iterator[None]:
    try:
        paths.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if paths.live.parent == paths.home and paths.home.stat().st_uid not in (0, os.getuid()):
            raise FreeRideError(f"{paths.home} belongs to another user: set FREERIDE_DIR to another place")
        paths.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        make_private(paths.state / "tasks")
        lock = _lock(paths)
    except OSError as error:
        raise FreeRideError(f"cannot use {error.filename}: {error.strerror}; set FREERIDE_DIR") from error
    with lock:
        try:
            _sweep_abandoned()
            paths.gate_link.unlink(missing_ok=True)
            paths.gate_link.symlink_to(native.GATE_LIBRARY)  # LD_PRELOAD cannot hold a path with a space
            yield
        finally:
            shutil.rmtree(paths.live, ignore_errors=True)
            with contextlib.suppress(OSError):
                paths.home.rmdir()  # only if nothing is kept in it


def _lock(paths: Paths) -> BinaryIO:
    deadline_s = time.monotonic() + LOCK_PATIENCE_S
    while time.monotonic() < deadline_s:
        make_private(paths.live)
        lock = paths.lock.open("wb")
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock.fileno()), paths.lock.stat()):  # else an agent just left with it
                return lock
        lock.close()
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
