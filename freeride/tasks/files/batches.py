"""Loads images on threads and in batches, and keeps track of them from one attempt of a task to the next."""

import itertools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

from freeride import FreeRideError

MOST_THREADS = 16

Loaded = TypeVar("Loaded")


def thread_count() -> int:
    return min(MOST_THREADS, len(os.sched_getaffinity(0)))


class Loader(Generic[Loaded]):
    """Runs `prepare` on threads, ahead of the consumer. A file that it fails on is named once, and skipped."""

    def __init__(self, prepare: Callable[[Path], Loaded], ahead: int) -> None:
        self._prepare = prepare
        self._ahead = ahead
        self.broken: dict[Path, str] = {}

    def each(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Loaded]]:
        pool = ThreadPoolExecutor(thread_count())
        pending: deque[tuple[Path, Future[Loaded]]] = deque()
        try:
            for path in paths:
                if path not in self.broken:
                    pending.append((path, pool.submit(self._prepare, path)))
                if len(pending) > self._ahead:
                    yield from self._take(*pending.popleft())
            while pending:
                yield from self._take(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def batches(self, paths: Iterable[Path], size: int) -> Iterator[list[tuple[Path, Loaded]]]:
        loaded = self.each(paths)
        while batch := list(itertools.islice(loaded, size)):
            yield batch

    def _take(self, path: Path, future: Future[Loaded]) -> Iterator[tuple[Path, Loaded]]:
        if (error := future.exception()) is None:
            yield path, future.result()
        else:
            self.skip(path, error)

    def skip(self, path: Path, error: BaseException) -> None:
        if path not in self.broken:
            is_of_no_known_format = type(error).__name__ == "UnidentifiedImageError"
            self.broken[path] = "not a JPEG, PNG or WebP image" if is_of_no_known_format else str(error)
            print(f"skipped {str(path)!r}: {self.broken[path]}", file=sys.stderr)

    def refuse_if_any_broke(self) -> None:
        if self.broken:
            first = str(next(iter(self.broken)))
            raise FreeRideError(f"{len(self.broken)} broken image(s) skipped, the first {first!r}; the rest are done")


def stamp(path: Path) -> str:
    """Describes a file by its size and its time of change, which costs far less than reading it."""
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"


def require_unchanged(saved_stamps: dict[str, str], present_stamps: dict[str, str]) -> None:
    """Refuses a resume if an image that went into the checkpoint is no longer the same. The keys are paths."""
    for path, saved_stamp in saved_stamps.items():
        if path not in present_stamps:
            raise FreeRideError(f"{path!r} was removed since the checkpoint: submit the task anew")
        if present_stamps[path] != saved_stamp:
            raise FreeRideError(f"{path!r} has changed since the checkpoint: submit the task anew")


class Remaining(Generic[Loaded]):
    """Batches for ctx.steps() that keep their own place, so that a resume decodes nothing twice.

    A resume tries broken images again. `settle` is called before a checkpoint, to finish what was begun.
    """

    def __init__(
        self, loader: Loader[Loaded], paths: list[Path], batch: int, settle: Callable[[], None] = lambda: None
    ) -> None:
        self._loader = loader
        self._paths = paths
        self._batch = batch
        self._settle = settle
        self._stamps = {str(path): stamp(path) for path in paths}
        self._done: set[str] = set()

    def __length_hint__(self) -> int:
        return math.ceil(len(self._paths) / self._batch)

    def __iter__(self) -> Iterator[list[tuple[Path, Loaded]]]:
        paths = [path for path in self._paths if str(path) not in self._done]
        for batch in self._loader.batches(paths, self._batch):
            self._done.update(str(path) for path, _ in batch)
            yield batch

    def done(self) -> list[str]:
        broken = {str(path) for path in self._loader.broken}
        return [path for path in self._stamps if path in self._done and path not in broken]

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        done = self.done()
        return {"done": done, "stamps": {path: self._stamps[path] for path in done}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_unchanged(state.get("stamps", {}), self._stamps)  # the first release stored none
        self._done = set(state["done"])
