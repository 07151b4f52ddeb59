"""The agent's work for `submit --each`. It has threads of its own, so a large or stalled folder holds up nothing."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from freeride.errors import FreeRideError
from freeride.store import held_paths
from freeride.store.queue import Store
from freeride.store.watcher import Watcher

LOOK_EVERY_S = 0.5
# Looking at many files takes at most this share of the time, since the trainer uses the same file system.
MOST_TIME_LOOKING = 0.1
LONGEST_REST_S = 10.0

log = logging.getLogger("freeride")


class WatchThreads:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads: dict[str, threading.Thread] = {}
        self._warned: set[str] = set()

    def tend(self) -> None:
        """Starts the threads that are missing, and returns at once."""
        self._threads = {name: thread for name, thread in self._threads.items() if thread.is_alive()}
        for watch_id in self._store.listed("watching"):
            # It may be ended at any point, and whoever watches next finishes its work.
            self._start(watch_id, self._watch, watch_id, daemon=True)
        self.release_held_paths()

    def release_held_paths(self) -> None:
        if self._store.listed("held"):
            self._start("release", held_paths.release_ended, self._store, daemon=False)

    def _start(self, name: str, work: Callable[..., None], argument: object, *, daemon: bool) -> None:
        if name not in self._threads or not self._threads[name].is_alive():
            self._threads[name] = threading.Thread(target=work, args=[argument], name=name, daemon=daemon)
            self._threads[name].start()

    def _watch(self, watch_id: str) -> None:
        try:
            if watcher := Watcher.claim(self._store, watch_id):
                with contextlib.closing(watcher):
                    self._keep_looking(watcher, watch_id)
        except (OSError, FreeRideError) as error:
            if not self._store.directory(watch_id).exists() or self._store.is_cancelled_watch(watch_id):
                self._store.entry("watching", watch_id).unlink(missing_ok=True)
            elif watch_id not in self._warned:
                self._warned.add(watch_id)
                log.warning("watch %s cannot go on, and is tried again each second: %s", watch_id, error)

    def _keep_looking(self, watcher: Watcher, watch_id: str) -> None:
        while not self._store.is_cancelled_watch(watch_id):
            began_s = time.monotonic()
            watcher.look()
            rest_s = (time.monotonic() - began_s) / MOST_TIME_LOOKING
            time.sleep(min(max(LOOK_EVERY_S, rest_s), LONGEST_REST_S))
        self._store.entry("watching", watch_id).unlink(missing_ok=True)
