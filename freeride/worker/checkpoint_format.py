"""What checkpoint.json holds, and how one of version 1 is read."""

import hashlib
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from freeride.system import durable

FORMAT_VERSION = 2
HEADER = "checkpoint.json"
_CHUNK_BYTES = 2**20

Count = Annotated[int, msgspec.Meta(ge=0)]
# How a loop ended. One that ended before the task named any state or output is run again by a resume.
Ending = Literal["open", "exhausted", "left early", "run again"]


class Snapshot(msgspec.Struct, frozen=True):
    """A file with the task's state and random generators at one moment."""

    file: str
    sha256: str
    codec: str
    size_bytes: Count


class SavedLoop(msgspec.Struct, frozen=True):
    ending: Ending
    done: Count = 0  # items
    length: Count | None = None
    items_checksum: int | None = None  # of the items that are done
    steps: Count = 0  # of the whole task so far
    snapshot: Snapshot | None = None  # after the items that are done


class SavedOutput(msgspec.Struct, frozen=True):
    name: str | None  # as given to ctx.output(); version 1 did not note it
    path: str  # for a shard, its part
    draft: str | None  # where a whole output lies until it is complete
    size_bytes: Count = 0
    checksum: int = 0
    is_complete: bool = False


class Checkpoint(msgspec.Struct, frozen=True):
    """`loops` are those that a resume meets, in order: each that has ended, and each that the checkpoint lies in."""

    loops: Annotated[list[SavedLoop], msgspec.Meta(min_length=1)]
    outputs: list[SavedOutput]

    @property
    def skips_a_whole_loop(self) -> bool:
        return any(loop.ending in ("exhausted", "left early") or loop.done == loop.length for loop in self.loops)


class Header(msgspec.Struct, frozen=True):
    steps: Count = 0
    finished: bool = False
    checkpoints: list[Checkpoint] = []  # the newest first
    first_generators: Snapshot | None = None  # as the task's function first found them


class _HeaderOfVersion1(msgspec.Struct):
    steps: Count
    loops: list[Count]
    last_loop_length: Count | None
    output_bytes: dict[str, Count]
    state_file: str
    codec: str
    finished: bool


class Unusable(Exception):
    """Says why a checkpoint cannot be resumed from."""


def read(directory: Path) -> Header:
    try:
        header = _read_as_stored(directory)
        return header if isinstance(header, Header) else _migrated(header, directory)
    except durable.Damaged as error:
        raise Unusable(f"{directory / HEADER} is damaged") from error


def _read_as_stored(directory: Path) -> Header | _HeaderOfVersion1:
    try:
        header: Header = durable.read_checked(directory / HEADER, {1: _HeaderOfVersion1, FORMAT_VERSION: Header})
    except FileNotFoundError:
        return Header()
    return header


def steps_saved(directory: Path) -> int:
    return _read_as_stored(directory).steps


def write(directory: Path, header: Header) -> None:
    durable.write_json(directory / HEADER, FORMAT_VERSION, msgspec.to_builtins(header))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_of_start(path: str | Path, size_bytes: int) -> int | None:
    """Returns the checksum of the file's first bytes, or None if it has too few."""
    checksum = 0
    try:
        with open(path, "rb") as file:
            while size_bytes and (chunk := file.read(min(size_bytes, _CHUNK_BYTES))):
                checksum = zlib.crc32(chunk, checksum)
                size_bytes -= len(chunk)
    except FileNotFoundError:
        pass
    return None if size_bytes else checksum


def _migrated(old: _HeaderOfVersion1, directory: Path) -> Header:
    """Version 1 has no checksums, so its files are taken as they are if they look whole."""
    if old.finished:
        return Header(old.steps, finished=True)
    if len(old.loops) != 1:
        raise Unusable("its checkpoint is from an earlier FreeRide, which did not keep the state between loops")
    path = directory / old.state_file
    if not _looks_whole(path, old.codec):
        raise Unusable(f"{path} is damaged")
    snapshot = Snapshot(old.state_file, sha256_of(path), old.codec, path.stat().st_size)
    loop = SavedLoop("open", done=old.loops[0], length=old.last_loop_length, steps=old.steps, snapshot=snapshot)
    outputs = [
        SavedOutput(None, file, None, size_bytes, checksum_of_start(file, size_bytes) or 0)
        for file, size_bytes in old.output_bytes.items()
    ]
    return Header(old.steps, checkpoints=[Checkpoint([loop], outputs)])


def _looks_whole(path: Path, codec: str) -> bool:
    try:
        with path.open("rb") as file:
            if codec == "torch":
                return zipfile.ZipFile(file).testzip() is None
            for _ in pickletools.genops(file):  # this raises ValueError for a pickle that is cut short
                pass
            return True
    except (FileNotFoundError, ValueError, zipfile.BadZipFile):
        return False
