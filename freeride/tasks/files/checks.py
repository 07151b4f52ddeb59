"""Checks a task's arguments before any work is done, and that its input stays the same between attempts."""

import hashlib
import importlib.util
import os
from pathlib import Path

from freeride import FreeRideError

MAX_TEXT_BYTES = 64 * 2**30
MAX_ROWS = 2**31 - 2**20
MAX_MATRIX_SIDE = 2**28
_SAMPLES, _SAMPLE_BYTES = 16, 2**18


def require(condition: bool, message: str) -> None:
    if not condition:
        raise FreeRideError(message)


def require_modules(extra: str, *modules: str) -> None:
    for module in modules:
        require(
            importlib.util.find_spec(module) is not None, f"{module} is missing: install FreeRide's `{extra}` extra"
        )


def require_file(path: Path, most_bytes: int) -> None:
    require(path.exists(), f"no such file: {path} (looked from {Path.cwd()})")
    require(not path.is_dir(), f"{path} is a folder: give a file")
    require(os.access(path, os.R_OK), f"cannot read {path}: check its permissions")
    require(path.stat().st_size <= most_bytes, f"{path} is over the limit of {most_bytes >> 30} GiB: split it")


def require_folder(path: Path) -> None:
    require(path.is_dir(), f"no such folder: {path} (looked from {Path.cwd()})")


def require_output(out: Path, *inputs: Path | None) -> None:
    require(not out.is_dir(), f"{out} is a folder: give --out a file name")
    require(not out.exists() or out.is_file(), f"{out} is not a regular file: give --out a file name")
    for path in inputs:
        if path and out.exists():
            require(not out.samefile(path), f"{out} is an input: give --out another name")
    require_writable(out.resolve().parent)


def require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}: give --out another place")


def column_choice(columns: str | None, count: int) -> list[str]:
    """Returns the words of --columns."""
    if columns is None:
        return []
    words = [word.strip() for word in columns.split(",")]
    has_a_zero_or_a_gap = any(word.strip("0") == "" for word in words)
    is_sound = len(set(words)) == len(words) == count and not has_a_zero_or_a_gap
    require(is_sound, f"--columns takes {count} different names or numbers from 1, with commas between")
    return words


class Unchanged:
    """State for ctx.state() that refuses a resume over another input. A copy of the same file is accepted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sampled: tuple[int, str] | None = None  # the first release stored only the size and a hash of samples
        self._sha256: str | None = None
        if path.is_file():
            with path.open("rb") as file:
                self._sha256 = hashlib.file_digest(file, "sha256").hexdigest()
                size_bytes = path.stat().st_size
                digest = hashlib.sha256()
                for part in range(_SAMPLES):
                    file.seek(size_bytes * part // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
            self._sampled = size_bytes, digest.hexdigest()

    def description(self) -> str:
        return repr(self.state_dict())

    def is_described_by(self, description: str) -> bool:
        return description in (self.description(), repr({"fingerprint": self._sampled}))

    def state_dict(self) -> dict[str, object]:
        return {"sha256": self._sha256}

    def load_state_dict(self, state: dict[str, object]) -> None:
        require(
            self.is_described_by(repr(state)), f"{self._path} has changed since the checkpoint: submit the task anew"
        )
