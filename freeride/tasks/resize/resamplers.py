"""Antialiased resizing, by resize.cu. Pillow is its reference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride.tasks import kernels

FRACTION_BITS = 22
ROW_MULTIPLE = 16
ROWS_PER_THREAD = 4
THREADS = 128
MOST_GRID_ROWS = 65535
# These bound a launch, so that the gate can stop it. Writing a byte costs about two taps.
COLUMN_TAPS_PER_LAUNCH_AND_SM = 4_000_000
ROW_TAPS_PER_LAUNCH_AND_SM = 1_500_000
# One thread sums all the taps of a byte, so a steeper reduction than this is left to Pillow.
MOST_TAPS = 384


def _bicubic(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2))


FILTERS: dict[str, tuple[int, Callable[[NDArray[Any]], NDArray[Any]]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def taps(source: int, target: int, filter_name: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """A tap is one of the inputs that an output position sums.

    Returns each position's first tap and number of taps, and the weights, with a row for each tap.
    """
    radius, curve = FILTERS[filter_name]
    stretch = max(1.0, source / target)  # widening the filter is what antialiases
    centres = (np.arange(target) + 0.5) * (source / target)
    firsts = np.maximum(0, (centres - radius * stretch + 0.5).astype(int))
    counts = np.minimum(source, (centres + radius * stretch + 0.5).astype(int)) - firsts
    offsets = np.arange(counts.max())[:, None]
    distances = np.abs(firsts + offsets + 0.5 - centres) / stretch
    weights = np.where((offsets < counts) & (distances < radius), curve(distances), 0)
    fixed = np.rint(weights / weights.sum(0) * 2**FRACTION_BITS)
    return np.column_stack([firsts, counts]).astype(np.int32), fixed.astype(np.int32)


def pitch_of(width: int, channels: int) -> int:
    return math.ceil(width * channels / ROW_MULTIPLE) * ROW_MULTIPLE


class GpuResampler:
    def __init__(self, size: tuple[int, int], filter_name: str) -> None:
        import cupy

        self._size, self._filter_name = size, filter_name
        self._cupy = cupy
        self._sm_count = kernels.multiprocessor_count()
        self._module = functools.cache(
            lambda channels: kernels.compile_module(__package__, "resize.cu", CHANNELS=channels, ROWS=ROWS_PER_THREAD)
        )
        self._taps = functools.lru_cache(64)(lambda old, new: tuple(map(cupy.asarray, taps(old, new, filter_name))))

    def takes(self, size: tuple[int, int]) -> bool:
        steepest = max(size[0] / self._size[0], size[1] / self._size[1])
        return 2 * FILTERS[self._filter_name][0] * steepest <= MOST_TAPS and size != self._size

    def resize_batch(self, batch: Any, width: int, channels: int) -> Any:
        """`batch` is a CuPy array of (images, rows, padded row bytes), and so is the result."""
        # Shrinking the columns first is faster, but only rounds like Pillow's order if nothing overshoots and
        # no alpha is divided out afterwards.
        has_alpha = channels in (2, 4)
        if self._filter_name == "bilinear" and not has_alpha and batch.shape[1] > self._size[1]:
            return self._along_rows(self._down_columns(batch, channels), width, channels)
        return self._down_columns(self._along_rows(batch, width, channels), channels)

    def _down_columns(self, batch: Any, channels: int) -> Any:
        count, source_height, pitch = batch.shape
        height = self._size[1]
        spans, weights = self._taps(source_height, height)
        target = self._cupy.empty((count, height, pitch), np.uint8)
        kernel = self._module(channels).get_function("down_columns")
        vectors = pitch // ROW_MULTIPLE
        row_cost = max(pitch, THREADS * ROW_MULTIPLE) * (len(weights) + 2)
        for first, end in self._slices(count * height, COLUMN_TAPS_PER_LAUNCH_AND_SM / row_cost):
            numbers = map(np.int32, (vectors, source_height, height, first))
            kernel((math.ceil(vectors / THREADS), end - first), (THREADS,), (batch, target, *numbers, spans, weights))
        return target

    def _along_rows(self, batch: Any, source_width: int, channels: int) -> Any:
        count, height, source_pitch = batch.shape
        width = self._size[0]
        spans, weights = self._taps(source_width, width)
        target = self._cupy.empty((count, height, pitch_of(width, channels)), np.uint8)
        kernel = self._module(channels).get_function("along_rows")
        # The steeper the reduction, the more cache lines a warp's read falls into.
        scatter = max(1.0, min(source_width / width * channels, 128) / 16)
        row_cost = max(width, THREADS) * channels * (len(weights) + 2) * scatter
        for first, end in self._slices(count * height, ROW_TAPS_PER_LAUNCH_AND_SM / row_cost):
            numbers = map(np.int32, (source_pitch, target.shape[2], width, first, end))
            grid = math.ceil(width / THREADS), math.ceil((end - first) / ROWS_PER_THREAD)
            kernel(grid, (THREADS,), (batch, target, *numbers, spans, weights))
        return target

    def _slices(self, rows: int, rows_per_sm: float) -> list[tuple[int, int]]:
        most = min(MOST_GRID_ROWS, max(1, int(rows_per_sm * self._sm_count)))
        return [(first, min(first + most, rows)) for first in range(0, rows, most)]
