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
MAX_METADATA_BYTES = 2**27
MOST_THREADS = 16
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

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
    from PIL import Image, JpegImagePlugin, PngImagePlugin

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("not a regular file of at most 1 GiB")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES
    # The resolution is not needed, and Pillow takes a photo with an odd one for no JPEG at all.
    JpegImagePlugin.JpegImageFile._read_dpi_from_exif = lambda self: None  # type: ignore[method-assign]
    with path.open("rb") as file:
        opened = Image.open(file, formats=("JPEG", "PNG", "WEBP"))
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(f"{opened.width} x {opened.height} is over the limit of {MAX_PIXELS:,} pixels")
        stored_mode = opened.tile[0][3] if opened.format == "PNG" else None  # loading forgets it
        opened.load()
    # Pillow's exif_transpose also writes the other tags again, and fails on one of an unusual type.
    turn = _TURNS.get(orientation(opened))
    for name in ("exif", "xmp"):  # or a copy could be turned a second time
        opened.info.pop(name, None)
    image = _with_eight_bits(opened, stored_mode, path)
    return image.transpose(Image.Transpose[turn]) if turn else image


def orientation(image: "Image") -> int:
    """EXIF's number, of whatever type. Where that cannot be read it is 1, upright, as in a viewer."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
        return value[0] if isinstance(value, bytes) else int(value)
    except Exception:
        return 1


def _with_eight_bits(image: "Image", stored_mode: object, path: Path) -> "Image":
    """A PNG's colour key is at the file's own depth, and Pillow would compare it with samples of 8 bits."""
    from PIL import Image

    key = image.info.get("transparency")
    if image.mode.startswith("I") or (stored_mode == "RGB;16B" and key):
        samples = np.atleast_3d(np.asarray(image)).astype(np.uint32)
        if image.mode == "RGB":
            samples = samples << 8 | _low_bytes(path)
        profile, pixels = image.info.get("icc_profile"), ((samples + 128) // 257).astype(np.uint8)
        image = Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])
        image.info["icc_profile"] = profile
        if key is not None:
            image.putalpha(Image.fromarray((samples != key).any(axis=2)))
    elif key is not None and stored_mode in ("L;2", "L;4"):
        image.info["transparency"] = key * (85 if stored_mode == "L;2" else 17)
    elif image.mode == "CMYK":
        image.info.pop("icc_profile", None)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return image if image.mode == mode else image.convert(mode)


def _low_bytes(path: Path) -> Any:
    """Of 16-bit colour Pillow keeps the high bytes, so it is told that the bytes lie the other way round."""
    from PIL import Image

    with Image.open(path) as image:
        tiles: Any = [(*tile[:3], "RGB;16L") for tile in image.tile]
        image.tile = tiles
        return np.asarray(image)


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
