"""Refusals that need no work to find."""

import importlib.util
import os
from pathlib import Path

from freeride import FreeRideError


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
        require(not (path and out.exists() and out.samefile(path)), f"{out} is an input: give --out another name")
    require_writable(out.resolve().parent)


def require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}: give --out another place")
