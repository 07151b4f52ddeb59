"""Files whose lines are written exactly once, however often their task is interrupted."""

import json
import os
from pathlib import Path
from typing import Any

from freeride.bus import durable

# Beyond this much, lines go to the file before their checkpoint. A resume cuts them off again.
MOST_PENDING_BYTES = 16 * 2**20


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Output:
    """What ctx.output() returns."""

    def __init__(self, path: Path, draft: Path | None, length: int) -> None:
        self.path = path
        self._written = draft or path
        self._length = length
        self._pending = bytearray()
        self._ended_the_line = self._is_closed = False
        self._is_muted = False  # while a resume goes over steps that are done
        self._is_committed = length > 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._written.open("ab") as file:
            file.truncate(length)

    def write(self, item: object) -> None:
        """Adds a line: text or bytes as they are, anything else as JSON."""
        if self._is_closed:
            raise ValueError(f"the output {self.path} is closed")
        if not isinstance(item, str | bytes):
            item = json.dumps(item, default=_plain)
        line = item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
        is_the_end_of_a_print = self._ended_the_line and line == b"\n"
        self._ended_the_line = not line.endswith(b"\n")
        if not self._is_muted and not is_the_end_of_a_print:
            self._pending += line + b"\n" * self._ended_the_line
            if len(self._pending) > MOST_PENDING_BYTES:
                self._flush(sync=False)

    def flush(self) -> None:
        """Does nothing: lines are written with the next checkpoint."""

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is None:
            self.close()

    def close(self) -> None:
        """Completes the file. The task's end does that too, unless it fails."""
        if not self._is_closed and not self._is_muted:
            self._flush(sync=True)
            if self._written != self.path:
                self._written = self._written.replace(self.path)
                durable.sync_directory(self.path.parent)
            self._is_closed = True

    def _flush(self, *, sync: bool) -> None:
        if self._is_closed or not (self._pending or sync):
            return
        with self._written.open("r+b", buffering=0) as file:
            file.seek(self._length)
            try:
                done = 0
                while done < len(self._pending):
                    done += file.write(self._pending[done:])
                if sync:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(self._length)
                raise
        self._length += done
        self._pending.clear()

    def _give_up(self, *, can_resume: bool) -> None:
        if self._written != self.path:
            if not (can_resume and self._is_committed):
                self._written.unlink(missing_ok=True)
        elif not can_resume:
            self._flush(sync=False)
