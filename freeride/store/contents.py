"""What a file or folder holds, in enough detail to tell that it has changed. No file is opened."""

import os
import stat
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from freeride.errors import FreeRideError
from freeride.system import durable

FORMAT_VERSION = 1
MAX_ENTRIES = 100_000


class Entry(NamedTuple):
    kind: Literal["file", "folder", "link"]
    size_bytes: int = 0
    modified_ns: int = 0


# By the path within it, each folder before what it holds. "." is the file or folder itself.
Contents = dict[str, Entry]


class _Stored(msgspec.Struct):
    entries: list[tuple[str, Entry]]


def of(path: Path, most_entries: float = MAX_ENTRIES) -> Contents:
    """Empty if `path` is gone. Only `path` itself is followed if it is a link. Pipes and sockets are left out."""
    found: Contents = {}
    to_visit = ["."]
    while to_visit:
        name = to_visit.pop()
        try:
            entry = entry_of(path / name, follow=name == ".")
            inner_names = os.listdir(path / name) if entry and entry.kind == "folder" else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        if entry:
            found[name] = entry
        to_visit += (str(Path(name, inner)) for inner in sorted(inner_names))
        if len(found) + len(to_visit) > most_entries:
            raise FreeRideError(f"{path} holds more than {most_entries:,} files and folders")
    return found


def entry_of(path: Path, *, follow: bool) -> Entry | None:
    status = path.stat(follow_symlinks=follow)
    if stat.S_ISREG(status.st_mode):
        return Entry("file", status.st_size, status.st_mtime_ns)
    if stat.S_ISDIR(status.st_mode):
        return Entry("folder")
    return Entry("link") if stat.S_ISLNK(status.st_mode) else None


def has_no_file(contents: Contents) -> bool:
    return all(entry.kind == "folder" for entry in contents.values())


def write(path: Path, contents: Contents) -> None:
    durable.write_json(path, FORMAT_VERSION, {"entries": list(contents.items())})


def read(path: Path) -> Contents | None:
    try:
        return dict(durable.read_checked(path, {FORMAT_VERSION: _Stored}).entries)
    except FileNotFoundError:
        return None
