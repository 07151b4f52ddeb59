"""Reads a task's output. Its supervisor writes numbered segments, and keeps the last two."""

import contextlib
import os
from pathlib import Path

SEGMENT_BYTES = 4 * 2**20  # as in native/supervisor/log.c
PREFIX = "log."
CHUNK_BYTES = 2**20


def segments(directory: Path) -> list[int]:
    suffixes = (name.removeprefix(PREFIX) for name in os.listdir(directory) if name.startswith(PREFIX))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal()) or [0]


def read(directory: Path, offset: int) -> tuple[bytes, int]:
    """The next chunk, empty at the end, and the offset after it. Offsets count all that was ever printed."""
    if (first_kept := segments(directory)[0] * SEGMENT_BYTES) > offset:
        return f"\n[freeride: {first_kept - offset:,} bytes of earlier output were dropped]\n".encode(), first_kept
    segment, position = divmod(offset, SEGMENT_BYTES)
    try:
        with (directory / f"{PREFIX}{segment}").open("rb") as file:
            file.seek(position)
            chunk = file.read(CHUNK_BYTES)
    except FileNotFoundError:
        return read(directory, offset) if segments(directory)[0] > segment else (b"", offset)
    return chunk, offset + len(chunk)


def last_line(directory: Path) -> str:
    with (
        contextlib.suppress(OSError, IndexError),
        (directory / f"{PREFIX}{segments(directory)[-1]}").open("rb") as file,
    ):
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
        return file.read(4096).decode(errors="replace").strip().splitlines()[-1]
    return ""
