"""One PageRank iteration, beside one built on cuSPARSE's SpMV over the ids as given."""

import time
from collections.abc import Iterator
from typing import Any

import cupy
import cupy.cublas
import cupyx.scipy.sparse
import numpy as np

from freeride.demo.side_work import rmat_edges
from freeride.tasks.files.graphs import Graph, Ids
from freeride.tasks.pagerank.layout import GpuLayout
from freeride.tasks.pagerank.links import Links
from freeride.tasks.pagerank.solvers import GpuSolver, layout_for_this_gpu
from kernel_cases import timing

CASES = ("R-MAT 22", "uniform", "grid")
DAMPING = 0.85
CHECKED_ITERATIONS = 5


def _edges(case: str) -> Any:
    if case == "R-MAT 22":
        return rmat_edges(22, cupy)
    if case == "uniform":
        return cupy.random.default_rng(0).integers(0, 2**22, (2**26, 2), dtype=np.int32)
    cells = cupy.arange(3000**2, dtype=np.int32).reshape(3000, -1)
    sides = (cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])
    roads = cupy.concatenate([cupy.stack(ends, -1).reshape(-1, 2) for ends in sides])
    roads = roads[cupy.random.default_rng(0).random(len(roads)) < 0.7]  # real junctions have under three roads
    return cupy.concatenate([roads, roads[:, ::-1]])


def prepare(case: str) -> tuple[Graph, Links, GpuLayout, float]:
    ids, edges = cupy.unique(_edges(case), return_inverse=True)  # as the reader numbers them
    sources, targets = edges.reshape(-1, 2).T.astype(np.int32, order="C").get()
    graph = Graph(sources, targets, Ids(ids.get(), []))
    start_s = time.perf_counter()
    links = Links.build(graph)
    layout = layout_for_this_gpu(links)
    return graph, links, layout, time.perf_counter() - start_s


class Peer:
    """It skips the convergence measure that ours computes."""

    def __init__(self, graph: Graph) -> None:
        count = len(graph.vertices)
        keys = cupy.unique(cupy.asarray(graph.targets).astype(np.int64) << 32 | cupy.asarray(graph.sources))
        sources = (keys & 0xFFFFFFFF).astype(np.int32)
        offsets = cupy.searchsorted(keys, cupy.arange(count + 1) << 32).astype(np.int32)
        degree = cupy.bincount(sources, minlength=count)
        weights = (DAMPING / degree[sources]).astype(np.float32)
        self._matrix = cupyx.scipy.sparse.csr_matrix((weights, sources, offsets), shape=(count, count))
        self._spread = ((1 - DAMPING + DAMPING * (degree == 0)) / count).astype(np.float32)  # the ranks sum to 1
        self.rank = cupy.full(count, 1 / count, np.float32)

    def iterate(self) -> None:
        base = cupy.cublas.dot(self._spread, self.rank)
        self.rank = self._matrix @ self.rank
        self.rank += base


def measure(case: str, prepared: tuple[Graph, Links, GpuLayout, float]) -> Iterator[dict[str, Any]]:
    graph, links, layout, prepare_s = prepared
    ours, peer = GpuSolver(links, layout, DAMPING), Peer(graph)
    for _ in range(CHECKED_ITERATIONS):
        ours.iterate()
        peer.iterate()
    np.testing.assert_allclose(ours.ranks(), peer.rank.get()[links.order], rtol=1e-3, equal_nan=False)
    yield {
        "case": f"pagerank, {case}",
        "ours_ms": timing.median_ms(ours.iterate),
        "peer_ms": timing.median_ms(peer.iterate),
        "floor_ms": timing.floor_ms(4 * len(links.sources) + 24 * len(links.order)),
        "longest_launch_us": timing.longest_launch_us(lambda: GpuSolver(links, layout, DAMPING).iterate),
        "prepare_s": prepare_s,
    }
