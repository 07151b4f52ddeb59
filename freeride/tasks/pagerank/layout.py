"""How a graph's links are laid out for pagerank.cu. All of it is built on the host.

A scattered read from global memory is what an iteration pays for, and one from shared memory costs a tenth as much.
So the source vertices are cut into windows that fit in shared memory. A row is the links into one vertex, and a run is
those of a row that come from one window. The longer runs form the core, which is summed from shared memory. The links
that are left are scattered, and are read from global memory.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride.tasks.arrays import divide_rounding_up, places_in_groups
from freeride.tasks.pagerank.links import Links

CHUNK_LINKS = 8
SHORTEST_RUN = 3
# One warp sums a scattered row, so a longer row goes to the core whole.
LONGEST_SCATTERED_ROW = 1024
# A smaller core would not pay for its launch. Nor would one of rows this short, whose reads lie together anyway.
LEAST_CORE_SHARE = 0.1
SHORTEST_CORE_ROW = 8
LINKS_PER_LANE = 8
WARP = 32
# What loading a window, and finishing a row, cost beside the links.
WINDOW_COST_CHUNKS = 3000
ROW_COST_LINKS = 8


def even_ranges(rising_cost: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns the bounds of `count` ranges of about equal cost, given the running sum of the cost."""
    return np.asarray(rising_cost.searchsorted(np.linspace(0, rising_cost[-1], count + 1)))


@dataclass(frozen=True)
class Core:
    """Chunks of links into one row, sorted by window and then by row."""

    window: int  # vertices in one
    places: NDArray[np.uint16]  # (chunks, CHUNK_LINKS) within the window; `window` itself is padding
    rows: NDArray[np.int32]
    window_ends: NDArray[np.int32]

    @classmethod
    def build(cls, links: Links, window: int) -> tuple["Core", NDArray[np.bool_]]:
        """Also says of each link whether it is in the core."""
        windows = links.sources // np.int32(window)
        starts_run = np.ones(len(windows) + 1, bool)
        np.not_equal(windows[1:], windows[:-1], out=starts_run[1:-1])
        starts_run[links.offsets] = True
        bounds = np.flatnonzero(starts_run).astype(np.int32)
        starts, lengths = bounds[:-1], np.diff(bounds)
        runs_of_row = np.diff(bounds.searchsorted(links.offsets))
        row_lengths = np.diff(links.offsets)
        in_core = (lengths >= SHORTEST_RUN) & np.repeat(row_lengths >= SHORTEST_CORE_ROW, runs_of_row)
        if lengths[in_core].sum() < LEAST_CORE_SHARE * len(windows):
            in_core[:] = False
        rows = np.repeat(np.arange(len(row_lengths), dtype=np.int32), runs_of_row)
        left_in_row = np.bincount(rows, lengths * ~in_core, len(row_lengths))
        in_core |= (left_in_row > LONGEST_SCATTERED_ROW)[rows]

        runs = np.flatnonzero(in_core)
        runs = runs[windows[starts[runs]].argsort(kind="stable")]
        counts = divide_rounding_up(lengths[runs], CHUNK_LINKS)
        run_of_chunk = np.repeat(runs, counts)
        firsts = starts[run_of_chunk] + places_in_groups(counts) * CHUNK_LINKS
        ends = bounds[run_of_chunk + 1]
        chunk_windows = windows[firsts]
        places = np.empty((len(firsts), CHUNK_LINKS), np.uint16)
        for place in range(CHUNK_LINKS):
            sources = links.sources.take(firsts + place, mode="clip")
            places[:, place] = np.where(firsts + place < ends, sources - chunk_windows * window, window)
        window_ends = np.bincount(chunk_windows).cumsum().astype(np.int32)
        return cls(window, places, rows[run_of_chunk], window_ends), np.repeat(in_core, lengths)

    def shares(self, blocks: int, most_chunks: int) -> NDArray[Any]:
        """Returns, for each launch and block, its first chunk, its end, and the window of its first chunk."""
        chunks = np.append(np.arange(0, len(self.rows), WARP), len(self.rows))
        cost = chunks + WINDOW_COST_CHUNKS * np.unique(self.window_ends).searchsorted(chunks)
        launches = math.ceil(cost[-1] / (blocks * most_chunks))
        cuts = chunks[even_ranges(cost, launches * blocks)]
        columns = cuts[:-1], cuts[1:], self.window_ends.searchsorted(cuts[:-1], "right")
        return np.stack(columns, 1).reshape(launches, blocks, 3)


@dataclass(frozen=True)
class Scattered:
    """The rows of the links outside the core. A bundle is the rows that one warp sums at once."""

    offsets: NDArray[np.int32]
    sources: NDArray[np.int32]
    bundles: NDArray[Any]  # for each: its first row, and log2 of the lanes that share one row

    @classmethod
    def build(cls, links: Links, in_core: NDArray[np.bool_]) -> "Scattered":
        kept = np.flatnonzero(~in_core)
        offsets = kept.searchsorted(links.offsets).astype(np.int32)
        count = len(offsets) - 1
        groups = np.arange(0, count, WARP)
        longest = np.maximum.reduceat(np.diff(offsets), groups)
        log_lanes = np.log2(np.maximum(1, longest * (2 / 3) / LINKS_PER_LANE)).round().clip(0, 5).astype(int)
        lanes = 1 << log_lanes
        firsts = np.repeat(groups, lanes) + places_in_groups(lanes) * np.repeat(WARP // lanes, lanes)
        bundles = np.column_stack([firsts, np.repeat(log_lanes, lanes)])[firsts < count]
        return cls(offsets, links.sources[kept], np.vstack([bundles, [count, 0]]))

    def launches(self, most_links: int) -> list[tuple[int, int]]:
        """Returns the range of bundles for each launch. The launches cost about the same."""
        firsts = self.bundles[:, 0]
        cost = self.offsets[firsts].astype(np.int64) + ROW_COST_LINKS * firsts
        return list(itertools.pairwise(np.unique(even_ranges(cost, math.ceil(cost[-1] / most_links))).tolist()))


@dataclass(frozen=True)
class GpuLayout:
    core: Core
    scattered: Scattered

    @classmethod
    def build(cls, links: Links, window: int) -> "GpuLayout":
        core, in_core = Core.build(links, window)
        return cls(core, Scattered.build(links, in_core))
