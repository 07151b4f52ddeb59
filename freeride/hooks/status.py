"""Keeps this trainer's status before whichever agent runs, now or later."""

import contextlib
import os
import queue
import threading
from pathlib import Path
from typing import Any, TextIO

from freeride.bus import trainer_status
from freeride.errors import FreeRideError
from freeride.hooks import signals
from freeride.system.paths import Paths, require_private

LOOK_FOR_AGENT_S = 1.0


class _Publisher:
    def __init__(self) -> None:
        self._writer = os.urandom(4).hex()
        self._facts: dict[Path, dict[str, Any]] = {}
        self.written: dict[Path, tuple[dict[str, Any], TextIO]] = {}
        self._changed = queue.SimpleQueue[None]()  # unlike an Event, safe in a signal handler
        threading.Thread(target=self._run, name="freeride-status", daemon=True).start()

    def update(self, device: str, facts: dict[str, Any]) -> None:
        path = Paths.from_environment().trainer_status(device, self._writer)
        self._facts[path] = self._facts.get(path, {}) | facts
        self._changed.put(None)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._changed.get(timeout=LOOK_FOR_AGENT_S)
            for path, facts in list(self._facts.items()):
                earlier, file = self.written.get(path, (None, None))
                with contextlib.suppress(OSError, FreeRideError, TypeError, ValueError):
                    if facts != earlier or not path.exists():
                        require_private(path.parent)
                        self.written[path] = facts, trainer_status.write(path, facts)
                        if file:
                            file.close()


_publishers: list[_Publisher] = []


def publish(device: str, **facts: Any) -> None:
    """The facts are those of bus.trainer_status.FACTS, and None withdraws one. Never raises, and never blocks."""
    with signals.ignoring(Exception):
        if not _publishers:
            _publishers.append(_Publisher())
        _publishers[0].update(device, facts)


def _disown() -> None:
    while _publishers:
        for _, file in _publishers.pop().written.values():
            file.close()


os.register_at_fork(after_in_child=_disown)
