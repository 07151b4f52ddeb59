"""Files that are whole after a crash or a power cut, and say which format they have."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from freeride.errors import FreeRideError


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """For a private file with one writer at a time."""
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_json(path: Path, version: int, fields: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format_version": version} | fields).encode())


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        found = fields.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FreeRideError(f"{path} is damaged: remove it") from error
    if found != version:
        raise FreeRideError(f"{path} has format {found}, from a newer FreeRide: upgrade to read it")
    return fields
