"""Finds and decodes images."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from freeride import FreeRideError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"}
MAX_PIXELS = 2**27
MAX_FILE_BYTES = 2**30
MAX_METADATA_BYTES = 2**27
_GREY_SCALE_FACTORS: dict[object, int] = {"L;2": 85, "L;4": 17}  # from 2 or 4 bits to 8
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


def find_images(folder: Path) -> list[Path]:
    """Lists images in a fixed order, through subfolders and links to them. It skips hidden files and folders."""

    def refuse(error: OSError) -> None:
        raise FreeRideError(f"cannot list {error.filename}: {error.strerror}")

    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
        found += [path for path in paths if path.suffix.lower() in SUFFIXES]
    return found


def require_images(folder: Path) -> list[Path]:
    if not (found := find_images(folder)):
        raise FreeRideError(f"{folder} holds no JPEG, PNG or WebP file")
    return found


def load(path: Path) -> "Image":
    """Returns the image upright, with 8 bits a channel, in the mode L, LA, RGB or RGBA."""
    from PIL import Image, JpegImagePlugin, PngImagePlugin

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("not a regular file of at most 1 GiB")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit here
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES
    # The resolution is not needed, and Pillow refuses a JPEG whose resolution has an unusual type.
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
    """Returns EXIF's orientation, whatever type it is stored as. If it cannot be read, it is 1, which is upright."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
        return value[0] if isinstance(value, bytes) else int(value)
    except Exception:
        return 1


def _with_eight_bits(image: "Image", stored_mode: object, path: Path) -> "Image":
    """A PNG may name one colour, its key, as transparent. Pillow misses a key that does not have 8 bits a channel."""
    key = image.info.get("transparency")
    if image.mode.startswith("I") or (stored_mode == "RGB;16B" and key):
        image = _from_sixteen_bits(image, key, path)
    elif key is not None and stored_mode in _GREY_SCALE_FACTORS:
        image.info["transparency"] = key * _GREY_SCALE_FACTORS[stored_mode]
    elif image.mode == "CMYK":
        image.info.pop("icc_profile", None)  # it would not describe the RGB that follows
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _from_sixteen_bits(image: "Image", key: object, path: Path) -> "Image":
    from PIL import Image

    samples = np.atleast_3d(np.asarray(image)).astype(np.uint32)
    if image.mode == "RGB":
        samples = samples << 8 | _low_bytes(path)
    pixels = ((samples + 128) // 257).astype(np.uint8)  # 65535 becomes 255, with rounding
    result = Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])
    result.info["icc_profile"] = image.info.get("icc_profile")
    if key is not None:
        result.putalpha(Image.fromarray((samples != key).any(axis=2)))
    return result


def _low_bytes(path: Path) -> Any:
    """Pillow keeps only the high bytes of 16-bit colour. Told that the byte order is reversed, it gives the low."""
    from PIL import Image

    with Image.open(path) as image:
        tiles: Any = [(*tile[:3], "RGB;16L") for tile in image.tile]
        image.tile = tiles
        return np.asarray(image)


def without_alpha(image: "Image") -> "Image":
    """Puts the image on white, as a viewer shows it."""
    from PIL import Image

    if not image.mode.endswith("A"):
        return image
    flat = Image.new(image.mode[:-1], image.size, "white")
    flat.paste(image, mask=image.getchannel("A"))
    return flat
