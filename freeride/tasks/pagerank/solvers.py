"""The power iteration, on SciPy and in pagerank.cu. A vertex with no links out shares its rank with all."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride.tasks import kernels
from freeride.tasks.pagerank.links import Links

PIECE_LINKS = 1024
LINKS_PER_LANE = 8
# More would leave the L1 cache too few lines for the reads in flight.
HOT_BYTES = 128 * 1024
# Bounds one launch, so that the gate can stop an iteration. A row costs about as much as this many links.
LINKS_PER_LAUNCH_AND_SM = 180_000
ROW_COST_LINKS = 8
THREADS = 1024


class CpuSolver:
    def __init__(self, links: Links, damping: float) -> None:
        import scipy.sparse

        count = len(links.order)
        weights = damping * links.share_per_link[links.sources]
        self._matrix = scipy.sparse.csr_array((weights, links.sources, links.offsets), shape=(count, count))
        self._dangling = np.flatnonzero(links.share_per_link == 0)
        self._damping = damping
        self._ranks = self._previous = np.full(count, 1 / count)

    def iterate(self) -> None:
        self._previous, self._ranks = self._ranks, self._matrix @ self._ranks
        self._ranks += (1 - self._damping + self._damping * self._previous[self._dangling].sum()) / len(self._ranks)

    def last_change(self) -> float:
        return float(np.abs(self._ranks - self._previous).sum())

    def ranks(self) -> NDArray[Any]:
        return self._ranks


@dataclass(frozen=True)
class GpuLayout:
    """How the rows are cut into pieces, and the pieces dealt to warps. Built on the host."""

    first_piece: NDArray[Any]  # of each split row, and one past the last
    piece_offsets: NDArray[Any]
    bundles: NDArray[Any]

    @classmethod
    def build(cls, links: Links) -> "GpuLayout":
        split_rows = int(np.count_nonzero(links.listed_in_degree > PIECE_LINKS))
        lengths = np.diff(links.offsets[: split_rows + 1]).astype(np.int64)
        piece_counts = -(-lengths // PIECE_LINKS)
        first_piece = np.append(0, piece_counts.cumsum())
        row = np.repeat(np.arange(split_rows), piece_counts)
        split_offsets = links.offsets[row] + (np.arange(len(row)) - first_piece[row]) * PIECE_LINKS
        piece_offsets = np.append(split_offsets, links.offsets[split_rows:])

        bundles, start = [], 0
        for log_lanes in range(5, -1, -1):
            rows = np.count_nonzero(links.listed_in_degree >= (LINKS_PER_LANE << log_lanes) * 3 // 4 * bool(log_lanes))
            end = int(rows) - split_rows + len(row)
            firsts = np.arange(start, end, 32 >> log_lanes)
            bundles.append(np.column_stack([firsts, np.full_like(firsts, log_lanes)]))
            start = end
        return cls(first_piece, piece_offsets, np.vstack([*bundles, [start, 0]]))

    def launches(self, most_links: int) -> list[tuple[int, int]]:
        """Even ranges of bundles."""
        firsts = self.bundles[:, 0]
        cost = self.piece_offsets[firsts].astype(np.int64) + ROW_COST_LINKS * firsts
        cuts = cost.searchsorted(np.linspace(0, cost[-1], -(-cost[-1] // most_links) + 1))
        return list(itertools.pairwise(np.unique(cuts).tolist()))


class GpuSolver:
    def __init__(self, links: Links, layout: GpuLayout, damping: float, *, double: bool = False) -> None:
        import cupy

        real = np.float64 if double else np.float32
        count = len(links.order)
        limits = cupy.cuda.Device().attributes
        sm_count = limits["MultiProcessorCount"]
        hot = min(count, min(HOT_BYTES, limits["MaxSharedMemoryPerBlockOptin"] - 1024) // real().itemsize)
        per_link = links.share_per_link[:hot]
        if (1 / per_link[per_link > 0]).sum() < len(links.sources) / 5:  # too few reads to pay for the copy
            hot = 0
        defines = {"real": "double" if double else "float", "HOT": hot, "UNROLL": LINKS_PER_LANE, "THREADS": THREADS}
        module = kernels.compile_module(__package__, "pagerank.cu", **defines)
        self._gather, self._finish = module.get_function("gather"), module.get_function("finish")
        self._gather.max_dynamic_shared_size_bytes = self._hot_bytes = (hot + 1) * real().itemsize
        self._blocks = sm_count
        self._launches = layout.launches(sm_count * LINKS_PER_LAUNCH_AND_SM // (2 if double else 1))

        self._bundles, self._piece_offsets, self._first_piece, self._sources = (
            cupy.asarray(array.astype(np.int32, copy=False))
            for array in (layout.bundles, layout.piece_offsets, layout.first_piece, links.sources)
        )
        self._split_pieces, self._split_rows = np.int32(layout.first_piece[-1]), np.int32(len(layout.first_piece) - 1)
        self._partial = cupy.empty(max(1, int(self._split_pieces)), real)
        self._count, self._damping = np.int32(count), np.float64(damping)
        self._rank = cupy.asarray(np.full(count, 1 / count, real))
        self._share_per_link = cupy.asarray(links.share_per_link.astype(real))
        self._shares = [cupy.asarray((links.share_per_link / count).astype(real)), cupy.empty(count, real)]
        dangling = np.count_nonzero(links.share_per_link == 0) / count
        self._totals = list(cupy.asarray(np.array([[dangling, 0], [0, 0], [0, 0]], np.float64)))

    def iterate(self) -> None:
        (share, next_share), (totals, next_totals, spare_totals) = self._shares, self._totals
        common = self._partial, self._count, self._damping, self._rank, self._share_per_link
        for first, end in self._launches:
            rows = self._bundles, np.int32(first), np.int32(end), self._piece_offsets, self._sources
            arguments = *rows, self._split_pieces, self._split_rows, *common, share, next_share, totals, next_totals
            self._gather((self._blocks,), (THREADS,), arguments, shared_mem=self._hot_bytes)
        self._finish(
            (min(self._blocks, 1 + int(self._split_rows) // 32),),
            (THREADS,),
            (self._first_piece, self._split_rows, *common, next_share, totals, next_totals, spare_totals),
        )
        self._shares, self._totals = [next_share, share], [next_totals, spare_totals, totals]

    def last_change(self) -> float:
        return float(self._totals[0].get()[1])

    def ranks(self) -> NDArray[Any]:
        return np.asarray(self._rank.get())
