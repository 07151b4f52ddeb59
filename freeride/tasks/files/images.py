"""Finds and decodes images, several at a time."""

import itertools
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from freeride import FreeRideError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"}
MAX_PIXELS = 2**27
MAX_FILE_BYTES = 2**30
MOST_THREADS = 16

Loaded = TypeVar("Loaded")


def find_images(folder: Path) -> list[Path]:
    """In a fixed order, through subfolders and links to them. Hidden files and folders are passed over."""

    def refuse(error: OSError) -> None:
        raise FreeRideError(f"cannot list {error.filename}: {error.strerror}")

    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [
            Path(parent, name) for name in sorted(files) if name[0] != "." and Path(name).suffix.lower() in SUFFIXES
        ]
    return found


def require_images(folder: Path) -> list[Path]:
    if not (found := find_images(folder)):
        raise FreeRideError(f"{folder} holds no JPEG, PNG or WebP file")
    return found


def load(path: Path) -> "Image":
    """Upright, with 8 bits a channel, as L, LA, RGB or RGBA."""
    from PIL import Image, ImageOps

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("not a regular file of at most 1 GiB")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
    with path.open("rb") as file:
        image: Image.Image = Image.open(file, formats=("JPEG", "PNG", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey
        return Image.fromarray(((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8))
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    if image.mode == "CMYK":
        image.info.pop("icc_profile", None)
    return image if image.mode == mode else image.convert(mode)


def without_alpha(image: "Image") -> "Image":
    """On white, as a viewer shows it."""
    from PIL import Image

    if not image.mode.endswith("A"):
        return image
    flat = Image.new(image.mode[:-1], image.size, "white")
    flat.paste(image, mask=image.getchannel("A"))
    return flat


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
            self.broken[path] = (
                "not a JPEG, PNG or WebP image" if "Unidentified" in type(error).__name__ else str(error)
            )
            print(f"skipped {str(path)!r}: {self.broken[path]}", file=sys.stderr)

    def refuse_if_any_broke(self) -> None:
        if self.broken:
            first = str(next(iter(self.broken)))
            raise FreeRideError(f"{len(self.broken)} broken image(s) skipped, the first {first!r}; the rest are done")


class Remaining(Generic[Loaded]):
    """Batches for ctx.steps() that keep their own place, so that a resume decodes nothing twice.

    It tries broken images again. `settle` is called before a checkpoint, to finish what was begun.
    """

    def __init__(
        self, loader: Loader[Loaded], paths: list[Path], batch: int, settle: Callable[[], None] = lambda: None
    ) -> None:
        self._loader, self._paths, self._batch, self._settle = loader, paths, batch, settle
        self._done: set[str] = set()

    def __length_hint__(self) -> int:
        return -(-len(self._paths) // self._batch)

    def __iter__(self) -> Iterator[list[tuple[Path, Loaded]]]:
        for batch in self._loader.batches([path for path in self._paths if str(path) not in self._done], self._batch):
            self._done.update(str(path) for path, _ in batch)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        return {"done": list(self._done.difference(map(str, self._loader.broken)))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done = set(state["done"])
