"""The power iteration, on SciPy and in pagerank.cu. A vertex with no links out shares its rank with all."""

import abc
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride.tasks import kernels
from freeride.tasks.pagerank.layout import LINKS_PER_LANE, GpuLayout
from freeride.tasks.pagerank.links import Links

# More would leave the L1 cache too few lines for the reads in flight.
WINDOW_BYTES = 192 * 1024
# These bound a launch, so that the gate can stop an iteration.
LINKS_PER_LAUNCH_AND_SM = 180_000
CHUNKS_PER_LAUNCH_AND_SM = 100_000
CORE_THREADS = 1024
THREADS = 512
# Short rows gain from more warps, and long ones from more reads in flight in each.
SHORT_ROW_LINKS = 6


class _Solver(abc.ABC):
    """Its state is the ranks, so a checkpoint of one solver resumes on the other."""

    iterations = 0

    @abc.abstractmethod
    def ranks(self) -> NDArray[Any]: ...

    @abc.abstractmethod
    def start_from(self, ranks: NDArray[Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self.ranks(), "iterations": self.iterations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_from(state["ranks"].astype(np.float64))
        self.iterations = state["iterations"]


class CpuSolver(_Solver):
    def __init__(self, links: Links, damping: float) -> None:
        import scipy.sparse

        count = len(links.order)
        weights = damping * links.share_per_link[links.sources]
        self._matrix = scipy.sparse.csr_array((weights, links.sources, links.offsets), shape=(count, count))
        self._dangling = np.flatnonzero(links.share_per_link == 0)
        self._damping = damping
        self.start_from(np.full(count, 1 / count))

    def start_from(self, ranks: NDArray[Any]) -> None:
        self._ranks = self._previous = ranks

    def iterate(self) -> None:
        self.iterations += 1
        self._previous = self._ranks
        shared_with_all = 1 - self._damping + self._damping * self._previous[self._dangling].sum()
        self._ranks = self._matrix @ self._previous
        self._ranks += shared_with_all / len(self._ranks)

    def last_change(self) -> float:
        return float(np.abs(self._ranks - self._previous).sum())

    def ranks(self) -> NDArray[Any]:
        return self._ranks


def layout_for_this_gpu(links: Links, *, double: bool = False) -> GpuLayout:
    """This works on the host alone, and creates no CUDA context."""
    from cupy.cuda import runtime

    most_bytes = runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, 0) - 1024
    return GpuLayout.build(links, min(WINDOW_BYTES, most_bytes) // (8 if double else 4))


class GpuSolver(_Solver):
    def __init__(self, links: Links, layout: GpuLayout, damping: float, *, double: bool = False) -> None:
        import cupy

        def on_gpu(array: NDArray[Any]) -> Any:
            return cupy.asarray(np.ascontiguousarray(array, np.int32))

        real, count = np.dtype(np.float64 if double else np.float32), len(links.order)
        core, scattered = layout.core, layout.scattered
        blocks_per_sm, unroll = (3, 4) if len(scattered.sources) < SHORT_ROW_LINKS * count else (2, LINKS_PER_LANE)
        shape = {"CORE_THREADS": CORE_THREADS, "THREADS": THREADS, "BLOCKS_PER_SM": blocks_per_sm, "UNROLL": unroll}
        defines = {"real": "double" if double else "float", "WINDOW": core.window, **shape}
        module = kernels.compile_module(__package__, "pagerank.cu", **defines)
        self._sum_core, self._finish_rows = module.get_function("sum_core"), module.get_function("finish_rows")
        self._sum_core.max_dynamic_shared_size_bytes = self._window_bytes = (core.window + 1) * real.itemsize
        self._sm_count = kernels.multiprocessor_count()
        self._blocks = self._sm_count * blocks_per_sm
        cost_factor = 2 if double else 1
        core_shares = core.shares(self._sm_count, CHUNKS_PER_LAUNCH_AND_SM // cost_factor)
        self._core_shares = [on_gpu(launch) for launch in core_shares]
        self._launches = scattered.launches(self._sm_count * LINKS_PER_LAUNCH_AND_SM // cost_factor)

        self._core = on_gpu(core.window_ends), cupy.asarray(core.places), on_gpu(core.rows)
        self._bundles = on_gpu(scattered.bundles)
        self._links = on_gpu(scattered.offsets), on_gpu(scattered.sources)
        self._core_rows = np.int32(core.rows.max(initial=-1) + 1)
        self._from_core = cupy.zeros(max(1, int(self._core_rows)))
        self._count, self._damping = np.int32(count), np.float64(damping)
        self._links_out, self._real = links.share_per_link, real
        self._share_per_link = cupy.asarray(links.share_per_link.astype(real))
        self.start_from(np.full(count, 1 / count))

    def start_from(self, ranks: NDArray[Any]) -> None:
        import cupy

        self._rank = cupy.asarray(ranks.astype(self._real))
        self._shares = [cupy.asarray((self._links_out * ranks).astype(self._real)), cupy.empty_like(self._rank)]
        dangling = ranks[self._links_out == 0].sum()
        self._totals = list(cupy.asarray(np.array([[dangling, 0], [0, 0], [0, 0]], np.float64)))

    def iterate(self) -> None:
        self.iterations += 1
        share, next_share = self._shares
        totals, next_totals, spare_totals = self._totals
        for block_shares in self._core_shares:
            summing = block_shares, *self._core, self._count, share, self._from_core
            self._sum_core((self._sm_count,), (CORE_THREADS,), summing, shared_mem=self._window_bytes)
        state = self._core_rows, self._from_core, self._count, self._damping, self._rank, self._share_per_link
        for first, end in self._launches:
            rows = self._bundles, np.int32(first), np.int32(end), *self._links
            finishing = *rows, *state, share, next_share, *self._totals
            self._finish_rows((self._blocks,), (THREADS,), finishing)
        self._shares = [next_share, share]
        self._totals = [next_totals, spare_totals, totals]

    def last_change(self) -> float:
        return float(self._totals[0].get()[1])

    def ranks(self) -> NDArray[Any]:
        return np.asarray(self._rank.get())
