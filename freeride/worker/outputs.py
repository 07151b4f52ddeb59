"""Files whose lines are written exactly once, however often their task is interrupted."""

import contextlib
import fcntl
import io
import json
import os
import shutil
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from freeride.errors import FreeRideError
from freeride.system import durable
from freeride.worker.checkpoint_format import SavedOutput, checksum_of_start
from freeride.worker.stop_signals import StopSignals

# Beyond this much, lines go to the file before their checkpoint. A resume cuts them off again.
MOST_PENDING_BYTES = 16 * 2**20
# Each lock takes a file descriptor. An output with no lock is still checked for changes before every write.
MOST_LOCKS = 128


@dataclass
class Shared:
    """What all of a task's outputs have in common."""

    signals: StopSignals
    are_muted: bool = False  # while a resume runs code again whose lines are written already
    lock_count: int = 0


def file_that_holds(saved: SavedOutput) -> str | None:
    """Finds the file that has the saved lines. A draft may have been renamed to its output since the checkpoint."""
    for file in (saved.draft, saved.path):
        if file and checksum_of_start(file, saved.size_bytes) == saved.checksum:
            return file
    return None


class OutputFile:
    """The file behind an output. Its lines wait in memory until a checkpoint commits them."""

    def __init__(self, saved: SavedOutput, shared: Shared) -> None:
        self.path = Path(saved.path)
        self.is_complete = saved.is_complete
        self._name = saved.name
        self._draft = saved.draft
        self._file = Path(saved.draft or saved.path)
        self._shared = shared
        self._file_bytes = saved.size_bytes
        self._file_checksum = saved.checksum
        self._pending = bytearray()
        self._checksum = saved.checksum  # of the file and of what is pending
        self._is_closed = saved.is_complete
        self._is_synced = False
        self._exception_at_start = sys.exception()
        self._lock: BinaryIO | None = None
        if not saved.is_complete:
            self._open()

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._draft and self._file_bytes and not self._file.exists():  # it was completed after the checkpoint
            shutil.copyfile(self.path, self._file)
        if self._shared.lock_count < MOST_LOCKS:
            self._take_the_lock()
        with self._file.open("ab") as file:
            file.truncate(self._file_bytes)
        self._stamp = self._present_stamp()

    def _take_the_lock(self) -> None:
        self._lock = self._file.open("ab")
        self._shared.lock_count += 1
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._release_the_lock()
            raise FreeRideError(f"another task is writing {self.path}: give each an output of its own") from None
        except OSError:
            pass  # the file system has no locks

    def _release_the_lock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None
            self._shared.lock_count -= 1

    def append(self, data: bytes) -> None:
        if self._shared.are_muted:
            return
        if self._is_closed:
            raise ValueError(f"the output {self.path} is closed")
        self._pending += data
        self._checksum = zlib.crc32(data, self._checksum)
        if len(self._pending) > MOST_PENDING_BYTES:
            self.flush(sync=False)

    def close(self) -> None:
        if self._shared.are_muted or self._shared.signals.is_leaving:
            return
        if sys.exception() in (None, self._exception_at_start):
            self.complete()
        elif not self._is_closed:
            # It is closed while an exception passes, as in `finally`, so it is completed only if the task ends well.
            self.flush(sync=True)
            self._is_closed = True

    def complete(self) -> None:
        with self._shared.signals.held_back():
            if not self.is_complete:
                self.flush(sync=True)
                if self._draft:
                    durable.publish(self._file, self.path)
                self._is_closed = self.is_complete = True
                self._draft = None
                self._release_the_lock()

    def as_saved(self) -> SavedOutput:
        size_bytes = self._file_bytes + len(self._pending)
        return SavedOutput(self._name, str(self.path), self._draft, size_bytes, self._checksum, self.is_complete)

    def flush(self, *, sync: bool, up_to_bytes: int | None = None) -> None:
        """Writes what is pending, or so much of it that the file has `up_to_bytes`."""
        if self.is_complete:
            return
        with self._shared.signals.held_back():
            self._require_unchanged()
            size_bytes = len(self._pending) if up_to_bytes is None else max(0, up_to_bytes - self._file_bytes)
            data = self._pending[:size_bytes]
            if data or (sync and not self._is_synced):
                try:
                    self._write_to_the_file(data, sync=sync)
                finally:
                    self._stamp = self._present_stamp()
                self._file_bytes += len(data)
                self._file_checksum = zlib.crc32(data, self._file_checksum)
                self._is_synced = sync
                del self._pending[: len(data)]

    def _write_to_the_file(self, data: bytearray, *, sync: bool) -> None:
        with self._file.open("r+b", buffering=0) as file:
            file.seek(self._file_bytes)
            try:
                done = 0
                while done < len(data):
                    done += file.write(data[done:])
                if sync:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(self._file_bytes)
                raise

    def _present_stamp(self) -> tuple[int, int, int]:
        found = self._file.stat()
        return found.st_size, found.st_ino, found.st_mtime_ns

    def _require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            stamp = self._present_stamp()
            if stamp == self._stamp:
                return
            size_bytes = stamp[0]
            if size_bytes == self._file_bytes and checksum_of_start(self._file, size_bytes) == self._file_checksum:
                return
        raise FreeRideError(f"another task or program has changed {self._file} while this one was writing it")

    def give_up(self, *, can_resume: bool, drafts_to_keep: set[str]) -> None:
        """The task is ending without finishing. If nothing can resume it, the lines so far are all there will be."""
        with contextlib.suppress(OSError, FreeRideError):
            if self._draft and self._draft not in drafts_to_keep:
                self._file.unlink(missing_ok=True)
            elif not can_resume:
                self.flush(sync=False)
        self._release_the_lock()


class Output:
    """What ctx.output() returns. `text` is the same output as a text file, for print() and csv."""

    def __init__(self, file: OutputFile) -> None:
        self.path = file.path
        self.text = TextFile(file)
        self._file = file
        self._has_added_a_line_end = False

    def write(self, item: object) -> None:
        """Adds a line: text or bytes as they are, anything else as JSON."""
        if not isinstance(item, str | bytes):
            item = json.dumps(item, default=_for_json)
        line = item if isinstance(item, bytes) else item.encode(errors="surrogateescape")
        is_the_end_of_a_print = self._has_added_a_line_end and line == b"\n"  # print() writes that separately
        self._has_added_a_line_end = not line.endswith(b"\n")
        if self._has_added_a_line_end:
            line += b"\n"
        self._file.append(b"" if is_the_end_of_a_print else line)

    def flush(self) -> None:
        """Does nothing: lines are written with the next checkpoint."""

    def close(self) -> None:
        """Completes the file. The task's end does that too, unless it fails."""
        self._file.close()

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is None:
            self.close()


class TextFile(io.TextIOBase):
    """Adds text to an output in UTF-8, with no line ends of its own."""

    encoding = "utf-8"

    def __init__(self, file: OutputFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self._file.append(str.encode(text, errors="surrogateescape"))
        return len(text)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        """Does nothing. The inherited method would close the file, and so complete the output."""


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
