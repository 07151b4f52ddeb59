"""Files that are whole after a crash or a power cut, and say which format they have."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from freeride.errors import FreeRideError


class Damaged(FreeRideError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}): mend it or remove it")


class _Versioned(msgspec.Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1)]


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def open_private(path: Path) -> BinaryIO:
    """Opens a file for writing. If it is new, only its owner can read it."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def publish(draft: Path, path: Path, *, sync_folder: bool = True) -> None:
    """Renames a finished draft to `path`, so that a reader finds either the old file or the whole new one.

    Without `sync_folder`, a power cut may bring the old file back. Syncing the draft's content is left to the caller.
    """
    draft.replace(path)
    if sync_folder:
        sync_directory(path.parent)


@contextlib.contextmanager
def drafting(path: Path, draft: Path, *, sync_folder: bool = True) -> Iterator[None]:
    """The block writes `draft`, which is synced and published as `path` if the block succeeds, and else removed."""
    try:
        yield
        sync_file(draft)
        publish(draft, path, sync_folder=sync_folder)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a private file that replaces `path` if the block succeeds. There must be only one writer at a time."""
    draft = path.with_name(f"{path.name}.new")
    with drafting(path, draft), open_private(draft) as file:
        yield file


def publish_unless_present(draft: Path, path: Path) -> None:
    """Of several processes that each bring a draft of their own, the first one wins."""
    sync_file(draft)
    with contextlib.suppress(FileExistsError):
        path.hardlink_to(draft)
    draft.unlink()


def write_json(path: Path, version: int, fields: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format_version": version} | fields).encode())


def read_json(path: Path, version: int) -> dict[str, Any]:
    return read_checked(path, {version: dict[str, Any]})  # type: ignore[no-any-return]


def read_checked(path: Path, type_by_version: Mapping[int, Any]) -> Any:
    """The file as the type that its version has. Every field is checked against that type's annotations."""
    return read_with_version(path, type_by_version)[1]


def read_with_version(path: Path, type_by_version: Mapping[int, Any]) -> tuple[int, Any]:
    try:
        fields = json.loads(path.read_bytes())  # unlike msgspec, it takes names that were not UTF-8
        version = msgspec.convert(fields, _Versioned).format_version
        if version > max(type_by_version):
            raise FreeRideError(f"{path} has format {version}, from a newer FreeRide: upgrade to read it")
        del fields["format_version"]
        return version, msgspec.convert(fields, type_by_version[version])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Damaged(path, error) from error
