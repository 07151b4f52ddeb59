"""Writes what an agent has counted. freeride/store/history_reader.py reads it.

Each run of an agent has one file, which it alone writes, always by a rename. So nodes may share the folder, and a full
disk leaves the last whole copy.
"""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

from freeride.system import durable
from freeride.system.paths import Paths, make_private

FORMAT_VERSION = 2
MOST_BYTES = 64 * 2**20
BLOCK_BYTES = 4096
PRUNE_EVERY_S = 600
CLOSE_PATIENCE_S = 5.0

log = logging.getLogger("freeride")


def folder(state: Path) -> Path:
    return state / "history"


def live_file(paths: Paths) -> Path:
    """The running agent's counts, fresher than the stored ones, and with no timelines."""
    return paths.live / "counts.json"


def write_live(paths: Paths, run: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        durable.write_json(live_file(paths), FORMAT_VERSION, run)


def prune(directory: Path, most_bytes: int = MOST_BYTES) -> None:
    """Removes what was written longest ago. Should that be a running agent's, its next save brings it back."""
    files = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # another node is pruning too
            files.append((entry.stat().st_mtime_ns, max(BLOCK_BYTES, entry.stat().st_size), entry.path))
    kept_bytes = 0
    for _, size_bytes, path in sorted(files, reverse=True):
        if (kept_bytes := kept_bytes + size_bytes) > most_bytes:
            Path(path).unlink(missing_ok=True)


class Writer:
    """Works on a thread that nobody has to wait for, since shared storage can stall. Only the newest run is kept."""

    def __init__(self, state: Path) -> None:
        self.has_failed = False
        self._directory = folder(state)
        self._waiting: list[dict[str, Any]] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._prune_at_s = 0.0
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._thread.start()

    def save(self, run: dict[str, Any]) -> None:
        with self._changed:
            self._waiting = [run]
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._prune_at_s = True, 0.0
            self._changed.notify()
        self._thread.join(CLOSE_PATIENCE_S)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                run = self._waiting.pop()
            try:
                self._write(run)
                self.has_failed = False
            except Exception as error:
                if not self.has_failed:
                    log.warning("cannot write the history, and will keep trying: %s", error)
                self.has_failed = True

    def _write(self, run: dict[str, Any]) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)  # but not a state directory that someone has removed
        make_private(self._directory)
        durable.write_json(self._directory / f"{run['id']}.json", FORMAT_VERSION, run)
        if time.monotonic() >= self._prune_at_s:
            self._prune_at_s = time.monotonic() + PRUNE_EVERY_S
            prune(self._directory)
