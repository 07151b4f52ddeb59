"""Turns a file into its resized picture. `prepare` is host work for any thread, and `convert` is a step."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from freeride.tasks.files import images
from freeride.tasks.resize import nvjpeg
from freeride.tasks.resize.resamplers import ROW_MULTIPLE, GpuResampler, pitch_of

if TYPE_CHECKING:
    from PIL.Image import Image

QUALITY = 90
GPU_BATCH = 16
# This limits the inputs and outputs that are on the GPU at once.
MOST_PIXELS_AT_ONCE = 2**27
# CuPy's own kernels are given no more than this, so that the gate can stop between them.
_BYTES_PER_LAUNCH = 2**24


class Decoded(NamedTuple):
    image: "Image"
    rows: Any  # padded for the kernels; or, for RGB, pixels of four bytes


class Job(NamedTuple):
    source: "Image | Decoded | nvjpeg.Jpeg"  # an Image is already resized
    is_for_jpeg: bool


class CpuConverter:
    batch = 1

    def __init__(self, size: tuple[int, int], filter_name: str) -> None:
        self._size, self._filter_name = size, filter_name

    def prepare(self, path: Path) -> "Image | Decoded | nvjpeg.Jpeg":
        return self._with_pillow(images.load(path))

    def _with_pillow(self, image: "Image") -> "Image":
        from PIL.Image import Resampling

        return image.resize(self._size, Resampling[self._filter_name.upper()])

    def convert(self, jobs: list[Job]) -> "list[Image | bytes | Exception]":
        """A result that is bytes is a finished JPEG, which has its watermark already."""
        return [job.source for job in jobs]  # type: ignore[misc]


class GpuConverter(CpuConverter):
    batch = GPU_BATCH

    def __init__(self, size: tuple[int, int], filter_name: str, stamp: "Image | None") -> None:
        import cupy

        super().__init__(size, filter_name)
        self._cupy = cupy
        self._resampler = GpuResampler(size, filter_name)
        self._stamp = None if stamp is None else cupy.asarray(np.asarray(stamp))
        self.codec = nvjpeg.Codec.find(QUALITY)
        self._blend = cupy.ElementwiseKernel(
            "uint8 colour, uint8 alpha", "uint8 pixel", "pixel = (colour * alpha + pixel * (255 - alpha) + 127) / 255"
        )

    def prepare(self, path: Path) -> "Image | Decoded | nvjpeg.Jpeg":
        jpeg = nvjpeg.read_if_plain(path) if self.codec and self.codec.decodes else None
        if jpeg and self._resampler.takes(jpeg.size):
            return jpeg
        image = images.load(path)
        if not self._resampler.takes(image.size):
            return self._with_pillow(image)
        if image.mode == "RGB":
            return Decoded(image, _as_pillow_holds_it(image))
        if image.mode.endswith("A"):  # premultiplied, so that hidden colours do not bleed
            image = image.convert(image.mode[:-1] + "a")
        rows = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, -1)
        padding = -rows.shape[1] % ROW_MULTIPLE
        return Decoded(image, np.pad(rows, ((0, 0), (0, padding))) if padding else rows)

    def convert(self, jobs: list[Job]) -> "list[Image | bytes | Exception]":
        results: list[Image | bytes | Exception] = []
        start = pixels = 0
        for end, (source, _) in enumerate(jobs, 1):
            width, height = (source.image if isinstance(source, Decoded) else source).size
            pixels += width * height + self._size[0] * self._size[1]
            if pixels >= MOST_PIXELS_AT_ONCE or end == len(jobs):
                results += self._convert_together(jobs[start:end])
                start, pixels = end, 0
        return results

    def _convert_together(self, jobs: list[Job]) -> "list[Image | bytes | Exception]":
        files = [job.source.data for job in jobs if isinstance(job.source, nvjpeg.Jpeg)]
        decoded = self.codec.decode(files) if self.codec else []
        results: list[Any] = []
        pending = iter(decoded)
        width, height = self._size
        for source, is_for_jpeg in jobs:
            if isinstance(source, Decoded):
                mode, profile = source.image.mode, source.image.info.get("icc_profile")
                source_width = source.image.width
                rows = self._cupy.empty(source.rows.shape, np.uint8)
                rows.set(source.rows)
                if mode == "RGB":
                    rows = self._padded(rows[..., :3])
            elif not isinstance(source, nvjpeg.Jpeg):
                results.append(source)
                continue
            elif (pixels := next(pending)) is None:
                results.append(self._without_nvjpeg(source.path))
                continue
            else:
                mode, profile = "RGB", source.icc_profile
                source_width = source.size[0]
                rows = self._padded(nvjpeg.upright(pixels, source.orientation))
            resized = self._resampler.resize_batch(rows[None], source_width, len(mode))[0]
            if self.codec and is_for_jpeg and mode == "RGB" and width * height <= nvjpeg.MOST_PIXELS:
                results.append(_encoded(self.codec, self._stamped(self._as_pixels(resized, width)), profile))
            else:
                results.append(self._to_host(resized, mode, profile))
        return results

    def _without_nvjpeg(self, path: Path) -> "Image | Exception":
        try:
            return self._with_pillow(images.load(path))
        except Exception as error:
            return error

    def _as_pixels(self, rows: Any, width: int) -> Any:
        return self._cupy.ndarray((len(rows), width, 3), np.uint8, rows.data, (rows.shape[1], 3, 1))

    def _padded(self, pixels: Any) -> Any:
        height, width, _ = pixels.shape
        if pixels.flags.c_contiguous and pitch_of(width, 3) == width * 3:
            return pixels.reshape(height, -1)
        rows = self._cupy.empty((height, pitch_of(width, 3)), np.uint8)
        for part in _slices(height, width):
            self._as_pixels(rows, width)[part] = pixels[part]
        return rows

    def _stamped(self, pixels: Any) -> Any:
        if self._stamp is not None:
            height, width, _ = self._stamp.shape
            corner = pixels[-height:, -width:]
            for part in _slices(height, width):
                self._blend(self._stamp[part, :, :3], self._stamp[part, :, 3:], corner[part])
        return pixels

    def _to_host(self, rows: Any, mode: str, profile: bytes | None) -> "Image":
        from PIL import Image

        image = Image.frombytes(mode, self._size, rows.get().tobytes(), "raw", mode, rows.shape[1])
        if mode.endswith("a"):  # premultiplied
            image = image.convert(mode.upper())
        image.info["icc_profile"] = profile
        return image


def _encoded(codec: nvjpeg.Codec, pixels: Any, profile: bytes | None) -> bytes | Exception:
    try:
        return nvjpeg.with_profile(codec.encode(pixels), profile)
    except RuntimeError as error:
        return error


def _as_pillow_holds_it(image: "Image") -> Any:
    """tobytes() is three times slower, and holds the GIL, so that the threads which decode would queue for it."""
    from PIL import Image

    pixels: Any = np.empty((image.height, image.width, 4), np.uint8)
    Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im.paste(image.im, (0, 0, *image.size))
    return pixels


def _slices(height: int, width: int) -> Iterator[slice]:
    rows = max(1, _BYTES_PER_LAUNCH // (3 * width))
    return (slice(first, first + rows) for first in range(0, height, rows))
