"""The `resize` task."""

import json
import os
import re
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import freeride
from freeride.tasks import kernels
from freeride.tasks.files import batches, checks, images, shares
from freeride.tasks.files.output import atomic_path
from freeride.tasks.resize import naming
from freeride.tasks.resize.converters import QUALITY, CpuConverter, GpuConverter, Job

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 16383  # WebP's limit
_FORMATS = {".png": "PNG", ".webp": "WEBP"}


def check(folder: Path, out: Path, size: str, watermark: Path | None, **_: object) -> None:
    _parse_size(size)
    checks.require_folder(folder)
    checks.require_writable(out.resolve())
    checks.require(out.resolve() != folder.resolve(), f"{out} is the input folder: give --out another")
    if watermark is not None:
        checks.require_file(watermark, images.MAX_FILE_BYTES)
    checks.require_modules("tasks", "PIL")


@freeride.task
def resize(
    ctx: freeride.Context,
    folder: Path,
    *,
    out: Path,
    size: str,
    filter: Literal["bilinear", "bicubic", "lanczos"] = "bicubic",
    watermark: Path | None = None,
    format: Literal["png", "jpeg"] | None = None,
) -> None:
    """Resizes every image under a folder to exactly --size, keeping subfolders and stems.

    A step is one image, or 16 on a GPU.

    Example: freeride submit resize photos --out small --size 960x540 --watermark logo.png
    """
    width_height = _parse_size(size)
    _, shard_count = ctx.shard
    sources = shares.all_images(folder) if shard_count > 1 else _find_sources(folder, out)
    planned = naming.plan_outputs(sources, folder, out, format, watermark)
    destinations = {source: planned[source] for source in sources[shares.of(ctx, len(sources))]}
    stamp = None if watermark is None else _load_watermark(watermark, width_height)
    converter = CpuConverter(width_height, filter)
    if ctx.device == "cuda":
        kernels.require_cupy()
        with ctx.setup():
            converter = GpuConverter(width_height, filter, stamp)

    # Threads read and decode ahead of the device, and encode and write behind it.
    in_flight = max(batches.thread_count(), 2 * converter.batch)
    loader = batches.Loader(converter.prepare, ahead=in_flight)
    saving: deque[Future[None]] = deque()

    def finish_saving(most_left: int = 0) -> None:
        while len(saving) > most_left:
            saving[0].result()  # a failed save stays in the queue, so that no later checkpoint succeeds
            saving.popleft()

    remaining = batches.Remaining(loader, list(destinations), converter.batch, finish_saving)
    ctx.state(remaining=remaining, names=naming.SameNames(destinations, remaining))
    if watermark is not None:
        shares.keep_unchanged(ctx, "watermark", watermark)
    with ThreadPoolExecutor(batches.thread_count()) as savers:
        for batch in ctx.steps(remaining):
            jobs = [Job(source, is_for_jpeg=destinations[path].suffix not in _FORMATS) for path, source in batch]
            for (path, _), result in zip(batch, converter.convert(jobs), strict=True):
                if isinstance(result, Exception):
                    loader.skip(path, result)
                else:
                    saving.append(savers.submit(_save, result, stamp, destinations[path]))
            finish_saving(in_flight)
        finish_saving()
    print(f"wrote {len(destinations) - len(loader.broken):,} images to {out}")
    loader.refuse_if_any_broke()


def _parse_size(size: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×]\s*(\d{1,9})\s*", size)
    width, height = map(int, match.groups()) if match else (0, 0)
    checks.require(width > 0 and height > 0, f"{size!r} is not a size: give WIDTHxHEIGHT, such as 960x540")
    is_within_limits = max(width, height) <= MAX_SIDE and width * height <= images.MAX_PIXELS
    checks.require(is_within_limits, f"--size is limited to {MAX_SIDE:,} a side and {images.MAX_PIXELS:,} pixels")
    return width, height


def _find_sources(folder: Path, out: Path) -> list[Path]:
    """With --out inside the folder, a later attempt must not take the first one's results for inputs."""
    if "FREERIDE_TASK_DIR" not in os.environ or not out.resolve().is_relative_to(folder.resolve()):
        return images.require_images(folder)
    listing = Path(os.environ["FREERIDE_TASK_DIR"], "sources.json")
    if not listing.exists():
        names = [str(path) for path in images.require_images(folder)]
        with atomic_path(listing) as draft:
            draft.write_text(json.dumps({"format_version": 1, "paths": names}))
    return [Path(name) for name in json.loads(listing.read_text())["paths"]]


def _load_watermark(path: Path, size: tuple[int, int]) -> "Image":
    try:
        stamp = images.load(path).convert("RGBA")
    except Exception as error:
        raise freeride.FreeRideError(f"cannot read the watermark {path}: {error}") from error
    stamp.thumbnail(size)  # only ever shrinks
    return stamp


def _save(image: "Image | bytes", stamp: "Image | None", destination: Path) -> None:
    if isinstance(image, bytes):
        with atomic_path(destination) as draft:
            draft.write_bytes(image)
        return
    profile = image.info.get("icc_profile")
    if stamp is not None:
        if not image.mode.startswith("RGB"):
            profile = None  # a grey image becomes a coloured one
        mode = "RGBA" if image.mode.endswith("A") else "RGB"
        image = image.convert("RGBA")
        image.alpha_composite(stamp, (image.width - stamp.width, image.height - stamp.height))
        image = image.convert(mode)
    file_format = _FORMATS.get(destination.suffix, "JPEG")
    if file_format == "JPEG":
        image = images.without_alpha(image)
    with atomic_path(destination) as draft:
        image.save(draft, file_format, quality=QUALITY, icc_profile=profile)
